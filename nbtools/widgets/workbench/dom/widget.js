// Mirrors the trees that Python draws, and sends back each click together with the contents of the fields.
import { reconnectWidget, watchKernel } from "../../kernel.js";
import { captureKeys } from "../../keys.js";
import { scrollWithin } from "../../scrolling.js";
import { listenForPromptKeys } from "./prompts.js";
import { listenForUploads } from "./uploads.js";

const REGIONS = ["_head", "_body", "_foot"];
const MAX_COMPLETIONS = 50;
const TYPING_PAUSE_MS = 200;
const SLOW_ANSWER_MS = 700;
const STATUS_LINES = {
  waiting: "Waiting for the kernel, which is busy. The click will take effect when it is free.",
  offline: "Waiting for the connection to the kernel.",
  gone: "The kernel has gone. The Python below repeats what was clicked.",
};
const sentTexts = new WeakMap(); // what each field has sent to Python, and may yet get back
const drawn = new WeakMap(); // the tree that each element was last drawn from

// Elements are reused where possible, so that focus, scrolling, open <details> and Netron's frames survive a redraw.
function mirror(parent, trees) {
  trees.forEach((tree, index) => {
    let node = parent.childNodes[index];
    if (!node || !isSameKind(node, tree)) {
      const created = typeof tree === "string" ? new Text() : document.createElement(tree.tag);
      node ? node.replaceWith(created) : parent.append(created);
      node = created;
    }
    if (typeof tree !== "string") update(node, tree);
    else if (node.data !== tree) node.data = tree;
  });
  while (parent.childNodes.length > trees.length) parent.lastChild.remove();
}

function isSameKind(node, tree) {
  if (typeof tree === "string") return node instanceof Text;
  const old = drawn.get(node);
  return old?.tag === tree.tag && ["class", "name"].every((name) => old.attributes[name] === tree.attributes[name]);
}

function update(node, tree) {
  const old = drawn.get(node) ?? { attributes: {}, html: null };
  drawn.set(node, tree);
  for (const name in old.attributes) if (!(name in tree.attributes)) node.removeAttribute(name);
  for (const [name, value] of Object.entries(tree.attributes)) {
    if (old.attributes[name] !== value) node.setAttribute(name, value);
  }
  if (tree.html !== null) {
    if (tree.html !== old.html) node.innerHTML = tree.html; // escaped by nbtools.render
  } else if (!node.matches(".nbw-panes")) {
    mirror(node, tree.children);
  }
  const { name, value } = tree.attributes;
  // A slow kernel repeats a text that has been typed over since.
  const isEcho = sentTexts.get(node)?.has(value);
  if (value === node.value) sentTexts.delete(node);
  const isReplaced = tree.attributes["data-revision"] !== old.attributes["data-revision"];
  if (name && (isReplaced || (value !== old.attributes.value && !isEcho && node !== document.activeElement))) node.value = value;
}

// Python cannot draw what its own absence or silence means, so its tree is changed here. `link` is a key of STATUS_LINES.
function showLink(tree, link) {
  if (typeof tree === "string") return tree;
  const attributes = { ...tree.attributes };
  const isLost = link !== "waiting";
  if (attributes.class === "nbw-bar nbw-status") {
    const line = { tag: "span", attributes: { class: "nbw-doing" }, children: [STATUS_LINES[link]], html: null };
    return { ...tree, attributes: { ...attributes, "aria-busy": String(!isLost) }, children: [line] };
  }
  if (isLost && "aria-disabled" in attributes) attributes["aria-disabled"] = "true";
  if (isLost && ["input", "select", "textarea"].includes(tree.tag)) attributes.disabled = "";
  if (isLost && attributes.class === "nbw-spinner") delete attributes.class;
  return { ...tree, attributes, children: tree.children.map((child) => showLink(child, link)) };
}

