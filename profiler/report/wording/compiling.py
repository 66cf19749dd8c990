"""What is said of torch.compile's recompiles and graph breaks."""

from profiler.analysis.problems import EagerFallBack, GraphBreaks
from profiler.common.units import counted
from profiler.records.compile_history import CompiledFunction, GraphBreak
from profiler.report.wording.terms import Job, Words

_MAX_BREAKS = 6


def recompiled(function: CompiledFunction) -> str:
    """It begins as it would in the middle of a sentence."""
    text = f"torch.compile has compiled {function.where or 'the model'} again {counted(function.recompiles, 'time')}"
    return text + ", has reached its recompile limit, and now runs it eagerly" * function.has_hit_limit


def failed_guard(function: CompiledFunction) -> str:
    """A sentence with a space before it, or nothing."""
    return f" The guard that failed last: {function.guard}." if function.guard else ""


def each_break(breaks: list[GraphBreak]) -> list[str]:
    return [f"The graph breaks at {one.where}: {one.reason}." for one in breaks[:_MAX_BREAKS]]


def fall_back(problem: EagerFallBack, job: Job) -> Words:
    message = f"{job.on(problem.ranks, recompiled(problem.function))}.{failed_guard(problem.function)}"
    return message, ["What that costs was not measured."]


def graph_breaks(problem: GraphBreaks, job: Job) -> Words:
    first, *others = problem.breaks
    more = f" It has {counted(len(others), 'more break')}." * bool(others)
    message = job.on(problem.ranks, f"the graph of torch.compile breaks at {first.where}: {first.reason}.{more}")
    return message, [*each_break(others), "What that costs was not measured."]
