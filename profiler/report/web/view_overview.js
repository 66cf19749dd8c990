// The verdict, the critical path, the findings, and where the step went.

const CAUSES = {
  compute: ["forward", "Computation"],
  small_ops: ["backward", "Small operators"],
  python: ["optimizer", "Python"],
  waiting: ["waiting", "Waiting"],
  data_loading: ["data", "Data loading"],
  communication: ["communication", "Communication"],
  copies: ["yellow", "Copies"],
  host_sync: ["vermilion", "Waits for the device"],
  gc_pause: ["olive", "Garbage collection"],
  recompile: ["violet", "Compilation"],
  startup: ["sand", "Start-up"],
  allocator: ["teal", "Allocator"],
  unknown: ["other", "Not shown by the trace"],
  uncaptured: ["other", "Work outside the captured steps"],
};

const LARGEST_KERNELS = 5;

const onRank = ({ capture, rank }) => (capture.ranks.length > 1 ? `, on rank ${rank.rank}` : "");
const eachStep = ({ rank }) => (rank.steps.length ? "Each step" : "Time");

const rankRows = (app) =>
  app.capture.ranks.map((rank) => ({
    label: rankLabel(app.capture, rank.rank),
    parts: meanStepParts(rank),
    blamed: isStraggler(app.capture, rank.rank),
    onPick: () => app.go({ rank: rank.rank }),
  }));

function pathBar(app) {
  const { critical_path: path, reported_step_us: step, ranks } = app.capture;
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
    linkOn("See the critical path in the timeline", () => app.go({ ...rankInTimeline(app.capture.ranks_on_path[0]), path: null, alone: null })),
  ];
}

/** Analysis has replayed every set of the first few fixes. The address holds the chosen set as bits. */
function findingsCard(app) {
  const { items, steps_with_fixes: steps, reported_step_us: step } = app.capture;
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

function kernelsCard(app, kernels) {
  const rows = kernels.toSorted((a, b) => b.step_us - a.step_us).slice(0, LARGEST_KERNELS);
  const columns = [["Kernel", "name"], ["Does", "category"], [eachStep(app), "step_us", duration]];
  return card(
    `What the GPU runs${onRank(app)}`,
    note("A kernel is one function that runs on the GPU. These take the most time."),
    dataTable("largest kernels", rows, columns, kernelLinks(app, kernels)),
    linkOn("See all kernels", () => app.go({ tab: "Kernels" })),
  );
}

/** The three accounts: the computation against its limit, the memory, and the whole job's time. */
async function accountCards(app) {
  const { capture, rank, source } = app;
  const [details, runs] = await Promise.all([source.details(capture, rank.rank), source.runs()]);
  const run = runs.findLast((one) => one.wall_clock?.total_seconds > 0 && one.wall_clock.attempts.some((attempt) => attempt.run === rank.run));
  const cards = present([
    details?.roofline?.operators.length > 0 && rooflineCard(app, details.roofline),
    details?.kernels.length > 0 && kernelsCard(app, details.kernels),
    capture.memory_notes.length > 0 && memoryAccountCard(capture, details?.memory_budget, linkOn("See the memory over time", () => app.go({ tab: "Memory" }))),
    run && wallClockSummary(run.wall_clock, () => app.go({ tab: "Monitor", run: run.name })),
  ]);
  return cards.length > 0 && el("div", { class: "accounts" }, cards);
}

async function overviewView(app) {
  const { capture, rank } = app;
  const hasPath = capture.critical_path.length > 0;
  const steps = rank.steps.map((step) => {
    const [start, end] = rank.step_spans[step.step] ?? [0, 0];
    const onPick = () => app.go(stepInTimeline(capture, rank.rank, step.step));
    return { label: `Step ${step.step}${step.complete ? "" : " (cut short)"}`, parts: phaseParts(step, end - start), onPick };
  });
  const facts = [rank.host && `Host ${rank.host}`, counted(rank.event_count, "event"), rank.options.level, rank.pause_ms && `the capture paused the job for ${duration(rank.pause_ms * 1e3)}`];
  return [
    warningsOf(capture.warnings),
    el("section", { class: "card" }, el("h2", { class: "verdict" }, capture.verdict), hasPath && pathBar(app), el("ul", { class: "facts" }, capture.notes.map((text) => el("li", {}, text)))),
    besideLines(capture.items.length > 0 && findingsCard(app), linesCard("The costliest lines", capture)),
    await accountCards(app),
    capture.not_checked.length > 0 && card("Not checked", capture.not_checked.map((text) => note(text[0].toUpperCase() + text.slice(1)))),
    rank.event_count > 0 && [
      card(rank.steps.length ? "Where the mean recorded step went" : "Where the time went", stackedChart(rankRows(app))),
      card(capture.ranks.length > 1 ? `Each step of rank ${rank.rank}` : "Each step", steps.length ? stackedChart(steps) : note("This trace has no step marks, so it counts as one step."), note(facts.filter(Boolean).join(" · "))),
    ],
  ];
}
