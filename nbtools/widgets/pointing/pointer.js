// Draws the image with its points and box, and sends clicks and drags to Python as the prompt.
import { reconnectWidget, watchKernel } from "../kernel.js";
import { ARROWS, captureKeys } from "../keys.js";

const SVG = "http://www.w3.org/2000/svg";
const SHORTEST_DRAG = 6;
const KEYS_HINT = "Or use the arrow keys, with Enter, Alt+Enter, or B at two corners.";
const KEY_STEPS = 40; // across the image's longer side

function shape(tag, attributes) {
  const element = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function boxBetween([a, b], [c, d]) {
  return [Math.min(a, c), Math.min(b, d), Math.max(a, c), Math.max(b, d)];
}

function render({ model, el, signal }) {
  const [width, height] = model.get("_size");
  const canvas = shape("svg", { viewBox: `0 0 ${width} ${height}`, class: "nbtools-pointer", tabindex: 0 });
  canvas.style.cssText = `display:block;width:min(100%,${(480 * width) / height}px);cursor:crosshair;touch-action:none;user-select:none`;
  const clear = Object.assign(document.createElement("button"), { textContent: "Clear", className: "jupyter-button" });
  const hint = Object.assign(document.createElement("span"), {
    textContent: " Click what to include, Alt-click what to leave out, or drag a box. " + KEYS_HINT,
  });
  const error = Object.assign(document.createElement("div"), { role: "alert", style: "color:#d64545" });
  error.classList.add("mathjax_ignore", "tex2jax_ignore");
  el.append(canvas, clear, hint, error);

  let cursor = [width, height].map((size) => Math.floor(size / 2));
  let corner = null;

  function draw(dragged) {
    const { points, labels, box } = model.get("prompt");
    const unit = height / 240;
    const outline = { stroke: "white", "stroke-width": unit };
    const dots = points.map(([cx, cy], at) =>
      shape("circle", { cx, cy, r: 3.5 * unit, fill: labels[at] ? "#2e9e5b" : "#d64545", ...outline }));
    const frames = [dragged ?? box].filter(Boolean).map(([x, y, right, bottom]) =>
      shape("rect", { x, y, width: right - x, height: bottom - y, fill: "none", ...outline }));
    canvas.replaceChildren(shape("image", { href: model.get("_picture"), width, height }), ...frames, ...dots);
    if (canvas.matches(":focus-visible")) {
      const d = `M${cursor[0]},0V${height}M0,${cursor[1]}H${width}`;
      canvas.append(shape("path", { d, stroke: "#2196f3", "stroke-width": unit }));
    }
    error.textContent = model.get("_error");
  }

  function send(changes) {
    if (clear.disabled) return;
    model.set("prompt", { ...model.get("prompt"), ...changes });
    model.save_changes();
  }

  function place(event) {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(canvas.getScreenCTM().inverse());
    return clamp([x, y]);
  }

  function clamp([x, y]) {
    return [Math.round(Math.min(Math.max(x, 0), width - 1)), Math.round(Math.min(Math.max(y, 0), height - 1))];
  }

  function addPoint(point, { altKey }) {
    const { points, labels } = model.get("prompt");
    send({ points: [...points, point], labels: [...labels, altKey ? 0 : 1] });
  }

  let start = null;
  function boxTo(event) {
    if (!start || Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY) < SHORTEST_DRAG) return null;
    return boxBetween(place(start), place(event));
  }

  canvas.onpointerdown = (event) => {
    if (event.button !== 0) return;
    start = event;
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => start && draw(boxTo(event));
  canvas.onpointerup = (event) => {
    if (!start) return;
    const box = boxTo(event);
    start = null;
    box ? send({ box }) : addPoint(place(event), event);
  };
  canvas.onkeydown = (event) => {
    const step = Math.ceil(Math.max(width, height) / KEY_STEPS);
    if (event.key in ARROWS) cursor = clamp(cursor.map((at, axis) => at + step * ARROWS[event.key][axis]));
    else if (event.key === "Enter") addPoint(cursor, event);
    else if (event.key.toLowerCase() === "b") {
      if (corner) send({ box: boxBetween(corner, cursor) });
      corner = corner ? null : cursor;
    } else return;
    event.preventDefault();
    draw(corner && boxBetween(corner, cursor));
  };
  for (const name of ["focus", "blur"]) canvas.addEventListener(name, () => start || draw());
  captureKeys(el);
  watchKernel(model, el, signal, (state) => {
    clear.disabled = state !== "alive";
    canvas.style.pointerEvents = clear.disabled ? "none" : "";
  });
  clear.onclick = () => send({ points: [], labels: [], box: null });
  for (const name of ["prompt", "_picture", "_error"]) model.on(`change:${name}`, () => draw());
  draw();
}

export default { initialize: reconnectWidget, render };
