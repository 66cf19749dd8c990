"""What one rank's trace shows, as plain data. It is stored beside the trace, and is part of the JSON.

Start at `RankSummary`, at the end of this file. A field that ends in `_us` is in microseconds, and a share is a number
from profiler.analysis.lines import Lines
from 0 to 1. The host is the CPU's side of the job, and the device is its GPU or other accelerator. A self time leaves
out the calls inside. `where` is a place in the code as a short text for people, and `location` is the same with its
full path. causes.py lists the causes that a moment of a step can have.

These classes are stored, printed as JSON and pickled by position. So their names, their module and the names and the
order of their fields never change, and a new field goes at the end. A `Literal` is checked when a stored summary is
read, so it keeps every value that a release has written.
"""

import math
from typing import Any, Literal, get_args

from msgspec import Struct, field
from msgspec.structs import replace

from profiler.analysis.lines import HeldUpBy, Lines
from profiler.common.ranks import Rank
from profiler.common.stacks import Location
from profiler.common.waits import WaitKind
from profiler.records.capture_notes import CoreUse, Crowding, MaskCount
from profiler.records.compile_history import CompileHistory
from profiler.records.step_on import StepFound
from profiler.trace.classify import ServingStepKind

# The share of the free memory that a larger batch may fill. Workspaces do not grow evenly with the batch, and a caching
# allocator always has some blocks that it cannot use.
USABLE_HOST_MEMORY = 0.97
USABLE_DEVICE_MEMORY = 0.92

PHASES = ("data", "forward", "backward", "optimizer", "communication", "other")
"""The parts of a `Breakdown`, in the order of its fields."""

MemoryPart = Literal["weights", "gradients", "optimizer", "activations", "other"]
"""What a block of memory is for. `optimizer` is the optimizer's state."""
PARTS: tuple[MemoryPart, ...] = get_args(MemoryPart)

MemoryFix = Literal["mixed_precision", "checkpoint_modules", "shard", "smaller_optimizer_state", "fused_optimizer"]
RatesSource = Literal["data_sheet", "architecture", "measured", "best_seen"]
KernelKind = Literal["compute", "communication", "copy"]
PythonRole = Literal["prepares", "beside"]
LoaderTroubleKind = Literal["few_workers", "slow_sample", "epoch_start", "handing_over", "not_followed"]
StepSource = Literal["optimizer", "repetition"]


# Steps


class Breakdown(Struct, gc=False):
    """Where the time of a step went, by phase. The six parts add up to the whole."""

    data_us: float = 0.0
    forward_us: float = 0.0
    backward_us: float = 0.0
    optimizer_us: float = 0.0
    communication_us: float = 0.0
    other_us: float = 0.0

    def of(self, phase: str) -> float:
        """Return the microseconds in one of `PHASES`."""
        return float(getattr(self, f"{phase}_us"))


class Step(Struct, gc=False):
    """One step of the trace."""

    step: int
    duration_us: float
    """The length of the host's step mark. On a GPU, `breakdown` is the GPU's step, scaled to this."""
    start_us: float
    complete: bool
    """False for a last step that the capture cut short. It is left out of averages."""
    breakdown: Breakdown
    gc_us: float = 0.0
    """The time in Python's garbage collector."""
    wait_us: float | None = None
    """The part of communication that was spent waiting for other ranks."""
    kind: ServingStepKind | None = None
    """In a server, or where a step is one pass of `generate()`: `prefill`, `decode` or `mixed`."""


class Generation(Struct):
    """The calls of `generate()` in a trace. A figure is None where the trace has no such pass."""

    prefills: int
    """The passes that read a prompt."""
    decodes: int
    """The passes that follow those."""
    tokens: int
    """The tokens that were generated, for all sequences of a batch together."""
    time_to_first_token_us: float | None
    time_per_token_us: float | None
    """The mean time in which decoding adds a token to each sequence."""
    tokens_per_second: float
    """The rate over prefill and decoding together."""
    prefill_causes: dict[str, float]
    """Each cause's share of the time in prefill."""
    decode_causes: dict[str, float]
    """Each cause's share of the time in decoding."""


# Operators, kernels and collectives


