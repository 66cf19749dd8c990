"""Run every search for waste in one rank's computation, and give the finer causes of `compute` their time."""

import numpy as np

from profiler.analysis.hardware import CpuRates
from profiler.analysis.rank.causes import Causes
from profiler.analysis.rank.computation import kernels
from profiler.analysis.rank.computation.padding import find_padding
from profiler.analysis.rank.computation.recomputation import find_recomputed, recomputation_waste
from profiler.analysis.rank.computation.roofline import draw_roofline, find_decoding, find_rates
from profiler.analysis.rank.computation.work import Waste, Work, symptom_of
from profiler.analysis.rank.device import spare_device_bytes
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.phases import optimizer_time
from profiler.analysis.rank.rank_trace import RankTrace
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import Decoding, Roofline, Symptom


class Computation:
    """The account of one rank's computation. Creating it moves time from `compute` to finer causes in `causes`."""

    def __init__(self, trace: RankTrace, windows: StepWindows, causes: Causes) -> None:
        table = trace.table
        self._causes = causes
        self._windows = windows
        self._computing = causes.of("compute") | causes.of("copies")
        work = Work(trace, windows, self._computing)
        rates = find_rates(work, trace.table.noted("cpu_rates", CpuRates))
        self._work = work
        self._rates = rates
        spare_bytes = trace.notes.spare_bytes
        if spare_bytes is None:
            spare_bytes = spare_device_bytes(table)
        self.recomputed = find_recomputed(work, spare_bytes)

        operator_starts = np.append(table.start[trace.host.rows], -1)[work.operator]
        in_optimizer = optimizer_time(trace).holds(operator_starts)
        self._waste: dict[str, Waste] = {}
        self._is_unclaimed = ~in_optimizer
        self._claim("attention", kernels.find_stepwise_attention(work))
        self._claim("layout", kernels.find_layout_changes(work, self._is_unclaimed))
        self._claim("slow_matmul", kernels.find_fp32(work, rates, self._is_unclaimed, in_optimizer))
        self._claim("misaligned", kernels.find_misaligned(work, rates, self._is_unclaimed))
        unfused, self._unfused_symptom = kernels.find_unfused(trace, causes.of("compute") & windows.measured)
        causes.move(unfused, "compute", "unfused")
        self._claim("moved", kernels.find_moved_data(work, self._is_unclaimed & ~unfused.holds(table.start[work.rows])))
        # These two take a part of every kind of kernel, so they claim no time of their own.
        self._waste["padding"] = find_padding(work, trace.notes.masks, in_optimizer)
        self._waste["recomputation"] = recomputation_waste(work, self.recomputed)

    def symptoms(self) -> dict[str, Symptom]:
        """Return the symptom of each kind of waste that was found. Call this once all causes have their time."""
        symptoms = {}
        for cause, waste in self._waste.items():
            if waste.is_chosen.any():
                symptoms[cause] = symptom_of(waste, self._work, self._causes, self._windows.measured)
        if self._unfused_symptom.time_us:
            symptoms["unfused"] = self._unfused_symptom
        return symptoms

    def roofline(self) -> Roofline | None:
        roofline = draw_roofline(self._work, self._rates, self.recomputed.is_chosen)
        one_off = self._causes.of("startup")
        if roofline and roofline.model_flops and not self._work.on_device and one_off.total:
            # A first call that was slow is not set against the limit, but its FLOPs are the model's all the same.
            all_work = Work(self._work.trace, self._windows, self._computing | one_off)
            is_counted = (all_work.flops > 0) & ~find_recomputed(all_work, None).is_chosen
            roofline.model_flops = float(all_work.flops[is_counted].sum() / all_work.steps)
        return roofline

    def decoding(self, passes: Intervals) -> Decoding | None:
        """Return what a larger batch would give, if reading the weights bounds these passes of decoding."""
        return find_decoding(self._work, self._rates, passes & self._windows.measured)

    def _claim(self, cause: str, waste: Waste) -> None:
        """Give the wasteful pieces' time to the cause, and keep later searches from choosing the same pieces."""
        self._waste[cause] = waste
        self._is_unclaimed = self._is_unclaimed & ~waste.is_chosen
        self._causes.move(self._work.time(waste.is_chosen), "compute", cause)
