// The timeline view. It loads the lanes, holds what is in view, and keeps that in the address.

const MOST_LANES = 4;

async function loadLanes({ capture, rank, source }) {
  const ofEvent = Number(address.get("event")?.split(",")[0]);
  const numbers = [...new Set([rank.rank, ...(Number.isInteger(ofEvent) ? [ofEvent] : []), ...(address.get("alone") ? [] : capture.telling)])].slice(0, MOST_LANES);
  const load = async (one) => {
    const [data, details] = await Promise.all([source.timeline(capture, one.rank, { query: address.get("find") ?? "" }), source.details(capture, one.rank)]);
    const events = data && unpackEvents(data, one.aligned_start_us);
    return data && { rank: one, title: rankLabel(capture, one.rank), events, whole: events, collectives: details?.collectives ?? [] };
  };
  return (await Promise.all(numbers.flatMap((number) => capture.ranks.filter((one) => one.rank === number)).map(load))).filter(Boolean);
}

async function timelineView(app) {
  const { capture, rank, source } = app;
  if (!rank.event_count) return emptyState("No timeline", "An allocator snapshot has none. See Memory.");
  const lanes = await loadLanes(app);
  const isMissing = !lanes.some((lane) => lane.rank === rank);
  if (isMissing && source.isLive) return emptyState(`The trace of rank ${rank.rank} has been deleted`, "Its summary is still here, so the other views have its figures.");
  if (isMissing) return notInFile("timeline", rank);

  const total = largest(lanes.map((lane) => largest(lane.events.end))) || 1;
  const flipped = new Set(address.get("folds")?.split(","));
  const view = { from: 0, to: total, scroll: address.numbers("scroll")?.[0] ?? 0, flipped, showsPath: !address.get("path"), selected: null, cursor: null };
  const canvas = el("canvas", { class: "timeline", tabindex: 0, role: "application", "aria-label": "Timeline", "aria-describedby": "timeline-help" });
  const status = el("p", { class: "note", id: "timeline-status", "aria-live": "polite" });
  const panel = el("aside", { id: "event-details", "aria-label": "Details of the event", "aria-live": "polite", hidden: "" });
  const search = el("input", { type: "search", placeholder: "Find events", "aria-label": "Find events", value: address.get("find") });
  let [layout, isDrawDue, lineToShow, refineTimer, refinement] = [null, false, null, 0, 0];

  function draw() {
    isDrawDue = false;
    if (!canvas.isConnected) return;
    layout = layOutLines(lanes, view, canvas.clientWidth);
    const room = canvas.clientHeight - RULER;
    const line = lineToShow && layout.lines.find((one) => one.lane === lineToShow.lane && one.row === lineToShow.row);
    if (line && (line.top < view.scroll || line.top + line.height > view.scroll + room)) view.scroll = line.top - room / 2;
    [view.scroll, lineToShow] = [Math.max(0, Math.min(view.scroll, layout.height - room)), null];
    drawTimeline(canvas, lanes, layout, view);
    Object.assign(canvas.dataset, { rows: layout.lines.length, height: layout.height, scroll: Math.round(view.scroll) });
    status.textContent = describeView(capture, lanes, view, source.isLive);
    address.keep({ scroll: Math.round(view.scroll) || null });
  }

  function redraw() {
    if (!isDrawDue) requestAnimationFrame(draw);
    isDrawDue = true;
  }

  function show(from, to) {
    const span = Math.min(Math.max(to - from, 0.2), total);
    view.from = Math.min(Math.max(from, 0), total - span);
    view.to = view.from + span;
    address.keep({ zoom: span < total ? [view.from, view.to].map((time) => Number(time.toFixed(3))) : null });
    redraw();
    clearTimeout(refineTimer);
    if (source.isLive) refineTimer = setTimeout(() => refine().catch(app.tellOfServer), 150);
  }

  /** Fetches the events that were thinned out, for what is in view. */
  async function refine(from = view.from, to = view.to) {
    const mine = ++refinement;
    for (const lane of lanes.filter((one) => source.isLive && one.whole.thinned_below_ns)) {
      const [shift, margin] = [lane.rank.aligned_start_us, (to - from) / 4];
      const data = await source.timeline(capture, lane.rank.rank, { from: (from - margin - shift) * 1e3, to: (to + margin - shift) * 1e3, query: search.value });
      if (mine !== refinement || !data) return;
      lane.events = unpackEvents(data, shift);
      markMatches([lane], search.value);
      if (canvas.isConnected) showDetails(spotOf(lanes, address.get("event")));
    }
  }

  function showDetails(spot) {
    view.selected = spot;
    panel.hidden = !spot;
    const close = () => (select(null), canvas.focus());
    const jumpToCollective = (number, index) => app.go({ event: collectiveKey(number, index), zoom: null, alone: null, rank: lanes.some((lane) => lane.rank.rank === number) ? rank.rank : number });
    const jump = (other) => (address.push({ event: eventKey(other) }), reveal(other, true), canvas.focus());
    keepingFocus(() => panel.replaceChildren(...present([spot && eventDetails(spot, { jump, jumpToCollective, close })])));
    redraw();
  }

  function select(spot) {
    address.keep({ event: spot && eventKey(spot) });
    if (spot) view.cursor = { lane: spot.lane, row: spot.lane.events.row[spot.index] };
    showDetails(spot);
  }

  /** Selects an event and brings it into view. */
  function reveal(spot, zooms = false) {
    const [start, end] = [spot.lane.events.start[spot.index], spot.lane.events.end[spot.index]];
    const margin = zooms ? Math.max(end - start, 1) : Math.max(view.to - view.from - (end - start), 0) / 2;
    select(spot);
    lineToShow = view.cursor;
    if (zooms || start < view.from || end > view.to) show(start - margin, end + margin);
  }

  async function goToNextMatch() {
    const after = view.selected?.lane.matching?.[view.selected.index] && placeInOrder(lanes, view.selected);
    clearTimeout(refineTimer);
    await refine(0, total);
    // Fetching has changed the events' indexes. The selection has the new one, unless it is thinned out.
    const next = (after && nextMatch(lanes, view.selected ? placeInOrder(lanes, view.selected) : after)) || nextMatch(lanes);
    if (next) reveal(next, true);
  }

  function fold(line) {
    if (!line?.track) return;
    const key = foldKey(line.lane, line.track);
    if (!flipped.delete(key)) flipped.add(key);
    address.keep({ folds: [...flipped] });
    view.cursor = { lane: line.lane, row: line.track.row };
    if (view.selected?.lane === line.lane && trackOf(line.lane.events, line.lane.events.row[view.selected.index]).row === line.track.row) select(null);
    redraw();
  }

  const zoom = (factor, at = (view.from + view.to) / 2) => show(at - (at - view.from) * factor, at + (view.to - at) * factor);
  const pan = (share) => show(view.from + share * (view.to - view.from), view.to + share * (view.to - view.from));
  const scroll = (pixels) => ((view.scroll += pixels), redraw());
  const point = (line) => ((view.cursor = lineToShow = line), redraw());
  const reset = () => show(0, total);
  const currentLayout = () => (layout ??= layOutLines(lanes, view, canvas.clientWidth));
  bindTimelineInput(canvas, view, { zoom, pan, scroll, fold, point, select, reveal, reset, layout: currentLayout });
  search.addEventListener("input", () => (address.keep({ find: search.value }), markMatches(lanes, search.value), show(view.from, view.to)));
  search.addEventListener("keydown", (event) => event.key === "Enter" && goToNextMatch().catch(app.tellOfServer));
  keepDrawn(canvas, redraw);

  markMatches(lanes, search.value);
  const [key, kept] = [address.get("event"), address.numbers("zoom")];
  const spot = meantSpot(lanes, key, search.value) ?? spotOf(lanes, key);
  if (kept?.length === 2) show(...kept);
  if (spot && !kept) reveal(spot, true);
  else if (spot && key !== eventKey(spot)) reveal(spot);
  else showDetails(spot);

  const toolbar = controls(
    search,
    el("button", { onclick: () => goToNextMatch().catch(app.tellOfServer) }, "Next"),
    button("+", "Zoom in", () => zoom(0.5)),
    button("−", "Zoom out", () => zoom(2)),
    el("button", { onclick: reset }, "Reset"),
    el("label", {}, checkbox("Critical path", view.showsPath, (isOn) => ((view.showsPath = isOn), address.keep({ path: isOn ? null : "off" }), redraw())), el("i", { class: "path-key" }), "Critical path"),
    capture.ranks.length > 1 && el("label", {}, checkbox("Other ranks, aligned", !address.get("alone"), (isOn) => app.go({ alone: isOn ? null : 1 })), "Other ranks, aligned"),
    el("span", { class: "grow" }),
    el("button", { onclick: () => source.download(capture, rank) }, source.downloadLabel(capture, rank)),
  );
  const styles = new Set(lanes.flatMap(({ events }) => [...new Set(events.style)].map((style) => events.styles[style])));
  const colours = [...styles].map((style) => el("span", {}, el("i", { style: { background: EVENT_COLOURS[style] } }), style));
  const help = el("p", { class: "note", id: "timeline-help" }, TIMELINE_HELP);
  return el("section", { class: "card" }, toolbar, el("div", { class: "beside" }, canvas, panel), status, el("div", { class: "legend" }, colours), help);
}
