// Operators against the hardware's limit: FLOPs for each byte across, FLOPs a second upwards, both on log scales.

const ROOFLINE = { width: 560, height: 280, left: 96, right: 16, top: 14, bottom: 40 };
const ROOFLINE_ROWS = 5;

function rooflinePlot({ rates, operators }, onPick) {
  const { width, height, left, right, top, bottom } = ROOFLINE;
  const points = operators.filter((one) => one.flops && one.bytes && one.step_us).map((one) => ({ one, x: one.flops / one.bytes, y: (one.flops / one.step_us) * 1e6 }));
  if (!points.length) return null;
  const slope = rates.bytes_per_second ?? Infinity;
  const roofs = Object.entries(rates.flops_per_second).filter(([precision, rate]) => rate && points.some(({ one }) => one.precision === precision));
  const decades = (values) => [Math.floor(Math.log10(Math.min(...values)) - 0.1), Math.log10(Math.max(...values)) + 0.4];
  const across = decades([...points.map((point) => point.x), ...roofs.map(([, rate]) => rate / slope).filter(Boolean)]);
  const up = decades([...points.map((point) => point.y), ...roofs.map(([, rate]) => rate)]);
  const scale = ([low, high], from, to) => (value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from);
  const [x, y] = [scale(across, left, width - right), scale(up, height - bottom, top)];
  const powers = ([low, high]) => Array.from({ length: Math.floor(high) - low + 1 }, (_, at) => 10 ** (low + at));
  const [leftmost, longest] = [Math.max(10 ** across[0], 10 ** up[0] / slope), largest(points.map(({ one }) => one.step_us))];

  const roof = ([precision, rate]) => [
    svg("path", { class: "roof", d: `M${x(leftmost)},${y(Math.min(leftmost * slope, rate))}L${x(Math.max(rate / slope, leftmost))},${y(rate)}H${width - right}` }),
    svg("text", { x: width - right, y: y(rate) - 4, "text-anchor": "end" }, `${precision}: ${flopRate(rate)}`),
  ];
  function dot({ one, ...at }) {
    const text = `${one.name} ${cut(one.shapes, 200)}\n${duration(one.step_us)} a step, ${one.bound}-bound, at ${percent(one.share_of_limit)}`;
    const asLink = { role: "link", tabindex: 0, "aria-label": text, onclick: () => onPick(one), onkeydown: (event) => event.key === "Enter" && onPick(one) };
    return svg("circle", { class: "dot", cx: x(at.x), cy: y(at.y), r: 3 + 7 * Math.sqrt(one.step_us / longest), ...asLink, ...hint(text) });
  }

  return svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, class: "roofline", role: "group", "aria-label": "Roofline" },
    powers(up).map((tick) => [
      svg("line", { class: "grid", x1: left, x2: width - right, y1: y(tick), y2: y(tick) }),
      svg("text", { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, flopRate(tick)),
    ]),
    powers(across).map((tick) => svg("text", { x: x(tick), y: height - bottom + 16, "text-anchor": "middle" }, tick < 1 ? tick.toPrecision(1) : count(tick))),
    svg("text", { x: (left + width) / 2, y: height - 4, "text-anchor": "middle" }, "FLOPs for each byte of memory that is read or written"),
    roofs.map(roof),
    points.map(dot),
  );
}

function rooflineCard(app, roofline) {
  const limit = roofline.rates.source === "best_seen" ? "the best rate seen" : "the limit";
  const onPick = (one) => app.go(longestInTimeline(app.rank.rank, one.name, one.shapes));
  const columns = [["Operator", "name"], [eachStep(app), "step_us", duration], ["Bound by", "bound"], [`Of ${limit}`, "share_of_limit", percent]];
  const plot = rooflinePlot(roofline, onPick);
  return card(
    `How near operators are to ${limit}${onRank(app)}`,
    plot && [plot, note(`The line is ${limit}: memory bandwidth on its slope, arithmetic on its flat part. A dot is an operator, larger if it takes longer. One far below the line uses the hardware poorly.`)],
    dataTable("roofline", roofline.operators.slice(0, ROOFLINE_ROWS), columns, { onPick }),
  );
}
