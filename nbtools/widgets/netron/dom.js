// Helpers that build elements. Children are elements or plain text, so no name from a model is ever read as markup.

export function element(tag, name, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), { className: `nbv-${name}` }, properties);
  node.append(...children.filter(Boolean));
  return node;
}

export function button(name, children, onclick, properties = {}) {
  return element("button", name, children, { type: "button", onclick, ...properties });
}

export function labelled(label, control, name = "field") {
  return element("label", name, [element("span", "note", [label]), control]);
}

export function svg(tag, attributes = {}, children = []) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Removing the focused control would hand the keyboard back to the notebook, so its successor or the viewer takes it.
export function fill(parent, children) {
  const focused = parent.contains(document.activeElement) ? document.activeElement : null;
  if (focused) parent.closest(".nbv-viewer").focus({ preventScroll: true });
  parent.replaceChildren(...children.filter(Boolean));
  const key = (control) => control.ariaLabel ?? control.textContent;
  const successor = focused && [...parent.querySelectorAll(focused.tagName)].find((one) => key(one) === key(focused));
  successor?.focus({ preventScroll: true });
}

// Redraws `parent` only if `content` has changed, which keeps scroll positions, open menus and half-made clicks.
export function fillIfChanged(parent, content, draw) {
  const text = JSON.stringify(content ?? null);
  if (parent.drawnFrom === text) return;
  parent.drawnFrom = text;
  fill(parent, content ? draw(content) : []);
}
