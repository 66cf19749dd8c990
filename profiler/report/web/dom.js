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
function warningsOf(texts, shown = 3) {
  const list = { open: address.get("warnings") && "", ontoggle: (event) => address.keep({ warnings: event.target.open ? "open" : null }) };
  const title = el("summary", {}, counted(texts.length - shown, shown ? "more warning" : "warning"));
  const rest = texts.length > shown && el("details", list, title, texts.slice(shown, 200).map(warning));
  return texts.length > 0 && el("div", { class: "warnings" }, texts.slice(0, shown).map(warning), rest);
}

const card = (title, ...children) => el("section", { class: "card" }, el("h2", {}, title), children);
const emptyState = (title, help) => el("section", { class: "card empty" }, el("h2", {}, title), note(help));
const figure = (value, label) => el("div", { class: "figure" }, el("b", {}, value), el("span", {}, label));
const link = (text, onclick) => el("button", { class: "link", onclick }, text);
const button = (text, label, onclick) => el("button", { "aria-label": label, onclick }, text);
const linkOn = (text, onclick) => el("div", {}, link(`${text} →`, onclick));
const controls = (...children) => el("div", { class: "controls" }, children);
const checkbox = (label, isOn, onChange) =>
  el("input", { type: "checkbox", "aria-label": label, checked: isOn && "", onchange: (event) => onChange(event.target.checked) });

/** `options` are [value, text] pairs. */
function picker(label, options, value, onPick) {
  const select = el(
    "select",
    { "aria-label": label, onchange: () => onPick(options[select.selectedIndex][0]) },
    options.map(([key, text]) => el("option", { value: key, selected: key === value && "" }, text)),
  );
  return el("label", {}, label, select);
}

/** A canvas's pen, ready for drawing in CSS pixels, and the theme's colours by name. */
function penFor(canvas) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((size) => Math.round(size * devicePixelRatio));
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const [pen, style] = [canvas.getContext("2d"), getComputedStyle(canvas)];
  pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  const names = ["ink", "soft", "line", "card", "hover", "path", "alert", "heat"];
  return [pen, Object.fromEntries(names.map((name) => [name, style.getPropertyValue(`--${name}`)]))];
}

/** Calls `draw` when the canvas gets its size, and whenever that or the theme changes. */
function keepDrawn(canvas, draw) {
  new ResizeObserver(() => canvas.isConnected && draw()).observe(canvas);
  canvas.addEventListener("theme", draw);
}

/** The user's choice is in the address. Without one, the theme is that of the browser or of TensorBoard. */
function showTheme(isDarkAround) {
  document.documentElement.dataset.theme = (address.get("theme") ?? (isDarkAround ? "dark" : "light")) === "dark" ? "dark" : "light";
  for (const canvas of document.querySelectorAll("canvas")) canvas.dispatchEvent(new Event("theme"));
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
