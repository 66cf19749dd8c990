// Two captures compared.

function changeCard(title, before, after) {
  const [old, now] = [new Map(Object.entries(before)), new Map(Object.entries(after))];
  const rows = [...new Set([...old.keys(), ...now.keys()])]
    .map((name) => ({ name, before: old.get(name) ?? 0, after: now.get(name) ?? 0 }))
    .filter((row) => row.before || row.after)
    .sort((a, b) => Math.abs(b.after - b.before) - Math.abs(a.after - a.before));
  const columns = [
    ["Name", "name"],
    ["Baseline", "before", duration],
    ["This capture", "after", duration],
    ["Change", (row) => row.after - row.before, signed(duration)],
    ["Change, %", (row) => (row.before ? row.after / row.before - 1 : null), signed(percent)],
  ];
  return rows.length > 0 && card(title, dataTable(title, rows, columns));
}

async function compareView(app) {
  const { capture, entries } = app;
  const others = entries.filter((entry) => entry.name !== capture.name);
  if (!others.length) return emptyState("There is only one capture here", "Open a folder that holds two, such as the job's whole save_path.");
  const position = entries.findIndex((entry) => entry.name === capture.name);
  const entry = others.find((one) => one.name === app.state.baseline) ?? others[Math.max(position - 1, 0)];
  const baseline = await app.source.capture(entry);
  const choice = el("div", { class: "controls" }, picker("Baseline", others.map((one) => [one.name, one.name]), entry.name, (name) => app.go({ baseline: name })));
  if (!baseline.ranks.length) return card("That capture has no readable rank", choice);
  const [before, after] = [baseline.means, capture.means];
  const change = after.step.step / (before.step.step || 1) - 1;
  const row = (label, means) => ({ label, parts: PHASES.map(([key, title]) => [key, title, means.phases[key] ?? 0]) });
  return [
    card(
      change >= 1
        ? `A step takes ${count(change + 1)} times as long as in the baseline`
        : `A step is ${percent(Math.abs(change))} ${change > 0 ? "slower" : "faster"} than in the baseline`,
      choice,
      stackedChart([row("Baseline", before), row("This capture", after)]),
      note("All times are for one step, as the mean over steps and ranks."),
    ),
    changeCard("Operators, by self host time", before.operators, after.operators),
    changeCard("Kernels", before.kernels, after.kernels),
  ];
}