class Operator(Struct, gc=False):
    """All calls of one operator or named range. The figures are for the whole trace, unless they begin with `step_`."""

    name: str
    count: int
    self_host_us: float
    """Its time on the CPU without the operators inside it, which do most of the work of many an operator."""
    total_host_us: float
    device_us: float
    """The time of everything that it, or an operator inside it, launched on the device."""
    self_device_us: float = 0.0
    is_range: bool = False
    """It is a named range, such as a span, rather than an operator."""
    flops: float | None = None
    """The floating-point operations of all calls, where they can be counted from the shapes."""
    flops_per_second: float | None = None
    source: str | None = None
    """The place in the code that has most of its time."""
    step_count: float = 0.0
    """This and the next two are means for one complete step."""
    step_self_host_us: float = 0.0
    step_self_device_us: float = 0.0


class OperatorShape(Struct, gc=False):
    """All calls of one operator with the same input shapes. The fields mean what they do in `Operator`."""

    name: str
    shapes: str
    count: int
    self_host_us: float
    total_host_us: float
    device_us: float
    flops: float | None = None
    flops_per_second: float | None = None


class Launcher(Struct, gc=False):
    """The launches of a kernel by one operator, over the whole trace."""

    operator: str | None
    """None where the trace does not tell."""
    count: int
    total_us: float
    """The kernel's time in these launches."""
    source: str | None = None
    """The place in the code that has most of that time."""


class Kernel(Struct, gc=False):
    """All runs of one kernel or copy on the device, over the whole trace."""

    name: str
    kind: KernelKind
    count: int
    total_us: float
    max_us: float
    """Its longest run."""
    operator: str | None
    """The operator that launched most of its time."""
    step_us: float = 0.0
    """Its mean time in one complete step."""
    category: str = ""
    """What its name says that it does, such as `matmul` or `elementwise`."""
    shapes: str | None = None
    """The input shapes of the calls that have most of its time."""
    in_graph: bool = False
    """Most of its runs were replayed from a CUDA graph."""
    launchers: list[Launcher] = []
    """The operators that launch it, those with most time first."""
    source: str | None = None
    """For a kernel of compiled code, the function that it was compiled from."""


class Device(Struct, gc=False):
    """How the device spent the whole trace. Streams run side by side, so the times can add up to more than the span."""

    kernel_count: int
    span_us: float
    """The time from the start of its first work to the end of its last."""
    idle_us: float
    """The part of the span in which nothing ran."""
    compute_us: float
    communication_us: float
    exposed_communication_us: float
    """The part of communication that no computation hides."""
    copy_us: float


class Collective(Struct, gc=False):
    """One call of a collective, or one send or receive."""

    name: str
    group: str
    """Its process group."""
    step: int | None
    start_us: float
    duration_us: float
    exposed_us: float
    """The part that no computation hides. On a GPU, these add up to the device's `exposed_communication_us`."""
    bytes: int | None
    bytes_per_second: float | None
    """The rate over the transfer where other ranks show how long that was, and otherwise over the whole duration."""
    wait_us: float | None = None
    """The part of its duration in which it waited for other ranks to arrive."""
    transfer_us: float | None = None
    """The part of its duration in which data moved."""
    members: str | None = None
    """The global ranks of its group, such as `0-3`, where the trace tells."""
    peer: int | None = None
    """The global rank that a send goes to, or that a receive comes from."""
    bus_bytes_per_second: float | None = None
    """The bus bandwidth as nccl-tests defines it, to set against the link's rate. It needs `transfer_us`."""
    is_input_size: bool = False
    """`bytes` is this rank's input. Otherwise it is the larger of input and output."""
    last: tuple[int, int] | None = None
    """The rank that came to it last, and its index among that rank's collectives."""
    on_path_us: float | None = None
    """The part of `exposed_us` in which the rank waits for it, and not for its own CPU. None where that is all."""

    @property
    def held_up_us(self) -> float:
        """The time for which the rank waits for this call."""
        return self.exposed_us if self.on_path_us is None else self.on_path_us


# The user's code


