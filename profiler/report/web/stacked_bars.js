// Steps and ranks as stacked bars.

const PHASES = [
  ["data", "Data"],
  ["forward", "Forward"],
  ["backward", "Backward"],
  ["optimizer", "Optimizer"],
  ["communication", "Communication less waiting"],
  ["waiting", "Waiting for other ranks"],
  ["other", "Other"],
];

const legend = (entries) =>
  el("div", { class: "legend" }, entries.map(([colour, text]) => el("span", {}, el("i", { class: colour }), text)));

/** The [colour, label, time] parts of a step, or of a rank's mean step. Its `length` lasts until its device work ends. */
function phaseParts({ breakdown, wait_us: wait }, length) {
  const scale = length ? length / (sum(Object.values(breakdown)) || length) : 1;
  const communication = breakdown.communication_us * scale;
  const waiting = Math.min(wait ?? 0, communication);
  return PHASES.map(([key, label]) => [key, label, { waiting, communication: communication - waiting }[key] ?? breakdown[`${key}_us`] * scale]);
}

const meanStepParts = (rank) => phaseParts(rank, rank.own_step_us);

const partsTotal = (row) => sum(row.parts.map((part) => part[2]));
const usedParts = (rows) => rows[0].parts.filter((_, index) => rows.some((row) => row.parts[index][2] > 0));
const partsText = (row) =>
  [row.label, ...row.parts.filter((part) => part[2] > 0).map(([, label, time]) => `${label}: ${duration(time)}`)].join("\n");

/** Rows are {label, parts, blamed, onPick}. Many rows become columns, so that they still fit on one screen. */
function stackedChart(rows) {
  const longest = largest(rows.map(partsTotal)) || 1;
  return [legend(usedParts(rows)), rows.length > 24 ? stackedColumns(rows, longest) : stackedBars(rows, longest)];
}

/** One bar of shares, with a legend. A part is [colour, label, amount]. */
function shareBar(parts, format) {
  const shown = parts.filter((part) => part[2] > 0).map(([colour, label, amount]) => [colour, `${label} ${format(amount)}`, amount]);
  const total = sum(shown.map((part) => part[2]));
  const pieces = shown.map(([colour, text, amount]) => el("span", { class: colour, style: { flex: `${amount / total} 0 0` }, ...hint(text) }));
  return shown.length > 0 && [el("div", { class: "stack", role: "img", "aria-label": shown.map((part) => part[1]).join("; ") }, pieces), legend(shown)];
}

function stackedBars(rows, longest) {
  const bar = (row) => {
    const total = partsTotal(row);
    const pieces = row.parts.filter((part) => part[2] > 0).map(([colour, , time]) =>
      el("span", { class: colour, style: { flex: `${time / total} 0 0` } }, time / longest > 0.05 && percent(time / total)),
    );
    const attributes = { class: "stack", role: "img", "aria-label": partsText(row), style: { width: `${(total / longest) * 100}%` } };
    return [
      el("span", { class: row.blamed && "blamed" }, row.label),
      el("div", { ...attributes, ...hint(partsText(row)) }, pieces),
      el("span", {}, duration(total)),
    ];
  };
  return el("div", { class: "bars" }, rows.map(bar));
}

function stackedColumns(rows, longest) {
  const column = (row) =>
    el(
      "div",
      { class: row.blamed && "blamed", style: { height: `${(partsTotal(row) / longest) * 100}%` }, onclick: () => row.onPick?.(), ...hint(partsText(row)) },
      row.parts.map(([colour, , time]) => time > 0 && el("span", { class: colour, style: { flex: `${time} 0 0` } })),
    );
  const labels = [0, 0.25, 0.5, 0.75, 1].map((at) => el("span", {}, rows[Math.round(at * (rows.length - 1))].label));
  const blamed = rows.filter((row) => row.blamed).slice(0, 8).map((row) => row.label);
  return [
    el("div", { class: "columns", role: "img", "aria-label": `${rows.length} stacked columns` }, rows.map(column)),
    el("div", { class: "axis" }, labels),
    note(`The tallest column is ${duration(longest)}.${blamed.length ? ` ▼ ${blamed.join(", ")}` : ""}`),
  ];
}
