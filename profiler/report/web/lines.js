// The costliest lines of a capture or a run, each split by what it spends its time on.

// Each is a field of a line, its colour and its name.
const KINDS_OF_TIME = [
  ["python", "optimizer", "Python"],
  ["operators", "forward", "Operators"],
  ["waiting", "waiting", "Waiting"],
  ["kernel", "violet", "OS kernel"],
];
const SHOWN_LINES = 5;
// A kind of time with a smaller share would be written as 0%.
const MIN_NAMED_SHARE = 0.005;

/** The [colour, text, share] of each kind of time in a line, largest first. */
function kindsOf(line) {
  const kinds = KINDS_OF_TIME.filter(([field]) => line[field] > 0).map(([field, colour, name]) => {
    const what = field === "waiting" && line.waits_for ? `${name} for ${line.waits_for}` : name;
    return [colour, `${what} ${percent(line[field])}`, line[field]];
  });
  return kinds.toSorted((a, b) => b[2] - a[2]);
}

function lineItem(line, largestShare) {
  const kinds = kindsOf(line);
  const text = kinds.filter(([, , share], index) => index === 0 || share >= MIN_NAMED_SHARE).map((kind) => kind[1]).join(" · ");
  const pieces = kinds.map(([colour, label, share]) => el("span", { class: colour, style: { flex: `${share / line.share} 0 0` }, ...hint(label) }));
  // A trace without samples may know a line's share, and not how it splits.
  const unsplit = el("span", { class: "other", style: { flex: "1 0 0" } });
  const holder = line.held_up_by;
  return el(
    "li",
    {},
    el("b", {}, percent(line.share)),
    el("div", {}, el("code", {}, line.where)),
    el("div", { class: "stack", role: "img", "aria-label": text || percent(line.share), style: { width: `${(line.share / largestShare) * 100}%` } }, pieces.length ? pieces : unsplit),
    text && note(text),
    holder && el("p", { class: "note" }, `It is held up by ${holder.name}`, holder.where && [", at ", el("code", {}, holder.where)], "."),
    line.parts.length > 0 && el("ul", { class: "parts" }, line.parts.map((part) => el("li", {}, `${percent(part.share)} ${part.name}`))),
  );
}

/** The functions that `caller` calls, each with those that it calls in turn. Those always come later in the list. */
function functionList(functions, caller) {
  const items = functions.map((called, index) =>
    called.called_by === caller && el("li", {}, `${percent(called.share)} ${called.name}`, functionList(functions.slice(index + 1), called.name)),
  );
  return items.some(Boolean) && el("ul", { class: "functions" }, items);
}

function linesCard(title, { lines, functions, samples, lines_margin: margin }) {
  if (!lines.length) return false;
  const largestShare = largest(lines.map((line) => line.share)) || 1;
  const list = (some) => el("ol", { class: "costliest" }, some.map((line) => lineItem(line, largestShare)));
  const rest = lines.slice(SHOWN_LINES);
  const fold = { class: "more-lines", open: address.get("lines") && "", ontoggle: (event) => address.keep({ lines: event.target.open ? "open" : null }) };
  const kinds = KINDS_OF_TIME.filter(([field]) => lines.some((line) => line[field] > 0));
  return el(
    "section",
    { class: "card", id: "lines" },
    el("h2", {}, title),
    margin
      ? el("p", { class: "note few-samples" }, `These rest on only ${counted(samples, "sample")}, so a share may be off by ${Math.round(margin * 100)} points.`)
      : samples > 0 && note(`From ${counted(samples, "sample")}.`),
    legend(kinds.map(([, colour, name]) => [colour, name])),
    list(lines.slice(0, SHOWN_LINES)),
    rest.length > 0 && el("details", fold, el("summary", {}, counted(rest.length, "more line")), list(rest)),
    functions.length > 1 && [el("h3", {}, "By function"), functionList(functions, null)],
  );
}

/** Findings and lines stand side by side, so that neither pushes the other off the first screen. */
const besideLines = (findings, lines) => (findings && lines ? el("div", { class: "beside-lines" }, findings, lines) : [findings, lines]);