class CodeTime(Struct, gc=False):
    """The time of a module, a source line or a function, over the whole trace."""

    name: str
    count: int
    """The calls of a module, the samples of a line, or the operators of a function."""
    host_us: float
    device_us: float
    kind: str | None = None
    """A module's class. Only a module has the six times below, which add up to the two above."""
    forward_host_us: float = 0.0
    backward_host_us: float = 0.0
    recompute_host_us: float = 0.0
    """The forward pass that activation checkpointing runs again."""
    forward_device_us: float = 0.0
    backward_device_us: float = 0.0
    recompute_device_us: float = 0.0
    parent: str | None = None
    """The module that calls it most."""
    event: str | None = None
    """The name of its events in the trace."""


class PythonCall(Struct, gc=False, array_like=True):
    """All calls of a function below the same callers, over the whole trace. The JSON has it as a list of its fields."""

    caller: int
    """The caller's index in the same list, which is lower than this call's. It is -1 for an outermost call."""
    name: str
    time_us: float


class Wait(Struct):
    """What a line is blocked on."""

    kind: WaitKind
    held_up_by: HeldUpBy | None = None
    is_holder_always_busy: bool = False
    """The holder is a thread that also works while the job does. So a step cannot be shorter than that thread's."""


class Place(Struct):
    """A function, a line of the training loop or a named range, with its time in one cause. Times are for one step."""

    where: str
    """Its costliest line."""
    function: str
    time_us: float
    least_us: float
    """Its time in the step that has least of it."""
    callers: list[str]
    """The lines that lead to it, outermost first."""
    lines: list[tuple[str, float]]
    """Its costliest lines, each with its time."""
    samples: int
    """The stack samples that show it. It is 0 where the place was not found by sampling."""
    role: PythonRole | None = None
    """For Python: `prepares` if it makes the batch, and `beside` if it runs between one step's work and the next's."""
    location: Location | None = None
    wait: Wait | None = None
    """For `waiting`: what its costliest line waits for."""

    @classmethod
    def of_line(
        cls, where: str | None, location: Location | None = None, callers: list[str] | None = None
    ) -> "Place | None":
        """Return a place of which only the line is known, or None if that is not known either."""
        if not where:
            return None
        return cls(
            where=where,
            function=where,
            time_us=0.0,
            least_us=0.0,
            callers=callers or [],
            lines=[],
            samples=0,
            location=location,
        )


# Inside the computation. Times, FLOPs and bytes are means for one step.


class Rates(Struct):
    """The most that a device can compute, and move to and from its memory, in a second."""

    source: RatesSource
    """Where the rates come from: the device's `data_sheet`, an estimate from the `architecture` and the number of its
    multiprocessors, a benchmark that has `measured` the CPU, or else the `best_seen` in this trace."""
    flops_per_second: dict[str, float]
    """The rates for `fp32`, `tf32`, `16-bit` and `fp8`, as far as the device has them."""
    bytes_per_second: float | None


class OperatorLimit(Struct, gc=False):
    """How near to the device's limit an operator runs, over all of its calls with the same inputs."""

    name: str
    shapes: str
    precision: str
    """The kind of number that it computes in, such as `fp32` or `16-bit`."""
    step_us: float
    flops: float
    bytes: float
    """What it reads and writes."""
    bound: Literal["compute", "memory"]
    """Which of the device's rates limits it."""
    share_of_limit: float
    """The time that it would take at the device's rates, over the time that it takes."""


class Roofline(Struct):
    """A step's computation, set against what the device can do."""

    rates: Rates
    compute_bound_us: float
    """The time of the operators that the rate of computing limits."""
    memory_bound_us: float
    """The time of the operators that the rate of memory limits."""
    unjudged_us: float
    """The time of the kernels and operators that we do not know, or that have no shapes."""
    least_us: float
    """What the judged ones would take at the device's rates."""
    model_flops: float | None
    """The model's FLOPs without recomputation. None unless the FLOPs of most matmuls are known."""
    operators: list[OperatorLimit]
    """The largest that were judged."""
    unjudged: list[tuple[str, float]]
    """The largest that were not judged, each with its time."""

    @property
    def judged_us(self) -> float:
        return self.compute_bound_us + self.memory_bound_us


