"""
What one rank's trace shows, as plain data. It is stored beside the trace, and is part of the JSON.

What takes one device's memory, and what batch fits in it.

The part of a rank's summary that looks inside its computation. Times are means for one step.
"""

import math
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from profiler.common.ranks import Rank
from profiler.common.stacks import Location
from profiler.records.capture_notes import CoreUse, Crowding, MaskCount
from profiler.records.compile_history import CompileHistory

# Workspaces do not grow evenly with the batch, and a caching allocator always has some blocks that it cannot use.
USABLE_HOST_MEMORY = 0.97
USABLE_DEVICE_MEMORY = 0.92


class Rates(Struct):
    source: str
    """`data_sheet`, `architecture` for an estimate from the multiprocessors, `measured` or `best_seen`."""
    flops_per_second: dict[str, float]
    """For `fp32`, `tf32`, `16-bit` and `fp8`, as far as the device has them."""
    bytes_per_second: float | None


class OperatorLimit(Struct, gc=False):
    """All calls of an operator with the same inputs."""

    name: str
    shapes: str
    precision: str
    step_us: float
    flops: float
    bytes: float
    bound: str
    """`compute` or `memory`."""
    share_of_limit: float
    """The time that it would take at the device's rates, over the time that it takes."""


class Roofline(Struct):
    rates: Rates
    compute_bound_us: float
    memory_bound_us: float
    unjudged_us: float
    """Kernels and operators that we do not know, or that have no shapes."""
    least_us: float
    """What the judged ones would take at the device's rates."""
    model_flops: float | None
    """Without recomputation. None unless the FLOPs of most matmuls are known."""
    operators: list[OperatorLimit]
    """The largest that were judged."""
    unjudged: list[tuple[str, float]]
    """And the largest that were not."""

    @property
    def judged_us(self) -> float:
        return self.compute_bound_us + self.memory_bound_us


class Saving(Struct):
    fix: str
    kept: dict[str, tuple[float, float, float]]
    """For each cause that it shortens, the share that is left at worst, most likely and at best."""


class Recomputation(Struct, gc=False):
    activation_bytes: int | None
    """An estimate of what keeping the recomputed activations would take."""
    spare_bytes: int | None
    repeated: float
    """The share of it that is a layer's second recomputation."""


class Decoding(Struct, gc=False):
    """Matmuls in decoding that take as long as reading their weights does."""

    batch: int
    step_us: float
    share_of_decoding: float
    bytes_per_second: float
    larger_batch: int
    speed_up: tuple[float, float, float]
    """Of tokens a second with that batch: at least, most likely and at most."""


PARTS = ("weights", "gradients", "optimizer", "activations", "other")


class Remedy(Struct):
    fix: str
    """`mixed_precision`, `checkpoint_modules`, `shard`, `smaller_optimizer_state` or `fused_optimizer`."""
    saved_bytes: int
    """Of the peak, at the present batch."""
    modules: str | None = None
    ranks: int | None = None


class MemoryBudget(Struct, kw_only=True):
    """The tensors on one device. The five parts add up to the peak. A figure that is not known is None."""

    device: str
    peak_bytes: int | None = None
    weights_bytes: int | None = None
    gradients_bytes: int | None = None
    optimizer_bytes: int | None = None
    activations_bytes: int | None = None
    other_bytes: int | None = None
    reused_bytes: int = 0
    """More activations at the peak, in the room that gradients take later in the step."""
    limit_bytes: int | None = None
    outside_bytes: int = 0
    """The part of the limit that tensors cannot have: the driver and other processes, or Python and its libraries."""
    batch: int | None = None
    largest_batch: int | None = None
    largest_multiple: float | None = None
    """Of the present batch."""
    reserved_bytes: int | None = None
    is_fragmented: bool = False
    process_peak_bytes: int | None = None
    """Since the process began. On the host it is the resident size, which has more than tensors."""
    remedies: list[Remedy] = []
    fullest_moments: list[tuple[int, int]] = []
    """For each moment that is the peak at some batch: the bytes that do not grow with the batch, and those that do."""
    timeline: list[tuple[float, list[int]]] = []
    """The time, and the bytes of each part then."""

    def with_limit(self, limit: int | None, outside: int) -> "MemoryBudget":
        multiple = None
        if limit and (growing := [pair for pair in self.fullest_moments if pair[1] > 0]):
            usable = (limit - outside) * (USABLE_HOST_MEMORY if self.device == "cpu" else USABLE_DEVICE_MEMORY)
            fits_at_all = all(fixed <= usable for fixed, _ in self.fullest_moments)
            multiple = min((usable - fixed) / each for fixed, each in growing) if fits_at_all else 0.0
            # What is running does fit.
            multiple = (
                max(multiple, 1.0) if (self.reserved_bytes or self.peak_bytes or 0) + outside <= limit else multiple
            )
        return replace(
            self,
            limit_bytes=limit,
            outside_bytes=outside,
            largest_multiple=multiple and math.floor(multiple * 100) / 100,
            largest_batch=None if multiple is None or not self.batch else int(multiple * self.batch),
        )


