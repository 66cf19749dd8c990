// Ranks against steps. A large job is wrapped into several strips, so that each rank keeps a cell that can be seen.

const HEAT = { gutter: 64, labels: 30, leastCell: 9, mostCell: 96, leastHeight: 3 };

function heatMap(app, map) {
  const [measure, arrangement] = [["measure", map.measures], ["arrange", map.arrangements]].map(([key, known]) =>
    Object.hasOwn(known, address.get(key)) ? address.get(key) : Object.keys(known)[0],
  );
  const { low, high, values: { [arrangement]: values }, worst: { [arrangement]: worst } } = map.measures[measure];
  const columns = map.arrangements[arrangement];
  const nameOf = (index) => `${arrangement.split(" ")[0]} ${columns[index][0]}`;
  const isBlamed = (index) => columns[index][1].some((rank) => isStraggler(app.capture, rank));
  const canvas = el("canvas", { class: "heat", role: "application", tabindex: 0, "aria-label": `${measure} of ${columns.length} columns in ${counted(map.steps.length, "step")}` });
  const said = el("p", { class: "note", id: "heat-cell", "aria-live": "polite" });
  let [shape, cursor] = [null, null];

  function measureShape() {
    const room = Math.max(canvas.clientWidth - HEAT.gutter, HEAT.leastCell);
    const perStrip = Math.min(columns.length, 2 ** Math.floor(Math.log2(room / HEAT.leastCell)));
    const strips = Math.ceil(columns.length / perStrip);
    const height = Math.max(Math.min(22, Math.floor(300 / strips / map.steps.length)), HEAT.leastHeight);
    return { perStrip, strips, height, width: Math.min(room / perStrip, HEAT.mostCell), strip: HEAT.labels + height * map.steps.length };
  }

  function draw() {
    shape = measureShape();
    const { perStrip, width, height, strip } = shape;
    canvas.style.height = `${shape.strips * strip}px`;
    const [pen, theme] = penFor(canvas);
    const write = (colour, ...text) => ((pen.fillStyle = colour), pen.fillText(...text));
    const labelEvery = 2 ** Math.ceil(Math.log2(Math.max((largest(columns.map(([label]) => label.length)) * 6.5 + 10) / width, 1)));
    pen.clearRect(0, 0, canvas.clientWidth, canvas.clientHeight);
    columns.forEach(([label], index) => {
      const [x, y] = [HEAT.gutter + (index % perStrip) * width, Math.floor(index / perStrip) * strip + HEAT.labels];
      if (index % labelEvery === 0) write(theme.soft, label, x + 1, y - 18);
      if (isBlamed(index)) write(theme.alert, "▼", x + width / 2 - 5, y - 6);
      values[index].forEach((value, row) => {
        if (index % perStrip === 0 && row % Math.ceil(11 / height) === 0) write(theme.soft, `step ${map.steps[row]}`, 0, y + (row + 0.5) * height, HEAT.gutter - 4);
        const [area, heat] = [[x, y + row * height, width - 1, height - (height > 5)], (value - low) / (high - low || 1)];
        [pen.strokeStyle, pen.lineWidth] = [theme.ink, 3];
        if (cursor?.index === index && cursor.row === row) pen.strokeRect(...area);
        if (value === null) return;
        [pen.fillStyle, pen.globalAlpha] = [theme.heat, 0.1 + 0.9 * Math.max(heat, 0)];
        pen.fillRect(...area);
        pen.globalAlpha = 1;
        if (width > 56 && height > 14) write(heat > 0.6 ? theme.card : theme.ink, duration(value), x + 6, y + (row + 0.5) * height);
      });
    });
  }

  function cellAt({ offsetX, offsetY }) {
    const across = Math.floor((offsetX - HEAT.gutter) / shape.width);
    const [index, row] = [Math.floor(offsetY / shape.strip) * shape.perStrip + across, Math.floor(((offsetY % shape.strip) - HEAT.labels) / shape.height)];
    return across >= 0 && across < shape.perStrip && values[index]?.[row] != null ? { index, row } : null;
  }

  function describe({ index, row }) {
    const slowest = arrangement === "Rank" ? "" : `\nIts highest is rank ${worst[index]}`;
    return `${nameOf(index)}, step ${map.steps[row]}\n${measure}: ${values[index][row] === null ? "not known" : duration(values[index][row])}${slowest}`;
  }

  const open = (cell) => cell && app.go(stepInTimeline(app.capture, worst[cell.index], map.steps[cell.row]));
  const within = (value, length) => Math.min(Math.max(value, 0), length - 1);

  function point(index, row) {
    cursor = { index: within(index, columns.length), row: within(row, map.steps.length) };
    said.textContent = describe(cursor);
    draw();
  }

  function onkeydown(event) {
    const [across, down] = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key] ?? [];
    if (event.key === "Enter") open(cursor);
    if (across === undefined) return;
    event.preventDefault();
    point(cursor.index + across, cursor.row + down);
  }

  const onfocus = () => cursor ?? point(columns.findIndex((_, index) => isBlamed(index)), 0);
  const onpointermove = (event) => showTooltip(event, cellAt(event) && describe(cellAt(event)));
  keepDrawn(fill(canvas, { onpointermove, onkeydown, onfocus, onclick: (event) => open(cellAt(event)), onpointerleave: hideTooltip }, []), draw);
  const options = (known) => Object.keys(known).map((name) => [name, name]);
  const blamed = columns.flatMap((_, index) => (isBlamed(index) ? nameOf(index) : [])).slice(0, 8);
  return [
    controls(
      picker("Show", options(map.measures), measure, (name) => app.go({ measure: name })),
      picker("Arrange by", options(map.arrangements), arrangement, (name) => app.go({ arrange: name })),
      el("span", { class: "scale" }, duration(low), el("i"), duration(high)),
    ),
    canvas,
    said,
    note(`${blamed.length ? `▼ marks ${blamed.join(", ")}. ` : ""}${arrangement === "Rank" ? "" : "A cell is the highest of its ranks. "}Click a cell, or choose it with the arrow keys and press Enter, to see that step in the timeline.`),
  ];
}
