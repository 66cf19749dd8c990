"""Memory that keeps growing, or that has run out. It costs no time, so these problems have no gain."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from profiler.analysis import thresholds
from profiler.analysis.findings.fixes import Fix, define_fix, fix_for
from profiler.analysis.findings.problem import Description, Evidence, Problem
from profiler.analysis.findings.wording import Wording, at_place, sentences
from profiler.analysis.rank_summary import Holder, Memory, Place
from profiler.analysis.states import first_to_fail
from profiler.analysis.summary import CaptureSummary, Finding
from profiler.common.units import growth_text, long_time, size
from profiler.records.attempt import Shortage
from profiler.records.memory import Growth, HeldMemory, MemoryHistory
from profiler.records.monitor_record import MonitorRecord

_MIN_STEP_GROWTH_BYTES = 256 * 1024
"""In each step of a capture. Less is lists of floats and the like."""
_MIN_STEPS_FOR_GROWTH = 3
"""The first step is no baseline, since it fills what later steps reuse."""
_OOM_KILL_SECONDS = 30
"""A job that has lost a worker takes a few seconds to end. An earlier kill in its cgroup was another process's."""
_ROOMY_SHARE = 0.5
"""A job that ran out while it held less than this share of its limit has asked for very much at once."""
_MIN_GROWTH_RATIO = 1.1
"""Memory that ends below this many times its first level is not said to have grown."""
_MIN_FOREIGN_SHARE = 0.1
"""The driver and libraries always take some of a GPU's memory. From this share on, the evidence says so."""
_MIN_LISTED_BYTES = 1e6
_MAX_LISTED_RANKS = 4
_MAX_LISTED_STEPS = 6
_MAX_LISTED_HOLDERS = 3
_HOLDERS_OF_WHOLE_HOST = ("children", "dev_shm")
"""A launcher can start the other ranks from the first, and all ranks on a host see one /dev/shm."""
_HOLDERS_WITH_OWN_LIMIT = ("device", "dev_shm")
"""All other holders share the host's memory."""

RELEASE_TENSORS = define_fix(
    "release_tensors",
    "Look for tensors that outlive their step, such as a list of losses, and keep loss.item() or tensor.detach() in "
    "their place.",
    treats={"growing_holder": ["process", "device"]},
)
RELEASE_OBJECTS = define_fix(
    "release_objects",
    "Look for a list, a dict or a cache that every step adds to. memray names its line.",
)
COPY_KEPT_BATCHES = define_fix(
    "copy_kept_batches",
    "A batch from a DataLoader's worker lives in shared memory for as long as any part of it is kept. Keep less, or a "
    "clone() of the part that you need.",
    treats={"growing_holder": ["shared"]},
)
BOUND_DATASET_MEMORY = define_fix(
    "bound_dataset_memory",
    "Look in the Dataset for a cache without a limit. If it holds long lists of Python objects, each worker copies "
    "what it reads: keep them in a NumPy array or a tensor.",
    treats={"growing_holder": ["workers"]},
)
BOUND_CHILD_MEMORY = define_fix(
    "bound_child_memory",
    "Look at what that process keeps, or start it anew now and then, as maxtasksperchild does.",
    treats={"growing_holder": ["children"]},
)
UNLINK_SHARED_MEMORY = define_fix(
    "unlink_shared_memory",
    "Call unlink() on each SharedMemory, and delete the job's files in /dev/shm, after use.",
    treats={"growing_holder": ["dev_shm"]},
)
ENLARGE_DEV_SHM = define_fix(
    "enlarge_dev_shm",
    "Give the container a larger /dev/shm, as docker run --shm-size does, or lower num_workers and prefetch_factor.",
    treats={"shortage": ["dev_shm"]},
)
HOLD_LESS = define_fix(
    "hold_less",
    "Lower the batch, and capture with level: level2 to learn what fits and what each remedy saves.",
    treats={"shortage": ["device"]},
)
HOLD_LESS_ON_HOST = define_fix(
    "hold_less_on_host",
    "Shrink the largest holder, with a smaller batch or fewer workers, or ask for more memory.",
)
EXPANDABLE_SEGMENTS = define_fix(
    "expandable_segments",
    "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, and keep tensors' sizes the same from step to step.",
)
FIND_KILLER = define_fix(
    "find_killer",
    "Look in that host's system log for who sent the signal. Some schedulers enforce memory themselves.",
)

