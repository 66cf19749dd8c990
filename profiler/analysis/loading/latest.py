"""Choose the latest capture or monitored run at a path, by the times that they recorded."""

from dataclasses import dataclass, field

from profiler.analysis.summary import CaptureSummary, MonitoredRun, Summary
from profiler.figures import utc_time
from profiler.store import places
from profiler.store.latest_run import noted_run


@dataclass
class Latest:
    path: str
    capture: CaptureSummary | None
    run: MonitoredRun | None
    notes: dict[str, str] = field(default_factory=dict)
    """For `capture` and `run`: which one was chosen, where there are several."""
    outdated: dict[str, str] = field(default_factory=dict)
    """For `capture` and `run`: that a later run has none."""
    has_unreadable_files: bool = False


def latest_at(path: str, summary: Summary) -> Latest:
    captures = [capture for capture in summary.captures if any(rank.event_count for rank in capture.ranks)]
    runs = [run for run in summary.runs if run.ranks]
    latest = Latest(path, max(reversed(captures), key=_began_at, default=None), runs[-1] if runs else None)
    latest.has_unreadable_files = bool(summary.warnings)
    # When each run was first heard of. Without a monitor, that is its first capture.
    starts: dict[str, float] = {}
    for capture in sorted(captures, key=_began_at):
        starts.setdefault(_run_of(capture), _began_at(capture))
    starts |= {run.name: run.began_at for run in runs if run.began_at}
    if noted := noted_run(places.absolute(path)):
        starts[noted.run] = noted.began_at

    def describe(kind: str, noun: str, count: int, name: str, run: str, began_at: float) -> None:
        when = f", from {utc_time(began_at)}" * bool(began_at)
        if count > 1:
            latest.notes[kind] = f"{path} holds {count} {noun}s. Using the latest, {name}{when}."
        last = max(starts, key=starts.__getitem__, default=run)
        if began_at and last != run and starts[last] > began_at:
            latest.outdated[kind] = (
                f"The latest run in {path}, {last} from {utc_time(starts[last])}, has left no {noun}. {name}{when} "
                "is an earlier run's."
            )

    if chosen := latest.capture:
        describe("capture", "capture", len(captures), chosen.name, _run_of(chosen), _began_at(chosen))
    if run := latest.run:
        describe("run", "monitored run", len(runs), run.name, run.name, run.began_at)
    return latest


def _began_at(capture: CaptureSummary) -> float:
    return capture.ranks[0].origin_ns / 1e9


def _run_of(capture: CaptureSummary) -> str:
    return capture.ranks[0].run or capture.name
