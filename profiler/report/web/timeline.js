// The timeline view: zoom, pan, search and hover.

async function timelineView(app) {
  if (!app.rank.event_count) return emptyState("No timeline", "An allocator snapshot has none. See Memory.");
  const { capture, rank, source } = app;
  const numbers = app.state.alone ? [rank.rank] : [...new Set([rank.rank, ...capture.telling])].slice(0, 4);
  const wanted = capture.ranks.filter((one) => numbers.includes(one.rank));
  const loaded = await Promise.all(wanted.map((one) => source.timeline(capture, one.rank)));
  const lanes = wanted.flatMap((one, index) => {
    if (!loaded[index]) return [];
    const events = unpackEvents(loaded[index], one.aligned_start_us);
    return { rank: one, title: rankLabel(capture, one.rank), events, whole: events, folded: new Map() };
  });
  if (!lanes.some((lane) => lane.rank === rank)) return notInFile("timeline", rank);

  const total = largest(lanes.map((lane) => largest(lane.events.end))) || 1;
  const view = { from: 0, to: total, scroll: 0, found: null };
  const canvas = el("canvas", { tabindex: 0, role: "application", "aria-label": "Timeline. Plus and minus zoom, arrows pan, 0 resets." });
  const status = el("p", { class: "note", id: "timeline-status", "aria-live": "polite" });
  const search = el("input", { type: "search", placeholder: "Find events", "aria-label": "Find events", value: app.state.query });
  let [lines, isDrawDue, refineTimer, refinement] = [layOutLines(lanes), false, 0, 0];

  function redraw() {
    if (isDrawDue) return;
    isDrawDue = true;
    requestAnimationFrame(() => {
      isDrawDue = false;
      if (!canvas.isConnected) return;
      view.scroll = Math.max(0, Math.min(view.scroll, RULER + lines.length * ROW_HEIGHT - canvas.clientHeight));
      drawTimeline(canvas, lines, view);
      status.textContent = describeView(lanes, view, source.hasFullDetail);
    });
  }

  function show(from, to) {
    const span = Math.min(Math.max(to - from, 0.2), total);
    view.from = Math.min(Math.max(from, 0), total - span);
    view.to = view.from + span;
    redraw();
    clearTimeout(refineTimer);
    if (source.hasFullDetail) refineTimer = setTimeout(() => refine().catch(app.fail), 150);
  }

  async function refine() {
    const mine = ++refinement;
    for (const lane of lanes.filter((one) => one.whole.thinned_below_ns)) {
      const [shift, margin] = [lane.rank.aligned_start_us, (view.to - view.from) / 4];
      const range = { from: (view.from - margin - shift) * 1e3, to: (view.to + margin - shift) * 1e3, query: search.value };
      const data = await source.timeline(capture, lane.rank.rank, range);
      if (mine !== refinement) return;
      lane.events = unpackEvents(data, shift);
      if (view.to - view.from === total) lane.whole = lane.events;
      markMatches();
    }
  }

  function markMatches() {
    const needle = search.value.toLowerCase();
    for (const lane of lanes) lane.matching = needle ? lane.events.names.map((name) => name.toLowerCase().includes(needle)) : null;
    redraw();
  }

  function goToNextMatch() {
    const after = view.found?.start ?? -1;
    const next = nextMatch(lanes, search.value, after) ?? nextMatch(lanes, search.value, -1);
    if (!next) return;
    view.found = next;
    const line = lines.findIndex((entry) => entry.lane === next.lane && entry.row === next.row);
    if (line >= 0) view.scroll = line * ROW_HEIGHT - canvas.clientHeight / 2;
    const margin = Math.max(next.end - next.start, 1);
    show(next.start - margin, next.end + margin);
  }

  const zoom = (factor, at = (view.from + view.to) / 2) => show(at - (at - view.from) * factor, at + (view.to - at) * factor);
  const pan = (share) => show(view.from + share * (view.to - view.from), view.to + share * (view.to - view.from));
  const scroll = (pixels) => ((view.scroll += pixels), redraw());
  const toggle = (line) => (line?.toggle?.(), (lines = layOutLines(lanes)), redraw());
  bindTimelineInput(canvas, view, { zoom, pan, scroll, toggle, reset: () => show(0, total), lines: () => lines });
  search.addEventListener("input", () => ((view.found = null), markMatches(), show(view.from, view.to)));
  search.addEventListener("keydown", (event) => event.key === "Enter" && goToNextMatch());
  new ResizeObserver(redraw).observe(canvas);
  markMatches();

  const sideBySide = el("input", { type: "checkbox", checked: !app.state.alone && "", onchange: () => app.go({ alone: !app.state.alone }) });
  const controls = el(
    "div",
    { class: "controls" },
    search,
    el("button", { onclick: goToNextMatch }, "Next"),
    el("button", { "aria-label": "Zoom in", onclick: () => zoom(0.5) }, "+"),
    el("button", { "aria-label": "Zoom out", onclick: () => zoom(2) }, "−"),
    el("button", { onclick: () => show(0, total) }, "Reset"),
    capture.ranks.length > 1 && el("label", {}, sideBySide, "Other ranks, aligned"),
    el("span", { class: "grow" }),
    el("button", { onclick: () => source.download(capture, rank) }, source.downloadLabel(capture, rank)),
  );
  const help = note("Scroll to zoom, drag to pan, click a label to fold its track. Keys: + and − zoom, arrows pan, 0 resets.");
  const styles = new Set(lanes.flatMap(({ events }) => [...new Set(events.style)].map((style) => events.styles[style])));
  const key = [...styles].map((style) => el("span", {}, el("i", { style: { background: EVENT_COLOURS[style] } }), style));
  return el("section", { class: "card" }, controls, canvas, el("div", { class: "legend" }, key), status, help);
}