PHASES = ("data", "forward", "backward", "optimizer", "communication", "other")


class Breakdown(Struct, gc=False):
    """Where time went. The six parts add up to the whole."""

    data_us: float = 0.0
    forward_us: float = 0.0
    backward_us: float = 0.0
    optimizer_us: float = 0.0
    communication_us: float = 0.0
    other_us: float = 0.0

    def of(self, phase: str) -> float:
        return float(getattr(self, f"{phase}_us"))


class Step(Struct, gc=False):
    step: int
    duration_us: float
    """Of the host's step mark. With a device, `breakdown` is the device's step, scaled to this."""
    start_us: float
    complete: bool
    """False for a last step that the capture cut short. It is left out of averages."""
    breakdown: Breakdown
    gc_us: float = 0.0
    wait_us: float | None = None
    """The part of communication spent waiting for other ranks."""
    kind: str | None = None
    """In a server, or where a step is one pass of `generate()`: `prefill`, `decode` or `mixed`."""


class Operator(Struct, gc=False):
    name: str
    count: int
    self_host_us: float
    total_host_us: float
    device_us: float
    """Of everything launched by it or by the operators below it."""
    self_device_us: float = 0.0
    is_range: bool = False
    """A named range, such as a span, rather than an operator."""
    flops: float | None = None
    flops_per_second: float | None = None
    source: str | None = None
    step_count: float = 0.0
    """This and the next two are means for one complete step. The figures above are for the whole trace."""
    step_self_host_us: float = 0.0
    step_self_device_us: float = 0.0


class OperatorShape(Struct, gc=False):
    name: str
    shapes: str
    count: int
    self_host_us: float
    total_host_us: float
    device_us: float
    flops: float | None = None
    flops_per_second: float | None = None


class Launcher(Struct, gc=False):
    operator: str | None
    """None where the trace does not tell."""
    count: int
    total_us: float
    source: str | None = None
    """The place that has most of these launches' time."""


class Kernel(Struct, gc=False):
    name: str
    kind: str
    count: int
    total_us: float
    max_us: float
    operator: str | None
    """The launcher with most of its time."""
    step_us: float = 0.0
    """The mean for one complete step."""
    category: str = ""
    """What its name says that it does, such as `matmul` or `elementwise`."""
    shapes: str | None = None
    """The inputs of the calls that have most of its time."""
    in_graph: bool = False
    launchers: list[Launcher] = []
    source: str | None = None
    """For a kernel of compiled code, the function that it was compiled from."""


class Device(Struct, gc=False):
    kernel_count: int
    span_us: float
    idle_us: float
    compute_us: float
    communication_us: float
    exposed_communication_us: float
    copy_us: float


class Collective(Struct, gc=False):
    name: str
    group: str
    step: int | None
    start_us: float
    duration_us: float
    exposed_us: float
    """The part that no computation hides. On a device, these add up to its `exposed_communication_us`."""
    bytes: int | None
    bytes_per_second: float | None
    """Over the transfer where other ranks show how long that was, else over the whole duration."""
    wait_us: float | None = None
    transfer_us: float | None = None
    members: str | None = None
    """The global ranks of its group, such as `0-3`, where the trace tells."""
    peer: int | None = None
    """The global rank that a send goes to, or a receive comes from."""
    bus_bytes_per_second: float | None = None
    """As nccl-tests defines it, so that it can be set against the link's rate. Needs the transfer to be known."""
    is_input_size: bool = False
    """`bytes` is this rank's input, where otherwise it is the larger of input and output."""
    last: tuple[int, int] | None = None
    """The rank that came to it last, and its index among that rank's collectives."""
    on_path_us: float | None = None
    """The part of `exposed_us` in which the rank waits for it, and not for its own CPU. None where that is all."""

    @property
    def held_up_us(self) -> float:
        return self.exposed_us if self.on_path_us is None else self.on_path_us


