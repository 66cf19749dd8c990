// Operators and kernels.

const OPERATOR_TIMES = [
  ["Calls", "count", count],
  ["Self host", "self_host_us", duration],
  ["Total host", "total_host_us", duration],
  ["Self device", "self_device_us", duration],
  ["Total device", "device_us", duration],
  ["Achieved", "flops_per_second", flopRate],
];
const CODE_TIMES = [["Host", "host_us", duration], ["Device", "device_us", duration]];
const MODULE_PHASES = ["host", "device"].flatMap((side) =>
  ["Forward", "Backward", "Recompute"].map((phase) => [`${phase} ${side}`, `${phase.toLowerCase()}_${side}_us`, duration]),
);
const GROUPINGS = {
  operators: ["Operator", [["Operator", "name"], ...OPERATOR_TIMES, ["Source", "source"]], "Check that the CPU was recorded (with_cpu: true)."],
  shapes: ["Input shape", [["Operator", "name"], ["Input shapes", "shapes"], ...OPERATOR_TIMES], "Capture at level1, or set record_shapes: true."],
  modules: ["Module", [["Module", "name"], ["Class", "kind"], ["Calls", "count", count], ...CODE_TIMES, ...MODULE_PHASES], "Capture at level2, or set with_stack: true."],
  sources: ["Source line", [["Line or function", "name"], ["Samples or operators", "count", count], ...CODE_TIMES], "Capture with this profiler, or with stacks."],
};

const extentOf = (rank) => (rank.is_cut || rank.partial ? "over the part that was recorded and can be read" : "over the whole capture");
const kernelLinks = (app, kernels) => ({ labels: shortNames(kernels.map((row) => row.name)), onPick: (row) => app.go(longestInTimeline(app.rank.rank, row.name)) });

async function operatorsView(app) {
  const { rank } = app;
  const details = await app.source.details(app.capture, rank.rank);
  if (!details) return notInFile("operators", rank);
  const grouping = Object.hasOwn(GROUPINGS, address.get("grouping")) ? address.get("grouping") : "operators";
  const [, columns, remedy] = GROUPINGS[grouping];
  const options = Object.entries(GROUPINGS).map(([key, [title]]) => [key, title]);
  const sortBy = { operators: rank.device ? "Self device" : "Self host", shapes: rank.device ? "Total device" : "Self host" }[grouping] ?? "Host";
  return card(
    `Operators of rank ${rank.rank}, ${extentOf(rank)}`,
    controls(picker("Group by", options, grouping, (key) => app.go({ grouping: key }))),
    details[grouping].length ? dataTable("operators", details[grouping], columns, { sortBy, onPick: (row) => app.go(longestInTimeline(rank.rank, row.event ?? row.name, row.shapes)) }) : note(`This capture has none. ${remedy}`),
  );
}

async function kernelsView(app) {
  const details = await app.source.details(app.capture, app.rank.rank);
  if (!details) return notInFile("kernels", app.rank);
  if (!details.kernels.length) return emptyState("No kernels in this trace", "It holds no device activity. For work on the CPU, see Operators.");
  const launchersOf = (row) => (row.launchers.length ? row.launchers : [{ operator: row.operator }]);
  const share = (row, one) => (row.launchers.length > 1 ? `${percent(one.total_us / (row.total_us || 1))}, ${counted(one.count, "call")}: ` : "");
  const launchers = (row) => launchersOf(row).map((one) => share(row, one) + (one.operator ?? (row.in_graph ? "a graph" : "not in the trace"))).join("\n");
  const columns = [
    ["Kernel", "name"],
    ["Kind", "kind"],
    ["Launched by", launchers],
    ["Source", (row) => row.source ?? [...new Set(row.launchers.map((one) => one.source))].filter(Boolean).join("\n")],
    ["Calls", "count", count],
    ["Total", "total_us", duration],
    ["Mean", (row) => row.total_us / row.count, duration],
    ["Longest", "max_us", duration],
  ];
  const { device } = app.rank;
  return card(
    `Kernels of rank ${app.rank.rank}, ${extentOf(app.rank)}`,
    note(`From its first kernel to its last, the device is idle for ${percent(device.idle_us / (device.span_us || 1))} of ${duration(device.span_us)}.`),
    dataTable("kernels", details.kernels, columns, { sortBy: "Total", ...kernelLinks(app, details.kernels) }),
  );
}