class Recomputation(Struct, gc=False):
    """What decides whether a job could do with less activation checkpointing."""

    activation_bytes: int | None
    """An estimate of what keeping the recomputed activations would take."""
    spare_bytes: int | None
    """The device's memory that the job leaves unused."""
    repeated: float
    """The share of the recomputation that is a layer's second."""


class Decoding(Struct, gc=False):
    """The matmuls in decoding that take as long as reading their weights does. A larger batch costs them little."""

    batch: int
    step_us: float
    share_of_decoding: float
    bytes_per_second: float
    larger_batch: int
    """The batch that `speed_up` is for."""
    speed_up: tuple[float, float, float]
    """How many times as many tokens a second that batch gives: at least, most likely and at most."""


# Memory


class Holder(Struct, gc=False):
    """The memory that one operator has allocated at one place."""

    operator: str
    bytes: int
    module: str | None = None
    where: str | None = None
    part: MemoryPart | None = None
    """What the memory is for: `weights`, `gradients`, the state of the `optimizer`, `activations` or `other`."""
    location: Location | None = None


class Memory(Struct):
    """The allocated memory of one device, or of the host, over the trace."""

    device: str
    peak_bytes: int
    """On the host, what came before the capture is only counted if it is the model's or the optimizer's."""
    peak_reserved_bytes: int
    """The most that torch's allocator held, with its cache."""
    peak_at_us: float
    peak_operator: str
    """What was running at the peak."""
    holders: list[Holder]
    """Who allocated what was alive at the peak."""
    bytes_after_step: list[int]
    """What was allocated at the end of each step."""
    timeline: list[tuple[float, int]]
    """Pairs of a time in microseconds and the bytes that were allocated then."""
    kept: list[Holder] = []
    """Who allocated what outlived its step and the next."""


class Remedy(Struct):
    """A change that would lower the peak of memory."""

    fix: MemoryFix
    saved_bytes: int
    """How much lower the peak would be, at the present batch."""
    modules: str | None = None
    """For `checkpoint_modules`, which modules to checkpoint."""
    ranks: int | None = None
    """For `shard`, over how many ranks."""


class MemoryBudget(Struct, kw_only=True):
    """What takes one device's memory, and what batch fits in it.

    The five parts, from `weights_bytes` to `other_bytes`, add up to the peak. A figure that is not known is None.
    """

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
    """The device's memory, or this rank's part of the host's."""
    outside_bytes: int = 0
    """The part of the limit that tensors cannot have: the driver and other processes, or Python and its libraries."""
    batch: int | None = None
    """The present batch size."""
    largest_batch: int | None = None
    """The largest batch size that would fit."""
    largest_multiple: float | None = None
    """The same as a multiple of the present batch."""
    reserved_bytes: int | None = None
    """What torch's allocator holds, with its cache."""
    is_fragmented: bool = False
    """The allocator reserves much that it cannot use."""
    process_peak_bytes: int | None = None
    """The peak since the process began. On the host it is the resident size, which has more than tensors."""
    remedies: list[Remedy] = []
    fullest_moments: list[tuple[int, int]] = []
    """For each moment that is the peak at some batch: the bytes that do not grow with the batch, and those that do."""
    timeline: list[tuple[float, list[int]]] = []
    """Pairs of a time in microseconds and the bytes of each of the five parts then."""

    def with_limit(self, limit: int | None, outside: int) -> "MemoryBudget":
        """Return a copy that has this limit, and the largest batch that fits in it."""
        multiple = self._largest_multiple(limit, outside) if limit else None
        largest_batch = None
        if multiple is not None and self.batch:
            largest_batch = int(multiple * self.batch)
        if multiple:
            # It is rounded down to two decimals, so that it never promises too much.
            multiple = math.floor(multiple * 100) / 100
        return replace(
            self, limit_bytes=limit, outside_bytes=outside, largest_multiple=multiple, largest_batch=largest_batch
        )

    def _largest_multiple(self, limit: int, outside: int) -> float | None:
        """Return how many times the present batch fits, or None if nothing is known to grow with the batch."""
        growing_moments = [(fixed, growing) for fixed, growing in self.fullest_moments if growing > 0]
        if not growing_moments:
            return None
        usable_share = USABLE_HOST_MEMORY if self.device == "cpu" else USABLE_DEVICE_MEMORY
        usable = (limit - outside) * usable_share
        multiple = 0.0
        if all(fixed <= usable for fixed, _ in self.fullest_moments):
            multiple = min((usable - fixed) / growing for fixed, growing in growing_moments)
        # The batch that is running does fit, even if it takes more than the usable share.
        in_use = self.reserved_bytes or self.peak_bytes or 0
        if in_use + outside <= limit:
            return max(multiple, 1.0)
        return multiple