class Holder(Struct, gc=False):
    operator: str
    bytes: int
    module: str | None = None
    where: str | None = None
    part: str | None = None
    """`weights`, `gradients`, `optimizer`, `activations` or `other`."""
    location: Location | None = None


class Memory(Struct):
    device: str
    peak_bytes: int
    """On the host, what came before the capture is only counted if it is the model's or the optimizer's."""
    peak_reserved_bytes: int
    peak_at_us: float
    peak_operator: str
    holders: list[Holder]
    """Who allocated what was alive at the peak."""
    bytes_after_step: list[int]
    timeline: list[tuple[float, int]]
    kept: list[Holder] = []
    """Who allocated what outlived its step and the next."""


class CodeTime(Struct, gc=False):
    """A module, a source line or a function, over the whole trace."""

    name: str
    count: int
    """Calls of a module, samples of a line, or operators of a function."""
    host_us: float
    device_us: float
    kind: str | None = None
    """A module's class. Only a module has the times below, which add up to those above."""
    forward_host_us: float = 0.0
    backward_host_us: float = 0.0
    recompute_host_us: float = 0.0
    forward_device_us: float = 0.0
    backward_device_us: float = 0.0
    recompute_device_us: float = 0.0
    parent: str | None = None
    """The module that calls it most."""
    event: str | None = None
    """Its name in the trace."""


class PythonCall(Struct, gc=False, array_like=True):
    """All calls of a function below the same callers, over the whole trace."""

    caller: int
    """Its index in the same list, which is lower. Else -1."""
    name: str
    time_us: float


class Place(Struct):
    """A function, a line of the loop or a range, with its time in one cause. Times are for one step."""

    where: str
    """Its costliest line."""
    function: str
    time_us: float
    least_us: float
    """In the step that has least of it."""
    callers: list[str]
    """Outermost first."""
    lines: list[tuple[str, float]]
    samples: int
    """0 where it was not found by sampling."""
    role: str | None = None
    """For Python: `prepares` if it makes the batch, and `beside` if it runs between one step's work and the next's."""
    location: Location | None = None

    @classmethod
    def of_line(
        cls, where: str | None, location: Location | None = None, callers: list[str] | None = None
    ) -> "Place | None":
        """Return a place of which only the line is known, or None if that is not known either."""
        if not where:
            return None
        return cls(
            where, where, time_us=0.0, least_us=0.0, callers=callers or [], lines=[], samples=0, location=location
        )


class LoaderTrouble(Struct, gc=False):
    kind: str
    """`few_workers`, `slow_sample`, `epoch_start`, `handing_over`, or `not_followed` if no worker answered."""
    workers: int | None


class Event(Struct, gc=False):
    """One event of a rank's trace."""

    name: str
    start_us: float


class Symptom(Struct):
    """Time in one cause over the measured steps, hidden or not, with the name that has most of it."""

    time_us: float = 0.0
    count: int = 0
    culprit: str = ""
    kind: str | None = None
    """What is wrong with a kernel, such as `misaligned`. For Python, whether it is `inside` or `before` the culprit."""
    savings: list[Saving] = []
    """For waste in the computation. The first fix is advised, and a second is the other way to go."""
    event: Event | None = None
    """The culprit's costliest call."""


class Skeleton(Struct):
    """A rank's complete steps as a chain of points. Work across ranks needs nothing more."""

    kinds: str
    """One letter for each point: a step (b)egins or (e)nds, or the rank (a)rrives at or (n)eeds a collective."""
    refers_to: list[int]
    """The step's number, or the index in `collectives`."""
    at_us: list[float]
    waited_us: list[float]
    """At a point of need, how long the rank stood still for it."""
    work_us: dict[str, list[float]]
    """For each cause, the rest of the time since the point before."""
    issuing_us: float = 0.0
    """With a device: the host's time for issuing a step's work, which no faster device could shorten."""
    hidden_us: dict[str, float] = {}
    """With a device: the host's other time in a step, by cause, whether the device was busy meanwhile or not."""
    events: dict[str, float] = {}
    """For each cause, how many of a step's recorded events began in its time. Each made the step longer."""
    is_from_totals: bool = False
    """Only the waits were stored point by point, so its `unknown` time is the rank's own work."""


