"""Trouble with torch.compile: it compiles again, has given up on a function, or breaks its graph."""

from collections.abc import Iterator
from dataclasses import dataclass

from profiler.analysis.findings.copies_and_syncs import WARM_UP
from profiler.analysis.findings.costs import Cost
from profiler.analysis.findings.fixes import SAVES_NEARLY_ALL, Fix, Kept, define_fix, fix_for
from profiler.analysis.findings.gains import Change
from profiler.analysis.findings.problem import Description, Evidence, Problem
from profiler.analysis.findings.wording import Wording, sentences
from profiler.analysis.model.graph import Floats
from profiler.analysis.model.step_model import StepModel
from profiler.analysis.rank_summary import Place
from profiler.common.units import counted
from profiler.records.compile_history import CompiledFunction, CompileHistory, GraphBreak

_MAX_BREAKS = 6
_NOT_MEASURED = "What that costs was not measured."

DYNAMIC_SHAPES = define_fix(
    "dynamic_shapes",
    "Pass dynamic=True to torch.compile, or mark the dimension that changes with "
    "torch._dynamo.mark_dynamic(tensor, dim).",
    SAVES_NEARLY_ALL,
    treats={"cause": ["recompile"], "guard_change": ["shape"]},
)
PASS_AS_TENSOR = define_fix(
    "pass_as_tensor",
    "Pass the number that changes as a tensor, or use it outside the compiled function.",
    SAVES_NEARLY_ALL,
    treats={"guard_change": ["value"]},
)
KEEP_GUARD_TRUE = define_fix(
    "keep_guard_true",
    "Keep what that guard checks the same in every call, or move it out of the compiled function.",
    SAVES_NEARLY_ALL,
    treats={"guard_change": ["other"]},
)
REMOVE_GRAPH_BREAKS = define_fix(
    "remove_graph_breaks",
    "Move each line that breaks the graph out of the compiled function, or replace a branch on a tensor with "
    "torch.where or torch.cond. fullgraph=True then keeps it so.",
    Kept(0.9, 0.55, 0.25),
)


def fix_for_recompiles(history: CompileHistory | None) -> Fix:
    """Choose a fix by the guard that failed. Where that is not known, shapes are what changes most often."""
    if history is None:
        return DYNAMIC_SHAPES
    function = history.most_recompiled
    if function is None:
        return WARM_UP
    return fix_for("guard_change", function.change) if function.guard else DYNAMIC_SHAPES


@dataclass(kw_only=True)
class Compilation(Cost):
    """torch.compile was at work during the captured steps."""

    causes = ("recompile",)
    what_happens = "torch.compile is compiling"
    event_noun = "compilation"

    function: CompiledFunction | None = None
    """The one that is compiled again. Another tool's trace does not say."""

    def plan_fix(self, model: StepModel, part: Floats) -> Change | None:
        history = self.worst.trace.compiled if self.worst.trace else None
        self.fix = fix_for_recompiles(history)
        self.function = history.most_recompiled if history else None
        if self.function:
            self.place = Place.of_line(self.function.where, self.function.location) or self.place
        return super().plan_fix(model, part)

    def describe(self, wording: Wording) -> Description:
        if self.function:
            return Description(describe_recompiles(self, self.function, wording), self.evidence(wording))
        return super().describe(wording)

    def advice(self, wording: Wording) -> str:
        if self.worst.trace and not self.worst.trace.compiled:
            return f"If it is shapes that change: {self.fix.advice} A capture with this profiler names what does."
        return super().advice(wording)


@dataclass(kw_only=True)
class _Unmeasured(Problem):
    """Something that is worth knowing even where the steps that were seen do not show what it costs."""


@dataclass(kw_only=True)
class EagerFallBack(_Unmeasured):
    function: CompiledFunction

    def describe(self, wording: Wording) -> Description:
        what = wording.on_ranks(self.ranks, recompiled_clause(self.function))
        return Description(sentences(f"{what}.", failed_guard(self.function)), [_NOT_MEASURED])


@dataclass(kw_only=True)
class GraphBreaks(_Unmeasured):
    breaks: list[GraphBreak]

    def describe(self, wording: Wording) -> Description:
        first, *others = self.breaks
        message = wording.on_ranks(self.ranks, f"the graph of torch.compile breaks at {first.where}: {first.reason}.")
        if others:
            message += f" It has {counted(len(others), 'more break')}."
        return Description(message, [*list_breaks(others), _NOT_MEASURED])


def find_unmeasured(evidence: Evidence) -> Iterator[Problem]:
    """Find functions that torch.compile has given up on, and graph breaks, in its own records."""
    histories = {trace.number: trace.compiled for trace in evidence.traces if trace.compiled}
    histories |= {record.rank: record.compiled for record in evidence.records if record.compiled}

    given_up = {}
    for rank, history in histories.items():
        function = history.most_recompiled
        if function and function.has_hit_limit:
            given_up[rank] = function
    if given_up:
        rank, function = next(iter(given_up.items()))
        yield EagerFallBack(
            id="recompile",
            ranks=list(given_up),
            share=0,
            fix=fix_for_recompiles(histories[rank]),
            place=Place.of_line(function.where, function.location),
            function=function,
        )

    broken_ranks = [rank for rank, history in histories.items() if history.breaks]
    if broken_ranks:
        breaks = histories[broken_ranks[0]].breaks[:_MAX_BREAKS]
        yield GraphBreaks(
            id="graph_break",
            ranks=broken_ranks,
            share=0,
            fix=REMOVE_GRAPH_BREAKS,
            place=Place.of_line(breaks[0].where, breaks[0].location),
            breaks=breaks,
        )


def without_repeats(problems: list[Problem]) -> list[Problem]:
    """Leave out what `find_unmeasured` has found, where another problem gives its cost."""
    measured_ids = {problem.id for problem in problems if not isinstance(problem, _Unmeasured)}
    return [problem for problem in problems if not (isinstance(problem, _Unmeasured) and problem.id in measured_ids)]


def describe_recompiles(cost: Cost, function: CompiledFunction, wording: Wording) -> str:
    what = wording.on_ranks(cost.ranks, recompiled_clause(function))
    return sentences(f"{what}.", cost.takes(wording), failed_guard(function))


def recompiled_clause(function: CompiledFunction) -> str:
    clause = f"torch.compile has compiled {function.where or 'the model'} again {counted(function.recompiles, 'time')}"
    if function.has_hit_limit:
        clause += ", has reached its recompile limit, and now runs it eagerly"
    return clause


def failed_guard(function: CompiledFunction) -> str | None:
    return f"The guard that failed last: {function.guard}." if function.guard else None


def list_breaks(breaks: list[GraphBreak]) -> list[str]:
    return [f"The graph breaks at {graph_break.where}: {graph_break.reason}." for graph_break in breaks[:_MAX_BREAKS]]
