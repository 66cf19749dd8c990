// The timeline's pointer and keyboard.

const TIMELINE_HELP = "Scroll or pinch to zoom, drag to pan, click an event for its details or a label to fold its track. Keys: + − zoom, ← → pan, ↑ ↓ choose a row, Space folds, Enter opens an event, n and p go to the next and previous, 0 resets.";

function bindTimelineInput(canvas, view, actions) {
  const timeAt = (event) => view.from + (event.offsetX - actions.layout().gutter) * actions.layout().pixel;
  const lineAt = ({ offsetY }) => (offsetY < RULER ? null : actions.layout().lines.find((line) => offsetY - RULER + view.scroll < line.top + line.height));
  const spotUnder = (event) => spotAt(lineAt(event), timeAt(event), actions.layout().pixel);
  const isOnLabels = (event) => event.offsetX < actions.layout().gutter;
  const isOnScrollBar = (event) => event.offsetX >= canvas.clientWidth - SCROLL_BAR;
  const cursorLine = () => actions.layout().lines.find((line) => line.lane === view.cursor?.lane && line.row === view.cursor.row);
  const fingers = new Map();
  let grip = null;

  function moveCursor(step) {
    const rows = actions.layout().lines.filter((line) => !line.heading);
    actions.point(rows[Math.min(Math.max(rows.indexOf(cursorLine()) + step, 0), rows.length - 1)]);
  }

  function openAtCursor() {
    const line = cursorLine();
    if (line) actions.select(longestInView(line.lane, line.row, view, actions.layout().pixel));
  }

  function selectNeighbour(step) {
    const { lane, index } = view.selected ?? {};
    if (!lane) openAtCursor();
    else if (lane.events.row[index + step] === lane.events.row[index]) actions.reveal({ lane, index: index + step });
  }

  const keys = {
    "+": () => actions.zoom(0.7), "=": () => actions.zoom(0.7), w: () => actions.zoom(0.7),
    "-": () => actions.zoom(1 / 0.7), s: () => actions.zoom(1 / 0.7), 0: actions.reset,
    ArrowLeft: () => actions.pan(-0.15), a: () => actions.pan(-0.15), ArrowRight: () => actions.pan(0.15), d: () => actions.pan(0.15),
    ArrowUp: () => moveCursor(-1), ArrowDown: () => moveCursor(1), PageUp: () => actions.scroll(-200), PageDown: () => actions.scroll(200),
    " ": () => actions.fold(cursorLine()), Enter: openAtCursor, Escape: () => actions.select(null), n: () => selectNeighbour(1), p: () => selectNeighbour(-1),
  };

  function onkeydown(event) {
    if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keys[event.key]();
  }

  function onwheel(event) {
    event.preventDefault();
    if (isOnLabels(event) || isOnScrollBar(event)) actions.scroll(event.deltaY);
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) actions.pan(event.deltaX / canvas.clientWidth);
    else actions.zoom(Math.exp(event.deltaY * 0.002), timeAt(event));
  }

  const scrollBarRatio = () => actions.layout().height / (canvas.clientHeight - RULER);

  function pinch(event) {
    const other = [...fingers.values()].find((one) => one.pointerId !== event.pointerId);
    const apart = (one) => Math.max(Math.abs(one.clientX - other.clientX), 8);
    actions.zoom(apart(fingers.get(event.pointerId)) / apart(event), timeAt(other));
    fingers.set(event.pointerId, event);
    if (grip) grip.distance = Infinity;
  }

  function onpointerdown(event) {
    fingers.set(event.pointerId, event);
    grip = { last: event, distance: 0, scrolls: isOnScrollBar(event) };
    const belowTop = (event.offsetY - RULER) * scrollBarRatio() - view.scroll;
    const room = canvas.clientHeight - RULER;
    if (grip.scrolls && (belowTop < 0 || belowTop > room)) actions.scroll(belowTop - room / 2);
    canvas.setPointerCapture(event.pointerId);
    hideTooltip();
  }

  function onpointermove(event) {
    if (fingers.size > 1) return pinch(event);
    if (!grip) return showTooltip(event, isOnLabels(event) ? lineAt(event)?.label : describeEvent(spotUnder(event)));
    fingers.set(event.pointerId, event);
    const [across, down] = [event.clientX - grip.last.clientX, event.clientY - grip.last.clientY];
    if (!grip.scrolls) actions.pan((-across * actions.layout().pixel) / (view.to - view.from));
    actions.scroll(grip.scrolls ? down * scrollBarRatio() : -down);
    Object.assign(grip, { last: event, distance: grip.distance + Math.hypot(across, down) });
  }

  function onpointerup(event) {
    if (!grip || grip.scrolls || grip.distance > 4) return;
    if (isOnLabels(event)) actions.fold(lineAt(event));
    else actions.select(spotUnder(event));
  }

  fill(canvas, { onwheel, onkeydown, onpointerdown, onpointermove, onpointerup, onlostpointercapture: (event) => (fingers.delete(event.pointerId), (grip = null)), onpointerleave: hideTooltip }, []);
}
