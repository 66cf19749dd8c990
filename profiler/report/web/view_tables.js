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

async function operatorsView(app) {
  const { rank, state } = app;
  const details = await app.source.details(app.capture, rank.rank);
  if (!details) return notInFile("operators", rank);
  const grouping = state.grouping ?? "operators";
  const [, columns, remedy] = GROUPINGS[grouping];
  const options = Object.entries(GROUPINGS).map(([key, [title]]) => [key, title]);
  const sortBy = { operators: rank.device ? "Self device" : "Self host", shapes: rank.device ? "Total device" : "Self host" }[grouping] ?? "Host";
  return card(
    `Operators of rank ${rank.rank}, over the whole capture`,
    el("div", { class: "controls" }, picker("Group by", options, grouping, (key) => app.go({ grouping: key }))),
    details[grouping].length ? dataTable("operators", details[grouping], columns, { sortBy, query: state.query }) : note(`This capture has none. ${remedy}`),
  );
}

async function kernelsView(app) {
  const details = await app.source.details(app.capture, app.rank.rank);
  if (!details) return notInFile("kernels", app.rank);
  if (!details.kernels.length) return emptyState("No kernels in this trace", "It holds no device activity. For work on the CPU, see Operators.");
  const sources = new Map(details.operators.map((operator) => [operator.name, operator.source]));
  const columns = [
    ["Kernel", "name"],
    ["Kind", "kind"],
    ["Launched by", "operator"],
    ["Source", (row) => sources.get(row.operator)],
    ["Calls", "count", count],
    ["Total", "total_us", duration],
    ["Mean", (row) => row.total_us / row.count, duration],
    ["Longest", "max_us", duration],
  ];
  return card(`Kernels of rank ${app.rank.rank}, over the whole capture`, dataTable("kernels", details.kernels, columns, { sortBy: "Total" }));
}
