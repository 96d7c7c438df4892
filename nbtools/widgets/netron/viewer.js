// The panes and the controls around them. It draws a screen made in Python and reports what the user does.
import { Pane } from "./pane.js";

const SLOW_ANSWER_MS = 700;

export async function unpack(bytes) {
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// Children are elements or plain text, so no name from a model is ever read as markup.
function element(tag, name, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), { className: `nbv-${name}` }, properties);
  node.append(...children);
  return node;
}

const systemTheme = matchMedia("(prefers-color-scheme: dark)");

function isDark() {
  const { jpThemeLight, vscodeThemeKind } = document.body.dataset;
  if (jpThemeLight) return jpThemeLight === "false";
  return vscodeThemeKind ? !vscodeThemeKind.includes("light") : systemTheme.matches;
}

export class Viewer {
  #netron;
  #act;
  #screen = null;
  #panes = [];
  #timer;
  #clickedOnRight = false;
  #followTheme = () => {
    this.root.classList.toggle("nbv-dark", isDark());
    for (const { pane } of this.#panes) pane.set({ dark: isDark() });
  };
  #themeObserver = new MutationObserver(this.#followTheme);

  constructor(host, netron, act) {
    this.#netron = netron;
    this.#act = act;
    this.diff = element("div", "diff");
    this.toolbar = element("div", "toolbar");
    this.error = element("div", "error", [], { role: "alert" });
    this.card = element("div", "card", [], { hidden: true });
    this.status = element("div", "status", ["Waiting for the kernel…"], { role: "status", hidden: true });
    this.stage = element("div", "stage", [this.card, this.status]);
    this.root = element("div", "viewer", [this.diff, this.toolbar, this.error, this.stage], { tabIndex: -1 });
    this.root.classList.add("mathjax_ignore", "tex2jax_ignore"); // or a `$` in a name could start a formula
    this.#captureKeys();
    this.#themeObserver.observe(document.body, { attributeFilter: ["data-jp-theme-light", "data-vscode-theme-kind"] });
    systemTheme.addEventListener("change", this.#followTheme);
    host.append(this.root);
  }

  // Keep key presses from JupyterLab, where a stray `d d` deletes the cell.
  #captureKeys() {
    this.root.dataset.lmSuppressShortcuts = "true";
    this.root.addEventListener("keydown", (event) => {
      event.stopPropagation();
      if (event.key === "Escape") this.#select(0, null);
    });
  }

  dispose() {
    this.#themeObserver.disconnect();
    systemTheme.removeEventListener("change", this.#followTheme);
    this.#setPaneCount(0);
  }

  setHeight(pixels) {
    this.stage.style.height = `${pixels}px`;
  }

  showError(message) {
    this.error.textContent = message;
  }

  wait() {
    this.#timer ??= setTimeout(() => (this.status.hidden = false), SLOW_ANSWER_MS);
  }

  stopWaiting() {
    clearTimeout(this.#timer);
    this.#timer = undefined;
    this.status.hidden = true;
  }

  show(screen) {
    this.#screen = screen;
    this.root.hidden = !screen;
    if (!screen) return;
    this.showCard(null);
    this.#showDiff(screen);
    this.#fill(this.toolbar, this.#tools(screen));
    this.#setPaneCount(screen.panes.length);
    screen.panes.forEach((content, index) => this.#showPane(this.#panes[index], content));
    this.#followTheme();
  }

  showCard(card) {
    this.#panes.forEach(({ pane }, index) => pane.set({ selected: card?.pane === index ? card.box : null }));
    this.#fill(this.card, card ? this.#cardContent(card) : []);
    this.card.hidden = !card;
    const onRight = this.#panes.length > 1 ? card?.pane === 1 : this.#clickedOnRight;
    this.card.classList.toggle("nbv-left", onRight); // never over what was clicked
  }

  #cardContent(card) {
    const close = this.#button("close", ["×"], () => this.#select(card.pane, null), { ariaLabel: "Close" });
    const more = this.#button("link", ["Netron's panel"], () => {
      this.#panes[card.pane].pane.post({ properties: card.box });
      this.card.hidden = true;
    });
    const details = element("div", "details", [], { innerHTML: card.html }); // escaped by nbtools.render
    return [close, details, element("div", "links", [...card.links.map((link) => this.#link(link)), more])];
  }

  #showDiff({ title, entries, remarks }) {
    const scrolled = this.diff.querySelector(".nbv-entries")?.scrollTop ?? 0;
    const list = element("div", "entries", entries.map((link) => this.#link(link, "entry")));
    const below = element("div", "remarks", [remarks.join("  ·  ")]);
    this.#fill(this.diff, title ? [element("div", "title", [title]), list, below] : []);
    list.scrollTop = scrolled;
  }

  #tools({ back, parts, instances, searchable, panes }) {
    const group = (name, links) => element("span", name, links.map((link) => this.#link(link)));
    const hint = "Click a node for its details. Drag to move, Shift+scroll to zoom.";
    return [
      this.#button("link", ["← Back"], () => this.#act({ back: true }), { disabled: !back }),
      group("parts", parts),
      group("instances", instances),
      element("span", "hint", [hint], { title: hint }),
      ...(searchable ? [this.#search()] : []),
      ...(panes.length > 1 ? ["removed", "added", "changed"].map((mark) => element("span", mark, [mark])) : []),
    ];
  }

  #search() {
    const label = "Go to a module or node";
    const onkeydown = ({ key, target }) => key === "Enter" && target.value && this.#act({ find: target.value.trim() });
    return element("input", "search", [], { type: "search", placeholder: label, ariaLabel: label, onkeydown });
  }

  #setPaneCount(count) {
    for (const { pane, column } of this.#panes.splice(count)) {
      pane.dispose();
      column.remove();
    }
    while (this.#panes.length < count) this.#addPane(this.#panes.length);
  }

  #addPane(index) {
    const pane = new Pane(this.#netron, (event) => this.#handle(index, event));
    const heading = element("div", "heading");
    const column = element("div", "pane", [heading, pane.frame]);
    this.stage.append(column);
    this.#panes.push({ pane, heading, column });
  }

  #showPane({ pane, heading }, { label, trail, size, drawing }) {
    const crumbs = element("nav", "trail", trail.map((link) => this.#link(link, "crumb")));
    this.#fill(heading, [element("b", "side", [label]), crumbs, element("span", "size", [size])]);
    pane.set({ drawing });
  }

  // The frame shows an untrusted file, so its messages are only ever used as text.
  #handle(index, { type, box, onRight, address, message }) {
    this.#clickedOnRight = Boolean(onRight);
    if (type === "click") this.#select(index, box === null ? null : String(box));
    if (type === "open") this.#act({ go: String(address) });
    if (type === "failed") this.showError(String(message));
  }

  #select(pane, box) {
    if (box !== null || this.card.hasChildNodes()) this.#act({ select: box, pane, at: this.#screen.address });
  }

  #link({ label, note, current, to }, name = "link") {
    const children = [label, ...(note ? [" ", element("span", "note", [note])] : [])];
    return this.#button(name, children, () => this.#act({ go: to }), { ariaCurrent: String(current), title: label });
  }

  #button(name, children, onclick, properties = {}) {
    return element("button", name, children, { type: "button", onclick, ...properties });
  }

  // Removing the focused button would hand the keyboard back to the notebook.
  #fill(parent, children) {
    if (parent.contains(document.activeElement)) this.root.focus({ preventScroll: true });
    parent.replaceChildren(...children);
  }
}
