// Ranks side by side, and the collectives that tie them together.

async function ranksView(app) {
  const { capture, rank } = app;
  const details = await app.source.details(capture, rank.rank);
  const phase = (index) => (row) => row.breakdown && meanStepParts(row)[index][2];
  const rows = [...capture.ranks, ...capture.unreadable.map((bad) => ({ rank: bad.rank ?? "?", problem: `Unreadable: ${bad.error}` }))];
  const rankColumns = [
    ["Rank", (row) => rankLabel(capture, row.rank)],
    ["Host", "host"],
    ["Worker", "worker"],
    ["Problem", "problem"],
    ["Step", (row) => row.own_step_us ?? row.step_us, duration],
    ...PHASES.map(([key, label], index) => [key === "waiting" ? "Waiting" : label, phase(index), duration]),
    ["Clock offset", "clock_offset_us", signed(duration)],
  ];
  const collectiveColumns = [
    ["Collective", "name"],
    ["Group", "group"],
    ["Step", "step", String],
    ["Size", "bytes", bytes],
    ["Duration", "duration_us", duration],
    ["Not hidden", "exposed_us", duration],
    ["Holds up the step", (row) => row.on_path_us ?? row.exposed_us, duration],
    ["Until the last rank came", "wait_us", duration],
    ["Came last", (row) => row.last && `Rank ${row.last[0]}`],
    ["Transfer", "transfer_us", duration],
    ["Bandwidth", "bytes_per_second", bandwidth],
  ];
  rows.sort((a, b) => Boolean(b.problem || isStraggler(capture, b.rank)) - Boolean(a.problem || isStraggler(capture, a.rank)));
  const calls = (details?.collectives ?? []).map((call, index) => ({ ...call, index }));
  const toTimeline = (call) => app.go({ ...rankInTimeline(rank.rank), event: collectiveKey(rank.rank, call.index) });
  return [
    el("section", { class: "card" }, el("h2", { class: "verdict" }, capture.on_ranks), capture.heat_map && heatMap(app, capture.heat_map)),
    warningsOf(capture.warnings),
    rank.event_count > 0 &&
      card(
        "The mean step of each rank",
        stackedChart(rankRows(app)),
        capture.ranks.length > 1 && note("Ranks that wait for each other have about the same step time. The one to blame is the one that waits least."),
      ),
    card("Ranks", dataTable("ranks", rows, rankColumns, { onPick: (row) => row.problem || app.go(rankInTimeline(row.rank)) })),
    calls.length > 0 &&
      card(
        `Collectives of rank ${rank.rank}`,
        note(`No computation hides ${duration(sum(calls.map((call) => call.exposed_us)))} of them, ${extentOf(rank)}. That holds up the step unless the rank is waiting for its own CPU anyway.`),
        dataTable("collectives", calls, collectiveColumns, { sortBy: "Duration", onPick: toTimeline }),
      ),
  ];
}
