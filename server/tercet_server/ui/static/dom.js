// DOM helpers. Strings always become text nodes, and are never parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

export const button = (label, onclick, properties = {}) =>
  element("button", { type: "button", onclick, ...properties }, label);

/** Skips unchanged text, which preserves the selection and stops a screen reader from repeating it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function copyButton(text) {
  const copy = button("Copy", async () => {
    try {
      await navigator.clipboard.writeText(text());
    } catch {
      copyBySelecting(text()); // the Clipboard API needs HTTPS or localhost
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
