// The verdict, the critical path, the findings, and where the step went.

const CAUSES = {
  compute: ["forward", "Computation"],
  small_ops: ["backward", "Small operators"],
  python: ["optimizer", "Python"],
  data_loading: ["data", "Data loading"],
  communication: ["communication", "Communication"],
  copies: ["yellow", "Copies"],
  host_sync: ["vermilion", "Waits for the device"],
  gc_pause: ["olive", "Garbage collection"],
  recompile: ["violet", "Compilation"],
  startup: ["sand", "Start-up"],
  allocator: ["teal", "Allocator"],
  unknown: ["other", "Unknown"],
};

const HOST_TIMES = "These lengths are as the host marked them. In the verdict, a step lasts until its device work ends, so the two can differ.";

const rankRows = (app) =>
  app.capture.ranks.map((rank) => ({
    label: rankLabel(app.capture, rank.rank),
    parts: phaseParts(rank),
    blamed: isStraggler(app.capture, rank.rank),
    onPick: () => app.go({ rank: rank.rank }),
  }));

function pathBar(app) {
  const { critical_path: path, told_step_us: step, ranks } = app.capture;
  const parts = path.map(({ cause, time_us: recorded, unrecorded_us: unrecorded, where, during, ranks: own }) => {
    const time = unrecorded ?? recorded;
    const [colour, name] = CAUSES[cause] ?? ["other", cause];
    const who = own.length === 1 && ranks.length > 1 ? ` on rank ${own[0]}` : "";
    return { colour, share: time / step, text: `${name}${during ? ` in ${during}` : ""} ${percent(time / step)}${who}${where ? `, ${where}` : ""}`, time };
  });
  const piece = ({ colour, share, text, time }) =>
    el("span", { class: colour, style: { flex: `${share} 0 0` }, ...hint(`${text}\n${duration(time)}`) }, share > 0.04 && percent(share));
  return [
    el("div", { class: "stack path", role: "img", "aria-label": `Critical path: ${parts.map((part) => part.text).join("; ")}` }, parts.map(piece)),
    legend(parts.filter((part) => part.share >= 0.005).map((part) => [part.colour, part.text])),
    el("div", {}, link("See the critical path in the timeline →", () => app.go({ ...foundInTimeline(null), path: null }))),
  ];
}

/** Analysis has replayed every set of the first few fixes. The address holds the chosen set as bits. */
function findingsCard(app) {
  const { items, steps_with_fixes: steps, told_step_us: step } = app.capture;
  const outcome = el("p", { class: "outcome", id: "with-fixes", "aria-live": "polite" });
  let chosen = (address.numbers("fixes")?.[0] ?? 0) & (steps.length - 1);

  function show() {
    outcome.textContent = chosen
      ? `The chosen fixes would take the step from ${duration(step)} to about ${steps[chosen]}.`
      : "Choose fixes to see the step that they would give together.";
  }

  function choice(index) {
    const bit = 2 ** index;
    const flip = () => ((chosen ^= bit), address.keep({ fixes: chosen || null }), show());
    return bit < steps.length && el("label", { class: "choice" }, checkbox(`Apply fix ${index + 1}`, Boolean(chosen & bit), flip), "Apply");
  }

  show();
  const onEvidence = (finding) => app.go(evidenceFor(app.capture, finding));
  return card("Findings", steps.length > 1 && outcome, items.map((item, index) => findingItem(item, onEvidence, choice(index))));
}

function overviewView(app) {
  const { capture, rank } = app;
  const hasPath = capture.critical_path.length > 0;
  const steps = rank.steps.map((step) => ({
    label: `Step ${step.step}${step.complete ? "" : " (cut short)"}`,
    parts: phaseParts(step),
    onPick: () => app.go(stepInTimeline(capture, rank.rank, step.step)),
  }));
  const facts = [rank.host && `Host ${rank.host}`, counted(rank.event_count, "event"), rank.options.level, rank.pause_ms && `the capture paused the job for ${duration(rank.pause_ms * 1e3)}`];
  return [
    warningsOf(capture.warnings),
    el("section", { class: "card" }, el("h2", { class: "verdict" }, capture.verdict), hasPath && pathBar(app), capture.notes.map(note)),
    capture.items.length > 0 && findingsCard(app),
    capture.not_checked.length > 0 && card("Not checked", capture.not_checked.map((text) => note(text[0].toUpperCase() + text.slice(1)))),
    rank.event_count > 0 && [
      card(rank.steps.length ? "Where the mean recorded step went" : "Where the time went", stackedChart(rankRows(app)), rank.device && note(HOST_TIMES)),
      card(capture.ranks.length > 1 ? `Each step of rank ${rank.rank}` : "Each step", steps.length ? stackedChart(steps) : note("This trace has no step marks, so it counts as one step."), note(facts.filter(Boolean).join(" · "))),
    ],
  ];
}
