// Mirrors the trees that Python draws, and sends back each click together with the contents of the fields.
import { captureKeys } from "../../keys.js";
import { scrollWithin } from "../../scrolling.js";
import { listenForPromptKeys } from "./prompts.js";
import { listenForUploads } from "./uploads.js";

const REGIONS = ["_head", "_body", "_foot"];
const MAX_COMPLETIONS = 50;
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
  const isReplaced = tree.attributes["data-revision"] !== old.attributes["data-revision"];
  if (name && (isReplaced || (value !== old.attributes.value && node !== document.activeElement))) node.value = value;
}

function listen(root, model) {
  const send = (click) => {
    const fields = [...root.querySelectorAll(".nbw-input")].map((field) => [field.name, field.value]);
    model.send({ fields: Object.fromEntries(fields), click });
  };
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
  const draw = () => {
    const hadFocus = root.contains(document.activeElement);
    const script = root.querySelector(".nbw-code")?.textContent;
    mirror(root, REGIONS.map((region) => model.get(region)));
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
  listen(root, model);
  for (const region of REGIONS) model.on(`change:${region}`, draw);
  draw();
  if (model.get("panes")) await (await host.getWidget(model.get("panes"))).render({ el: panes, signal });
}

export default { render };
