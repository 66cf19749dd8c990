// Drawing the timeline. The work follows the pixels, not the events, so it stays smooth with any number of them.

const EVENT_COLOURS = {
  operator: "#8fb8dc", range: "#c9d3df", step: "#aab4c0", launch: "#d8cfa8", kernel: "#5fb8a0", copy: "#e8dc6a", python: "#cdd6c8",
  gc: "#ec8a4c", communication: "#dc9cc0", data: "#f0b43c", backward: "#aadcf8", optimizer: "#6cc9ae",
};

function drawTimeline(canvas, lanes, layout, view) {
  const { clientWidth: width, clientHeight: height } = canvas;
  const [pen, theme] = penFor(canvas);
  const box = (colour, ...area) => ((pen.fillStyle = colour), pen.fillRect(...area));
  const write = (colour, ...text) => ((pen.fillStyle = colour), pen.fillText(...text));
  const { gutter, pixel } = layout;
  const right = width - SCROLL_BAR;
  const frame = { pen, theme, view, right, gutter, pixel, x: (time) => Math.min(Math.max(gutter + (time - view.from) / pixel, gutter), right) };
  const marks = ticks(view.from, view.to, Math.max((right - gutter) / 130, 3));
  box(theme.card, 0, 0, width, height);
  for (const mark of marks) box(theme.line, frame.x(mark), 0, 1, height);

  for (const line of layout.lines) {
    const y = RULER + line.top - view.scroll;
    if (y + line.height < RULER || y > height) continue;
    if (line.heading) {
      box(theme.hover, 0, y, width, line.height);
      pen.font = "bold 12px system-ui, sans-serif";
      write(theme.ink, line.heading, 6, y + line.height / 2);
      pen.font = "11px system-ui, sans-serif";
      continue;
    }
    if (line.label) box(theme.line, 0, y, width, 1);
    if (view.cursor?.lane === line.lane && view.cursor.row === line.row) box(theme.alert, 0, y, 5, line.height);
    if (line.label) write(theme.soft, cut(line.label, Math.floor((gutter - 12) / 5.6)), 12, y + line.height / 2, gutter - 14);
    drawRow(frame, line, y);
  }
  if (view.showsPath) drawPath(frame, lanes, layout.lines);
  if (view.selected) drawSelection(frame, layout.lines);

  box(theme.card, 0, 0, width, RULER);
  box(theme.line, 0, RULER - 1, width, 1);
  const digits = Math.max(0, -Math.floor(Math.log10((marks[1] - marks[0]) / 1e3 || 1) + 1e-6));
  for (const mark of marks) write(theme.soft, `${(mark / 1e3).toFixed(digits)} ms`, frame.x(mark) + 3, RULER / 2);
  const room = height - RULER;
  if (layout.height > room) {
    box(theme.hover, right, RULER, SCROLL_BAR, room);
    box(theme.soft, right + 2, RULER + (view.scroll / layout.height) * room, SCROLL_BAR - 4, (room / layout.height) * room);
  }
}

function drawRow({ pen, theme, view, x, gutter, pixel }, { lane, row, height }, y) {
  const { events, matching } = lane;
  const [first, last] = events.rows.get(row) ?? [0, 0];
  let index = Math.max(firstAfter(events.start, first, last, view.from) - 1, first);
  while (index < last && events.start[index] <= view.to) {
    const left = x(events.start[index]);
    const next = Math.max(index + 1, firstAfter(events.start, index, last, view.from + (left + 1 - gutter) * pixel) - 1);
    if (events.end[index] >= view.from) {
      const length = x(events.end[index]) - left;
      const size = Math.max(length - (length > 3 ? 0.5 : 0), 1);
      // An event stands for those that it hides in its pixel, also in a search.
      const isDimmed = matching && !matching.slice(index, next).includes(true);
      pen.globalAlpha = isDimmed ? 0.2 : 1;
      pen.fillStyle = EVENT_COLOURS[events.styles[events.style[index]]];
      pen.fillRect(left, y + 1, size, height - 1);
      pen.globalAlpha = 1;
      if (size > LEAST_LABELLED_WIDTH && height === ROW_HEIGHT) {
        pen.fillStyle = isDimmed ? theme.ink : "#10151b";
        pen.fillText(cut(shownName({ lane, index }), Math.floor((size - 8) / 6.2)), left + 4, y + height / 2 + 1, size - 6);
      }
    }
    index = next;
  }
}

/** A bar along the top of each track that the path is on, and a thin line where it changes track. */
function drawPath({ pen, theme, view, x }, lanes, lines) {
  const pieces = lanes.flatMap((lane) => {
    const tops = new Map(lines.filter((line) => line.lane === lane && line.label).map((line) => [line.row, RULER + line.top - view.scroll]));
    return lane.events.path.filter(([from, to]) => to >= view.from && from <= view.to).map(([from, to, row]) => [x(from), x(to), tops.get(row)]);
  });
  let joined = null;
  pen.fillStyle = theme.path;
  for (const [left, right, y] of pieces.sort((a, b) => a[0] - b[0])) {
    pen.fillRect(left, y - 1, Math.max(right - left, 0.3), 3);
    if (right - left < 4) continue;
    if (joined && left - joined.right < 6) pen.fillRect(left, Math.min(y, joined.y), 1, Math.abs(y - joined.y));
    joined = { right, y };
  }
}

function drawSelection({ pen, theme, view, x }, lines) {
  const { lane, index } = view.selected;
  const line = lines.find((one) => one.lane === lane && one.row === lane.events.row[index]);
  if (!line || lane.events.end[index] < view.from || lane.events.start[index] > view.to) return;
  const left = x(lane.events.start[index]);
  [pen.strokeStyle, pen.lineWidth] = [theme.ink, 2];
  pen.strokeRect(left, RULER + line.top - view.scroll, Math.max(x(lane.events.end[index]) - left, 1), line.height);
}