# The evidence for findings


class Event(Struct, gc=False):
    """One event of a rank's trace."""

    name: str
    start_us: float


class Saving(Struct):
    """What one fix would leave of some wasteful computation."""

    fix: str
    """The fix's id, as in a finding."""
    kept: dict[str, tuple[float, float, float]]
    """For each cause that it shortens, the share that is left at worst, most likely and at best."""


class Symptom(Struct):
    """The time in one cause over all measured steps, whether other work hides it or not."""

    time_us: float = 0.0
    count: int = 0
    """How often it occurs."""
    culprit: str = ""
    """The name, such as an operator's, that has most of the time."""
    kind: str | None = None
    """What is wrong with a kernel, such as `misaligned`. For Python, whether it is `inside` or `before` the culprit."""
    savings: list[Saving] = []
    """The fixes for waste in the computation. The first is advised, and a second is its alternative."""
    event: Event | None = None
    """The culprit's costliest call."""


class LoaderTrouble(Struct, gc=False):
    """Why a rank waits for a DataLoader that has workers."""

    kind: LoaderTroubleKind
    """There are too `few_workers`, one `slow_sample` holds the others up, the workers begin anew at an `epoch_start`,
    or the time goes into `handing_over` the batch. It is `not_followed` if no worker answered."""
    workers: int | None
    """How many workers the DataLoader has."""


class OptimizerCalls(Struct, gc=False):
    """How an optimizer that is not fused does its step."""

    name: str
    tensors: int
    """How many tensors it updates."""
    operators_per_tensor: float
    is_foreach: bool
    """It uses the `foreach` operators, which take many tensors at once."""


class Skeleton(Struct):
    """A rank's complete steps as a chain of points. Analysis across ranks needs nothing more.

    `kinds`, the three lists and each list in `work_us` have one item for each point.
    """

    kinds: str
    """One letter for each point: a step (b)egins or (e)nds, or the rank (a)rrives at or (n)eeds a collective."""
    refers_to: list[int]
    """The step's number, or the index in the rank's `collectives`."""
    at_us: list[float]
    waited_us: list[float]
    """Where the rank needs a collective, how long it stood still for it."""
    work_us: dict[str, list[float]]
    """For each cause, its part of the rest of the time since the point before."""
    issuing_us: float = 0.0
    """On a GPU, the host's time for issuing a step's work, which no faster GPU could shorten."""
    hidden_us: dict[str, float] = {}
    """On a GPU, the host's other time in a step, by cause, whether the GPU was busy meanwhile or not."""
    events: dict[str, float] = {}
    """For each cause, how many of a step's recorded events began in its time. Recording each made the step longer."""
    is_from_totals: bool = False
    """Only the waits were stored point by point, so its `unknown` time is the rank's own work."""


# The whole rank


class SampledThreads(Struct):
    """What stack samples show of all threads together, where the work is on threads that torch has not recorded."""

    is_samples_only: bool
    """Torch has recorded no thread at all, as in a capture of seconds."""
    samples: int
    working_threads: int
    operators_share: float
    """This and the next are shares of the time, in which one working thread counts. In the rest all threads waited."""
    python_share: float
    steps_made: int | None
    """How many steps the job finished during a capture of seconds."""


