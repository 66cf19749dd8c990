// This capture against a baseline, as `profiler diff` tells it.

const CHANGE_TABLES = { causes: "Causes on the critical path", places: "Places", steps: "Steps", phases: "Phases", operators: "Operators, by self host time", kernels: "Kernels" };

function changeCard(app, key, changes) {
  const rows = changes.filter((row) => row.before_us || row.after_us);
  const columns = [
    ["Name", "name"],
    ["A", "before_us", duration],
    ["B", "after_us", duration],
    ["Change", "change_us", signed(duration)],
    ["Change, %", (row) => (row.change_percent === null ? null : row.change_percent / 100), signed(percent)],
  ];
  const onPick = ["operators", "kernels"].includes(key) && ((row) => app.go(longestInTimeline(app.rank?.rank ?? app.capture.telling[0], row.name)));
  const labels = key === "kernels" ? shortNames(rows.map((row) => row.name)) : new Map(key === "causes" ? Object.entries(CAUSES).map(([id, [, name]]) => [id, name]) : []);
  return rows.length > 0 && card(CHANGE_TABLES[key], dataTable(`changed ${key}`, rows, columns, { onPick, labels }));
}

function comparisonCards(app, diff) {
  if (!diff) return emptyState("This file has no comparison of these two", "It compares the latest captures, and each with the one before. Use the TensorBoard tab, or profiler diff.");
  if (diff.refusal) return [emptyState("These two cannot be compared", diff.refusal), warningsOf(diff.warnings)];
  const bar = (label, key) => ({ label, parts: diff.causes.map((one) => [...(CAUSES[one.name] ?? ["other", one.name]), one[key]]) });
  return [
    diff.unfit.length > 0 && warningsOf(diff.unfit),
    el(
      "section",
      { class: "card" },
      el("h2", { class: "verdict" }, diff.verdict),
      diff.causes.length > 0 && stackedChart([bar("A, the baseline", "before_us"), bar("B, this capture", "after_us")]),
      note("The bars are the critical paths. All times are means for one step, while the verdict's usual step leaves out the slowest and the fastest. Causes follow the path across ranks, a place is its highest rank's, and the other tables are means over ranks."),
    ),
    warningsOf(diff.warnings.slice(diff.unfit.length)),
    Object.keys(CHANGE_TABLES).map((key) => changeCard(app, key, diff[key])),
  ];
}

/** A neighbour in the list that was recorded earlier, on as many ranks and the same GPU. The list is by name, not by time. */
async function earlierCapture({ capture, entries, source }) {
  const position = entries.findIndex((entry) => entry.id === capture.id);
  const before = entries[position - 1] && (await source.capture(entries[position - 1].id));
  const kindOf = (one) => String([one?.ranks[0]?.world_size, one?.ranks[0]?.device_name]);
  const isAlike = (other) => other && (!other.ranks.length || !capture.ranks.length || kindOf(other) === kindOf(capture));
  if (isAlike(before) && before.began_ns <= capture.began_ns) return before;
  const after = entries[position + 1] && (await source.capture(entries[position + 1].id));
  return isAlike(after) && after.began_ns && after.began_ns < capture.began_ns ? after : null;
}

async function compareView(app) {
  const { capture, entries, source } = app;
  const wanted = address.get("baseline");
  if (!wanted && entries.length < 2) return emptyState("There is only one capture here", "Open a folder that holds two, such as the job's whole save_path.");
  const baseline = await (wanted ? source.capture(wanted) : earlierCapture(app));
  const choice = controls(capturePicker("Baseline", source.entries(), baseline?.id ?? wanted, (picked) => app.go({ baseline: picked })));
  if (!baseline) return [choice, wanted ? goneNotice(`The baseline ${wanted}`) : emptyState("No earlier capture of this job is next to it in the list", "Choose a baseline, or a later capture above.")];
  if (baseline.id === capture.id) return [choice, emptyState("This capture is the baseline", "Choose another capture above, or another baseline.")];
  const isLater = capture.began_ns > 0 && baseline.began_ns > capture.began_ns;
  return [choice, isLater && note("The baseline was recorded after this capture, so a slowdown over time reads as a gain."), comparisonCards(app, await source.comparison(baseline, capture))];
}
