// The findings, and where the step went.

const EVIDENCE = {
  straggler: { tab: "Ranks" },
  imbalance: { tab: "Ranks" },
  communication: { tab: "Ranks" },
  allocator: { tab: "Timeline", byCulprit: true },
  startup: { tab: "Timeline", byCulprit: true },
  unfused: { tab: "Operators" },
  slow_matmul: { tab: "Operators" },
  data_loading: { tab: "Timeline", byCulprit: true },
  gc_pause: { tab: "Timeline", query: "Garbage collection" },
  recompile: { tab: "Timeline", query: "dynamo_timed" },
  host_sync: { tab: "Timeline", byCulprit: true },
  copies: { tab: "Timeline", byCulprit: true },
  small_ops: { tab: "Operators" },
  memory_growth: { tab: "Memory" },
  out_of_memory: { tab: "Memory" },
};

const isStraggler = (capture, rank) => capture.findings.some((finding) => finding.id === "straggler" && finding.ranks.includes(rank));
const rankLabel = (capture, rank) => `Rank ${rank}${isStraggler(capture, rank) ? " (straggler)" : ""}`;
const notInFile = (what, rank) =>
  emptyState(`This file has no ${what} for rank ${rank.rank}`, `To stay small it keeps only the most telling ranks. To see this one, run: profiler report ${rank.trace}`);

/** Each item is a finding, and for a straggler the finding that says why it is late. */
const findingList = (items, onEvidence) => items.map(([finding, cause]) => findingItem(finding, cause, onEvidence));

function findingItem(finding, cause, onEvidence) {
  return el(
    "article",
    { class: "finding" },
    finding.share ? figure(percent(finding.share), "of step time") : figure("↗", "memory"),
    el(
      "div",
      {},
      el("h3", {}, finding.message),
      el("p", {}, finding.advice),
      el("ul", {}, [...finding.evidence, ...(cause?.evidence.slice(1, 2) ?? [])].map((line) => el("li", {}, line))),
      onEvidence && link("See the evidence →", () => onEvidence(finding)),
      onEvidence && cause && el("p", {}, link("See its cause →", () => onEvidence(cause))),
    ),
  );
}

function evidenceFor(capture, finding) {
  const rank = capture.ranks.find((one) => one.rank === finding.ranks[0]);
  const place = { tab: "Timeline", ...EVIDENCE[finding.id], rank: rank?.rank };
  return place.byCulprit ? { ...place, query: rank?.symptoms[finding.id]?.culprit } : place;
}

const rankRows = (app) =>
  app.capture.ranks.map((rank) => ({
    label: rankLabel(app.capture, rank.rank),
    parts: phaseParts(rank),
    blamed: isStraggler(app.capture, rank.rank),
    onPick: () => app.go({ rank: rank.rank }),
  }));

function deviceCard({ rank, device }) {
  const parts = [
    ["forward", "Compute", device.compute_us],
    ["communication", "Exposed communication", device.exposed_communication_us],
    ["data", "Exposed copies", Math.max(device.span_us - device.idle_us - device.compute_us - device.exposed_communication_us, 0)],
    ["other", "Idle", device.idle_us],
  ];
  return card(`The device of rank ${rank}`, stackedChart([{ label: counted(device.kernel_count, "kernel"), parts }]));
}

function overviewView(app) {
  const { capture, rank } = app;
  const findings = findingList(capture.items, (finding) => app.go(evidenceFor(capture, finding)));
  if (!rank.event_count) return [card("Verdict", el("h3", {}, capture.verdict), capture.notes.map((line) => note(line))), findings.length > 0 && card("Findings", findings)];
  const steps = rank.steps.map((step) => ({ label: `Step ${step.step}${step.complete ? "" : " (cut short)"}`, parts: phaseParts(step) }));
  const facts = [rank.host && `Host ${rank.host}`, counted(rank.event_count, "event"), rank.options.level, rank.pause_ms && `the capture paused the job for ${duration(rank.pause_ms * 1e3)}`];
  const path = capture.critical_path.filter((part) => part.time_us >= 0.005 * capture.step_us).map((part) => `${part.cause} ${percent(part.time_us / capture.step_us)}${part.where ? ` (${part.where})` : ""}`);
  return [
    card("Verdict", el("h3", {}, capture.verdict), note(`Critical path: ${path.join(", ")}.`), capture.notes.map((line) => note(line))),
    card("Findings", findings.length ? findings : note("Nothing stands out: nothing that the trace shows would shorten the step by much.")),
    card(rank.steps.length ? "Where the mean step went" : "Where the time went", stackedChart(rankRows(app))),
    card(`Each step of rank ${rank.rank}`, steps.length ? stackedChart(steps) : note("This trace has no step marks, so it counts as one step."), note(facts.filter(Boolean).join(" · "))),
    rank.device && deviceCard(rank),
  ];
}