PART_NAMES = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "activations": "activations",
    "other": "other tensors",
}
_HOST_HOLDER_NAMES = {
    "process": "the job's own process",
    "shared": "its shared memory",
    "workers": "the DataLoader's workers",
    "children": "other child processes",
}
_SHORTAGE_CLAUSES = {
    "device": "ran out of {device} memory",
    "host": "ran out of host memory",
    "dev_shm": "ran out of shared memory in /dev/shm",
    "worker_killed": "lost a DataLoader worker to SIGKILL",
    None: "was killed",
}


@dataclass(kw_only=True)
class StepGrowth(Problem):
    """Memory that grows in every step of a capture."""

    growing: list[tuple[int, Memory]]
    """Each device on which it grows, with its rank, fastest first."""

    def describe(self, wording: Wording) -> Description:
        evidence = []
        for rank, memory in self.growing[:_MAX_LISTED_RANKS]:
            levels = ", ".join(map(size, memory.bytes_after_step[-_MAX_LISTED_STEPS:]))
            holders = ", ".join(map(holder_text, (memory.kept or memory.holders)[:_MAX_LISTED_HOLDERS]))
            line = f"after each step, {memory.device} memory is {levels}. Made by: {holders}."
            evidence.append(wording.on_ranks([rank], line))
        _, fastest = self.growing[0]
        what = f"allocated {fastest.device} memory grows by at least {size(_growth_per_step(fastest))} in every step"
        return Description(f"{wording.on_ranks(self.ranks, what)}{at_place(self.place)}.", evidence)


def find_step_growth(evidence: Evidence) -> Iterator[Problem]:
    growing = [
        (trace.number, memory)
        for trace in evidence.traces
        for memory in trace.memory
        if _growth_per_step(memory) >= _MIN_STEP_GROWTH_BYTES
    ]
    if not growing:
        return
    growing.sort(key=lambda pair: -_growth_per_step(pair[1]))
    _, fastest = growing[0]
    yield StepGrowth(
        id="memory_growth",
        ranks=sorted({rank for rank, _ in growing}),
        share=0.0,
        fix=RELEASE_TENSORS,
        place=_largest_line(fastest.kept or fastest.holders[:1]),
        growing=growing,
    )


def _growth_per_step(memory: Memory) -> int:
    """Return the bytes that every step adds at least."""
    levels = memory.bytes_after_step
    if len(levels) < _MIN_STEPS_FOR_GROWTH:
        return 0
    return min(after - before for before, after in pairwise(levels))


def _largest_line(holders: list[Holder]) -> Place | None:
    """Return the line that has allocated most of these holders' bytes."""
    bytes_by_line = Counter[str | None]()
    for holder in holders:
        bytes_by_line[holder.where] += holder.bytes
    placed = [holder for holder in holders if holder.where]
    largest = max(placed, key=lambda holder: bytes_by_line[holder.where], default=None)
    return Place.of_line(largest.where, largest.location) if largest else None


