// Runs inside the sandboxed frame: hosts Netron's viewer, marks its nodes and reports clicks to the parent.
import { BinaryStream } from "netron/base";
import { View } from "netron/view";
import { Camera } from "./camera.js";
import { FrameKeys } from "./frame_keys.js";

const FOLD_DOMAIN = "nbtools.fold";
const SIGNS = { removed: "−", added: "+", changed: "~" };
const SIDEBAR_CONTROLS = ".sidebar-item-value-expander, .sidebar-item-value-button";

const notifyParent = (message) => parent.postMessage(message, "*");
const notice = Object.assign(document.createElement("div"), { id: "notice" });

function layoutWorker(dagre) {
  const url = (source) => URL.createObjectURL(new Blob([source], { type: "text/javascript" }));
  // A frame with no origin can start only a classic worker, and the worker has to make its own blob.
  const source = `const dagre = import((${url})(${JSON.stringify(dagre)}));
    onmessage = ({ data }) => dagre
      .then(({ layout }) => { layout(data.nodes, data.edges, data.layout, data.state); postMessage(data); })
      .catch(({ message }) => postMessage({ type: "error", message }));`;
  return new Worker(url(source));
}

function hostFor({ version, modules, operators }) {
  const unused = ["view", "start", "event", "update", "get", "set", "delete", "openURL", "execute", "save", "export"];
  return {
    ...Object.fromEntries(unused.map((name) => [name, () => undefined])),
    window,
    document,
    version,
    type: "Notebook",
    environment: () => undefined,
    exception: (error) => console.warn(error),
    asset: async () => operators,
    require: (id) => import(`netron/${id.replace("./", "")}`),
    worker: () => layoutWorker(modules.dagre),
    // Netron reports a slow layout here, and would cancel it if the promise resolved.
    message: () => new Promise(() => {}),
  };
}

// Python decides what a box contains, so each Netron action that opens a subgraph becomes a request to the parent.
class PaneView extends View {
  boxes = new Map();
  #selected = null;
  #shaded;
  camera = new Camera();
  keys = new FrameKeys(this, () => notifyParent({ type: "click", box: null }));

