// Building the page. Text only ever goes in as text nodes, so nothing from a trace can become markup.

function fill(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (key === "style") Object.assign(node.style, value);
    else if (value !== undefined && value !== null && value !== false) node.setAttribute(key, value);
  }
  node.append(...present(children));
  return node;
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);
const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const note = (text) => el("p", { class: "note" }, text);
const warning = (text) => el("p", { class: "warning" }, text);
const card = (title, ...children) => el("section", { class: "card" }, el("h2", {}, title), children);
const emptyState = (title, help) => el("section", { class: "card empty" }, el("h2", {}, title), note(help));
const figure = (value, label) => el("div", { class: "figure" }, el("b", {}, value), el("span", {}, label));
const link = (text, onclick) => el("button", { class: "link", onclick }, text);

/** `options` are [value, text] pairs. */
function picker(label, options, value, onPick) {
  const select = el(
    "select",
    { "aria-label": label, onchange: () => onPick(options[select.selectedIndex][0]) },
    options.map(([key, text]) => el("option", { value: key, selected: key === value && "" }, text)),
  );
  return el("label", {}, label, select);
}

const tooltip = el("div", { id: "tooltip", role: "tooltip", hidden: "" });

function showTooltip(event, text) {
  tooltip.hidden = !text;
  if (!text) return;
  tooltip.textContent = text;
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  tooltip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - width - 8))}px`;
  tooltip.style.top = `${event.clientY + height + 24 > innerHeight ? event.clientY - height - 8 : event.clientY + 16}px`;
}

const hideTooltip = () => showTooltip(null, "");
const hint = (text) => ({ onpointermove: (event) => showTooltip(event, text), onpointerleave: hideTooltip });

function saveFile(name, content) {
  const href = URL.createObjectURL(new Blob([content]));
  el("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}
