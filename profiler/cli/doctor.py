"""`profiler doctor`: check on this machine that captures are right and do no harm.

It runs each job of `doctor_jobs.py` in a process of its own, and compares what the job measured by itself with what
the profiler reports of it. A job that crashes or hangs is a failed check. The analysis is slow to import, and the
capture package needs Linux, so both are imported only when a check runs.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from msgspec import Struct, convert

from profiler.cli.shared import Json, Overrides, print_json, print_stderr
from profiler.common.errors import ProfilerError, describe, require_linux
from profiler.common.units import counted, duration, flop_rate, size
from profiler.common.urls import is_url, without_secrets
from profiler.config.loading import load_config
from profiler.storage import file_systems

if TYPE_CHECKING:
    from profiler.analysis.rank_summary import RankSummary
    from profiler.analysis.summary import Summary

CheckName = Literal[
    "torch",
    "capture",
    "step_marks",
    "kernels",
    "step_time",
    "pause",
    "pace_after",
    "fault",
    "monitor",
    "cpu_rates",
    "save_path",
]
CheckState = Literal["pass", "fail", "skipped"]

# A job, or the test of the save_path, that takes longer than this has failed.
_JOB_TIMEOUT_SECONDS = 180
_STORAGE_TIMEOUT_SECONDS = 20
# The fractions by which a figure of the profiler may differ from the one that the job measured by itself.
_TRACED_STEP_TOLERANCE = 0.1
_MONITORED_STEP_TOLERANCE = 0.2
_GAIN_TOLERANCE = 0.2
# The harm that is allowed: how long the end of a window may pause the job, and how much slower it may be afterwards.
_MAX_PAUSE_SECONDS = 5.0
_MAX_SLOWDOWN_AFTER_WINDOWS = 1.1
# The `captures` job records this many windows.
_EXPECTED_CAPTURES = 2
# This much of the end of a failed job's standard error is quoted.
_QUOTED_LINES = 3
_QUOTED_CHARACTERS = 600
_STORAGE_PROBE_BYTES = 1 << 20
# Under a launcher, these would make each job a rank of a larger one.
_LAUNCHER_VARIABLES = (
    "RANK",
    "WORLD_SIZE",
    "SLURM_PROCID",
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "MV2_COMM_WORLD_RANK",
)
_DEFAULT_REMEDY = "Run it again on an idle machine. If it fails again, report a bug with `profiler doctor --json`."
_REMEDIES: dict[CheckName, str] = {
    "torch": "Check --device, and that torch is 2.6 or later and built for that device.",
    "kernels": (
        "Check that CUPTI, or its like, is installed with torch and fits the driver, and that no other profiler "
        "such as nsys or DCGM holds it. If only the second capture has none, set TEARDOWN_CUPTI=0."
    ),
    "pause": "In your jobs, capture few steps at level0, with staging_path on a fast local disk.",
    "pace_after": (
        "The tracing library may stay attached. On CUDA 12.6 or later, leave TEARDOWN_CUPTI unset. If `kernels` then "
        "fails, keep it at 0 and capture late in the job."
    ),
    "save_path": "Choose a save_path that this user can write to and read, or check its credentials.",
}
_STYLES: dict[CheckState, str] = {"pass": "green", "fail": "bold red", "skipped": "dim"}
_STATE_COLUMN_WIDTH = 8
_NAME_COLUMN_WIDTH = 12


def command(
    config: Annotated[
        str | None, typer.Option("--config", "-c", help="For its save_path. By default, PROFILER_CONFIG's.")
    ] = None,
    overrides: Overrides = None,
    save_path: Annotated[str | None, typer.Option(help="Test this one, and not the config's.")] = None,
    device: Annotated[str | None, typer.Option(help="Such as cuda:1 or cpu. By default, the accelerator.")] = None,
    as_json: Json = False,
) -> None:
    """Check on this machine that captures are right and do no harm. It takes about a minute."""
    from profiler.report.console import new_console, say

    require_linux()
    save_path = save_path or load_config(config, overrides or ()).static_param.save_path
    examination = Examination(device, save_path)
    print_stderr("Capturing two small jobs. This takes about a minute.")
    console = new_console()
    checks = []
    for check in examination.checks():
        checks.append(check)
        if not as_json:
            heading = check.state.upper().ljust(_STATE_COLUMN_WIDTH) + check.name.ljust(_NAME_COLUMN_WIDTH)
            say(console, heading + check.detail, _STYLES[check.state])
            if check.remedy:
                say(console, " " * len(heading) + check.remedy)
    failed = [check.name for check in checks if check.state == "fail"]
    if as_json:
        print_json({"schema_version": 1, "passed": not failed, "machine": examination.machine, "checks": checks})
    elif failed:
        say(console, f"Failed: {', '.join(failed)}.", "bold")
    else:
        say(console, "No check failed.", "bold")
    raise typer.Exit(1 if failed else 0)


class Check(Struct):
    """One line of the doctor's answer. Only a failed check has a remedy."""

    name: CheckName
    state: CheckState
    detail: str
    remedy: str | None = None