@dataclass(kw_only=True)
class RunGrowth(Problem):
    """Memory that grows all through a monitored run. Its place is only known if a capture has found it."""

    growth: Growth
    """On the rank that runs out first."""
    seconds_left: float | None

    def describe(self, wording: Wording) -> Description:
        growth = self.growth
        what = growth_text(growth.holder, growth.bytes_per_second, self.seconds_left, wording.device)
        evidence = []
        if self.place:
            evidence.append(f"Its capture shows that the tensors which stay are made at {self.place.where}.")
        elif self.fix is RELEASE_OBJECTS:
            evidence.append(
                "Its capture shows no tensor that outlives its step, so this is Python's own objects or a library's "
                "memory."
            )
        evidence.append(f"At even intervals it was {', '.join(map(size, growth.levels))}.")
        if growth.holder == "dev_shm":
            evidence.append("Another job on that host may be what fills it.")
        return Description(wording.on_ranks(self.ranks, what), evidence)

    def advice(self, wording: Wording) -> str:
        if self.growth.holder == "process" and self.fix is RELEASE_TENSORS and not self.place:
            return f"{self.fix.advice} If there is none, it is Python's objects, or malloc's fragments."
        return super().advice(wording)

    def learn_from(self, captures: list[CaptureSummary]) -> None:
        """Take the line from the latest capture that shows tensors piling up, or rule tensors out."""
        for capture in reversed(captures):
            if seen := _placed_growth(capture):
                self.place = Place.of_line(seen.where, seen.location)
                return
            if self.growth.holder == "process" and _keeps_no_tensors(capture, self.ranks):
                self.fix = RELEASE_OBJECTS
                return


def find_run_growth(evidence: Evidence) -> list[RunGrowth]:
    """Return a problem for each kind of holder, with the figures of the rank that runs out first."""
    growing = _growth_of_ranks(evidence.records)
    rate_on_host = defaultdict[str, float](float)
    for record, growth in growing:
        if growth.holder not in _HOLDERS_WITH_OWN_LIMIT:
            rate_on_host[record.host] += growth.bytes_per_second

    by_holder: dict[str, RunGrowth] = {}
    for record, growth in growing:
        rate = growth.bytes_per_second if growth.holder in _HOLDERS_WITH_OWN_LIMIT else rate_on_host[record.host]
        has_run_out = record.failure and record.failure.shortage in ("host", "device", "dev_shm")
        seconds_left = None
        if growth.spare_bytes is not None and rate > 0 and not has_run_out:
            seconds_left = growth.spare_bytes / rate
        if growth.holder not in by_holder:
            by_holder[growth.holder] = RunGrowth(
                id="memory_growth",
                ranks=[],
                share=0.0,
                fix=fix_for("growing_holder", growth.holder),
                cause=growth.holder,
                growth=growth,
                seconds_left=seconds_left,
            )
        problem = by_holder[growth.holder]
        problem.ranks.append(record.rank)
        if seconds_left is not None and (problem.seconds_left is None or seconds_left < problem.seconds_left):
            problem.growth = growth
            problem.seconds_left = seconds_left

    for problem in by_holder.values():
        if problem.fix is RELEASE_TENSORS:
            problem.learn_from(evidence.captures)
    return sorted(by_holder.values(), key=lambda problem: -problem.growth.bytes_per_second)


def _growth_of_ranks(records: list[MonitorRecord]) -> list[tuple[MonitorRecord, Growth]]:
    """List all growth, but for what a rank sees of the growth of another rank on its host."""
    growing = [(record, growth) for record in records if record.memory for growth in record.memory.growth]
    growing_ranks_by_host = defaultdict(set)
    for record, growth in growing:
        if growth.holder not in _HOLDERS_OF_WHOLE_HOST:
            growing_ranks_by_host[record.host].add(record.rank)
    return [
        (record, growth)
        for record, growth in growing
        if growth.holder not in _HOLDERS_OF_WHOLE_HOST or growing_ranks_by_host[record.host] <= {record.rank}
    ]


def _placed_growth(capture: CaptureSummary) -> Finding | None:
    return next((finding for finding in capture.findings if finding.id == "memory_growth" and finding.where), None)


def _keeps_no_tensors(capture: CaptureSummary, ranks: list[int]) -> bool:
    # Only the capture that the growth has asked for is sure to have been made while it went on.
    traces = [trace for trace in capture.ranks if trace.number in ranks and trace.source == "monitor"]
    histories = [memory.bytes_after_step for trace in traces for memory in trace.memory if memory.device == "cpu"]
    stay_level = all(len(levels) >= _MIN_STEPS_FOR_GROWTH and levels[-1] <= levels[0] for levels in histories)
    return bool(histories) and stay_level


