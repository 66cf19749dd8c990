// Findings, and the way from each to its evidence.

// Other findings lead to their event in the timeline.
const EVIDENCE_TABS = {
  straggler: "Ranks",
  imbalance: "Ranks",
  communication: "Ranks",
  padding: "Operators",
  python: "Code",
  waiting: "Code",
  memory_growth: "Memory",
  out_of_memory: "Memory",
};

const isStraggler = (capture, rank) => capture.findings.some((finding) => finding.id === "straggler" && finding.ranks.includes(rank));
const rankLabel = (capture, rank) => `Rank ${rank}${isStraggler(capture, rank) ? " (straggler)" : ""}`;
const notInFile = (what, rank) =>
  emptyState(`This file has no ${what} for rank ${rank.rank}`, `To stay small it keeps only the most telling ranks. To see this one, run: profiler report ${rank.trace}`);

// Each of these gives the changes of the address that lead there.
const rankInTimeline = (rank) => ({ tab: "Timeline", rank, find: null, event: null, zoom: null, scroll: null });
const eventInTimeline = (rank, { name, start_us: start }) => ({ ...rankInTimeline(rank), find: name, event: `${rank},at,${start}` });
/** The longest event that has this name or this source line, and these shapes if any are given. */
const longestInTimeline = (rank, text, shapes = "") => ({ ...rankInTimeline(rank), find: text, event: `${rank},longest,${shapes}` });

function stepInTimeline(capture, number, stepNumber) {
  const rank = capture.ranks.find((one) => one.rank === number);
  const step = rank.steps.find((one) => one.step === stepNumber);
  const end = step && Math.max(step.start_us + step.duration_us, rank.step_spans[stepNumber]?.[1] ?? 0);
  return { ...rankInTimeline(number), zoom: step && [step.start_us, end].map((time) => time + rank.aligned_start_us) };
}

/** One small operator shows little. The milliseconds around it show how many there are. */
function amongOthers(capture, number, event) {
  const at = event.start_us + capture.ranks.find((one) => one.rank === number).aligned_start_us;
  return { ...eventInTimeline(number, event), zoom: [at - 1000, at + 1000] };
}

function evidenceFor(capture, finding) {
  const rank = finding.event?.[0] ?? capture.telling.find((number) => finding.ranks.includes(number)) ?? finding.ranks[0];
  const tab = EVIDENCE_TABS[finding.id];
  if (tab) return { tab, rank, call: null, place: tab === "Code" ? finding.where : null };
  if (finding.event && finding.id === "small_ops") return amongOthers(capture, ...finding.event);
  if (finding.event) return eventInTimeline(...finding.event);
  if (finding.fix?.endsWith("_optimizer")) return longestInTimeline(rank, "Optimizer.step");
  return finding.id === "graph_break" ? longestInTimeline(rank, "Torch-Compiled Region") : rankInTimeline(rank);
}

function gainFigure({ finding, gain, range }) {
  if (gain) return [figure(gain, finding.fix === "capture_more_steps" ? "saved without this delay" : "saved by its fix"), note(range)];
  return isOver(finding) ? figure("Over", "a past hang") : figure("!", finding.saving ? "little gain by itself" : finding.id.replaceAll("_", " "));
}

/** An item is a finding, its gain, and for a straggler the finding that says why it is late. */
function findingItem(item, onEvidence, choice) {
  const { finding, cause, evidence } = item;
  return el(
    "article",
    { class: isOver(finding) ? "finding over" : "finding" },
    el("div", {}, gainFigure(item), choice),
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
