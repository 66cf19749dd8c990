// Stacked bars and line charts.

const PHASES = [
  ["data", "Data"],
  ["forward", "Forward"],
  ["backward", "Backward"],
  ["optimizer", "Optimizer"],
  ["communication", "Communication"],
  ["waiting", "Waiting for other ranks"],
  ["other", "Other"],
];

const legend = (entries) =>
  el("div", { class: "legend" }, entries.map(([colour, text]) => el("span", {}, el("i", { class: colour }), text)));

/** The [colour, label, time] parts of a step, or of a rank's mean step. */
function phaseParts({ breakdown, wait_us: wait }) {
  const waiting = Math.min(wait ?? 0, breakdown.communication_us);
  const times = { ...breakdown, waiting_us: waiting, communication_us: breakdown.communication_us - waiting };
  return PHASES.map(([key, label]) => [key, label, times[`${key}_us`]]);
}

const partsTotal = (row) => sum(row.parts.map((part) => part[2]));
const usedParts = (rows) => rows[0].parts.filter((_, index) => rows.some((row) => row.parts[index][2] > 0));
const partsText = (row) =>
  [row.label, ...row.parts.filter((part) => part[2] > 0).map(([, label, time]) => `${label}: ${duration(time)}`)].join("\n");

/** Rows are {label, parts, blamed, onPick}. Many rows become columns, so that they still fit on one screen. */
function stackedChart(rows) {
  const longest = largest(rows.map(partsTotal)) || 1;
  return [legend(usedParts(rows)), rows.length > 24 ? stackedColumns(rows, longest) : stackedBars(rows, longest)];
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

/** Series are {label, colour, points}, marks {x, y, text} and bands {from, to, text}. */
function lineChart({ label, series, marks = [], bands = [], xFormat, yFormat, stepped = false }) {
  const [width, height, left, right, top, bottom] = [1200, 260, 72, 30, 12, 26];
  const points = [...series.flatMap((line) => line.points), ...marks.map((mark) => [mark.x, mark.y])];
  const xLow = points.reduce((least, point) => Math.min(least, point[0]), Infinity);
  const xHigh = Math.max(largest(points.map((point) => point[0])), xLow + 1);
  const yHigh = largest(points.map((point) => point[1])) * 1.08 || 1;
  const x = (value) => left + ((Math.min(Math.max(value, xLow), xHigh) - xLow) / (xHigh - xLow)) * (width - left - right);
  const y = (value) => height - bottom - (Math.max(value, 0) / yHigh) * (height - top - bottom);
  const path = (line) => line.points.map(([a, b], index) => (index && stepped ? `H${x(a)}V${y(b)}` : `${index ? "L" : "M"}${x(a)},${y(b)}`)).join("");

  function describeNearest(event) {
    const box = event.currentTarget.getBoundingClientRect();
    const at = ((event.clientX - box.left) / box.width) * width;
    const nearest = (list) => list.reduce((best, point) => (Math.abs(x(point[0]) - at) < Math.abs(x(best[0]) - at) ? point : best));
    const lines = series.map((line) => `${line.label}: ${yFormat(nearest(line.points)[1])}`);
    const near = [...marks.filter((mark) => Math.abs(x(mark.x) - at) < 7), ...bands.filter((band) => x(band.from) - 3 <= at && at <= x(band.to) + 3)];
    showTooltip(event, [xFormat(nearest(series[0].points)[0]), ...lines, ...near.slice(0, 3).map((item) => item.text)].join("\n"));
  }

  return svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label, onpointermove: describeNearest, onpointerleave: hideTooltip },
    bands.map((band) =>
      svg("rect", { x: x(band.from), y: top, width: Math.max(x(band.to) - x(band.from), 3), height: height - top - bottom, fill: "var(--optimizer)", opacity: 0.3 }),
    ),
    ticks(0, yHigh, 5).map((tick) => [
      svg("line", { class: "grid", x1: left, x2: width - right, y1: y(tick), y2: y(tick) }),
      svg("text", { x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, tick ? yFormat(tick) : "0"),
    ]),
    ticks(xLow, xHigh, Math.min(8, xHigh - xLow)).map((tick) => svg("text", { x: x(tick), y: height - 6, "text-anchor": "middle" }, xFormat(tick))),
    series.map((line) => svg("path", { d: path(line), fill: "none", stroke: `var(--${line.colour})`, "stroke-width": 1.6 })).reverse(),
    marks.map((mark) => svg("circle", { cx: x(mark.x), cy: y(mark.y), r: 4.5, fill: "var(--waiting)", stroke: "var(--card)" })),
  );
}
