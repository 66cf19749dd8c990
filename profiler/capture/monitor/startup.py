"""What a process did before start(), and which job it belongs to."""

import contextlib
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from threading import get_ident

from profiler.capture.process.exit_and_fork import forget_in_child
from profiler.capture.process.frames import own_frame, stack_of
from profiler.capture.sampling.sampler import StackReader, sample_stacks
from profiler.store.attempt import Launch, Spent
from profiler.store.places import printable
from profiler.user_code import Stack, is_user_code, name_line
from profiler.watcher.activities import Doing, doing_at_startup

_SAMPLE_NS, _MOST_PARTS = 25_000_000, 30


class StartupSampler:
    """Under `profiler run`, from the import of torch until start()."""

    def __init__(self, on_sample: Callable[[str | None], None]) -> None:
        """`on_sample` is given the place, on the sampler's thread."""
        self.times = Counter[Doing]()
        self._thread, self._on_sample = get_ident(), on_sample
        self._began = self._sampled_at = _process.imported_ns = time.monotonic_ns()
        self.close = sample_stacks(self, self._began + _SAMPLE_NS)
        _process.sampler = self

    def when_due(self, reader: StackReader, late_ns: int) -> int:
        sample = reader.read(self._thread, late_ns)
        doing = doing_at_startup(sample.stack, name_line)
        if doing in self.times or len(self.times) < 10 * _MOST_PARTS:
            self.times[doing] += sample.at - self._sampled_at
        self._sampled_at = sample.at
        self._on_sample(doing.where)
        return sample.at + max(_SAMPLE_NS, (sample.at - self._began) // 100)


class _Process:
    def __init__(self) -> None:
        self.imported_ns = time.monotonic_ns()
        """Torch has been imported by then."""
        self.sampler: StartupSampler | None = None
        self.has_started = False


def time_before_start() -> list[Spent]:
    """Only a process's first profiler has any. In a notebook, that time is the user's and not the job's."""
    has_started, _process.has_started = _process.has_started, True
    sampler, _process.sampler = _process.sampler, None
    if sampler:
        sampler.close()
    if has_started or "ipykernel" in sys.modules or hasattr(sys, "ps1"):
        return []
    whole = _seconds_alive()
    since_import = min((time.monotonic_ns() - _process.imported_ns) / 1e9, whole)
    sampled = [
        Spent(one.activity, ns / 1e9, one.where, one.detail)
        for one, ns in (sampler.times if sampler else Counter()).most_common(_MOST_PARTS)
    ]
    rest = max(since_import - sum(part.seconds for part in sampled), 0)
    return [
        Spent("startup", whole - since_import, detail="imports"),
        *sampled,
        Spent("startup", rest, None if sampler else _before(stack_of(own_frame()))),
    ]


def _before(stack: Stack) -> str | None:
    return next((f"before {name_line(*frame)}" for frame in reversed(stack) if is_user_code(frame.file)), None)


def _seconds_alive() -> float:
    with contextlib.suppress(OSError, ValueError, IndexError):
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        return max(time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"), 0)
    return 0.0


def describe_launch() -> Launch:
    variable = os.environ.get
    torchrun = variable("TORCHELASTIC_RUN_ID")
    if torchrun == "none":  # Without --rdzv-id, the name of torchrun's own folder is all that its attempts share.
        torchrun = Path(variable("TORCHELASTIC_ERROR_FILE", "")).parent.parent.parent.name
    counts = (variable(name, "") for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))
    return Launch(
        script=printable(os.path.basename(next(iter(sys.argv), ""))),
        job_id=printable(variable("SLURM_JOB_ID") or torchrun or "")[:200] or None,
        restarts=sum(int(count) for count in counts if count.isdecimal() and len(count) < 7),
    )


def _forget() -> None:
    global _process
    _process = _Process()


_process = _Process()
forget_in_child(_forget)
