// The keyboard in a widget: no key reaches the notebook, and the arrow keys move within lists and rows of tabs.

export const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const LISTS = "[role=tablist], .nbw-list, .nbw-depths, .nbv-entries, .nbv-body";

export function captureKeys(root) {
  let picked = null;
  // In JupyterLab a stray `d d` would delete the cell. The attribute is for its listener in the capture phase.
  root.dataset.lmSuppressShortcuts = "true";
  root.addEventListener("keydown", (event) => {
    event.stopPropagation();
    const { key, target, shiftKey, altKey, ctrlKey, metaKey } = event;
    const items = [...(target.closest(LISTS)?.querySelectorAll("button") ?? [])];
    const wasPicked = picked === target;
    picked = key === "Enter" || key === " " ? target : null;
    if (!items.includes(target) || shiftKey || altKey || ctrlKey || metaKey) return;
    // Right after a pick, Tab leads on to what was picked, and not through the rest of the list.
    if (key === "Tab" && wasPicked) items.at(-1).focus({ preventScroll: true });
    const [across, down] = ARROWS[key] ?? [];
    const next = key in ARROWS ? (items.indexOf(target) + across + down) % items.length : { Home: 0, End: -1 }[key];
    if (next === undefined) return;
    event.preventDefault();
    items.at(next).focus();
  });
}
