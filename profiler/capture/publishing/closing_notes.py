"""What the job is told at stop(): which windows it never reached, and where its traces are."""

import os

from profiler.capture.publishing.ledger import Capture, Ledger
from profiler.config.schema import ProfilerConfig
from profiler.logs import say_what_to_run
from profiler.ranks import format_ranks
from profiler.schedule import Schedule

_NO_STEP = "Call step() after each step. To record one block of code, use `with profiler.record() as recording:`."


def note_windows_not_reached(
    ledger: Ledger, schedule: Schedule, config: ProfilerConfig, first_step: int, step: int, is_first_rank: bool
) -> None:
    """What is true of the whole job is logged by its first rank alone."""
    while pending := schedule.pending():
        window = pending[0]
        schedule.finish(window)
        if window.start < step:
            cause = f"the job passed its window at step {window.start} while the recorder was not free"
        elif window.source != "schedule" or not ledger.own_captures:
            cause = f"the job stopped at step {step}, before its window at step {window.start}"
        else:
            schedule.end_static()
            continue
        ledger.add(Capture(list(range(window.start, window.end)), "missed", error=cause), window.plan)
    missed = [capture for capture in ledger.own_captures if capture.state == "missed"]
    if not is_first_rank:
        return
    if missed and len(missed) == len(ledger.own_captures):
        remedy = _NO_STEP if step == first_step else "Lower static_param.start_step, or run for longer."
        if "another profiler" in (missed[-1].error or ""):
            remedy = "Torch allows one at a time, so use the other outside this one's window."
        ledger.warn(f"Nothing was captured: {missed[-1].error}. {remedy}")
    elif not ledger.own_captures and config.profile_type == "static":
        ledger.warn(
            f"Nothing was captured: the job started at step {first_step}, after its last window. "
            f"start_step ({config.static_param.start_step}) and end_step count global steps."
        )


def say_where_traces_are(ledger: Ledger, save_path: str) -> None:
    saved = [one for one in ledger.own_captures if one.state in ("published", "partial") and one.paths]
    if saved:
        steps = saved[-1].steps
        latest = f"step{'s' * (len(steps) > 1)} {format_ranks(steps)}"
        what = f"Captured {latest}" if len(saved) == 1 else f"Made {len(saved)} captures, the latest of {latest}"
        say_what_to_run(f"{what}, in {os.path.dirname(saved[-1].paths[-1])}", save_path)
