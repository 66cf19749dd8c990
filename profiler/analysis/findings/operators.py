"""Many small operators, or operators that could be fused: in the model, in a Python loop and in the optimizer."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.findings import compiling
from profiler.analysis.findings.costs import Cost
from profiler.analysis.findings.fixes import SAVES_NEARLY_ALL, Fix, Kept, define_fix
from profiler.analysis.findings.gains import Change, Outcome
from profiler.analysis.findings.problem import Description
from profiler.analysis.findings.wording import Wording, at_place
from profiler.analysis.model.graph import Floats, Scenario
from profiler.analysis.model.step_model import StepModel
from profiler.analysis.rank_summary import OptimizerCalls, Place
from profiler.common.units import counted
from profiler.records.compile_history import CompileHistory
from profiler.trace import classify

_MIN_SMALL_OPS_SHARE = 0.15
"""Dispatch and autograd take about a tenth of a healthy step."""
_OPTIMIZERS_WITH_FUSED = ("Adam", "AdamW", "Adagrad", "SGD")
_MIN_OPERATORS_TO_FUSE = 2
"""Plain SGD makes one update for each tensor, which leaves nothing to fuse."""

FUSED_OPTIMIZER = define_fix(
    "fused_optimizer",
    "torch.optim.{optimizer}(..., fused=True).",
    Kept(0.3, 0.15, 0.07),
    treats={"cause": ["optimizer_ops", "optimizer_compute"]},
)
FUSED_SGD = replace(FUSED_OPTIMIZER, kept=Kept(0.7, 0.4, 0.2))
FUSED_IN_PLACE_OF_FOREACH = replace(FUSED_OPTIMIZER, kept=Kept(0.6, 0.35, 0.15))
FOREACH_OPTIMIZER = define_fix("foreach_optimizer", "Pass foreach=True to the optimizer.", Kept(0.7, 0.4, 0.15))
COMPILE_OPTIMIZER = define_fix(
    "compile_optimizer",
    "Set step = torch.compile(optimizer.step) once, and call it in place of optimizer.step().",
    Kept(0.8, 0.5, 0.2),
)
FOREACH_OPERATORS = define_fix(
    "foreach_operators",
    "Replace the loop with one call over all tensors, such as torch._foreach_lerp_(averages, weights, 0.01), or stack "
    "them first.",
    Kept(0.7, 0.35, 0.1),
    treats={"cause": ["looped_ops"]},
)
BATCH_OPERATORS = define_fix(
    "batch_operators",
    "Replace the loop with one operator over the whole tensor.",
    SAVES_NEARLY_ALL,
)
COMPILE = define_fix(
    "compile",
    "model = torch.compile(model).",
    Kept(0.9, 0.55, 0.25),
    treats={"cause": ["small_ops", "unfused"]},
)
COMPILE_TO_FUSE = replace(COMPILE, kept=Kept(0.7, 0.3, 0.0))
COMPILE_MORE = define_fix(
    "compile_more",
    "Part of the step is compiled already. Move these operators into the compiled function, with the default backend.",
    Kept(0.9, 0.6, 0.25),
)
CUDA_GRAPHS = define_fix(
    "cuda_graphs",
    'model = torch.compile(model, mode="reduce-overhead"), which replays it as a CUDA graph.',
    Kept(0.4, 0.15, 0.03),
)


@dataclass(kw_only=True)
class UnfusedOptimizer(Cost):
    causes = ("optimizer_ops", "optimizer_compute")
    min_share = thresholds.MIN_COMMON_SHARE

    def plan_fix(self, model: StepModel, part: Floats) -> Change | None:
        optimizer = self.worst.trace.optimizer if self.worst.trace else None
        fix = _fix_for_optimizer(optimizer, self.worst.on_device) if optimizer else None
        if fix is None:
            return None
        self.fix = fix
        return super().plan_fix(model, part)

    @property
    def optimizer(self) -> OptimizerCalls:
        assert self.worst.trace and self.worst.trace.optimizer
        return self.worst.trace.optimizer

    def clause(self, wording: Wording) -> str:
        if self.optimizer.is_foreach:
            return f"{self.optimizer.name} goes over all parameters once for each part of its update"
        return f"{self.optimizer.name} updates {counted(self.optimizer.tensors, 'tensor')} one at a time"

    def advice(self, wording: Wording) -> str:
        return self.fix.advice.format(optimizer=self.optimizer.name)


def _fix_for_optimizer(optimizer: OptimizerCalls, is_on_gpu: bool) -> Fix | None:
    can_use_foreach = is_on_gpu and not optimizer.is_foreach
    if optimizer.name not in _OPTIMIZERS_WITH_FUSED:
        return FOREACH_OPTIMIZER if can_use_foreach else COMPILE_OPTIMIZER
    is_sgd = optimizer.name == "SGD"
    if is_sgd and optimizer.operators_per_tensor < _MIN_OPERATORS_TO_FUSE and not can_use_foreach:
        return None
    if is_on_gpu and optimizer.is_foreach:
        return FUSED_IN_PLACE_OF_FOREACH
    return FUSED_SGD if is_sgd else FUSED_OPTIMIZER


@dataclass(kw_only=True)
class LoopedOperators(Cost):
    causes = ("looped_ops",)
    is_split_by_function = True

    def plan_fix(self, model: StepModel, part: Floats) -> Change | None:
        if classify.is_indexing(self.symptom.culprit):
            self.fix = BATCH_OPERATORS
        return super().plan_fix(model, part)

    def clause(self, wording: Wording) -> str:
        return f"a Python loop runs {_count_of_operators(self, wording)}"

    def evidence_of_cause(self, wording: Wording) -> list[str]:
        return _frequent_operator(self)


@dataclass(kw_only=True)
class _EagerOperators(Cost):
    """Operators that torch.compile would speed up. In a compiled job, the finding says why they still run eagerly."""

    can_share_its_fix = True
    compile_fix: ClassVar[Fix]

    @property
    def history(self) -> CompileHistory:
        trace = self.worst.trace
        return trace.compiled if trace and trace.compiled else CompileHistory()

    def plan_fix(self, model: StepModel, part: Floats) -> Change | None:
        function = self.history.most_recompiled
        if function and function.has_hit_limit:
            self.id = "recompile"
            self.fix = replace(compiling.fix_for_recompiles(self.history), kept=COMPILE.kept)
            self.place = Place.of_line(function.where, function.location) or self.place
        elif self.history.breaks:
            first_break = self.history.breaks[0]
            self.id = "graph_break"
            self.fix = compiling.REMOVE_GRAPH_BREAKS
            self.place = Place.of_line(first_break.where, first_break.location)
        else:
            self.fix = self.fix_without_history()
        return super().plan_fix(model, part)

    def fix_without_history(self) -> Fix:
        """Choose the fix where torch.compile has reported no trouble."""
        is_compiled = self.worst.trace and self.worst.trace.is_compiled
        return COMPILE_MORE if is_compiled else self.compile_fix

    def describe(self, wording: Wording) -> Description:
        function = self.history.most_recompiled
        if self.id == "recompile" and function:
            return Description(compiling.describe_recompiles(self, function, wording), self.evidence(wording))
        if self.id == "graph_break":
            first_break, *other_breaks = self.history.breaks
            why = f"the graph of torch.compile breaks{at_place(self.place)}: {first_break.reason}"
            what = f"Between its graphs, {self.clause(wording)}."
            message = f"{wording.on_ranks(self.ranks, why)}. {what} {self.takes(wording)}"
            return Description(message, compiling.list_breaks(other_breaks))
        return super().describe(wording)

    def advice(self, wording: Wording) -> str:
        if self.fix.id == "compile" and not self.worst.on_device:
            # Without the option, compiled code is called from Python, which can cost more than it saves.
            return 'model = torch.compile(model, options={"cpp_wrapper": True}).'
        return super().advice(wording)


@dataclass(kw_only=True)
class UnfusedOperators(_EagerOperators):
    causes = ("unfused",)
    min_share = thresholds.MIN_COMMON_SHARE
    what_happens = "elementwise operators run one after another, where one kernel could do them all"
    event_noun = "such operator"
    compile_fix = COMPILE_TO_FUSE


@dataclass(kw_only=True)
class SmallOperators(_EagerOperators):
    causes = ("small_ops",)
    min_share = _MIN_SMALL_OPS_SHARE
    compile_fix = COMPILE

    def fix_without_history(self) -> Fix:
        return CUDA_GRAPHS if self.worst.on_device else super().fix_without_history()

    def plan_fix(self, model: StepModel, part: Floats) -> Change | None:
        change = super().plan_fix(model, part)
        if change and self.fix is CUDA_GRAPHS:
            return _with_fewer_launches(change)
        return change

    def clause(self, wording: Wording) -> str:
        operators = _count_of_operators(self, wording)
        if self.worst.on_device:
            return f"the {wording.device} idles while the CPU launches {operators}"
        return f"the job runs {operators}, and the CPU spends longer dispatching them than computing"

    def evidence_of_cause(self, wording: Wording) -> list[str]:
        return _frequent_operator(self)

    def advice(self, wording: Wording) -> str:
        trace = self.worst.trace
        if self.fix is CUDA_GRAPHS:
            if wording.device != "GPU":
                return "Record the step once as a graph of the accelerator, as torch.npu.graph() does, and replay that."
            if trace and any(kernel.in_graph for kernel in trace.kernels):
                return "Part of the step is in a CUDA graph. Capture the rest in it too."
            if trace and trace.is_compiled:
                return 'Add mode="reduce-overhead" where the model is compiled, which replays it as a CUDA graph.'
        return super().advice(wording)


def _with_fewer_launches(change: Change) -> Change:
    """Add that a CUDA graph also spares the CPU those launches that the GPU's work hides."""

    def with_graph(scenario: Scenario, outcome: Outcome) -> Scenario:
        changed = change(scenario, outcome)
        issuing_us = np.minimum(changed.issuing_us, scenario.issuing_us * CUDA_GRAPHS.kept[outcome])
        return replace(changed, issuing_us=issuing_us)

    return with_graph


def _count_of_operators(cost: Cost, wording: Wording) -> str:
    if cost.symptom.count and cost.worst.trace and cost.is_whole_cause:
        return wording.per_step(counted(round(cost.symptom.count / cost.measured_steps), "small operator"))
    return "many small operators"


def _frequent_operator(cost: Cost) -> list[str]:
    if cost.culprit and cost.is_whole_cause:
        return [f"A frequent one is {cost.culprit}."]
    return []
