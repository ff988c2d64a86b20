// DOM helpers. Children that are strings become text nodes, and are never parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

export const button = (label, onclick, properties = {}) =>
  element("button", { type: "button", onclick, ...properties }, label);

export function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** `icon` names a symbol in index.html. */
export function iconButton(icon, label, onclick, properties = {}) {
  const picture = svg("svg", { "aria-hidden": true }, svg("use", { href: `#icon-${icon}` }));
  return button(picture, onclick, { className: "icon", ariaLabel: label, title: label, ...properties });
}

/** Skips unchanged text, which preserves the selection and stops a screen reader from repeating it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function copyButton(text) {
  const copy = button("Copy", async () => {
    try {
      await navigator.clipboard.writeText(text(copy));
    } catch {
      copyBySelecting(text(copy)); // the Clipboard API needs HTTPS or localhost
      copy.focus();
    }
    copy.textContent = "Copied";
    setTimeout(() => (copy.textContent = "Copy"), 1500);
  }, { className: "small" });
  return copy;
}

function copyBySelecting(value) {
  const field = document.body.appendChild(element("textarea", { value, className: "unseen" }));
  field.select();
  document.execCommand("copy");
  field.remove();
}

/** A click on a button often puts another under the pointer, which a double click must not press. */
export function ignoreSecondClicks() {
  let guarded = false;
  const filter = (event) => {
    if (event.detail === 1) guarded = Boolean(event.target.closest("button:not(.versions button)"));
    if (event.detail < 2 || !guarded) return;
    event.preventDefault();
    event.stopPropagation();
  };
  for (const type of ["mousedown", "click"]) addEventListener(type, filter, { capture: true });
}
