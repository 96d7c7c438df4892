// The panes and the controls around them. It draws a screen made in Python and reports what the user does.
import { captureKeys } from "../keys.js";
import { scrollWithin } from "../scrolling.js";
import { Card } from "./card.js";
import { Completion } from "./completion.js";
import { button, element, fill, fillIfChanged } from "./dom.js";
import { OverlayControls } from "./overlay.js";
import { Pane } from "./pane.js";
import { RunBar } from "./running.js";

const SLOW_ANSWER_MS = 700;
const HINT = "Click a node or an edge, or use the arrow keys and Enter. Drag to move, Shift+scroll to zoom.";

export async function unpack(bytes) {
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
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
  #tools = {};
  #card = null;
  #progress = "";
  #panes = [];
  #timer;
  #isLate = false;
  #followTheme = () => {
    this.root.classList.toggle("nbv-dark", isDark());
    for (const { pane } of this.#panes) pane.set({ dark: isDark() });
  };
  #themeObserver = new MutationObserver(this.#followTheme);
  #width = 0;
  #sizeObserver = new ResizeObserver(() => {
    if (this.#width === this.root.clientWidth) return;
    this.#width = this.root.clientWidth;
    this.#revealEntry();
    for (const { pane } of this.#panes) pane.post({ centre: true });
  });

  constructor(host, netron, act) {
    this.#netron = netron;
    this.#act = act;
    this.card = new Card(
      act,
      (link) => this.#link(link),
      () => this.#closeCard(),
      (card) => this.#showSidebar(card),
    );
    this.overlay = new OverlayControls(act);
    this.running = new RunBar(act);
    this.search = this.#createSearch();
    for (const name of ["preview", "diff", "moves", "history", "marks", "stage"]) this[name] = element("div", name);
    this.error = element("div", "error", [], { role: "alert" });
    this.status = element("div", "status", [], { role: "status" });
    const toolbar = element("div", "toolbar", [
      this.moves,
      this.search.root,
      this.overlay.picker,
      this.history,
      this.marks,
    ]);
    const dock = element("div", "dock", [this.card.root, this.overlay.table]);
    this.main = element("div", "main", [this.stage, dock]);
    this.stage.append(this.status);
    const bars = [this.preview, this.diff, toolbar, this.running.root, this.overlay.legend, this.error];
    this.root = element("div", "viewer", [...bars, this.main], { tabIndex: -1 });
    this.root.classList.add("mathjax_ignore", "tex2jax_ignore"); // or a `$` in a name could start a formula
    captureKeys(this.root);
    this.root.addEventListener("keydown", ({ key }) => key === "Escape" && this.#closeCard());
    this.#sizeObserver.observe(this.root);
    this.#themeObserver.observe(document.body, { attributeFilter: ["data-jp-theme-light", "data-vscode-theme-kind"] });
    systemTheme.addEventListener("change", this.#followTheme);
    host.append(this.root);
  }

  dispose() {
    this.#themeObserver.disconnect();
    this.#sizeObserver.disconnect();
    systemTheme.removeEventListener("change", this.#followTheme);
    this.#setPaneCount(0);
  }

  setHeight(pixels) {
    this.root.style.setProperty("--nbv-height", `${pixels}px`);
    this.stage.style.height = ""; // as the handle left it
  }

  showError(message) {
    this.error.textContent = message;
  }

  wait() {
    this.#timer ??= setTimeout(() => {
      this.#isLate = true;
      this.#showStatus();
    }, SLOW_ANSWER_MS);
    this.#showStatus();
  }

  stopWaiting() {
    clearTimeout(this.#timer);
    this.#timer = undefined;
    this.#isLate = false;
    this.#showStatus();
  }

  showProgress(text) {
    this.#progress = text;
    this.#showStatus();
    if (!text) this.#showOverlay(); // puts the picker back, if its overlay has failed
  }

  show(screen) {
    this.#screen = screen;
    this.root.hidden = !screen;
    if (!screen) return;
    const parts = screen.parts.map((link) => this.#link(link));
    const back = button("link", ["← Back"], () => this.#act({ back: true }), { disabled: !screen.back });
    const marks = screen.panes.length > 1 ? ["removed", "added", "changed"] : [];
    this.#showDiff(screen);
    fill(this.moves, [back, element("span", "parts", parts)]);
    fill(
      this.marks,
      marks.map((mark) => element("span", mark, [mark])),
    );
    this.main.classList.toggle("nbv-compared", screen.panes.length > 1);
    this.#setPaneCount(screen.panes.length);
    screen.panes.forEach((content, index) => this.#showPane(this.#panes[index], content));
    this.#followTheme();
    this.#showOverlay();
    this.showCard(this.#card);
  }

  showTools(tools) {
    this.#tools = tools;
    const { searchable, fields, step, preview, undo, redo } = tools;
    const move = (label, name) =>
      name && button("link", [label], () => this.#act({ history: label.toLowerCase() }), { title: `${label} ${name}` });
    this.search.root.hidden = !searchable;
    this.running.root.hidden = !fields && !step;
    if (!preview) this.running.show(fields, step); // What was typed outlasts a preview.
    fillIfChanged(this.history, [undo, redo], () => [move("Undo", undo), move("Redo", redo)]);
    fillIfChanged(this.preview, preview, () => this.#drawPreview(preview));
    this.#showOverlay();
  }

  // A card may arrive before or after its screen, and shows only with it.
  showCard(card) {
    this.#card = card;
    const shown = card && card.at === this.#screen?.address ? card : null;
    const { boxes, edges, centred, number } = shown ?? {};
    this.card.show(shown);
    this.main.classList.toggle("nbv-left", shown?.pane === 1); // never over the pane that was clicked
    this.#panes.forEach(({ pane }, index) => {
      pane.set({ selected: shown?.pane === index ? { boxes, edges, centred, number } : null });
    });
  }

  #showOverlay() {
    const { overlays = [], picked, overlay } = this.#tools;
    const isPending = this.#progress || this.#timer !== undefined;
    this.overlay.show(overlays, isPending && !overlay ? this.overlay.menu.value : picked, overlay);
    this.#panes[0]?.pane.set({ shades: overlay?.at === this.#screen?.address ? overlay?.shades : null });
  }

  #showStatus() {
    this.root.ariaBusy = String(Boolean(this.#progress) || this.#timer !== undefined);
    const kind = this.#isLate ? "late" : this.#progress && "working";
    const cancel = () => button("link", ["Cancel"], () => this.#act({ cancel: true }));
    fillIfChanged(this.status, kind, () => [element("span", "doing"), kind === "working" && cancel()]);
    if (kind) this.status.firstChild.textContent = this.#isLate ? "Waiting for the kernel…" : this.#progress;
  }

  #showSidebar({ pane, boxes }) {
    this.#panes[pane].pane.focus({ properties: boxes[0] });
    this.card.root.hidden = true;
  }

  // The keyboard goes back to the node that the card was of.
  #closeCard() {
    if (this.card.root.contains(document.activeElement)) this.#panes[this.#card.pane].pane.focus();
    this.#select(0, null);
  }

  #createSearch() {
    const properties = { type: "search", placeholder: "Find a module, node, weight, value…", ariaLabel: "Search" };
    const pick = (match, text) => text.trim() && this.#act({ reveal: text, position: match?.position });
    return new Completion(element("input", "input", [], properties), (search) => this.#act({ search }), pick);
  }

  #drawPreview({ code, verdict, tone, notes }) {
    const apply = button("primary", ["Apply"], () => this.#act({ apply: true }));
    const discard = button("link", ["Discard"], () => this.#act({ discard: true }));
    const heading = element("span", "doing", [element("b", "what", ["Preview."]), " Nothing has changed yet."]);
    return [
      element("div", "line", [heading, apply, discard]),
      element("pre", "code", [code]),
      element("div", tone, [verdict]),
      ...notes.map((note) => element("div", "warning", [note])),
    ];
  }

  #showDiff({ title, entries, instances, remarks }) {
    const scrolled = this.diff.querySelector(".nbv-entries")?.scrollTop ?? 0;
    const list = element(
      "div",
      "entries",
      entries.map((link) => this.#link(link, "entry")),
    );
    const below = element("div", "remarks", [remarks.join("  ·  ")]);
    // Above the list and the remarks, whose heights vary, so that Next stays under the mouse.
    const steps = instances.map((link) => (link.current ? element("span", "place", [link.label]) : this.#link(link)));
    const top = element("div", "summary", [element("div", "title", [title]), element("span", "instances", steps)]);
    fill(this.diff, title ? [top, list, below] : []);
    list.scrollTop = scrolled;
    this.#revealEntry();
  }

  #revealEntry() {
    const entry = this.diff.querySelector('.nbv-entry[aria-current="true"]');
    if (entry) scrollWithin(entry.parentNode, entry);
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
    const crumbs = element(
      "nav",
      "trail",
      trail.map((link) => this.#link(link, "crumb")),
    );
    fill(heading, [
      element("b", "side", [label]),
      crumbs,
      element("span", "hint", [HINT]),
      element("span", "size", [size]),
    ]);
    pane.frame.title = `${label || "Graph"}, drawn by Netron`;
    pane.set({ drawing });
  }

  // The frame shows an untrusted file, so its messages are only ever used as text.
  #handle(index, { type, box, edge, address, message }) {
    if (type === "click") this.#select(index, box === null ? null : String(box));
    if (type === "edge") this.#act({ edge: String(edge), pane: index, at: this.#screen.address });
    if (type === "open") this.#act({ go: String(address) });
    if (type === "sidebar closed") this.card.root.hidden = !this.card.isOpen;
    if (type === "failed") this.showError(String(message));
  }

  #select(pane, box) {
    if (box !== null || this.#card) this.#act({ select: box, pane, at: this.#screen.address });
  }

  #link({ label, note, current, to }, name = "link") {
    const children = [label, ...(note ? [" ", element("span", "note", [note])] : [])];
    return button(name, children, () => this.#act({ go: to }), { ariaCurrent: String(current), title: label });
  }
}
