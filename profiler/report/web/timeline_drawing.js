// Drawing the timeline. The work follows the pixels, not the events, so it stays smooth with any number of them.

const GUTTER = 190;
const RULER = 24;
const ROW_HEIGHT = 18;
const EVENT_COLOURS = {
  operator: "#8fb8dc", range: "#c9d3df", step: "#aab4c0", launch: "#d8cfa8", kernel: "#5fb8a0", copy: "#e8dc6a", python: "#cdd6c8",
  gc: "#ec8a4c", communication: "#dc9cc0", data: "#f0b43c", backward: "#aadcf8", optimizer: "#6cc9ae",
};

/** Typed columns in microseconds on the common clock, and where each row's events begin and end. */
function unpackEvents(data, shift) {
  const start = new Float64Array(data.start.length);
  const end = new Float64Array(start.length);
  const rows = new Map();
  let time = 0;
  data.start.forEach((step, index) => {
    time += step;
    start[index] = time / 1e3 + shift;
    end[index] = start[index] + data.duration[index] / 1e3;
    if (!rows.has(data.row[index])) rows.set(data.row[index], [index, index]);
    rows.get(data.row[index])[1] = index + 1;
  });
  return { ...data, start, end, rows };
}

/** The first index from `low` whose value is above `time`. */
function firstAfter(values, low, high, time) {
  while (low < high) {
    const middle = (low + high) >> 1;
    if (values[middle] > time) high = middle;
    else low = middle + 1;
  }
  return low;
}

/** One entry for each line of the canvas: a rank's heading, or a row of one of its tracks. */
function layOutLines(lanes) {
  return lanes.flatMap((lane) => [
    { lane, heading: lane.title },
    ...lane.events.tracks.flatMap((track, index) => {
      const isFolded = lane.folded.get(index) ?? track.folded;
      return Array.from({ length: isFolded ? 1 : track.rows }, (_, depth) => ({
        lane,
        row: track.row + depth,
        label: depth === 0 && `${track.rows > 1 ? (isFolded ? "▸ " : "▾ ") : ""}${track.label}`,
        toggle: () => lane.folded.set(index, !isFolded),
      }));
    }),
  ]);
}

function drawTimeline(canvas, lines, view) {
  const { clientWidth: width, clientHeight: height } = canvas;
  if (canvas.width !== Math.round(width * devicePixelRatio) || canvas.height !== Math.round(height * devicePixelRatio)) {
    canvas.width = Math.round(width * devicePixelRatio);
    canvas.height = Math.round(height * devicePixelRatio);
  }
  const pen = canvas.getContext("2d");
  const theme = getComputedStyle(canvas);
  const [ink, soft, line, paper, shade] = ["ink", "soft", "line", "card", "hover"].map((name) => theme.getPropertyValue(`--${name}`));
  const scale = (width - GUTTER) / (view.to - view.from);
  const box = (colour, ...area) => ((pen.fillStyle = colour), pen.fillRect(...area));
  const write = (colour, ...text) => ((pen.fillStyle = colour), pen.fillText(...text));
  pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  box(paper, 0, 0, width, height);
  const marks = ticks(view.from, view.to, (width - GUTTER) / 130);
  for (const mark of marks) box(line, GUTTER + (mark - view.from) * scale, 0, 1, height);

  lines.forEach((entry, index) => {
    const y = RULER + index * ROW_HEIGHT - view.scroll;
    if (y < RULER - ROW_HEIGHT || y > height) return;
    if (entry.heading) {
      box(shade, 0, y, width, ROW_HEIGHT);
      pen.font = "bold 12px system-ui, sans-serif";
      write(ink, entry.heading, 6, y + ROW_HEIGHT / 2);
      pen.font = "11px system-ui, sans-serif";
      return;
    }
    if (entry.label) {
      box(line, 0, y, width, 1);
      write(soft, entry.label.slice(0, 29), 12, y + ROW_HEIGHT / 2);
    }
    drawRow(pen, entry, y, view, scale, width, ink);
  });

  box(paper, 0, 0, width, RULER);
  box(line, 0, RULER - 1, width, 1);
  const digits = Math.max(0, -Math.floor(Math.log10((marks[1] - marks[0]) / 1e3 || 1) + 1e-6));
  for (const mark of marks) write(soft, `${(mark / 1e3).toFixed(digits)} ms`, GUTTER + (mark - view.from) * scale + 3, RULER / 2);
  const content = RULER + lines.length * ROW_HEIGHT;
  if (content > height) box(soft, width - 4, (view.scroll / content) * height, 4, (height / content) * height);
}

function drawRow(pen, { lane, row }, y, view, scale, width, ink) {
  const { events, matching } = lane;
  const [first, last] = events.rows.get(row) ?? [0, 0];
  let index = Math.max(firstAfter(events.start, first, last, view.from) - 1, first);
  while (index < last && events.start[index] <= view.to) {
    const left = Math.max(GUTTER + (events.start[index] - view.from) * scale, GUTTER);
    const right = Math.min(GUTTER + (events.end[index] - view.from) * scale, width);
    if (right >= GUTTER) {
      const size = Math.max(right - left - (right - left > 3 ? 0.5 : 0), 1);
      const name = events.names[events.name[index]];
      pen.globalAlpha = matching && !matching[events.name[index]] ? 0.2 : 1;
      pen.fillStyle = EVENT_COLOURS[events.styles[events.style[index]]];
      pen.fillRect(left, y + 1, size, ROW_HEIGHT - 1);
      if (size > 34) {
        const room = Math.floor((size - 8) / 6.2);
        pen.fillStyle = "#10151b";
        pen.fillText(name.length > room ? `${name.slice(0, room - 1)}…` : name, left + 4, y + ROW_HEIGHT / 2 + 1, size - 6);
      }
      pen.globalAlpha = 1;
      if (view.found?.lane === lane && Math.abs(view.found.start - events.start[index]) < 1e-4 && view.found.row === row) {
        pen.strokeStyle = ink;
        pen.strokeRect(left, y + 1, size, ROW_HEIGHT - 1);
      }
    }
    // Of the events that begin in this pixel, only the last can reach beyond it.
    index = Math.max(index + 1, firstAfter(events.start, index, last, view.from + (left + 1 - GUTTER) / scale) - 1);
  }
}