function listen(root, model, onWait) {
  let typing, waiting;
  const send = (click) => {
    clearTimeout(typing);
    const fields = [...root.querySelectorAll(".nbw-input")];
    for (const field of fields) sentTexts.set(field, (sentTexts.get(field) ?? new Set()).add(field.value));
    if (click) waiting ??= setTimeout(onWait, SLOW_ANSWER_MS, true);
    model.send({ fields: Object.fromEntries(fields.map((field) => [field.name, field.value])), click });
  };
  model.on("msg:custom", ({ clicked }) => {
    if (!clicked) return;
    waiting = clearTimeout(waiting);
    onWait(false);
  });
  // A result turns old while its field is typed in, and not only once the field is left.
  root.addEventListener("input", ({ target }) => {
    if (!target.matches(".nbw-input")) return;
    clearTimeout(typing);
    typing = setTimeout(send, TYPING_PAUSE_MS);
  });
  root.addEventListener("change", ({ target }) => target.matches(".nbw-input") && send());
  root.addEventListener("click", ({ target }) => {
    const button = target.closest("button[data-key]");
    if (button?.ariaDisabled === "false") send(button.dataset.key);
    if (target.matches(".nbw-copy")) copy(root.querySelector(".nbw-code"), target);
  });
  captureKeys(root);
  root.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && event.target.dataset.enter) send(event.target.dataset.enter);
  });
}

// One <datalist> serves the field that is being typed in. A model has thousands of names, so it holds only the first
// matches, and in a list of names each option repeats the entries before the last comma.
function offerNames(root, list) {
  const refresh = ({ target }) => {
    if (!target.dataset?.names) return;
    const start = target.dataset.several === "true" ? target.value.match(/^(.*,\s*)?/)[0] : "";
    const typed = target.value.slice(start.length).toLowerCase();
    const matches = JSON.parse(target.dataset.names).filter((name) => name.toLowerCase().includes(typed));
    list.replaceChildren(...matches.slice(0, MAX_COMPLETIONS).map((name) => new Option("", start + name)));
    target.setAttribute("list", list.id);
  };
  root.addEventListener("focusin", refresh);
  root.addEventListener("input", refresh);
}

// Returns a function that scrolls each list to its picked item, if that is new. A change of width does so in any case.
function keepPicksInSight(root) {
  let [picks, width] = [[], 0];
  const reveal = () => {
    const current = [...root.querySelectorAll('.nbw-list [aria-current="true"]')];
    for (const item of current) if (!picks.includes(item)) scrollWithin(item.closest(".nbw-list"), item);
    picks = current;
  };
  new ResizeObserver(() => {
    if (width === root.clientWidth) return;
    [picks, width] = [[], root.clientWidth];
    reveal();
  }).observe(root);
  return reveal;
}

// Without HTTPS there is no clipboard API, so the code is also selected for the user to copy.
async function copy(code, button) {
  getSelection().selectAllChildren(code);
  const isCopied = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false);
  button.textContent = isCopied ? "Copied" : "Press Ctrl+C";
}

async function render({ model, el, host, signal }) {
  const root = Object.assign(document.createElement("div"), { className: "nbw-root", tabIndex: -1 });
  root.classList.add("mathjax_ignore", "tex2jax_ignore"); // or a `$` in a prompt could start a formula
  const panes = document.createElement("div");
  const revealPicks = keepPicksInSight(root);
  panes.dataset.embedded = "true";
  let [kernel, isWaiting] = ["alive", false];
  const draw = () => {
    const link = kernel !== "alive" ? kernel : isWaiting && "waiting";
    const hadFocus = root.contains(document.activeElement);
    const script = root.querySelector(".nbw-code")?.textContent;
    mirror(root, REGIONS.map((region) => (link ? showLink(model.get(region), link) : model.get(region))));
    const [slot, code] = [".nbw-panes", ".nbw-code"].map((selector) => root.querySelector(selector));
    if (slot && panes.parentNode !== slot) slot.append(panes);
    if (code.textContent !== script) code.scrollTop = code.scrollHeight;
    revealPicks();
    if (hadFocus && !root.contains(document.activeElement)) root.focus({ preventScroll: true });
  };
  const names = Object.assign(document.createElement("datalist"), { id: `nbw-names-${Math.random()}` });
  el.append(root, names);
  offerNames(root, names);
  listenForUploads(root, model);
  listenForPromptKeys(root);
  listen(root, model, (isLate) => {
    if (isLate === isWaiting) return;
    isWaiting = isLate;
    draw();
  });
  watchKernel(model, el, signal, (state) => {
    kernel = state;
    draw();
  });
  for (const region of REGIONS) model.on(`change:${region}`, draw);
  draw();
  if (model.get("panes")) await (await host.getWidget(model.get("panes"))).render({ el: panes, signal });
}

export default { initialize: reconnectWidget, render };
