// Where the job's time went, from the first process's start.

const ACTIVITY_COLOURS = {
  training: "optimizer",
  startup: "data",
  lost: "lost",
  down: "waiting",
  evaluation: "forward",
  checkpoint: "communication",
  first_batch: "first-batch",
  compile: "backward",
  stall: "stalled",
};

function wallClockCard(clock) {
  const width = clock.total_seconds / clock.slices.length;
  const names = Object.entries(clock.names);
  const rows = clock.slices.map((slice, at) => ({
    label: duration(at * width * 1e6),
    parts: names.map(([activity, name]) => [ACTIVITY_COLOURS[activity] ?? "other", name, (slice[activity] ?? 0) * 1e6]),
  }));
  const parts = clock.parts.map((part) => ({ ...part, name: clock.names[part.activity] ?? part.activity, time: part.seconds * 1e6 }));
  const columns = [["Activity", "name"], ["Where", "text"], ["Time", "time", duration], ["Share", (part) => part.seconds / clock.total_seconds, percent]];
  const attempts = clock.attempts.map((one) => `${one.run ?? "An attempt"}: ${one.last_step === null ? "no record" : one.state}`);
  return card(
    "The wall clock",
    el("h3", {}, clock.headline),
    rows.length > 0 && stackedChart(rows),
    attempts.length > 1 && el("ul", {}, attempts.map((text) => el("li", {}, text))),
    dataTable("parts of the wall clock", parts, columns, { sortBy: "Time" }),
  );
}

function wallClockSummary(clock, onOpen) {
  const spentIn = (activity) => sum(clock.parts.filter((part) => part.activity === activity).map((part) => part.seconds * 1e6));
  const parts = Object.entries(clock.names).map(([activity, name]) => [ACTIVITY_COLOURS[activity] ?? "other", name, spentIn(activity)]);
  return card("The wall clock", el("p", {}, clock.headline), shareBar(parts, duration), linkOn("See the whole job", onOpen));
}
