// The job's state on every view, and a banner when it hangs or has died.

const ALARMING_STATES = ["hung", "silent", "failed", "killed"];

/** The run that matters now: one that hangs, else the newest that is alive, else the newest. */
const currentRun = (runs) => runs.findLast((run) => run.is_alive && run.state === "hung") ?? runs.findLast((run) => run.is_alive) ?? runs.at(-1);
const isOver = (finding) => finding.id === "hang" && finding.cause === "ended";

/** A file keeps the state that the job had when the report was made. */
function stateText(source, run, withAge) {
  const age = Math.max(Date.now() / 1000 - run.heard_at, 0);
  const heard = `Last heard at ${new Date(run.heard_at * 1000).toLocaleString()}${withAge ? `, ${longTime(age)} ago` : ""}.`;
  return `${source.isLive ? "State" : "State when this file was made"}: ${run.state}. ${run.heard_at ? heard : ""}`;
}

function jobStateBar(app) {
  const [state, alarm] = [el("p", { class: "note", id: "job-state" }), el("div", { class: "alarm", role: "alert", hidden: "" })];

  async function show() {
    const runs = (await app.source.runs()).filter((one) => one.ranks.length);
    const run = currentRun(runs);
    state.textContent = run ? `${runs.length > 1 ? `Run ${run.name}. ` : ""}${stateText(app.source, run, app.source.isLive)}` : "";
    const hang = run?.findings.find((finding) => finding.id === "hang" && !isOver(finding));
    const text = ALARMING_STATES.includes(run?.state) ? run.headline || hang?.message || `The job is ${run.state}.` : "";
    // A screen reader reads an alert again whenever it is rebuilt.
    if (text !== alarm.firstChild?.textContent) alarm.replaceChildren(el("b", {}, text), " ", link("Open Monitor →", () => app.go({ tab: "Monitor", run: null })));
    alarm.hidden = !text;
  }

  return { state, alarm, show };
}
