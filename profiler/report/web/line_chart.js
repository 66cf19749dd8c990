// A line chart that zooms. Its stretch is kept in the address, under `zoomKey`.

const CHART = { width: 1200, height: 250, left: 72, right: 30, top: 18, bottom: 26 };
const OUTLIER_FACTOR = 3;
const FAR_LIMIT_FACTOR = 8;

/** The top of the scale. With `usual` values, those far above them are left off it, so that they flatten nothing. */
function scaleTop(values, usual) {
  const limit = usual?.length ? OUTLIER_FACTOR * usual.toSorted((a, b) => a - b)[Math.floor((usual.length - 1) * 0.9)] : Infinity;
  return largest(values.filter((value) => value <= limit)) * 1.12 || 1;
}

/** Each point gets the height of the stack up to it, and keeps its own value last. */
const stacked = (areas) =>
  areas.map((area, index) => ({ ...area, points: area.points.map(([x, own], at) => [x, sum(areas.slice(0, index + 1).map((one) => one.points[at][1])), own]) }));

/** Series are {label, colour, points}, marks {x, y, text} and bands {from, to, text, onPick}. `areas` are stacked series. */
function lineChart(app, { label, areas = [], series = stacked(areas), limit = Infinity, marks = [], bands = [], xFormat, yFormat, zoomKey, stepped = false, hasOutliers = false }) {
  const { height, left, right, top, bottom } = CHART;
  const width = Math.min(CHART.width, Math.max(innerWidth, 400));
  const points = [...series.flatMap((line) => line.points), ...marks.map((mark) => [mark.x, mark.y])];
  const first = points.reduce((least, point) => Math.min(least, point[0]), Infinity);
  const last = Math.max(largest(points.map((point) => point[0])), first + 1);
  const kept = address.numbers(zoomKey);
  const [from, to] = kept && kept[0] < kept[1] && kept[0] < last && kept[1] > first ? kept : [first, last];
  const shown = (list) => list.filter((point) => from <= point[0] && point[0] <= to).map((point) => point[1]);
  const heights = shown(points).length ? shown(points) : points.map((point) => point[1]);
  // A limit far above the values would flatten them.
  const showsLimit = limit < FAR_LIMIT_FACTOR * largest(heights);
  const yHigh = scaleTop(showsLimit ? [...heights, limit] : heights, hasOutliers && shown(series[0].points));
  const x = (value) => left + ((value - from) / (to - from)) * (width - left - right);
  const y = (value) => height - bottom - (Math.min(Math.max(value, 0), yHigh) / yHigh) * (height - top - bottom);
  const path = (line) => line.points.map(([a, b], index) => (index && stepped ? `H${x(a)}V${y(b)}` : `${index ? "L" : "M"}${x(a)},${y(b)}`)).join("");
  const brush = svg("rect", { class: "brush", y: top, height: height - top - bottom, width: 0 });
  let grip = null;

  function pointerAt(event) {
    const box = event.currentTarget.getBoundingClientRect();
    return Math.min(Math.max(((event.clientX - box.left) / box.width) * width, left), width - right);
  }

  function zoomTo(low, high) {
    const span = Math.min(Math.max(high - low, 4), last - first);
    const start = Math.min(Math.max(low, first), last - span);
    app.go({ [zoomKey]: span < last - first ? [Math.floor(start), Math.ceil(start + span)] : null });
  }

  const bandsAt = (at) => bands.filter((band) => x(band.from) - 3 <= at && at <= x(band.to) + 3);

  function onpointermove(event) {
    const at = pointerAt(event);
    if (grip !== null) return fill(brush, { x: Math.min(grip, at), width: Math.abs(at - grip) }, []);
    const nearest = (list) => list.reduce((best, point) => (Math.abs(x(point[0]) - at) < Math.abs(x(best[0]) - at) ? point : best));
    const lines = series.map((line) => `${line.label}: ${yFormat(nearest(line.points).at(-1))}`);
    const near = [...bandsAt(at), ...marks.filter((mark) => Math.abs(x(mark.x) - at) < 7)];
    showTooltip(event, [xFormat(nearest(series[0].points)[0]), ...lines, ...near.slice(0, 3).map((item) => item.text)].join("\n"));
  }

  function onpointerup(event) {
    if (grip === null) return;
    const ends = [grip, pointerAt(event)].sort((a, b) => a - b);
    grip = null;
    if (ends[1] - ends[0] > 5) zoomTo(...ends.map((at) => from + ((at - left) / (width - left - right)) * (to - from)));
    else bandsAt(ends[0])[0]?.onPick?.();
  }

  const onpointerdown = (event) => ((grip = pointerAt(event)), event.currentTarget.setPointerCapture(event.pointerId));
  const plot = { x: left, y: 0, width: width - left - right, height };
  const chart = svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, class: "chart", role: "img", "aria-label": label, onpointermove, onpointerdown, onpointerup, onpointerleave: hideTooltip },
    ticks(0, yHigh, 5).map((tick) => [
      svg("line", { class: "grid", x1: left, x2: width - right, y1: y(tick), y2: y(tick) }),
      svg("text", { x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, tick ? yFormat(tick) : "0"),
    ]),
    ticks(from, to, Math.min(width / 150, to - from)).map((tick) => svg("text", { x: x(tick), y: height - 6, "text-anchor": "middle" }, xFormat(tick))),
    // An inner svg cuts off what lies outside the stretch.
    svg(
      "svg",
      { ...plot, viewBox: Object.values(plot).join(" ") },
      bands.map((band) => svg("rect", { class: "band", x: x(band.from), y: top, width: Math.max(x(band.to) - x(band.from), 3), height: height - top - bottom })),
      series.map((line) => svg("path", areas.length ? { class: "area", d: `${path(line)}V${y(0)}H${x(line.points[0][0])}z`, fill: `var(--${line.colour})` } : { d: path(line), fill: "none", stroke: `var(--${line.colour})`, "stroke-width": 1.6 })).reverse(),
      showsLimit && [svg("line", { class: "limit", x1: left, x2: width - right, y1: y(limit), y2: y(limit) }), svg("text", { x: left + 6, y: y(limit) - 5 }, `Limit: ${yFormat(limit)}`)],
      [...marks, ...series.flatMap((line) => line.points.filter((point) => point[1] > yHigh).map(([at, value]) => ({ x: at, y: value })))].map((mark) =>
        mark.y > yHigh
          ? svg("path", { class: "mark", d: `M${x(mark.x) - 6},${top}h12l-6,-11z` })
          : svg("circle", { class: "mark", cx: x(mark.x), cy: y(mark.y), r: 4.5 }),
      ),
    ),
    brush,
  );
  const [span, tallest] = [to - from, largest(shown(points))];
  return [
    areas.length > 0 && legend(areas.map((area) => [area.colour, area.label])),
    chart,
    controls(
      button("+", `Zoom in on ${label}`, () => zoomTo(from + span / 4, to - span / 4)),
      button("−", `Zoom out of ${label}`, () => zoomTo(from - span / 2, to + span / 2)),
      button("←", `Earlier in ${label}`, () => zoomTo(from - span / 2, to - span / 2)),
      button("→", `Later in ${label}`, () => zoomTo(from + span / 2, to + span / 2)),
      button("Reset", `Reset ${label}`, () => zoomTo(first, last)),
      note(`Showing ${xFormat(from)} to ${xFormat(to)}. Drag to zoom.${tallest > yHigh ? ` Values of up to ${yFormat(tallest)} are off the scale.` : ""}${limit < Infinity && !showsLimit ? ` The limit of ${yFormat(limit)} is far above.` : ""}`),
    ),
  ];
}