@dataclass(kw_only=True)
class RanOut(Problem):
    """A monitored job has ended for lack of memory, or has lost a worker to SIGKILL."""

    shortage: Shortage | None
    """None where the rank itself was killed."""
    memory: MemoryHistory
    is_by_kernel: bool

    def describe(self, wording: Wording) -> Description:
        memory = self.memory
        what = _SHORTAGE_CLAUSES[self.shortage].format(device=wording.device)
        message = f"{wording.subject(self.ranks)} {what}{at_place(self.place)}."
        if self.shortage == "device":
            return Description(message, _gpu_memory_at_error(memory))
        if self.shortage in (None, "worker_killed"):
            message += f" {_who_killed(memory, self.is_by_kernel)}"
        evidence = []
        if self.shortage == "dev_shm" and memory.dev_shm_limit:
            evidence.append(f"/dev/shm has room for {size(memory.dev_shm_limit)}.")
        evidence += _held_at_the_end(memory)
        evidence += _how_it_grew(memory, _HOST_HOLDER_NAMES)
        return Description(message, evidence)

    def advice(self, wording: Wording) -> str:
        share = _fullest_share(self.memory)
        if self.shortage == "host" and share is not None and share < _ROOMY_SHARE:
            return (
                "It held less than half of its limit, so it asked for very much at once. Check the sizes at that line."
            )
        return super().advice(wording)


def find_shortage(evidence: Evidence) -> Iterator[Problem]:
    """Find whether the first rank to fail ran out of memory. A kill alone is no sign of that."""
    failed = first_to_fail(evidence.records)
    if failed is None or failed.memory is None:
        return
    memory = failed.memory
    failure = failed.failure
    shortage = failure.shortage if failure else None
    is_by_kernel = failed.written_at - (memory.oom_kill_at or 0) < _OOM_KILL_SECONDS
    was_short = is_by_kernel or (_fullest_share(memory) or 0) > thresholds.NEARLY_FULL
    if not shortage and not (_was_killed_from_outside(failed) and was_short):
        return
    is_out_of_memory = shortage != "worker_killed" or was_short
    yield RanOut(
        id="out_of_memory" if is_out_of_memory else "worker_killed",
        ranks=[failed.rank],
        share=0.0,
        fix=_fix_for_shortage(shortage, memory) if is_out_of_memory else FIND_KILLER,
        # The line at which the job learns of a dead worker says nothing.
        place=Place.of_line(failure.where, failure.location) if failure and shortage != "worker_killed" else None,
        shortage=shortage,
        memory=memory,
        is_by_kernel=is_by_kernel,
    )


def _fix_for_shortage(shortage: Shortage | None, memory: MemoryHistory) -> Fix:
    """If the memory that ran out had been growing, the growth is what to fix."""
    for growth in memory.growth:
        if (growth.holder == "device") == (shortage == "device"):
            return fix_for("growing_holder", growth.holder)
    return fix_for("shortage", shortage, default=HOLD_LESS_ON_HOST)


def _fullest_share(memory: MemoryHistory) -> float | None:
    """Return how much of its limit on the host the job held near its end."""
    if memory.fullest_of_late and memory.host_limit:
        return memory.fullest_of_late.host / memory.host_limit
    return None


def _was_killed_from_outside(record: MonitorRecord) -> bool:
    """Whether a rank died by SIGKILL, or in a way that left no word."""
    return record.was_killed and record.ending == "killed" and not record.got_sigterm


def note_on_kill(record: MonitorRecord) -> str:
    """Say what is known of the memory of a rank that was killed, though it did not seem short of any."""
    if not (record.memory and _was_killed_from_outside(record)):
        return ""
    return sentences(*_held_at_the_end(record.memory), _who_killed(record.memory, is_by_kernel=False))


