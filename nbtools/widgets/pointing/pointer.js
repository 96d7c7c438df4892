// Draws the image with its points and box, and sends clicks and drags to Python as the prompt.

const SVG = "http://www.w3.org/2000/svg";
const SHORTEST_DRAG = 6;

function shape(tag, attributes) {
  const element = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function render({ model, el }) {
  const [width, height] = model.get("_size");
  const canvas = shape("svg", { viewBox: `0 0 ${width} ${height}`, class: "nbtools-pointer" });
  canvas.style.cssText = `display:block;width:min(100%,${(480 * width) / height}px);cursor:crosshair;touch-action:none;user-select:none`;
  const clear = Object.assign(document.createElement("button"), { textContent: "Clear", className: "jupyter-button" });
  const hint = Object.assign(document.createElement("span"), {
    textContent: " Click what to include, Alt-click what to leave out, or drag a box.",
  });
  const error = Object.assign(document.createElement("div"), { role: "alert", style: "color:#d64545" });
  error.classList.add("mathjax_ignore", "tex2jax_ignore");
  el.append(canvas, clear, hint, error);

  function draw(dragged) {
    const { points, labels, box } = model.get("prompt");
    const unit = height / 240;
    const outline = { stroke: "white", "stroke-width": unit };
    const dots = points.map(([cx, cy], at) =>
      shape("circle", { cx, cy, r: 3.5 * unit, fill: labels[at] ? "#2e9e5b" : "#d64545", ...outline }));
    const frames = [dragged ?? box].filter(Boolean).map(([x, y, right, bottom]) =>
      shape("rect", { x, y, width: right - x, height: bottom - y, fill: "none", ...outline }));
    canvas.replaceChildren(shape("image", { href: model.get("_picture"), width, height }), ...frames, ...dots);
    error.textContent = model.get("_error");
  }

  function send(changes) {
    model.set("prompt", { ...model.get("prompt"), ...changes });
    model.save_changes();
  }

  function place(event) {
    const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(canvas.getScreenCTM().inverse());
    return [Math.round(Math.min(Math.max(x, 0), width - 1)), Math.round(Math.min(Math.max(y, 0), height - 1))];
  }

  let start = null;
  function boxTo(event) {
    if (!start || Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY) < SHORTEST_DRAG) return null;
    const [[a, b], [c, d]] = [place(start), place(event)];
    return [Math.min(a, c), Math.min(b, d), Math.max(a, c), Math.max(b, d)];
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
    const { points, labels } = model.get("prompt");
    start = null;
    send(box ? { box } : { points: [...points, place(event)], labels: [...labels, event.altKey ? 0 : 1] });
  };
  clear.onclick = () => send({ points: [], labels: [], box: null });
  for (const name of ["prompt", "_picture", "_error"]) model.on(`change:${name}`, () => draw());
  draw();
}

export default { render };