class Examination:
    """Runs the doctor's jobs on one device, and judges what they measured."""

    def __init__(self, device: str | None, save_path: str) -> None:
        self.machine: dict[str, Any] = {}
        """What the `machine` job has reported, once the first check has passed."""
        self._device = device or ""
        self._save_path = file_systems.absolute(save_path)

    def checks(self) -> Iterator[Check]:
        """Yield each check as soon as it is done. If torch does not work, only the save_path is checked after it."""
        stages: dict[CheckName, Callable[[str], Iterator[Check]]] = {
            "torch": self._check_torch,
            "capture": self._check_captures,
            "fault": self._check_planted_fault,
            "monitor": self._check_monitor,
            "cpu_rates": self._measure_cpu_rates,
        }
        with tempfile.TemporaryDirectory(prefix="step-profiler-doctor-") as folder:
            for name, stage in stages.items():
                try:
                    yield from stage(f"{folder}/{name}")
                except ProfilerError as error:
                    yield _pass_or_fail(name, False, str(error))
                    if name == "torch":
                        break
        yield self._check_save_path()

    def _check_torch(self, folder: str) -> Iterator[Check]:
        self.machine = self._run("machine", folder)
        version = self.machine["versions"]["torch"]
        hardware = self.machine["accelerator"] or self.machine["processor"]
        yield Check("torch", "pass", f"Torch {version} on {self.machine['device']}: {hardware}.")

    def _check_captures(self, folder: str) -> Iterator[Check]:
        measured = self._run("captures", folder)
        captures = measured["captures"]
        for capture in captures:
            if capture["state"] != "published":
                first_step = capture["steps"][0]
                raise ProfilerError(f"The capture at step {first_step} is {capture['state']}: {capture['error']}.")
        ranks = [_analyse(capture["paths"][0]).captures[0].ranks[0] for capture in captures]
        detail = f"{counted(len(ranks), 'capture')} of {_EXPECTED_CAPTURES} could be published and read."
        yield _pass_or_fail("capture", len(ranks) == _EXPECTED_CAPTURES, detail)

        marked_steps = [[step.step for step in rank.steps] for rank in ranks]
        planned_steps = [capture["steps"] for capture in captures]
        detail = f"The traces mark the steps {marked_steps}, of {planned_steps}."
        yield _pass_or_fail("step_marks", marked_steps == planned_steps, detail)

        yield self._check_kernels(ranks)
        yield self._check_step_time(ranks, measured["step_seconds"])

        pause_seconds = measured["pause_seconds"]
        detail = f"Ending a window paused the job for {duration(pause_seconds * 1e6)}."
        yield _pass_or_fail("pause", pause_seconds <= _MAX_PAUSE_SECONDS, detail)

        slowdown = measured["pace_after"]
        detail = f"After the windows, small operators take {slowdown:.2f} times as long."
        yield _pass_or_fail("pace_after", slowdown <= _MAX_SLOWDOWN_AFTER_WINDOWS, detail)

    def _check_kernels(self, ranks: list["RankSummary"]) -> Check:
        if self.machine["device"] == "cpu":
            return Check("kernels", "skipped", "The jobs run on the CPU.")
        counts = []
        for rank in ranks:
            counts.append(sum(kernel.count for kernel in rank.kernels if kernel.operator))
        detail = f"Kernels with the operator that launched them, in each capture: {counts}."
        return _pass_or_fail("kernels", all(counts), detail)

    def _check_step_time(self, ranks: list["RankSummary"], step_seconds: list[float]) -> Check:
        """Judge the capture whose step time is furthest from what the job measured."""
        pairs = []
        for rank, seconds in zip(ranks, step_seconds, strict=False):
            pairs.append((rank.own_step_us or 0, seconds * 1e6))
        traced_us, true_us = max(pairs, key=lambda pair: _relative_error(*pair))
        clock = "the clock" if self.machine["device"] == "cpu" else "device events"
        detail = f"A step takes {duration(traced_us)} in the trace, and {duration(true_us)} by {clock}."
        return _pass_or_fail("step_time", _relative_error(traced_us, true_us) <= _TRACED_STEP_TOLERANCE, detail)

    def _check_planted_fault(self, folder: str) -> Iterator[Check]:
        delay_us = self._run("fault", folder)["delay_seconds"] * 1e6
        findings = _analyse(folder).captures[0].findings
        if findings:
            first = findings[0]
            is_right = first.id == "data_loading" and _relative_error(first.gain_us, delay_us) <= _GAIN_TOLERANCE
            description = f"{first.id}, with a gain of {duration(first.gain_us)}"
        else:
            is_right = False
            description = "none"
        detail = f"A loader was slowed by {duration(delay_us)}. The first finding is {description}."
        yield _pass_or_fail("fault", is_right, detail)

    def _check_monitor(self, folder: str) -> Iterator[Check]:
        true_us = self._run("monitor", folder)["step_seconds"] * 1e6
        run = _analyse(folder).runs[0]
        rank = run.ranks[0]
        monitored_us = next((timer.p50_us for timer in rank.timers if timer.name == "step"), 0)
        has_stall = any(slow_step.location and slow_step.location.function == "_stall" for slow_step in rank.slow_steps)
        stall_outcome = "traced to its line" if has_stall else "missed"
        detail = (
            f"The monitor has a step at {duration(monitored_us)}, and the clock at {duration(true_us)}. A planted "
            f"stall was {stall_outcome}, and the job's state is {run.state}. Collectives and hangs are not checked."
        )
        if self.machine["device"].startswith("cuda") and not self.machine["hip"]:
            detail += " NVML answers." if rank.gpu else " NVML does not answer, so throttling is not seen."
        is_step_right = _relative_error(monitored_us, true_us) <= _MONITORED_STEP_TOLERANCE
        yield _pass_or_fail("monitor", is_step_right and has_stall and run.state == "finished", detail)

    def _measure_cpu_rates(self, folder: str) -> Iterator[Check]:
        """Measure what this CPU can do, and save that for the analysis of later captures."""
        from profiler.analysis.hardware import MeasuredCpu, save_cpu_rates

        measured = convert(self._run("rates", folder), MeasuredCpu)
        rates = measured.one_thread
        detail = (
            f"One thread does {flop_rate(rates.flops_per_second['fp32'])} in fp32, "
            f"and moves {size(rates.bytes_per_second)} a second."
        )
        try:
            path = save_cpu_rates(measured)
        except OSError as error:
            detail += f" They could not be saved ({describe(error)}). Set XDG_CACHE_HOME."
            yield Check("cpu_rates", "skipped", detail)
        else:
            yield Check("cpu_rates", "pass", f"{detail} Later captures use these rates, from {path}.")

    def _check_save_path(self) -> Check:
        from profiler.capture.private.threads import call_with_timeout

        try:
            call_with_timeout(_STORAGE_TIMEOUT_SECONDS, lambda: _write_and_read_back(self._save_path))
        except (OSError, ProfilerError) as error:
            detail = without_secrets(f"{self._save_path} cannot be used: {describe(error)}")
            return _pass_or_fail("save_path", False, detail)
        return Check("save_path", "pass", f"A file was written to {self._save_path}, and read back.")

    def _run(self, job: str, folder: str) -> dict[str, Any]:
        """Run one job of `doctor_jobs.py`, and return what it measured. Raise ProfilerError if it fails or hangs."""
        environment = {name: value for name, value in os.environ.items() if name not in _LAUNCHER_VARIABLES}
        arguments = [sys.executable, "-m", "profiler.cli.doctor_jobs", job, self._device, folder]
        try:
            process = subprocess.run(
                arguments, env=environment, capture_output=True, errors="replace", timeout=_JOB_TIMEOUT_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise ProfilerError(f"The test job did not end within {_JOB_TIMEOUT_SECONDS} s.") from None
        json_lines = [line for line in process.stdout.splitlines() if line.startswith('{"')]
        if process.returncode or not json_lines:
            last_lines = process.stderr.strip().splitlines()[-_QUOTED_LINES:]
            quote = " ".join(last_lines)[-_QUOTED_CHARACTERS:]
            raise ProfilerError(f"The test job ended with status {process.returncode}: {quote}")
        return dict(json.loads(json_lines[-1]))


def _pass_or_fail(name: CheckName, passes: bool, detail: str) -> Check:
    if passes:
        return Check(name, "pass", detail)
    return Check(name, "fail", detail, _REMEDIES.get(name, _DEFAULT_REMEDY))


def _relative_error(value: float, true_value: float) -> float:
    return abs(value / true_value - 1)


def _analyse(path: str) -> "Summary":
    from profiler.analysis.loading.collect import analyse

    return analyse(path, processes=1)


def _write_and_read_back(save_path: str) -> None:
    """Write a file, compare what is read back, and remove it. A local save_path is left as it was."""
    missing_folders = []
    if not is_url(save_path):
        missing_folders = [folder for folder in (Path(save_path), *Path(save_path).parents) if not folder.exists()]
    probe = f"{save_path}/.doctor-{os.urandom(4).hex()}"
    data = os.urandom(_STORAGE_PROBE_BYTES)
    try:
        file_systems.write_bytes(probe, data)
        if file_systems.read_bytes(probe, len(data)) != data:
            raise OSError("a file reads back other than it was written")
    finally:
        with contextlib.suppress(OSError):
            file_systems.remove(probe)
            for folder in missing_folders:
                folder.rmdir()