class RankSummary(Struct, kw_only=True):
    """All that one rank's trace shows. profiler/records/ defines the classes that are not in this file."""

    rank: int | None
    """None if the trace names none."""
    trace: str
    """The path of the trace's file."""
    host: str | None = None
    world_size: Rank | None = None
    selected_ranks: str | None = None
    """The ranks that were to take part in the capture, such as `0-3`."""
    partial: str | None = None
    """Why the capture ended early, if it did."""
    pause_ms: float | None = None
    """For how many milliseconds the job stood still to end the capture."""
    options: dict[str, Any] = {}
    """The options with which one of our own captures was recorded."""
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
    """How many steps are complete. A trace without step marks counts as one."""
    is_part_of_a_step: bool = False
    """The capture ended inside its first step. Figures for a step are then for the part that it has."""
    step_us: float = 0.0
    """The mean of the measured steps. So are `breakdown` and `wait_us`."""
    breakdown: Breakdown
    wait_us: float | None = None
    """The part of communication that was spent waiting for other ranks."""
    own_step_us: float | None = None
    """The mean step until its work on the GPU ends, whereas `step_us` is that of the host's marks."""
    steps: list[Step] = []
    operators: list[Operator] = []
    shapes: list[OperatorShape] = []
    """The largest operators by input shapes, where shapes were recorded."""
    kernels: list[Kernel] = []
    device: Device | None = None
    """None if the trace has no work on a device."""
    collectives: list[Collective] = []
    memory: list[Memory] = []
    """One for each device, where memory was recorded."""
    memory_budget: MemoryBudget | None = None
    """That of the fullest accelerator, or else of the host."""
    other_memory_budgets: list[MemoryBudget] = []
    modules: list[CodeTime] = []
    """The time of the model's modules."""
    sources: list[CodeTime] = []
    """The time of source lines or functions."""
    python_calls: list[PythonCall] = []
    """The call tree of the thread that steps: from its stacks where they were recorded, and otherwise from samples."""
    symptoms: dict[str, Symptom] = {}
    """The evidence for findings, by cause."""
    skeleton: Skeleton | None = None
    device_name: str | None = None
    step_flops: float | None = None
    """The floating-point operations in a mean step, as far as they can be counted."""
    is_compiled: bool = False
    """Some of its work comes from torch.compile."""
    groups: list[str] = []
    """The different sets of ranks that its process groups have, such as `0-3`."""
    unrecorded_step_us: float | None = None
    """The length of the steps just before the capture, or just after an early one."""
    unrecorded_wait_us: float | None = None
    """The part of that which was spent waiting for a DataLoader."""
    core_use: CoreUse | None = None
    optimizer: OptimizerCalls | None = None
    steps_from: StepSource | None = None
    """How steps were found in a trace with no usable step marks: from the `optimizer`, or by `repetition`."""
    starved_share: float | None = None
    """The part of the capture in which its thread was ready to run but had no core."""
    crowding: Crowding | None = None
    places: dict[str, list[Place]] = {}
    """For each cause, the places in the code that have its time, largest first."""
    loader: LoaderTrouble | None = None
    run: str | None = None
    """The name of the run, for one of our own captures."""
    worker: str | None = None
    """The worker's name in the name of a file that `tensorboard_trace_handler` wrote."""
    length_us: float = 0.0
    """The time from the first event's start to the last event's end."""
    source: str | None = None
    """What asked for one of our own captures, such as `schedule`, `monitor` or `record`."""
    waits_for_requests: bool = False
    """It does not train, and nearly all of its time outside operators is a wait for a request or other input."""
    generation: Generation | None = None
    causes_by_kind: dict[ServingStepKind, dict[str, float]] = {}
    """For `prefill`, `decode` and `mixed` passes, their microseconds in each cause, as a mean over all steps."""
    roofline: Roofline | None = None
    masks: list[MaskCount] = []
    """How much of the batches is padding, as their attention masks show."""
    recomputation: Recomputation | None = None
    decoding: Decoding | None = None
    compiled: CompileHistory | None = None
    warnings: list[str] = []
    lines: Lines = field(default_factory=Lines)
    """Its costliest lines in the measured steps."""
    step_on: StepFound | None = None
    """What `profiler run` has taken for a step."""
    threads: SampledThreads | None = None

    @property
    def number(self) -> int:
        """The rank, or 0 for a trace that names none."""
        return self.rank or 0
