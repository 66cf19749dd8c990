// Memory over time by part, and who held it at the peak.

const MEMORY_PARTS = [["weights", "forward", "Weights"], ["gradients", "backward", "Gradients"], ["optimizer", "optimizer", "Optimizer state"], ["activations", "data", "Activations"], ["other", "other", "Other tensors"]];
const hasArea = (area) => area.points.some((point) => point[1] > 0);

function memoryCard(app, memory, budget) {
  const { rank } = app;
  const parts = MEMORY_PARTS.map(([, colour, label], index) => ({ label, colour, points: (budget?.timeline ?? []).map(([at, sizes]) => [at, sizes[index]]) })).filter(hasArea);
  const isWhole = memory.device !== "cpu" || parts.length > 0;
  const chart = lineChart(app, {
    label: `Allocated ${memory.device} memory over time`,
    areas: parts.length ? parts : [{ label: "Allocated", colour: "forward", points: memory.timeline }],
    limit: parts.length && budget.limit_bytes ? budget.limit_bytes - budget.outside_bytes : Infinity,
    marks: [{ x: memory.peak_at_us, y: memory.peak_bytes, text: `The most, in ${memory.peak_operator}` }],
    xFormat: duration,
    yFormat: bytes,
    stepped: true,
    zoomKey: "memory",
  });
  const columns = [["Held at the peak by", "operator"], ["Part", "part"], ["Module", "module"], ["Source", "where"], ["Size", "bytes", bytes], ["Share", (row) => row.bytes / (memory.peak_bytes || 1), percent]];
  return card(
    `Memory of rank ${rank.rank}: ${memory.device}`,
    el(
      "div",
      { class: "figures" },
      figure(bytes(memory.peak_bytes), `${isWhole ? "peak of tensors" : "allocated by the capture"}, reached in ${memory.peak_operator}`),
      memory.peak_reserved_bytes > 0 && figure(bytes(memory.peak_reserved_bytes), "reserved"),
    ),
    memory.timeline.length > 0 && chart,
    !isWhole && note("This leaves out what was there before the capture, such as the weights."),
    dataTable("holders", memory.holders, columns, { sortBy: "Size", onPick: rank.event_count ? (row) => app.go(longestInTimeline(rank.rank, row.operator)) : undefined }),
  );
}

function memoryAccountCard(capture, budget, ...rest) {
  const parts = MEMORY_PARTS.map(([key, colour, label]) => [colour, label, budget?.[`${key}_bytes`]]);
  return card("What takes the memory", shareBar(parts, bytes), capture.memory_notes.map((text) => el("p", {}, text)), rest);
}

async function memoryView(app) {
  const details = await app.source.details(app.capture, app.rank.rank);
  if (!details) return notInFile("memory", app.rank);
  const account = app.capture.memory_notes.length > 0 && memoryAccountCard(app.capture);
  if (!details.memory.length) return [account, emptyState("No memory events were recorded", "Capture at level2, or set with_memory: true.")];
  const budgets = [details.memory_budget, ...details.other_memory_budgets];
  // A snapshot's warnings are its capture's, and are all about this view.
  return [!app.rank.event_count && warningsOf(app.capture.warnings), account, details.memory.map((memory) => memoryCard(app, memory, budgets.find((one) => one?.device === memory.device)))];
}

/** A level is [seconds, step, process, shared, workers, children, /dev/shm, device]. */
function monitoredMemory(app, { chart, host_limit: host, device_limit: device }) {
  const area = (label, colour, index) => ({ label, colour, points: chart.map((level) => [level[0], level[index]]) });
  const onHost = [area("Training process", "forward", 2), area("Its shared memory", "backward", 3), area("DataLoader workers", "data", 4), area("Other child processes", "other", 5)];
  const draw = (label, areas, limit) =>
    areas.length > 0 && [el("h2", {}, label), lineChart(app, { label, areas, limit: limit ?? Infinity, xFormat: (seconds) => duration(seconds * 1e6), yFormat: bytes, zoomKey: "seconds" })];
  return [draw("Host memory", onHost.filter(hasArea), host), draw("Device memory", [area("Allocated", "optimizer", 7)].filter(hasArea), device)];
}
