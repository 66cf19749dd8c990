"""
`profiler doctor`.

Run the doctor's jobs, and judge what they measured. A job that crashes or hangs is a failed check.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec import Struct, convert

from profiler.analysis.hardware import MeasuredCpu, save_cpu_rates
from profiler.analysis.loading.collect import analyse
from profiler.analysis.rank_summary import RankSummary
from profiler.capture.private.threads import within
from profiler.cli.shared import Json, Overrides, print_json, tell
from profiler.common.errors import ProfilerError, describe
from profiler.common.units import counted, duration, flop_rate, size
from profiler.common.urls import is_url, without_secrets
from profiler.config.loading import load_config
from profiler.report.console import new_console, say
from profiler.storage import file_systems

_JOB_SECONDS, _STORAGE_SECONDS = 180, 20
_STEP_TOLERANCE, _GAIN_TOLERANCE, _MAX_PACE, _MAX_PAUSE_SECONDS = 0.1, 0.2, 1.1, 5.0
# Under a launcher, these would make each job a rank of a larger one.
_OF_A_LAUNCH = (
    "RANK",
    "WORLD_SIZE",
    "SLURM_PROCID",
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "MV2_COMM_WORLD_RANK",
)
_REPORT = "Run it again on an idle machine. If it fails again, report a bug with `profiler doctor --json`."
_REMEDIES = {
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


class Check(Struct):
    name: str
    state: str
    """`pass`, `fail` or `skipped`."""
    detail: str
    remedy: str | None = None


class Examination:
    def __init__(self, device: str | None, save_path: str) -> None:
        self.machine: dict[str, Any] = {}
        self._device, self._save_path = device or "", file_systems.absolute(save_path)

    def checks(self) -> Iterator[Check]:
        with tempfile.TemporaryDirectory(prefix="step-profiler-doctor-") as folder:
            parts = {
                "torch": self._torch,
                "capture": self._captures,
                "fault": self._fault,
                "monitor": self._monitor,
                "cpu_rates": self._cpu_rates,
            }
            for name, part in parts.items():
                try:
                    yield from part(f"{folder}/{name}")
                except ProfilerError as error:
                    yield _judged(name, False, str(error))
                    if name == "torch":
                        break
        yield self._storage()

    def _torch(self, folder: str) -> Iterator[Check]:
        machine = self.machine = self._run("machine", folder)
        name = machine["accelerator"] or machine["processor"]
        yield _judged("torch", True, f"Torch {machine['versions']['torch']} on {machine['device']}: {name}.")

    def _captures(self, folder: str) -> Iterator[Check]:
        measured = self._run("captures", folder)
        if bad := [one for one in measured["captures"] if one["state"] != "published"]:
            raise ProfilerError(f"The capture at step {bad[0]['steps'][0]} is {bad[0]['state']}: {bad[0]['error']}.")
        ranks = [analyse(one["paths"][0], processes=1).captures[0].ranks[0] for one in measured["captures"]]
        yield _judged("capture", len(ranks) == 2, f"{counted(len(ranks), 'capture')} of 2 could be published and read.")
        marks, wanted = (
            [[step.step for step in rank.steps] for rank in ranks],
            [one["steps"] for one in measured["captures"]],
        )
        yield _judged("step_marks", marks == wanted, f"The traces mark the steps {marks}, of {wanted}.")
        yield self._kernels(ranks)
        pairs = [
            (rank.own_step_us or 0, seconds * 1e6)
            for rank, seconds in zip(ranks, measured["step_seconds"], strict=False)
        ]
        ours, theirs = max(pairs, key=lambda pair: abs(pair[0] / pair[1] - 1))
        clock = "the clock" if self.machine["device"] == "cpu" else "device events"
        detail = f"A step takes {duration(ours)} in the trace, and {duration(theirs)} by {clock}."
        yield _judged("step_time", abs(ours / theirs - 1) <= _STEP_TOLERANCE, detail)
        pause, pace = measured["pause_seconds"], measured["pace_after"]
        yield _judged(
            "pause", pause <= _MAX_PAUSE_SECONDS, f"Ending a window paused the job for {duration(pause * 1e6)}."
        )
        yield _judged(
            "pace_after", pace <= _MAX_PACE, f"After the windows, small operators take {pace:.2f} times as long."
        )

    def _kernels(self, ranks: list[RankSummary]) -> Check:
        if self.machine["device"] == "cpu":
            return Check("kernels", "skipped", "The jobs run on the CPU.")
        counts = [sum(one.count for one in rank.kernels if one.operator) for rank in ranks]
        return _judged(
            "kernels", all(counts), f"Kernels with the operator that launched them, in each capture: {counts}."
        )

    def _fault(self, folder: str) -> Iterator[Check]:
        planted = self._run("fault", folder)["delay_seconds"] * 1e6
        capture = analyse(folder, processes=1).captures[0]
        first = next(iter(capture.findings), None)
        is_found = (
            first is not None and first.id == "data_loading" and abs(first.gain_us / planted - 1) <= _GAIN_TOLERANCE
        )
        found = f"{first.id}, with a gain of {duration(first.gain_us)}" if first else "none"
        yield _judged("fault", is_found, f"A loader was slowed by {duration(planted)}. The first finding is {found}.")

    def _monitor(self, folder: str) -> Iterator[Check]:
        true_us = self._run("monitor", folder)["step_seconds"] * 1e6
        run = analyse(folder, processes=1).runs[0]
        step_us = next((timer.p50_us for timer in run.ranks[0].timers if timer.name == "step"), 0)
        has_stall = any(slow.where.endswith(" in _stall") for slow in run.ranks[0].slow_steps)
        detail = (
            f"The monitor has a step at {duration(step_us)}, and the clock at {duration(true_us)}. A planted stall "
            f"was {'traced to its line' if has_stall else 'missed'}, and the job's state is {run.state}. "
            "Collectives and hangs are not checked."
        )
        if self.machine["device"].startswith("cuda") and not self.machine["hip"]:
            detail += " NVML answers." if run.ranks[0].gpu else " NVML does not answer, so throttling is not seen."
        is_right = abs(step_us / true_us - 1) <= _GAIN_TOLERANCE and has_stall and run.state == "finished"
        yield _judged("monitor", is_right, detail)

    def _cpu_rates(self, folder: str) -> Iterator[Check]:
        measured = convert(self._run("rates", folder), MeasuredCpu)
        one = measured.one_thread
        detail = f"One thread does {flop_rate(one.flops_per_second['fp32'])} in fp32"
        detail += f", and moves {size(one.bytes_per_second)} a second."
        try:
            yield _judged(
                "cpu_rates", True, f"{detail} Later captures use these rates, from {save_cpu_rates(measured)}."
            )
        except OSError as error:
            yield Check(
                "cpu_rates", "skipped", f"{detail} They could not be saved ({describe(error)}). Set XDG_CACHE_HOME."
            )

    def _storage(self) -> Check:
        try:
            within(_STORAGE_SECONDS, lambda: _write_and_read(self._save_path))
        except (OSError, ProfilerError) as error:
            return _judged("save_path", False, without_secrets(f"{self._save_path} cannot be used: {describe(error)}"))
        return _judged("save_path", True, f"A file was written to {self._save_path}, and read back.")

    def _run(self, job: str, folder: str) -> dict[str, Any]:
        environment = {name: value for name, value in os.environ.items() if name not in _OF_A_LAUNCH}
        command = [sys.executable, "-m", "profiler.cli.doctor_jobs", job, self._device, folder]
        try:
            ran = subprocess.run(command, env=environment, capture_output=True, errors="replace", timeout=_JOB_SECONDS)
        except subprocess.TimeoutExpired:
            raise ProfilerError(f"The test job did not end within {_JOB_SECONDS} s.") from None
        results = [line for line in ran.stdout.splitlines() if line.startswith('{"')]
        if ran.returncode or not results:
            last_words = " ".join(ran.stderr.strip().splitlines()[-3:])[-600:]
            raise ProfilerError(f"The test job ended with status {ran.returncode}: {last_words}")
        return dict(json.loads(results[-1]))


def _judged(name: str, passes: bool, detail: str) -> Check:
    return Check(name, "pass", detail) if passes else Check(name, "fail", detail, _REMEDIES.get(name, _REPORT))


def _write_and_read(save_path: str) -> None:
    """It leaves a local save_path as it was."""
    missing = (
        [] if is_url(save_path) else [one for one in (Path(save_path), *Path(save_path).parents) if not one.exists()]
    )
    probe, data = f"{save_path}/.doctor-{os.urandom(4).hex()}", os.urandom(1 << 20)
    try:
        file_systems.write_bytes(probe, data)
        if file_systems.read_bytes(probe, len(data)) != data:
            raise OSError("a file reads back other than it was written")
    finally:
        with contextlib.suppress(OSError):
            file_systems.remove(probe)
            for folder in missing:
                folder.rmdir()


_STYLES = {"pass": "green", "fail": "bold red", "skipped": "dim"}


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

    examination = Examination(device, save_path or load_config(config, overrides or ()).static_param.save_path)
    tell("Capturing two small jobs. This takes about a minute.")
    checks, console = [], new_console()
    for check in examination.checks():
        checks.append(check)
        if not as_json:
            say(console, f"{check.state.upper():<8}{check.name:<12}{check.detail}", _STYLES[check.state])
            if check.remedy:
                say(console, f"{'':<20}{check.remedy}")
    failed = [check.name for check in checks if check.state == "fail"]
    if as_json:
        print_json({"schema_version": 1, "passed": not failed, "machine": examination.machine, "checks": checks})
    else:
        say(console, f"Failed: {', '.join(failed)}." if failed else "No check failed.", "bold")
    raise typer.Exit(1 if failed else 0)
