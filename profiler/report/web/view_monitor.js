// The monitor: the run's findings, and its step times with slow steps and captures marked.

const WHY_CAPTURED = {
  schedule: "on the config's schedule",
  monitor: "because the monitor saw a slowdown",
  command: "on a request from profiler trigger",
  file: "on an edit of profiler_config.json",
  signal: "on a signal",
  "trigger()": "because the program called trigger()",
};

function captureMarks(app, run, rank) {
  return rank.captures.map(([from, to]) => {
    const source = rank.capture_sources[from];
    const why = Object.hasOwn(WHY_CAPTURED, source) ? WHY_CAPTURED[source] : source ? `on a request from ${source}` : "for a reason that was not recorded";
    const entry = app.entries.find((one) => one.id.includes(`${run.name}_step${String(from).padStart(8, "0")}`));
    const steps = to - from > 1 ? `${from} to ${to - 1}` : from;
    const [ending, isUnfinished] = [run.is_alive ? "has not finished yet" : "never finished", rank.step > 0 && rank.step < to];
    const text = isUnfinished ? `A capture began at step ${from} ${why}, and ${ending}.` : `${to - from > 1 ? `Steps ${steps} were` : `Step ${steps} was`} captured ${why}.`;
    return { from, to, text, onPick: entry && (() => app.go({ capture: entry.id, tab: "Overview" })) };
  });
}

function monitorCharts(app, run, rank) {
  if (!rank.stretches.length) return note("This rank has no chart here. Its scalars are in TensorBoard's Time Series tab.");
  // A stretch is [first step, steps, total time, longest step, host bytes, device bytes].
  const line = (label, colour, value) => ({ label, colour, points: rank.stretches.map((stretch) => [stretch[0], value(stretch)]) });
  const bands = captureMarks(app, run, rank);
  const xFormat = (step) => `step ${count(step)}`;
  const memory = [line("Host", "forward", (s) => s[4]), rank.peak_device_bytes && line("Device", "data", (s) => s[5] ?? 0)].filter(Boolean);
  return [
    legend([["forward", "Mean"], ["other", "Longest"], ["slow", "Slow step"], ["optimizer", "Capture"]]),
    lineChart(app, {
      label: "Step time",
      series: [line("Mean", "forward", (s) => s[2] / s[1]), line("Longest", "other", (s) => s[3])],
      marks: rank.slow_steps.map((slow) => ({ x: slow.step, y: slow.duration_us, text: `Step ${slow.step}, ${duration(slow.duration_us)}: ${slow.where}` })),
      bands,
      zoomKey: "steps",
      hasOutliers: true,
      xFormat,
      yFormat: duration,
    }),
    bands.length > 0 && el("ul", { class: "captures" }, bands.slice(-12).map(({ text, onPick }) => el("li", {}, `${text} `, onPick ? link("Open the capture →", onPick) : "Its trace is not here."))),
    rank.memory?.chart.length > 1
      ? monitoredMemory(app, rank.memory)
      : [el("h2", {}, "Memory"), legend(memory.map(({ colour, label }) => [colour, label])), lineChart(app, { label: "Memory", series: memory, xFormat, yFormat: bytes, zoomKey: "steps" })],
  ];
}

/** The steps that led up to each slow step, hang, exception or SIGTERM, on all ranks. */
function incidentCard(run) {
  // A step is [number, when it began, its length, its timers, where].
  const rows = run.ranks.flatMap((one) =>
    one.incidents.flatMap(({ reason, step: last, steps }) => steps.map(([step, , took, timers, where]) => ({ incident: `Step ${last}: ${reason}`, rank: String(one.rank), step, took, where, ...timers }))),
  );
  const phases = ["data", "forward", "backward", "optimizer"].map((name) => [name, name, duration]);
  const columns = [["Before", "incident"], ["Rank", "rank"], ["Step", "step", count], ["Took", "took", duration], ...phases, ["Sampled at", "where"]];
  return rows.length > 0 && card("The steps before each incident", dataTable("steps", rows, columns));
}

async function monitorView(app) {
  const runs = await app.source.runs();
  if (!runs.length) return emptyState("The monitor has no figures here", "Set monitor.enable: true, and open the job's whole save_path rather than one capture.");
  const wanted = address.get("run");
  const run = wanted ? runs.find((one) => one.name === wanted) : currentRun(runs);
  if (!run) return goneNotice(`The run ${wanted}`, () => app.go({ run: null }));
  const findings = el(
    "section",
    { class: "card" },
    controls(el("h2", { class: "grow" }, run.ranks.length ? "Findings over the whole run" : "Flight recorder"), picker("Run", runs.map((one) => [one.name, one.name]), run.name, (name) => app.go({ run: name, steps: null, seconds: null }))),
    run.ranks.length > 0 && el("p", { id: "run-state" }, stateText(app.source, run), run.mfu > 0 && ` Its MFU is ${percent(run.mfu)}.`),
    (run.headline || !run.findings.length) && el("h3", {}, run.headline || run.verdict),
    run.items.map((item) => findingItem(item)),
  );
  const lead = [
    warningsOf(run.warnings),
    besideLines(findings, linesCard("The costliest lines of the whole run", run)),
    run.wall_clock?.total_seconds > 0 && wallClockCard(run.wall_clock),
  ];
  if (!run.ranks.length) return lead;
  const numbered = (number) => run.ranks.find((one) => one.rank === number);
  const asked = address.numbers("rank")?.[0];
  const rank = asked === undefined ? (numbered(run.findings[0]?.ranks[0]) ?? numbered(app.rank?.rank) ?? run.ranks[0]) : numbered(asked);
  if (!rank) return [lead, noSuchRank(app, "run")];
  const when = rank.state === "running" ? "" : ", while it ran";
  const slowSteps = run.ranks.flatMap((one) => one.slow_steps);
  const slowColumns = [["Where", "where"], ["Rank", (row) => String(row.rank)], ["Step", "step", count], ["Took", "duration_us", duration], ["Normal", "normal_us", duration]];
  const timerColumns = [["Timer", "name"], ["Steps", "count", count], ...["mean", "p50", "p90", "p99", "max"].map((key) => [key, `${key}_us`, duration])];
  return [
    lead,
    card(
      "Step time",
      controls(picker("Monitored rank", run.ranks.map((one) => [one.rank, String(one.rank)]), rank.rank, (number) => app.go({ rank: number }))),
      el(
        "div",
        { class: "figures" },
        figure((rank.steps_per_second ?? 0).toPrecision(3), `steps a second${when}`),
        rank.samples_per_second && figure(count(rank.samples_per_second), `samples a second${when}`),
        figure(count(rank.slow_step_count), "slow steps of its own"),
      ),
      slowSteps.some((slow) => slow.rank !== rank.rank) && note("A step in which this rank only waited is marked on the rank that was slow."),
      monitorCharts(app, run, rank),
    ),
    slowSteps.length > 0 && card("Slow steps", dataTable("slow steps", slowSteps, slowColumns, { sortBy: "Took" })),
    incidentCard(run),
    rank.timers.length > 0 && card(`Time in each step on rank ${rank.rank}`, dataTable("timers", rank.timers, timerColumns)),
  ];
}
