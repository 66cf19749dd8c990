// What the timeline says in words: of the view, and of one event, with a jump to each that it is linked to.

const LINKS_SHOWN = 12;

const timingOf = ({ lane: { events }, index }) => `${duration(events.duration[index] / 1e3)}, from ${(events.start[index] / 1e3).toFixed(3)} ms`;
const shapesOf = ({ lane: { events }, index }) => events.shapes[events.shape[index]];

function describeEvent(spot) {
  return spot && [cut(nameAt(spot), 400), timingOf(spot), shapesOf(spot) && `Inputs: ${cut(shapesOf(spot), 300)}`, spot.lane.title].filter(Boolean).join("\n");
}

/** The device events whose launch lies inside this event, longest first. A link is [device event, launch, operator]. */
function launchedBy({ lane, index }) {
  const { events } = lane;
  const track = trackOf(events, events.row[index]);
  const isStep = events.styles[events.style[index]] === "step";
  const isBelow = (row) => isStep || (row >= events.row[index] && row < track.row + track.rows);
  const isInside = (launch) => isBelow(events.row[launch]) && events.start[launch] >= events.start[index] && events.start[launch] < events.end[index];
  return events.links.filter(([, launch]) => launch === index || isInside(launch)).map(([kernel]) => ({ lane, index: kernel })).sort((a, b) => events.duration[b.index] - events.duration[a.index]);
}

function waitOf({ lane, index }, jumpToCollective) {
  const number = lane.events.collectives.find(([at]) => at === index)?.[1];
  const call = lane.collectives[number];
  if (!call) return null;
  if (!call.last) return "Who waited for whom in this collective cannot be told.";
  if (call.last[0] === lane.rank.rank) return "This rank came last, and waited for no other.";
  return [`It waited ${duration(call.wait_us)} for `, link(`rank ${call.last[0]}`, () => jumpToCollective(...call.last)), "."];
}

function eventDetails(spot, { jump, jumpToCollective, close }) {
  const { lane, index } = spot;
  const { events } = lane;
  const jumpTo = (other) => el("li", {}, link(cut(shownName(other), 120), () => jump(other)), ` ${duration(events.duration[other.index] / 1e3)}`);
  const launchers = [...new Set(events.links.find(([kernel]) => kernel === index)?.slice(1).reverse())].map((at) => ({ lane, index: at }));
  const launched = launchedBy(spot);
  const facts = [
    ["Where", `${lane.title}, ${trackOf(events, events.row[index]).label}`],
    ["Time", timingOf(spot)],
    ["Shapes", shapesOf(spot) || (launchers[0] && shapesOf(launchers[0]))],
    ["Source", events.sources[events.source[index]]],
    ["Wait", waitOf(spot, jumpToCollective)],
    ["Launched by", launchers.length > 0 && el("ul", {}, launchers.map(jumpTo))],
    ["Launched", launched.length > 0 && el("ul", {}, launched.slice(0, LINKS_SHOWN).map(jumpTo), launched.length > LINKS_SHOWN && el("li", {}, `and ${count(launched.length - LINKS_SHOWN)} shorter`))],
  ];
  return [
    controls(el("h3", { class: "grow" }, cut(nameAt(spot), 300)), button("×", "Close the details", close)),
    el("dl", {}, facts.filter(([, value]) => value).map(([title, value]) => [el("dt", {}, title), el("dd", {}, value)])),
  ];
}

function describeView(capture, lanes, view, isLive) {
  const parts = [`Showing ${duration(view.to - view.from)} from ${duration(view.from)}.`];
  if (lanes[0].matching) {
    const matches = sum(lanes.map(({ matching }) => matching.filter(Boolean).length));
    parts.push(`${counted(matches, "event")} ${matches === 1 ? "matches" : "match"}.`);
  }
  if (view.cursor) parts.push(`Row: ${view.cursor.lane.title}, ${trackOf(view.cursor.lane.events, view.cursor.row).label}.`);
  const elsewhere = capture.ranks_on_path.filter((number) => !lanes.some((lane) => lane.rank.rank === number));
  if (view.showsPath && elsewhere.length) parts.push(`The critical path also runs through rank ${elsewhere.slice(0, 6).join(", ")}${elsewhere.length > 6 ? " and more" : ""}.`);
  const thinned = largest(lanes.map((lane) => lane.events.thinned_below_ns));
  const remedy = isLive ? "Zoom in to see them." : "The TensorBoard tab and the trace itself have them all.";
  if (thinned) parts.push(`Events of up to ${duration(thinned / 1e3)} are thinned out. ${remedy}`);
  return parts.join(" ");
}
