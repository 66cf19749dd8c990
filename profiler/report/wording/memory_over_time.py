"""What is said of memory that grows, and of a job that ran out of it."""

from profiler.analysis.problems import RanOut, RunGrowth, StepGrowth
from profiler.common.units import growth_text, long_time, size
from profiler.records.memory import Level, MemoryHistory
from profiler.report.wording.memory import NAMES, fragmented, holder_text
from profiler.report.wording.terms import Job, Words, at

_MAX_RANKS, _MAX_STEPS = 4, 6
HOLDERS = {
    "process": "the training process",
    "shared": "its shared memory",
    "workers": "the DataLoader's workers",
    "children": "other child processes",
}
_SHORTAGES = {
    "device": "ran out of {device} memory",
    "host": "ran out of host memory",
    "dev_shm": "ran out of shared memory in /dev/shm",
    "worker_killed": "lost a DataLoader worker to SIGKILL",
    None: "was killed",
}
NO_TENSOR_GROWS = (
    "Its capture shows no tensor that outlives its step, so this is Python's own objects or a library's memory."
)


def step_growth(growth: StepGrowth, job: Job) -> Words:
    evidence = []
    for rank, memory in growth.growing[:_MAX_RANKS]:
        levels = ", ".join(map(size, memory.bytes_after_step[-_MAX_STEPS:]))
        holders = ", ".join(map(holder_text, (memory.kept or memory.holders)[:3]))
        evidence.append(job.on([rank], f"after each step, {memory.device} memory is {levels}. Made by: {holders}."))
    what = f"allocated {growth.growing[0][1].device} memory grows by at least {size(growth.bytes)} in every step"
    return f"{job.on(growth.ranks, what)}{at(growth.place)}.", evidence


def run_growth(problem: RunGrowth, job: Job) -> Words:
    growth = problem.growth
    message = job.on(
        problem.ranks, growth_text(growth.holder, growth.bytes_per_second, problem.seconds_left, job.device)
    )
    evidence = [f"At even intervals it was {', '.join(map(size, growth.levels))}."]
    return message, evidence + ["Another job on that host may be what fills it."] * (growth.holder == "dev_shm")


def kept_tensors(where: str) -> str:
    return f"Its capture shows that the tensors which stay are made at {where}."


def ran_out(problem: RanOut, job: Job) -> Words:
    memory = problem.memory
    what = _SHORTAGES[problem.shortage].format(device=job.device)
    message = f"{job.subject(problem.ranks)} {what}{at(problem.place)}."
    if problem.shortage == "device":
        return message, _on_device(memory, problem.is_fragmented)
    if problem.shortage in (None, "worker_killed"):
        message += f" {who_killed(memory, problem.is_by_kernel)}"
    evidence = [held_at_the_end(memory), _how_it_grew(memory)]
    if problem.shortage == "dev_shm" and memory.dev_shm_limit:
        evidence.insert(0, f"/dev/shm has room for {size(memory.dev_shm_limit)}.")
    return message, list(filter(None, evidence))


def who_killed(memory: MemoryHistory, is_by_kernel: bool) -> str:
    if is_by_kernel:
        return "The cgroup's counters show that the kernel's OOM killer struck then."
    if memory.has_oom_counter:
        return "The cgroup's counters show no kill by the kernel for lack of memory."
    return "No cgroup's counters could be read, so who sent the signal is not known."


def held_at_the_end(memory: MemoryHistory) -> str:
    if (level := memory.fullest_of_late) is None:
        return ""
    limit = f", of the {size(memory.host_limit)} that it could have" if memory.host_limit else ""
    parts = [f"{size(count)} in {name}" for holder, name in HOLDERS.items() if (count := getattr(level, holder)) >= 1e6]
    listed = f": {', '.join(parts)}" * (len(parts) > 1)
    return f"Near its end it held {size(level.host)} of host memory{limit}{listed}."


def _how_it_grew(memory: MemoryHistory, holders: dict[str, str] = HOLDERS) -> str:
    last = memory.fullest_of_late
    first: Level | None = next((one for one in memory.chart if one.step > memory.chart[0].step), None)
    first = first if first and last and first.seconds < last.seconds else next(iter(memory.chart), None)
    if not (first and last) or last.seconds <= first.seconds:
        return ""
    holder = max(holders, key=lambda holder: getattr(last, holder) - getattr(first, holder))
    before, after = getattr(first, holder), getattr(last, holder)
    if after < 1.1 * before or after == before:
        return "Its memory had not been growing, as far as samples a second apart show."
    since = long_time(last.seconds - first.seconds)
    return f"In {since}, the memory of {holders[holder]} grew from {size(before)} to {size(after)}."


def _on_device(memory: MemoryHistory, is_fragmented: bool) -> list[str]:
    lines, allocated = [], memory.chart[-1].device if memory.chart else 0
    if allocated and memory.device_reserved and memory.device_limit:
        lines.append(
            f"After the error, {size(allocated)} was allocated and {size(memory.device_reserved)} reserved, of "
            f"{size(memory.device_limit)}."
        )
        lines += [fragmented(memory.device_reserved - allocated)] * is_fragmented
    for held in (one for one in memory.held_at_error if one.device != "cpu"):
        if tensors := held.tensors:
            known = {part: getattr(tensors, part) or 0 for part in ("weights", "gradients", "optimizer")}
            parts = [f"{NAMES[part]} {size(count)}" for part, count in known.items() if count]
            rest = allocated - sum(known.values())
            lines.append(
                f"On {held.device}: {', '.join(parts + [f'activations and other tensors {size(rest)}'] * (rest > 0))}."
            )
        if held.limit and held.in_use > 0.1 * held.limit:
            lines.append(
                f"{size(held.in_use)} of {held.device} was taken by other processes, the driver and libraries."
            )
    return list(filter(None, [*lines, _how_it_grew(memory, {"device": "the device"})]))
