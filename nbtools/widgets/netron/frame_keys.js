// Runs inside the frame: the keyboard on the graph. The pane is one stop for Tab, and the arrows go from box to box.
import { ARROWS } from "../keys.js";

const PAN_PIXELS = 60;
const ZOOM_FACTORS = { "+": 1.1, "=": 1.1, "-": 1 / 1.1 };

export class FrameKeys {
  #canvas = document.getElementById("target");
  #view;
  #deselect;
  #cursor = null;

  constructor(view, deselect) {
    [this.#view, this.#deselect] = [view, deselect];
    Object.assign(this.#canvas, { role: "application", ariaLabel: "Graph. The arrow keys and Enter select a node." });
    addEventListener("keydown", (event) => this.#press(event), true);
    // A click gives the canvas the focus by script, which a browser takes for the keyboard's.
    addEventListener("pointerdown", () => this.#canvas.classList.add("clicked"), true);
    addEventListener("keyup", () => this.#canvas.classList.remove("clicked"), true);
  }

  add(box, ariaLabel) {
    Object.assign(box, { tabIndex: -1, role: "button", ariaLabel });
  }

  // Where the next arrow key starts. By default that is the first box in sight.
  startAt(box) {
    this.#cursor = box;
  }

  takeFocus() {
    if (this.#view.hasSidebar) document.getElementById("sidebar-closebutton").focus();
    else (this.#cursor?.isConnected ? this.#cursor : this.#canvas).focus({ preventScroll: true });
  }

  #press(event) {
    const { key, target } = event;
    if (key === "Backspace" && this.#view.hasSidebar) return; // Netron goes back a page.
    event.stopPropagation(); // Netron would clear the selection on any key.
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const isOnGraph = this.#canvas.contains(target) || target === document.body;
    if (key === "Tab") {
      // From a box, Shift+Tab would stop once more on the canvas around it.
      if (isOnGraph) this.#canvas.focus();
      return;
    }
    if (key === "Escape") this.#view.hasSidebar ? this.#view.closeSidebar() : this.#deselect();
    else if ((key === "Enter" || key === " ") && target.role === "button") click(target);
    else if (!isOnGraph || !this.#view.target) return;
    else if (key in ZOOM_FACTORS) this.#view.target.zoom *= ZOOM_FACTORS[key];
    else if (key in ARROWS && event.shiftKey) this.#canvas.scrollBy(...ARROWS[key].map((sign) => sign * PAN_PIXELS));
    else if (key in ARROWS || ["Home", "End", "Enter"].includes(key)) this.#move(key, target);
    else return;
    event.preventDefault();
  }

  // Left and right go through every box in reading order. Up and down go to the nearest box of the next row.
  #move(key, from) {
    const places = [...this.#canvas.querySelectorAll("#nodes > .node")].map(locate);
    places.sort((a, b) => a.y - b.y || a.x - b.x);
    const here = places.find(({ box }) => box === from);
    const [across, down] = ARROWS[key] ?? [0, 0];
    let to = { Home: places[0], End: places.at(-1) }[key];
    if (!here) {
      const seen = places.filter(({ x, y }) => x > 0 && x < innerWidth && y > 0 && y < innerHeight);
      to ??= seen.find(({ box }) => box === this.#cursor) ?? seen[0] ?? places[0];
    } else if (across) {
      to = places[places.indexOf(here) + across];
    } else if (down) {
      const beyond = places.filter(({ y }) => (y - here.y) * down > 1);
      const row = beyond.filter(({ y }) => y === beyond.at(down > 0 ? 0 : -1).y);
      [to] = row.sort((a, b) => Math.abs(a.x - here.x) - Math.abs(b.x - here.x));
    }
    if (!to) return;
    this.#cursor = to.box;
    to.box.focus({ preventScroll: true });
    this.#view.camera.bringIntoSight([to.box]);
  }
}

function locate(box) {
  const { left, top, width, height } = box.querySelector(":scope > .node-border").getBoundingClientRect();
  return { box, x: left + width / 2, y: Math.round(top + height / 2) };
}

// A node listens on its title.
function click(control) {
  const title = control.querySelector(":scope > .node-item-type") ?? control;
  title.dispatchEvent(new MouseEvent("click", { bubbles: true }));
}