function describeView(lanes, view, hasFullDetail) {
  const parts = [`Showing ${duration(view.to - view.from)} from ${duration(view.from)}.`];
  if (lanes[0].matching) {
    const matches = sum(lanes.map(({ events, matching }) => Math.max(events.matches, events.name.filter((name) => matching[name]).length)));
    parts.push(`${counted(matches, "event")} ${matches === 1 ? "matches" : "match"}.`);
  }
  const cut = largest(lanes.map((lane) => lane.events.thinned_below_ns));
  const remedy = hasFullDetail ? "Zoom in to see them." : "The TensorBoard tab and the trace itself have them all.";
  if (cut) parts.push(`Events of up to ${duration(cut / 1e3)} are thinned out. ${remedy}`);
  return parts.join(" ");
}

function nextMatch(lanes, query, after) {
  let best = null;
  for (const lane of query ? lanes : []) {
    const { names, name, start, end, row } = lane.whole;
    const matching = names.map((text) => text.toLowerCase().includes(query.toLowerCase()));
    start.forEach((time, index) => {
      if (matching[name[index]] && time > after && (!best || time < best.start)) best = { lane, start: time, end: end[index], row: row[index] };
    });
  }
  return best;
}

function describeEvent(line, time, slack) {
  if (!line || line.heading) return "";
  const { events } = line.lane;
  const [first, last] = events.rows.get(line.row) ?? [0, 0];
  const before = firstAfter(events.start, first, last, time) - 1;
  const index = [before, before + 1].find((at) => at >= first && at < last && events.start[at] - slack <= time && time <= events.end[at] + slack);
  if (index === undefined) return "";
  const shapes = events.shapes[events.shape[index]];
  const timing = `${duration(events.duration[index] / 1e3)}, from ${(events.start[index] / 1e3).toFixed(3)} ms`;
  return [events.names[events.name[index]].slice(0, 400), timing, shapes && `Inputs: ${shapes.slice(0, 300)}`, line.lane.title].filter(Boolean).join("\n");
}

function bindTimelineInput(canvas, view, actions) {
  const pixel = () => (view.to - view.from) / (canvas.clientWidth - GUTTER);
  const timeAt = (event) => view.from + (event.offsetX - GUTTER) * pixel();
  const lineAt = (event) => actions.lines()[Math.floor((event.offsetY - RULER + view.scroll) / ROW_HEIGHT)];
  const keys = {
    "+": () => actions.zoom(0.7), "=": () => actions.zoom(0.7), w: () => actions.zoom(0.7),
    "-": () => actions.zoom(1 / 0.7), s: () => actions.zoom(1 / 0.7), 0: actions.reset,
    ArrowLeft: () => actions.pan(-0.15), a: () => actions.pan(-0.15), ArrowRight: () => actions.pan(0.15), d: () => actions.pan(0.15),
    ArrowUp: () => actions.scroll(-60), ArrowDown: () => actions.scroll(60),
  };
  let grip = null;

  function onwheel(event) {
    event.preventDefault();
    if (event.offsetX < GUTTER) actions.scroll(event.deltaY);
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) actions.pan(event.deltaX / canvas.clientWidth);
    else actions.zoom(Math.exp(event.deltaY * 0.002), timeAt(event));
  }

  function onpointermove(event) {
    if (!grip) return showTooltip(event, event.offsetX < GUTTER ? lineAt(event)?.label : describeEvent(lineAt(event), timeAt(event), pixel()));
    actions.pan((grip.clientX - event.clientX) / (canvas.clientWidth - GUTTER));
    actions.scroll(grip.clientY - event.clientY);
    grip = event;
  }

  function onkeydown(event) {
    if (!keys[event.key] || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    keys[event.key]();
  }

  const onpointerdown = (event) => ((grip = event), canvas.setPointerCapture(event.pointerId), hideTooltip());
  const onclick = (event) => event.offsetX < GUTTER && actions.toggle(lineAt(event));
  fill(canvas, { onwheel, onpointermove, onkeydown, onpointerdown, onclick, onlostpointercapture: () => (grip = null), onpointerleave: hideTooltip }, []);
}
