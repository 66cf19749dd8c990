// One rank's events in the timeline, and finding them. A lane is a rank with its events. A spot is a lane and an index.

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
  const path = data.path.map(([from, to, row]) => [from / 1e3 + shift, to / 1e3 + shift, row]);
  return { ...data, start, end, rows, path };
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

const trackOf = (events, row) => events.tracks.findLast((track) => track.row <= row);
const nameAt = ({ lane, index }) => lane.events.names[lane.events.name[index]];
const shownName = (spot) => (spot.lane.events.styles[spot.lane.events.style[spot.index]] === "kernel" ? bareName(nameAt(spot)) : nameAt(spot));

// The address names an event by its rank, row and start, or by its rank and its number among the collectives.
const collectiveKey = (rank, number) => `${rank},collective,${number}`;
const eventKey = ({ lane, index }) => `${lane.rank.rank},${lane.events.row[index]},${lane.events.start[index].toFixed(3)}`;

function spotOf(lanes, key) {
  const [rank, row, value] = (key ?? "").split(",");
  const lane = lanes.find((one) => String(one.rank.rank) === rank);
  if (!lane) return null;
  const { events } = lane;
  const [first, last] = events.rows.get(Number(row)) ?? [0, 0];
  const before = firstAfter(events.start, first, last, Number(value) + 1e-3) - 1;
  const exact = before >= first && Math.abs(events.start[before] - value) < 2e-3 ? before : undefined;
  const index = row === "collective" ? events.collectives.find((pair) => pair[1] === Number(value))?.[0] : exact;
  return index === undefined ? null : { lane, index };
}

/** Gives each lane `matching`, which has a flag for each event, and the rows that hold a match. */
function markMatches(lanes, query) {
  const test = (text) => text.toLowerCase().includes(query.toLowerCase());
  for (const lane of lanes) {
    const { events } = lane;
    const [byName, bySource] = query ? [events.names.map(test), events.sources.map(test)] : [];
    lane.matching = query ? events.name.map((name, index) => byName[name] || bySource[events.source[index]]) : null;
    lane.matchingRows = new Set(query ? events.row.filter((_, index) => lane.matching[index]) : []);
  }
}

/** The event that a link means. Its key is a rank, then `at` and a start, or `longest` and perhaps shapes. */
function meantSpot(lanes, key, text) {
  const [, rank, kind, value] = key?.match(/^(\d+),(at|longest),(.*)$/s) ?? [];
  const lane = lanes.find((one) => String(one.rank.rank) === rank);
  if (!lane?.matching) return null;
  const { events } = lane;
  const isExact = (index) => events.names[events.name[index]] === text || events.sources[events.source[index]] === text;
  const hasShapes = (index) => kind === "at" || !value || events.shapes[events.shape[index]] === value;
  const matches = [...lane.matching.keys()].filter((index) => lane.matching[index] && hasShapes(index));
  const distance = (index) => (kind === "at" ? Math.abs(events.start[index] - lane.rank.aligned_start_us - value) : -events.duration[index]);
  const candidates = matches.some(isExact) ? matches.filter(isExact) : matches;
  return candidates.length ? { lane, index: candidates.reduce((best, index) => (distance(index) < distance(best) ? index : best)) } : null;
}

/** Matches come in order of time, and those that start together from the top down. */
const placeInOrder = (lanes, { lane, index }) => [lane.events.start[index], lanes.indexOf(lane), lane.events.row[index], index];
const isBefore = (one, other) => (one.map((value, at) => value - other[at]).find(Boolean) ?? 0) < 0;

function nextMatch(lanes, after = [-Infinity]) {
  let best = null;
  for (const lane of lanes) {
    lane.matching?.forEach((isMatch, index) => {
      const place = isMatch && placeInOrder(lanes, { lane, index });
      if (place && isBefore(after, place) && (!best || isBefore(place, best.place))) best = { lane, index, place };
    });
  }
  return best;
}

/** The event of a line at `time`, give or take `slack`. */
function spotAt(line, time, slack) {
  if (!line || line.heading) return null;
  const { events } = line.lane;
  const [first, last] = events.rows.get(line.row) ?? [0, 0];
  const before = firstAfter(events.start, first, last, time) - 1;
  const index = [before, before + 1].find((at) => at >= first && at < last && events.start[at] - slack <= time && time <= events.end[at] + slack);
  return index === undefined ? null : { lane: line.lane, index };
}

/** The longest event of a row that touches the view, or null. Of those that begin in one pixel, only the last can be long. */
function longestInView(lane, row, view, pixel) {
  const { start, end, rows } = lane.events;
  const [first, last] = rows.get(row) ?? [0, 0];
  let best = null;
  let index = Math.max(firstAfter(start, first, last, view.from) - 1, first);
  while (index < last && start[index] <= view.to) {
    const length = Math.min(end[index], view.to) - Math.max(start[index], view.from);
    if (length >= 0 && (!best || length > best.length)) best = { lane, index, length };
    index = Math.max(index + 1, firstAfter(start, index, last, start[index] + pixel) - 1);
  }
  return best;
}