  async draw({ model, marks, focus, compared, keepsPlace }) {
    const place = keepsPlace && this.camera.savePlace();
    document.documentElement.classList.toggle("compared", compared);
    const stream = new BinaryStream(Uint8Array.from(atob(model), (letter) => letter.charCodeAt(0)));
    const { asset, require, exception } = this.host;
    this.show("welcome spinner");
    [this.#selected, this.#shaded] = [null, undefined];
    this.camera.detach();
    await this.open({ identifier: "excerpt.onnx", stream, asset, require, error: exception });
    this.boxes = new Map(this.activeTarget.nodes.map((node) => [node.name, node]));
    for (const node of this.boxes.values()) this.#label(node);
    for (const [name, mark] of marks) addMark(this.#elementOf(name), mark);
    for (const name of focus) this.#elementOf(name).classList.add("focus");
    this.#labelPorts();
    const focused = focus.map((name) => this.#elementOf(name));
    this.camera.attach(this.target, focused);
    if (place) this.camera.restorePlace(place);
    this.keys.startAt(focused[0]);
  }

  render(graph, signature) {
    for (const port of graph ? [...graph.inputs, ...graph.outputs] : []) port.name = port.value[0].description;
    const rendering = super.render(graph, signature); // builds the boxes now, and measures them a frame later
    expandOperatorNames();
    replaceBrackets();
    return rendering;
  }

  // An edge is highlighted with its input or output. One that is not drawn is stood in for by its box.
  highlight(selected) {
    const { boxes = [], edges = [] } = selected ?? {};
    const ports = this.#ports.filter((port) => edges.includes(port.value[0].name));
    const values = edges.map((name) => this.target.values.get(name)?.value);
    let elements = this.target.select([...ports, ...values]);
    if (!elements.length) elements = this.target.select(boxes.map((name) => this.boxes.get(name)));
    const isNew = selected?.number !== this.#selected?.number;
    this.#selected = selected;
    if (!isNew) return;
    this.closeSidebar();
    this.camera.follow(boxes.length > 1 ? [] : elements.slice(0, 1), selected?.centred);
    if (boxes.length === 1 && !edges.length && this.boxes.has(boxes[0])) this.keys.startAt(this.#elementOf(boxes[0]));
  }

  shade(shades = null) {
    if (this.#shaded === JSON.stringify(shades)) return;
    this.#shaded = JSON.stringify(shades);
    document.documentElement.classList.toggle("shaded", Boolean(shades));
    for (const measure of document.querySelectorAll(".measure")) {
      delete measure.parentNode.dataset.level;
      measure.remove();
    }
    for (const [name, level, text] of shades ?? [])
      if (this.boxes.has(name)) addShade(this.#elementOf(name), level, text);
  }

  showNetronSidebar(name) {
    super.showNodeProperties(this.boxes.get(name));
  }

  get hasSidebar() {
    return Boolean(this._sidebar.identifier);
  }

  closeSidebar() {
    if (this.hasSidebar) this._sidebar.close();
  }

  showNodeProperties(node) {
    this.closeSidebar();
    notifyParent({ type: "click", box: node.name });
  }

  showConnectionProperties(value) {
    this.closeSidebar();
    notifyParent({ type: "edge", edge: value.name });
  }

  showTensorProperties(weight, source) {
    const reader = [...this.boxes.values()].find((node) => node.inputs.includes(weight));
    if (reader) this.showNodeProperties(reader);
    else super.showTensorProperties(weight, source);
  }

  showTargetProperties(graph) {
    if (graph?.description) this.pushTarget(graph);
    else super.showTargetProperties(graph);
  }

  pushTarget(subgraph) {
    notifyParent({ type: "open", address: subgraph.description });
  }

  refresh() {
    for (const subgraph of this.target.blocks) this.pushTarget(subgraph);
    this.target.blocks.clear();
  }

  error(error) {
    notifyParent({ type: "failed", message: `Netron cannot draw this graph: ${error.message}` });
  }

  #elementOf(name) {
    return this.target.find(this.boxes.get(name)).element;
  }

  get #ports() {
    return [...this.activeTarget.inputs, ...this.activeTarget.outputs];
  }

  // Netron would open its own sidebar for an input or an output.
  #labelPorts() {
    for (const port of this.#ports) {
      const { element } = this.target.find(port);
      const onclick = (event) => {
        event.stopPropagation();
        this.showConnectionProperties(port.value[0]);
      };
      element.dataset.port = port.name;
      this.keys.add(element, port.name);
      element.addEventListener("click", onclick, true);
    }
    for (const { label: edge } of this.target.edges.values()) {
      if (edge.hitTest) edge.hitTest.dataset.edge = edge.value.value.name;
    }
  }

  #label(node) {
    const element = this.#elementOf(node.name);
    element.dataset.box = node.name;
    this.keys.add(element, `${node.type.name} ${node.name}`);
    element.classList.toggle("fold", node.type.module === FOLD_DOMAIN);
    for (const button of element.querySelectorAll(".graph-node")) button.classList.add("subgraph-button");
  }
}

// Netron shortens SkipLayerNormalization to "SkipLayerN…malization", and keeps the whole in brackets as a tooltip.
function expandOperatorNames() {
  for (const header of document.querySelectorAll(".node-item-type")) {
    const [text, tooltip] = ["text", "title"].map((tag) => header.querySelector(tag));
    const whole = tooltip?.textContent.match(/^\[(.{22,40})\]$/)?.[1];
    if (whole && text.textContent.includes("…")) text.textContent = whole;
  }
}

// Netron writes shapes in U+3008 and U+3009, which only CJK fonts have.
function replaceBrackets() {
  for (const part of document.querySelectorAll(".node-argument > text > tspan")) {
    part.textContent = part.textContent.replace(/^\u3008(.*)\u3009$/, " [$1]");
  }
}

// The number is printed on the box, so that the colour is never the only sign.
function addShade(box, level, text) {
  const width = text.length * 5.6 + 10;
  const right = box.querySelector(":scope > .node-border").getBBox().width;
  const left = Math.max(right - width + 8, right / 2 + 6); // clear of the arrow that comes in
  box.dataset.level = level;
  box.insertAdjacentHTML("beforeend", `<g class="measure"><rect height="13" rx="4"/><text y="9.7"></text></g>`);
  const [plate, label] = box.lastChild.children;
  box.lastChild.setAttribute("transform", `translate(${left},-10)`);
  plate.setAttribute("width", width);
  label.setAttribute("x", width / 2);
  label.textContent = text;
}

function addMark(box, mark) {
  box.dataset.mark = mark;
  const badge = `<g class="badge" transform="translate(-5,-3)"><circle r="8"/><text>${SIGNS[mark]}</text></g>`;
  box.insertAdjacentHTML("beforeend", badge);
}

// Netron's dark rules follow the system. Returns a function that switches them by hand.
function themeSwitch(sheet) {
  const rules = [...sheet.cssRules].filter((rule) => rule.media?.mediaText.includes("prefers-color-scheme"));
  return (dark) => {
    for (const rule of rules) rule.media.mediaText = dark ? "all" : "not all";
    document.documentElement.classList.toggle("dark", dark);
    document.documentElement.style.colorScheme = dark ? "dark" : "light";
  };
}

function manageInput() {
  const canvas = document.getElementById("target");
  const focus = canvas.focus.bind(canvas, { preventScroll: true });
  // Netron cancels `pointerdown`, which would leave the keyboard with the notebook after a click.
  addEventListener("pointerdown", ({ target }) => canvas.contains(target) && focus(), true);
  // It also takes the focus after each drawing, which would interrupt typing in a cell.
  canvas.focus = () => document.hasFocus() && focus();
  addEventListener("click", (event) => event.target.closest("a") && event.preventDefault(), true);
  addEventListener("click", ({ target }) => target.id === "background" && notifyParent({ type: "click", box: null }));
}

// Netron closes its sidebar by moving it out of sight, and its controls are plain <div>s.
function watchSidebar(view) {
  const sidebar = document.getElementById("sidebar");
  sidebar.inert = true;
  new MutationObserver(() => {
    for (const control of sidebar.querySelectorAll(SIDEBAR_CONTROLS)) {
      Object.assign(control, { tabIndex: 0, role: "button" });
    }
    if (!sidebar.inert && !view.hasSidebar) notifyParent({ type: "sidebar closed" });
    sidebar.inert = !view.hasSidebar;
  }).observe(sidebar, { attributeFilter: ["style"], childList: true, subtree: true });
}

// A frame in a hidden tab has no size, and boxes measured there come out empty.
function hasSize() {
  return new Promise((resolve) => {
    const observer = new ResizeObserver(() => innerWidth && innerHeight && resolve(observer.disconnect()));
    observer.observe(document.documentElement);
  });
}

async function draw(view, drawing) {
  delete document.documentElement.dataset.drawn;
  notice.textContent = drawing ? "Drawing…" : "This graph exists only on the other side.";
  if (!drawing) return view.show("welcome");
  try {
    await hasSize();
    await view.draw(drawing);
    document.documentElement.dataset.drawn = "true";
  } catch (error) {
    view.error(error);
  }
  notice.textContent = "";
}

export async function start(netron) {
  const style = document.head.appendChild(document.createElement("style"));
  style.textContent = netron.style;
  document.body.innerHTML = netron.body;
  document.body.className = "welcome spinner";
  document.body.append(notice);
  manageInput();
  const setDark = themeSwitch(style.sheet);
  const view = new PaneView(hostFor(netron));
  await view.start();
  watchSidebar(view);

  const state = {};
  const isDrawn = () => "drawn" in document.documentElement.dataset;
  let queue = Promise.resolve();
  addEventListener("message", ({ source, data }) => {
    if (source !== parent) return;
    Object.assign(state, data);
    if ("dark" in data) setDark(data.dark);
    // Netron draws one graph at a time. Of the requests that queue up meanwhile, only the last is drawn.
    if ("drawing" in data) queue = queue.then(() => data.drawing === state.drawing && draw(view, data.drawing));
    if ("drawing" in data || "shades" in data) queue = queue.then(() => isDrawn() && view.shade(state.shades));
    if ("drawing" in data || "selected" in data) queue = queue.then(() => isDrawn() && view.highlight(state.selected));
    if ("centre" in data) view.camera.centre();
    if ("properties" in data) queue = queue.then(() => isDrawn() && view.showNetronSidebar(data.properties));
    if ("focus" in data) queue = queue.then(() => view.keys.takeFocus());
  });
  notifyParent({ type: "ready" });
}
