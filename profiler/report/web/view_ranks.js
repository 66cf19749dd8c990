// Ranks side by side, and the collectives that tie them together.

async function ranksView(app) {
  const { capture, rank } = app;
  const details = await app.source.details(capture, rank.rank);
  const straggler = capture.findings.find((finding) => finding.id === "straggler");
  const phase = (index) => (row) => row.breakdown && phaseParts(row)[index][2];
  const rows = [...capture.ranks, ...capture.unreadable.map((bad) => ({ rank: bad.rank ?? "?", problem: `Unreadable: ${bad.error}` }))];
  const rankColumns = [
    ["Rank", (row) => rankLabel(capture, row.rank)],
    ["Host", "host"],
    ["Problem", "problem"],
    ["Step", "step_us", duration],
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
    ["Waiting", "wait_us", duration],
    ["Transfer", "transfer_us", duration],
    ["Bandwidth", "bytes_per_second", bandwidth],
  ];
  rows.sort((a, b) => Boolean(b.problem || isStraggler(capture, b.rank)) - Boolean(a.problem || isStraggler(capture, a.rank)));
  return [
    card(
      "The mean step of each rank",
      straggler ? el("p", { class: "blamed", style: { margin: 0 } }, straggler.message) : note("No rank holds the others back."),
      stackedChart(rankRows(app)),
      note("Ranks that work in step all have the same step time. The one to blame is the one that does not wait."),
    ),
    card("Ranks", dataTable("ranks", rows, rankColumns, { onPick: (row) => row.problem || app.go({ rank: row.rank }) })),
    details?.collectives.length > 0 && card(`Collectives of rank ${rank.rank}`, dataTable("collectives", details.collectives, collectiveColumns, { sortBy: "Duration" })),
  ];
}
