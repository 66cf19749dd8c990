// The monitor: step times through the whole run, with slow steps and captures marked.

function monitorCharts(rank) {
  if (!rank.stretches.length) return note("This rank has no chart here. Its scalars are in TensorBoard's Time Series tab.");
  // A stretch is [first step, steps, total time, longest step, host bytes, device bytes].
  const line = (label, colour, value) => ({ label, colour, points: rank.stretches.map((stretch) => [stretch[0], value(stretch)]) });
  const xFormat = (step) => `step ${count(step)}`;
  const memory = [line("Host", "forward", (s) => s[4]), rank.peak_device_bytes && line("Device", "data", (s) => s[5] ?? 0)].filter(Boolean);
  return [
    legend([["forward", "Mean"], ["other", "Longest"], ["slow", "Slow step"], ["optimizer", "Capture"]]),
    lineChart({
      label: "Step time",
      series: [line("Mean", "forward", (s) => s[2] / s[1]), line("Longest", "other", (s) => s[3])],
      marks: rank.slow_steps.map((slow) => ({ x: slow.step, y: slow.duration_us, text: `Step ${slow.step}, ${duration(slow.duration_us)}: ${slow.where}` })),
      bands: rank.captures.map(([from, to]) => ({ from, to, text: `Capture of steps ${from} to ${to - 1}` })),
      xFormat,
      yFormat: duration,
    }),
    el("h2", {}, "Memory"),
    legend(memory.map(({ colour, label }) => [colour, label])),
    lineChart({ label: "Memory", series: memory, xFormat, yFormat: bytes }),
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
  return rows.length > 0 && card("The steps that led up to it", dataTable("steps", rows, columns, { sortBy: "Step" }));
}

async function monitorView(app) {
  const runs = await app.source.runs();
  if (!runs.length) return emptyState("The monitor has no figures here", "Set monitor.enable: true, and open the job's whole save_path rather than one capture.");
  const run = runs.find((one) => one.name === app.state.run) ?? runs.find((one) => app.capture?.name.includes(one.name)) ?? runs.at(-1);
  if (!run.ranks.length) {
    const choice = runs.length > 1 && picker("Run", runs.map((one) => [one.name, one.name]), run.name, (name) => app.go({ run: name }));
    const findings = run.findings.length ? findingList(run.findings.map((finding) => [finding])) : note(run.verdict);
    return [run.warnings.map((text) => warning(text)), card(`Flight recorder of ${run.name}`, choice, findings)];
  }
  const rank = run.ranks.find((one) => one.rank === (app.state.rank ?? app.rank?.rank)) ?? run.ranks[0];
  const slowSteps = run.ranks.flatMap((one) => one.slow_steps);
  const slowColumns = [["Where", "where"], ["Rank", (row) => String(row.rank)], ["Step", "step", count], ["Took", "duration_us", duration], ["Normal", "normal_us", duration]];
  const timerColumns = [["Timer", "name"], ["Steps", "count", count], ...["mean", "p50", "p90", "p99", "max"].map((key) => [key, `${key}_us`, duration])];
  return [
    run.warnings.map((text) => warning(text)),
    run.findings.length > 0 && card("Findings over the whole run", findingList(run.findings.map((finding) => [finding]))),
    card(
      "Step time",
      el(
        "div",
        { class: "controls" },
        picker("Run", runs.map((one) => [one.name, one.name]), run.name, (name) => app.go({ run: name })),
        picker("Monitored rank", run.ranks.map((one) => [one.rank, String(one.rank)]), rank.rank, (number) => app.go({ rank: number })),
      ),
      el(
        "div",
        { class: "figures" },
        figure((rank.steps_per_second ?? 0).toPrecision(3), "steps a second"),
        rank.samples_per_second && figure(count(rank.samples_per_second), "samples a second"),
        figure(count(rank.slow_step_count), "slow steps"),
      ),
      monitorCharts(rank),
    ),
    slowSteps.length > 0 && card("Slow steps", dataTable("slow steps", slowSteps, slowColumns, { sortBy: "Took" })),
    incidentCard(run),
    rank.timers.length > 0 && card(`Time in each step on rank ${rank.rank}`, dataTable("timers", rank.timers, timerColumns)),
  ];
}
