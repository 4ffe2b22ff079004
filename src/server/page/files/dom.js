// Making elements. A string is only ever a text node or an attribute's value.

export const byId = (id) => document.getElementById(id);

// In `attributes`, a function is a listener, and true and false set and leave out an attribute.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

function maker(namespace) {
  return (tag, attributes = {}, ...children) =>
    fill(document.createElementNS(namespace, tag), attributes, children);
}

export const html = maker("http://www.w3.org/1999/xhtml");
export const svg = maker("http://www.w3.org/2000/svg");
export const mathml = maker("http://www.w3.org/1998/Math/MathML");

export const icon = (name) =>
  svg("svg", { class: "icon", "aria-hidden": "true" }, svg("use", { href: `#icon-${name}` }));

export function iconButton(name, label, click) {
  return html(
    "button",
    { type: "button", class: "quiet", title: label, "aria-label": label, click },
    icon(name),
  );
}

// Leaves an equal text alone, and with it the reader's selection.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// Like replaceChildren, but a child that stays is not moved, and so keeps its focus and selection.
export function setChildren(parent, children) {
  const kept = new Set(children);
  for (const child of [...parent.childNodes]) if (!kept.has(child)) child.remove();
  let next = parent.firstChild;
  for (const child of children) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

// navigator.clipboard does not exist on plain HTTP from another host, which is how a phone sees this page.
async function copy(text) {
  if (window.isSecureContext) return navigator.clipboard.writeText(text);
  const supply = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", supply);
  const isDone = document.execCommand("copy");
  document.removeEventListener("copy", supply);
  if (!isDone) throw new Error("the browser refused to copy");
}

export function copyButton(label, getText) {
  const button = iconButton("copy", label, async () => {
    const outcome = await copy(getText()).then(
      () => "check",
      () => "close",
    );
    button.replaceChildren(icon(outcome));
    setTimeout(() => button.replaceChildren(icon("copy")), 1500);
  });
  return button;
}

export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  html("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
