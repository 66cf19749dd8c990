"""Copies, and the calls that leave a GPU idle: synchronization, work on the CPU, first use, and the allocator."""

from dataclasses import dataclass

from profiler.analysis import thresholds
from profiler.analysis.findings.costs import Cost
from profiler.analysis.findings.fixes import SAVES_ALL, SAVES_MOST, SAVES_NEARLY_ALL, Kept, define_fix
from profiler.analysis.findings.gains import Change
from profiler.analysis.findings.wording import Wording
from profiler.analysis.model.graph import Floats
from profiler.analysis.model.step_model import StepModel
from profiler.common.units import duration
from profiler.trace import classify

_MIN_BLOCKED_RATIO = 2
"""Where the CPU is blocked this many times as long as the GPU idles for it, the evidence explains the difference."""

REMOVE_COPIES = define_fix(
    "remove_copies",
    "Keep tensors in one dtype and layout, and remove that clone(), contiguous(), cat() or to().",
    Kept(0.5, 0.15, 0.0),
    treats={"cause": ["copies"]},
)
AVOID_GATHER = define_fix(
    "avoid_gather",
    "Do not copy a row or a matrix for each token or sample. Sort them by their index and compute each group at once, "
    "as torch._grouped_mm does, or gather once and reuse the result.",
    Kept(0.7, 0.2, 0.0),
)
PIN_MEMORY = define_fix(
    "pin_memory",
    "DataLoader(..., pin_memory=True), and batch.to(device, non_blocking=True).",
    Kept(0.7, 0.45, 0.2),
)
OVERLAP_COPIES = define_fix(
    "overlap_copies",
    "Copy the next batch under torch.cuda.stream(side_stream) while this one computes.",
    SAVES_MOST,
)
COPY_LESS_TO_HOST = define_fix(
    "copy_less_to_host",
    "Reduce the result on the {device}, and copy only that, with non_blocking=True.",
    Kept(0.6, 0.25, 0.0),
)
SYNC_LESS_OFTEN = define_fix(
    "sync_less_often",
    "Keep the value as a tensor, and read it with .item() or .cpu() only every 100 steps. Remove any synchronize().",
    Kept(0.4, 0.1, 0.0),
    treats={"cause": ["host_sync"]},
)
MOVE_TO_DEVICE = define_fix(
    "move_to_device",
    "Move these operators' inputs to the {device} first, with .to(device).",
    Kept(0.4, 0.1, 0.0),
    treats={"cause": ["host_compute"]},
)
WARM_UP = define_fix(
    "warm_up",
    "This is paid once. Run a few steps first, and capture later ones.",
    SAVES_ALL,
    treats={"cause": ["startup"]},
)
KEEP_CACHED_MEMORY = define_fix(
    "keep_cached_memory",
    "Remove torch.cuda.empty_cache() from the loop, and unset PYTORCH_NO_CUDA_MEMORY_CACHING. If neither is there, "
    "memory is nearly full: set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    SAVES_NEARLY_ALL,
    treats={"cause": ["allocator"]},
)


@dataclass(kw_only=True)
class Copies(Cost):
    causes = ("copies",)
    min_share = thresholds.MIN_COMMON_SHARE
    what_happens = "tensors are copied"
    event_noun = "copy"

    def plan_fix(self, model: StepModel, part: Floats) -> Change | None:
        copy = self.symptom.culprit
        if classify.is_gather(copy):
            self.fix = AVOID_GATHER
        elif classify.is_copy_to_host(copy):
            self.fix = COPY_LESS_TO_HOST
        elif classify.is_copy_to_device(copy):
            self.fix = OVERLAP_COPIES if classify.is_pinned_copy(copy) else PIN_MEMORY
        return super().plan_fix(model, part)


@dataclass(kw_only=True)
class HostSync(Cost):
    causes = ("host_sync",)
    what_happens = "the {device} idles because the CPU waits for it, and has queued nothing more"
    event_noun = "blocking call"

    def evidence(self, wording: Wording) -> list[str]:
        lines = super().evidence(wording)
        blocked_us = self.symptom.time_us / self.measured_steps
        if self.worst.trace and blocked_us > _MIN_BLOCKED_RATIO * self.time_us:
            blocked = duration(blocked_us)
            lines.append(f"The CPU is blocked for {blocked}, and the {wording.device} has work for the rest.")
        return lines


@dataclass(kw_only=True)
class HostCompute(Cost):
    causes = ("host_compute",)
    min_share = thresholds.MIN_COMMON_SHARE
    what_happens = "operators run on the CPU while the {device} idles"
    event_noun = "such operator"


@dataclass(kw_only=True)
class FirstUse(Cost):
    causes = ("startup",)
    what_happens = "the first use of a device, a library or a kernel does one-off work"
    event_noun = "slow first call"


@dataclass(kw_only=True)
class Allocator(Cost):
    causes = ("allocator",)
    what_happens = "the {device}'s memory is allocated and freed, and not reused"
    event_noun = "call"