def holder_text(holder: Holder) -> str:
    """Name who allocated some tensors, such as "aten::addmm of encoder.0 at model.py:12 in forward"."""
    text = holder.operator
    if holder.module:
        text += f" of {holder.module}"
    if holder.where:
        text += f" at {holder.where}"
    return text


def fragmented(unused_bytes: int, has_request_failed: bool = False) -> str:
    text = f"Memory is fragmented: {size(unused_bytes)} is reserved but not in use"
    if has_request_failed:
        text += ", in pieces too small for the request"
    return f"{text}. {EXPANDABLE_SEGMENTS.advice}"


def _who_killed(memory: MemoryHistory, is_by_kernel: bool) -> str:
    if is_by_kernel:
        return "The cgroup's counters show that the kernel's OOM killer struck then."
    if memory.has_oom_counter:
        return "The cgroup's counters show no kill by the kernel for lack of memory."
    return "No cgroup's counters could be read, so who sent the signal is not known."


def _held_at_the_end(memory: MemoryHistory) -> list[str]:
    level = memory.fullest_of_late
    if level is None:
        return []
    text = f"Near its end it held {size(level.host)} of host memory"
    if memory.host_limit:
        text += f", of the {size(memory.host_limit)} that it could have"
    held = {name: getattr(level, holder) for holder, name in _HOST_HOLDER_NAMES.items()}
    parts = [f"{size(count)} in {name}" for name, count in held.items() if count >= _MIN_LISTED_BYTES]
    if len(parts) > 1:
        text += f": {', '.join(parts)}"
    return [f"{text}."]


def _how_it_grew(memory: MemoryHistory, holder_names: dict[str, str]) -> list[str]:
    """Say which of these holders grew most, from after the first step until the job was fullest."""
    last = memory.fullest_of_late
    if last is None or not memory.chart:
        return []
    first = next((level for level in memory.chart if level.step > memory.chart[0].step), None)
    if first is None or first.seconds >= last.seconds:
        first = memory.chart[0]
    if first.seconds >= last.seconds:
        return []
    holder = max(holder_names, key=lambda holder: getattr(last, holder) - getattr(first, holder))
    before = getattr(first, holder)
    after = getattr(last, holder)
    if after < _MIN_GROWTH_RATIO * before or after == before:
        return ["Its memory had not been growing, as far as samples a second apart show."]
    period = long_time(last.seconds - first.seconds)
    return [f"In {period}, the memory of {holder_names[holder]} grew from {size(before)} to {size(after)}."]


def _gpu_memory_at_error(memory: MemoryHistory) -> list[str]:
    lines = []
    allocated = memory.chart[-1].device if memory.chart else 0
    reserved = memory.device_reserved
    if allocated and reserved and memory.device_limit:
        lines.append(
            f"After the error, {size(allocated)} was allocated and {size(reserved)} reserved, of "
            f"{size(memory.device_limit)}."
        )
        if reserved - allocated > thresholds.UNUSED_RESERVE * reserved:
            lines.append(fragmented(reserved - allocated))
    for held in memory.held_at_error:
        if held.device != "cpu":
            lines += _what_a_gpu_held(held, allocated)
    return lines + _how_it_grew(memory, {"device": "the device"})


def _what_a_gpu_held(held: HeldMemory, allocated: int) -> list[str]:
    lines = []
    if tensors := held.tensors:
        known = {"weights": tensors.weights, "gradients": tensors.gradients, "optimizer": tensors.optimizer or 0}
        parts = [f"{PART_NAMES[part]} {size(count)}" for part, count in known.items() if count]
        rest = allocated - sum(known.values())
        if rest > 0:
            parts.append(f"activations and other tensors {size(rest)}")
        lines.append(f"On {held.device}: {', '.join(parts)}.")
    if held.limit and held.in_use > _MIN_FOREIGN_SHARE * held.limit:
        lines.append(f"{size(held.in_use)} of {held.device} was taken by other processes, the driver and libraries.")
    return lines
