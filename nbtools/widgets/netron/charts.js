// The histogram and the heat map of a card. Both tint the paper, so they suit a light and a dark theme alike.
import { ARROWS } from "../keys.js";
import { element, svg } from "./dom.js";

const WIDTH = 380;
const LETTER = 6.5; // The width of one letter of a label.
const MAX_LETTERS = 12;
const LINE = 11;

export function histogram({ counts, labels, low, high }) {
  const height = 32;
  const step = WIDTH / counts.length;
  const scale = Math.log1p(Math.max(...counts)) || 1; // logarithmic, or an outlier would have no bar to see
  const bars = counts.map((count, index) => {
    const tall = (Math.log1p(count) / scale) * height;
    const place = { x: index * step, y: height - tall, width: Math.max(step - 1, 1), height: tall };
    return svg("rect", { ...place, class: "nbv-positive" }, [svg("title", {}, [labels[index]])]);
  });
  const text = (x, anchor, words) => svg("text", { x, y: height + LINE, "text-anchor": anchor }, [words]);
  const axis = [text(0, "start", low), text(WIDTH / 2, "middle", "counts on a log scale"), text(WIDTH, "end", high)];
  const attributes = { class: "nbv-histogram", viewBox: `0 0 ${WIDTH} ${height + LINE + 3}`, role: "img" };
  return svg("svg", { ...attributes, "aria-label": "Histogram" }, [...bars, ...axis]);
}

// A cell is a number, or the text of one that is not finite.
export function heatMap({ cells, rows, columns, limit, scale }) {
  const room = (labels) => Math.max(...labels.map((label) => shorten(label).length)) * LETTER + 6;
  const left = room(rows);
  const width = Math.min((WIDTH - left) / columns.length, 30);
  const height = Math.min(Math.max(160 / rows.length, 3), Math.max(width, 14), 26);
  const top = room(columns);
  const sparse = (labels, size, draw) =>
    labels.flatMap((label, index) => (index % Math.ceil(LINE / size) ? [] : [draw([shorten(label)], index + 0.5)]));
  const labels = [
    ...sparse(rows, height, (text, at) =>
      svg("text", { x: left - 4, y: top + at * height + 3, "text-anchor": "end" }, text),
    ),
    ...sparse(columns, width, (text, at) =>
      svg("text", { transform: `translate(${left + at * width + 3},${top - 4}) rotate(-90)` }, text),
    ),
  ];
  const readout = element("div", "readout", ["Point at a cell for its number."]);
  const locate = (x, y) => ({ x: left + x * width, y: top + y * height, width, height });
  const cursor = svg("path", { class: "nbv-cursor" });
  let pointed = [0, 0];
  const point = (x, y) => {
    if (cells[y]?.[x] === undefined) return;
    pointed = [x, y];
    cursor.setAttribute("d", `M${locate(x, y).x},${locate(x, y).y}h${width}v${height}h${-width}z`);
    readout.textContent = `${rows[y]}, ${columns[x]}: ${cells[y][x]}`;
  };
  const squares = cells.flatMap((row, y) =>
    row.map((cell, x) => {
      const square = svg("rect", { ...locate(x, y), ...tint(cell, limit) });
      square.onpointerenter = () => point(x, y);
      return square;
    }),
  );
  const size = { width: width * columns.length, height: height * rows.length };
  const frame = svg("rect", { x: left, y: top, ...size, class: "nbv-outline" });
  const attributes = { class: "nbv-heat-map", viewBox: `0 0 ${WIDTH} ${top + size.height + 1}`, role: "img" };
  const picture = svg("svg", { ...attributes, "aria-label": "Heat map", tabindex: 0 }, [...squares, frame, cursor]);
  picture.append(...labels);
  picture.onfocus = () => point(...pointed);
  picture.onkeydown = (event) => {
    if (!(event.key in ARROWS)) return;
    event.preventDefault();
    point(...pointed.map((at, axis) => at + ARROWS[event.key][axis]));
  };
  const ramp = element("span", "ramp");
  ramp.classList.toggle("nbv-signed", scale.signed);
  const key = element("span", "scale", [
    scale.low,
    ramp,
    scale.high,
    scale.note && element("span", "key", [scale.note]),
  ]);
  return element("div", "heat", [picture, element("div", "caption", [readout, key])]);
}

// A block of indices, such as "9…17", is labelled by its first.
function shorten(label) {
  return (
    label.match(/^(\d+)…\d+$/)?.[1] ?? (label.length > MAX_LETTERS ? `${label.slice(0, MAX_LETTERS - 1)}…` : label)
  );
}

function tint(cell, limit) {
  if (typeof cell !== "number") return { class: "nbv-not-finite" };
  return { class: cell < 0 ? "nbv-negative" : "nbv-positive", "fill-opacity": Math.min(Math.abs(cell) / limit, 1) };
}