class OptimizerCalls(Struct, gc=False):
    """An optimizer that is not fused."""

    name: str
    tensors: int
    operators_per_tensor: float
    is_foreach: bool


class Generation(Struct):
    """The calls of `generate()` in a trace. A figure is None where the trace has no such pass."""

    prefills: int
    decodes: int
    tokens: int
    """Of all sequences of a batch together."""
    time_to_first_token_us: float | None
    time_per_token_us: float | None
    """The mean pass of decoding, which adds a token to each sequence."""
    tokens_per_second: float
    """Over prefill and decoding together."""
    prefill_causes: dict[str, float]
    """Shares of its time."""
    decode_causes: dict[str, float]


class RankSummary(Struct, kw_only=True):
    rank: int | None
    """None if the trace names none."""
    trace: str
    host: str | None = None
    world_size: Rank | None = None
    selected_ranks: str | None = None
    partial: str | None = None
    pause_ms: float | None = None
    options: dict[str, Any] = {}
    is_cut: bool = False
    """The file ends in the middle, so events are missing."""
    event_count: int = 0
    origin_ns: int = 0
    """When the first event began, on this rank's clock. Every `start_us` counts from here."""
    base_ns: int = 0
    """What the timestamps in the trace file count from."""
    clock_offset_us: float = 0.0
    """How far this rank's clock is ahead of the first rank's."""
    measured_steps: int = 1
    """The complete steps. A trace without step marks counts as one."""
    is_part_of_a_step: bool = False
    """The capture ended inside its first step. Figures for a step are then for the part that it has."""
    step_us: float = 0.0
    """The mean of the measured steps. So are `breakdown` and `wait_us`."""
    breakdown: Breakdown
    wait_us: float | None = None
    own_step_us: float | None = None
    """The mean step until its device work ends, where `step_us` is that of the host's marks."""
    steps: list[Step] = []
    operators: list[Operator] = []
    shapes: list[OperatorShape] = []
    kernels: list[Kernel] = []
    device: Device | None = None
    collectives: list[Collective] = []
    memory: list[Memory] = []
    memory_budget: MemoryBudget | None = None
    """Of the fullest accelerator, or else of the host."""
    other_memory_budgets: list[MemoryBudget] = []
    modules: list[CodeTime] = []
    sources: list[CodeTime] = []
    python_calls: list[PythonCall] = []
    """Of the thread that steps: from its stacks where they were recorded, and else from samples."""
    symptoms: dict[str, Symptom] = {}
    skeleton: Skeleton | None = None
    device_name: str | None = None
    step_flops: float | None = None
    is_compiled: bool = False
    """Some of its work comes from torch.compile."""
    groups: list[str] = []
    """The different sets of ranks that its process groups have, such as `0-3`."""
    unrecorded_step_us: float | None = None
    """The pace of the steps just before the capture, or just after an early one."""
    unrecorded_wait_us: float | None = None
    """The part of that spent waiting for a DataLoader."""
    core_use: CoreUse | None = None
    optimizer: OptimizerCalls | None = None
    steps_from: str | None = None
    """`optimizer` or `repetition`, where the trace has no usable step marks and its steps were found that way."""
    starved_share: float | None = None
    """The part of the capture in which its thread was ready to run but had no core."""
    crowding: Crowding | None = None
    places: dict[str, list[Place]] = {}
    """For each cause, largest first."""
    loader: LoaderTrouble | None = None
    run: str | None = None
    """Of one of our own captures."""
    worker: str | None = None
    """Its name in the file that `tensorboard_trace_handler` wrote."""
    length_us: float = 0.0
    source: str | None = None
    """What asked for one of our own captures, such as `schedule`, `monitor` or `record`."""
    waits_for_requests: bool = False
    """It does not train, and nearly all of its `python` time is a wait on a socket or a queue."""
    generation: Generation | None = None
    causes_by_kind: dict[str, dict[str, float]] = {}
    """For `prefill`, `decode` and `mixed` passes, their time in each cause, as a mean over all steps."""
    roofline: Roofline | None = None
    masks: list[MaskCount] = []
    recomputation: Recomputation | None = None
    decoding: Decoding | None = None
    compiled: CompileHistory | None = None
    warnings: list[str] = []

    @property
    def number(self) -> int:
        return self.rank or 0
