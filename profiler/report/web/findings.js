// Findings, and the way from each to its evidence.

const EVIDENCE = {
  straggler: { tab: "Ranks" },
  imbalance: { tab: "Ranks" },
  communication: { tab: "Ranks" },
  allocator: { tab: "Timeline", byCulprit: true },
  startup: { tab: "Timeline", byCulprit: true },
  unfused: { tab: "Operators" },
  slow_matmul: { tab: "Operators" },
  padding: { tab: "Operators" },
  recomputation: { tab: "Operators" },
  graph_break: { tab: "Timeline", find: "Torch-Compiled Region" },
  data_loading: { tab: "Timeline", byCulprit: true },
  gc_pause: { tab: "Timeline", find: "Garbage collection" },
  recompile: { tab: "Timeline", find: "dynamo_timed" },
  host_sync: { tab: "Timeline", byCulprit: true },
  copies: { tab: "Timeline", byCulprit: true },
  python: { tab: "Code" },
  small_ops: { tab: "Operators" },
  memory_growth: { tab: "Memory" },
  out_of_memory: { tab: "Memory" },
};

const isStraggler = (capture, rank) => capture.findings.some((finding) => finding.id === "straggler" && finding.ranks.includes(rank));
const rankLabel = (capture, rank) => `Rank ${rank}${isStraggler(capture, rank) ? " (straggler)" : ""}`;
const notInFile = (what, rank) =>
  emptyState(`This file has no ${what} for rank ${rank.rank}`, `To stay small it keeps only the most telling ranks. To see this one, run: profiler report ${rank.trace}`);

/** Where the address leads for the first event that has `text` in its name or its source line. */
const foundInTimeline = (text) => ({ tab: "Timeline", find: text, event: text ? "first" : null, zoom: null });

function stepInTimeline(capture, number, stepNumber) {
  const rank = capture.ranks.find((one) => one.rank === number);
  const step = rank.steps.find((one) => one.step === stepNumber);
  const from = step && rank.aligned_start_us + step.start_us;
  return { tab: "Timeline", rank: number, event: null, find: null, zoom: step && [from, from + step.duration_us] };
}

function evidenceFor(capture, finding) {
  const rank = capture.ranks.find((one) => one.rank === finding.ranks[0]);
  const { tab = "Timeline", byCulprit, find } = EVIDENCE[finding.id] ?? {};
  if (tab === "Code") return { tab, rank: rank?.rank, call: null, place: finding.where };
  return { ...(tab === "Timeline" && foundInTimeline(byCulprit ? rank?.symptoms[finding.id]?.culprit : find)), tab, rank: rank?.rank };
}

/** An item is a finding, its gain, and for a straggler the finding that says why it is late. */
function findingItem({ finding, cause, evidence, gain }, onEvidence, choice) {
  return el(
    "article",
    { class: "finding" },
    el("div", {}, gain ? figure(gain, "saved by its fix") : figure("!", finding.saving ? "little gain by itself" : finding.id.replaceAll("_", " ")), choice),
    el(
      "div",
      {},
      el("h3", {}, finding.message, cause && ` ${cause.message}`),
      finding.where && el("p", {}, el("code", {}, finding.where)),
      el("p", {}, `Fix: ${finding.advice} ${finding.saving}`),
      el("ul", {}, evidence.map((line) => el("li", {}, line))),
      onEvidence && controls(link("See the evidence →", () => onEvidence(finding)), cause && link("See its cause →", () => onEvidence(cause))),
    ),
  );
}
