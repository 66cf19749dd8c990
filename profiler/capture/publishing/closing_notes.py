"""What the job is told at stop(): which windows it never reached, and where its traces are."""

import shlex

from profiler.capture.publishing.ledger import Capture, Ledger
from profiler.capture.schedule import Schedule
from profiler.config.schema import ProfilerConfig
from profiler.logs import log
from profiler.urls import is_url


def note_windows_not_reached(
    ledger: Ledger, schedule: Schedule, config: ProfilerConfig, first_step: int, step: int
) -> None:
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
    if missed and len(missed) == len(ledger.own_captures):
        remedy = "Call step() after each step." if step == first_step else "Lower start_step, or run for longer."
        ledger.warn(f"Nothing was captured: {missed[-1].error}. {remedy}")
    elif not ledger.own_captures and config.profile_type == "static":
        ledger.warn(
            f"Nothing was captured: the job started at step {first_step}, after its last window. "
            f"start_step ({config.static_param.start_step}) and end_step count global steps."
        )


def say_where_traces_are(ledger: Ledger, save_path: str) -> None:
    paths = [
        path for capture in ledger.own_captures if capture.state in ("published", "partial") for path in capture.paths
    ]
    if paths:
        folder = shlex.quote(save_path)
        view = f"profiler report {folder} -o report.html" if is_url(save_path) else f"tensorboard --logdir {folder}"
        count = "Trace" if len(paths) == 1 else f"{len(paths)} traces, the latest"
        log.info(
            "%s: %s\n  Why is it slow?  profiler analyse %s\n  View it:         %s", count, paths[-1], folder, view
        )
