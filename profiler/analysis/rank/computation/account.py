"""The account of one rank's computation. It also gives the finer causes their time."""

import numpy as np

from profiler.analysis.hardware import CpuRates
from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.causes import Causes
from profiler.analysis.rank.computation import kernels
from profiler.analysis.rank.computation.kernels import find_unfused
from profiler.analysis.rank.computation.padding import find_padding
from profiler.analysis.rank.computation.recomputation import as_waste, find_recomputed
from profiler.analysis.rank.computation.roofline import draw_roofline, find_decoding, find_rates
from profiler.analysis.rank.computation.work import Waste, Work, symptom_of
from profiler.analysis.rank.device import spare_device_bytes
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.phases import optimizer_time
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import Decoding, Roofline, Symptom
from profiler.records.manifest import MaskCount


class Computation:
    def __init__(self, activity: Activity, windows: StepWindows, causes: Causes) -> None:
        table = activity.table
        self._causes, self._measured = causes, windows.measured
        self._windows = windows
        self._computing = causes.of("compute") | causes.of("copies")
        work = self._work = Work(activity, windows, self._computing)
        rates = self._rates = find_rates(work, table.noted("cpu_rates", CpuRates))
        launched = np.append(table.start[activity.host.rows], -1)[work.owner]
        in_optimizer = optimizer_time(activity).holds(launched)
        self.masks = table.noted("masks", list[MaskCount]) or []
        spare = table.meta("stepProfiler", "spare_bytes", int)
        self.recomputed = find_recomputed(work, spare_device_bytes(table) if spare is None else spare)
        self._waste: dict[str, Waste] = {}
        self._is_open = ~in_optimizer

        self._claim("attention", kernels.find_stepwise_attention(work))
        self._claim("layout", kernels.find_layout_changes(work, self._is_open))
        self._claim("slow_matmul", kernels.find_fp32(work, rates, self._is_open, in_optimizer))
        self._claim("misaligned", kernels.find_misaligned(work, rates, self._is_open))
        unfused, self._unfused = find_unfused(activity, causes.of("compute") & windows.measured)
        causes.move(unfused, "compute", "unfused")
        self._claim("moved", kernels.find_moved_data(work, self._is_open & ~unfused.holds(table.start[work.rows])))
        # These two lie across the others.
        self._waste["padding"] = find_padding(work, self.masks, in_optimizer)
        self._waste["recomputation"] = as_waste(work, self.recomputed)

    def symptoms(self) -> dict[str, Symptom]:
        """Once all causes have their time."""
        found = {name: waste for name, waste in self._waste.items() if waste.is_chosen.any()}
        own = {name: symptom_of(waste, self._work, self._causes, self._measured) for name, waste in found.items()}
        return own | ({"unfused": self._unfused} if self._unfused.time_us else {})

    def roofline(self) -> Roofline | None:
        roofline = draw_roofline(self._work, self._rates, self.recomputed.is_chosen)
        one_off = self._causes.of("startup")
        if roofline and roofline.model_flops and not self._work.on_device and one_off.total:
            # A first call that was slow is not set against the limit, but its FLOPs are the model's all the same.
            whole = Work(self._work.activity, self._windows, self._computing | one_off)
            is_models = (whole.flops > 0) & ~find_recomputed(whole, None).is_chosen
            roofline.model_flops = float(whole.flops[is_models].sum() / whole.steps)
        return roofline

    def decoding(self, passes: Intervals) -> Decoding | None:
        return find_decoding(self._work, self._rates, passes & self._measured)

    def _claim(self, cause: str, waste: Waste) -> None:
        self._waste[cause] = waste
        self._is_open = self._is_open & ~waste.is_chosen
        self._causes.move(self._work.time(waste.is_chosen), "compute", cause)
