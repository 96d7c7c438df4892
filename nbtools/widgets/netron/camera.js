// Runs inside the frame: decides which part of the graph is in sight, and keeps it there when the pane is resized.

const MIN_ZOOM = 0.7; // Below this, labels are hard to read.
const MARGIN = 24;

export class Camera {
  #canvas = document.getElementById("target");
  #graph = null;
  #graphSize;
  #subject = []; // what the drawing is about, such as the nodes of a change
  #selection = [];
  #isClicked = false;
  #paneSize = "";
  #middle; // the point of the graph that is in the middle of the pane
  #fitted; // that point and the zoom, as `#fit` left them

  constructor() {
    new ResizeObserver(() => this.#followResize()).observe(this.#canvas);
    // A resize scrolls too, and that is not the user's choice of a place.
    const isResized = () => this.#paneSize !== this.#measurePane();
    this.#canvas.addEventListener("scroll", () => this.#graph && !isResized() && this.#remember());
  }

  attach(graph, subject) {
    [this.#graph, this.#subject, this.#selection] = [graph, subject, []];
    this.#graphSize = [graph._width, graph._height];
    this.#paneSize = this.#measurePane();
    this.#addMargins();
    this.#fit();
  }

  detach() {
    this.#graph = null;
  }

  // The zoom, and where each box is, the one nearest to the middle first.
  savePlace() {
    if (!this.#graph) return null;
    const { clientWidth: width, clientHeight: height } = this.#canvas;
    const distance = ({ x, y }) => Math.hypot(x - width / 2, y - height / 2);
    const boxes = [...this.#canvas.querySelectorAll("[data-box]")].map((box) => {
      const { x, y } = box.getBoundingClientRect();
      return { name: box.dataset.box, x, y };
    });
    return { zoom: this.#graph.zoom, boxes: boxes.sort((one, other) => distance(one) - distance(other)) };
  }

  // In another state of the graph, puts the first of those boxes that is still there back where it was.
  restorePlace({ zoom, boxes }) {
    const elements = new Map([...this.#canvas.querySelectorAll("[data-box]")].map((box) => [box.dataset.box, box]));
    const anchor = boxes.find(({ name }) => elements.has(name));
    if (!anchor) return;
    this.#graph.zoom = zoom;
    const { x, y } = elements.get(anchor.name).getBoundingClientRect();
    this.#canvas.scrollBy(x - anchor.x, y - anchor.y);
    this.#remember();
  }

  // Centres a match. What was clicked stays under the mouse, unless the arrival of its card pushes it out of the pane.
  follow(selection, isMatch) {
    [this.#selection, this.#isClicked] = [selection, !isMatch];
    this.bringIntoSight(selection, isMatch);
  }

  // The widget's own width has changed, and not only the pane's share of it.
  centre() {
    this.#isClicked = false;
    this.#followResize();
  }

  bringIntoSight(elements, isCentred = false) {
    if (!elements[0]?.isConnected) return;
    const { left, top, width, height } = bounds(elements);
    const away = (start, size, room) => {
      const isHidden = (start < 0 || start + size > room) && size < room;
      return isCentred || isHidden ? start + (size - room) / 2 : 0;
    };
    this.#canvas.scrollBy(away(left, width, this.#canvas.clientWidth), away(top, height, this.#canvas.clientHeight));
  }

  // The selection goes to the middle. Without one, the graph is fitted again, unless the user has moved it since.
  #followResize() {
    this.#paneSize = this.#measurePane();
    if (!this.#graph || !this.#canvas.clientWidth || !this.#canvas.clientHeight) return;
    const isSelected = this.#selection[0]?.isConnected;
    if (isSelected && this.#isClicked) return this.bringIntoSight(this.#selection);
    const { middle, zoom } = this.#fitted;
    const isMoved = zoom !== this.#graph.zoom || Math.hypot(middle.x - this.#middle.x, middle.y - this.#middle.y) > 3;
    this.#addMargins();
    if (isSelected) return this.bringIntoSight(this.#selection, true);
    if (!isMoved) return this.#fit();
    const { x, y } = this.#middle.matrixTransform(toPane());
    this.#canvas.scrollBy(x - this.#canvas.clientWidth / 2, y - this.#canvas.clientHeight / 2);
  }

  #measurePane() {
    return `${this.#canvas.clientWidth} ${this.#canvas.clientHeight}`;
  }

  #remember() {
    const middle = new DOMPoint(this.#canvas.clientWidth / 2, this.#canvas.clientHeight / 2);
    this.#middle = middle.matrixTransform(toPane().inverse());
  }

  // Room to scroll, so that a box at the graph's edge can be centred too. It has to zoom along with the graph.
  #addMargins() {
    const graph = this.#graph;
    const [across, down] = [innerWidth, innerHeight].map((size) => size / 2 / MIN_ZOOM);
    const [width, height] = [this.#graphSize[0] + 2 * across, this.#graphSize[1] + 2 * down];
    document.getElementById("canvas").setAttribute("viewBox", `${-across} ${-down} ${width} ${height}`);
    const background = document.getElementById("background");
    for (const pair of Object.entries({ x: -across, y: -down, width, height })) background.setAttribute(...pair);
    Object.assign(graph, { _width: width, _height: height, zoom: graph.zoom }); // Setting the zoom applies the size.
  }

  // Shows everything if that stays readable; otherwise the subject, from its top if it does not fit either.
  #fit() {
    const canvas = this.#canvas;
    const everything = [...canvas.querySelectorAll("#nodes > .node")];
    if (everything.length) {
      const wanted = this.#subject.length && this.#zoomToFit(everything) < MIN_ZOOM ? this.#subject : everything;
      this.#graph.zoom = Math.max(MIN_ZOOM, Math.min(1, this.#zoomToFit(wanted)));
      const all = bounds(wanted);
      const whole = bounds(everything);
      const centred = all.top - Math.max(MARGIN, (canvas.clientHeight - all.height) / 2);
      const ends = [whole.top - MARGIN, whole.top + whole.height + MARGIN - canvas.clientHeight];
      const top = Math.min(Math.max(centred, Math.min(...ends)), Math.max(...ends)); // no further than the graph goes
      const seen = bounds(wanted.filter((one) => one.getBoundingClientRect().top < top + canvas.clientHeight));
      const across = seen.width < canvas.clientWidth ? seen : wanted[0].getBoundingClientRect();
      canvas.scrollBy(across.left + (across.width - canvas.clientWidth) / 2, top);
    }
    this.#remember();
    this.#fitted = { middle: this.#middle, zoom: this.#graph.zoom };
  }

  #zoomToFit(elements) {
    const { width, height } = bounds(elements);
    const { clientWidth, clientHeight } = this.#canvas;
    return this.#graph.zoom * Math.min((clientWidth - 2 * MARGIN) / width, (clientHeight - 2 * MARGIN) / height);
  }
}

function toPane() {
  return document.getElementById("origin").getScreenCTM();
}

function bounds(elements) {
  const rectangles = elements.map((element) => element.getBoundingClientRect());
  const [left, top] = ["left", "top"].map((side) => Math.min(...rectangles.map((one) => one[side])));
  const [right, bottom] = ["right", "bottom"].map((side) => Math.max(...rectangles.map((one) => one[side])));
  return { left, top, width: right - left, height: bottom - top };
}
