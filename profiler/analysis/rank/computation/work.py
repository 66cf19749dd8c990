"""The pieces of a rank's computation, and the means to say how much of them a fix would save.

A piece is a kernel on a GPU. Without a GPU, it is an operator that works for a while. A search for waste chooses some
pieces, and says for each fix which share of each piece's time would be left: at worst, most likely and at best.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from profiler.analysis.causes import COMPUTE
from profiler.analysis.rank.causes import Causes
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.nesting import NO_NODE, Floats
from profiler.analysis.rank.operator_costs import Inputs, cost_of, read_inputs
from profiler.analysis.rank.operators import shape_text
from profiler.analysis.rank.rank_trace import SMALL_WORK_NS, RankTrace, costliest_event, pack_pairs, unpack_pair
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import Event, Saving, Symptom
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import EventTable, Ints, Mask

Texts = NDArray[np.str_]

# An operator of no known kind is a piece if it spends more than this share of its time outside its children.
_MIN_SELF_SHARE = 0.5
# A piece is left out unless more than this share of it lies in time that counts as computation.
_MIN_COMPUTING_SHARE = 0.25


class Outcomes(NamedTuple):
    """A figure for each of the three outcomes of a fix. Mostly it is the share of a piece's time that is left."""

    worst: float
    likely: float
    best: float


class Work:
    """The pieces of the measured steps, by stream or thread and then by start. Each array has one entry for each."""

    def __init__(self, trace: RankTrace, windows: StepWindows, computing: Intervals) -> None:
        """`computing` is the time that counts as computation or as copying."""
        table = trace.table
        self.trace = trace
        self.table = table
        self.steps = windows.measured_count
        self.on_device = trace.has_device
        rows, operators, replays = _kernel_pieces(trace) if self.on_device else _operator_pieces(trace)
        computing_ns = (computing & windows.measured).within(table.start[rows], table.end(rows))
        kept = np.flatnonzero(computing_ns > _MIN_COMPUTING_SHARE * table.duration[rows])
        kept = kept[np.lexsort((table.start[rows[kept]], table.lane[rows[kept]]))]
        self.rows: Ints = rows[kept]
        self.operator: Ints = operators[kept]
        """The host node of the operator that it works for, or `NO_NODE`."""
        self.duration: Ints = table.duration[self.rows]
        self.kind = self._by_name(classify.kernel_kind if self.on_device else classify.operator_kind)
        # The pieces of one call of an operator share a number. Each replay of a graph is another call of its operators.
        _, self._call = np.unique(pack_pairs(replays[kept], self.operator), return_inverse=True)

        operator_rows = np.append(trace.host.rows, 0)[self.operator]
        keys = np.where(self.operator >= 0, pack_pairs(table.name[operator_rows], table.dims[operator_rows]), -1)
        distinct_keys, self.signature = np.unique(keys, return_inverse=True)
        self.signatures = [_decode_signature(table, key) for key in distinct_keys.tolist()]
        """The name and the inputs' text of each distinct operator. `signature` holds indexes into this list."""

    def __len__(self) -> int:
        return len(self.rows)

    def named(self, test: classify.NameTest) -> Mask:
        """Return whether each piece's own name passes the test."""
        return self.table.name_flags(test)[self.table.name[self.rows]]

    def operator_named(self, test: classify.NameTest) -> Mask:
        """Return whether the name of each piece's operator passes the test."""
        return self.of_inputs(lambda name, _: bool(test(name))) > 0

    def called_by(self, test: classify.NameTest) -> Mask:
        """Return whether each piece runs anywhere below an operator or a range whose name passes the test."""
        return self.trace.host.nearest(self.operator, self.trace.host_named(test)) >= 0

    def of_inputs(self, figure: Callable[[str, Inputs], float]) -> Floats:
        """Return for each piece a figure that is computed from its operator's name and inputs."""
        return np.array([figure(name, read_inputs(text)) for name, text in self.signatures], float)[self.signature]

    def time(self, is_chosen: Mask) -> Intervals:
        return Intervals.of(self.table, self.rows[is_chosen])

    def step_us(self, is_chosen: Mask) -> float:
        """Return the chosen pieces' time in the mean step."""
        return float(self.duration[is_chosen].sum() / 1e3 / self.steps)

    def costliest(self, is_chosen: Mask) -> tuple[str, Event]:
        """Return a name for the costliest of the chosen pieces, and one call of it.

        The name is an operator's with its shapes, or a kernel's where the trace has no operator for it.
        """
        signature = int(np.bincount(self.signature[is_chosen], self.duration[is_chosen]).argmax())
        name, text = self.signatures[signature]
        if classify.is_tensor_operator(name) or not self.on_device:
            is_match = is_chosen & (self.signature == signature)
            event = costliest_event(self.table, self.trace.host.rows[self.operator[is_match]], self.duration[is_match])
            return f"{name} {shape_text(text)}".strip(), event
        event = costliest_event(self.table, self.rows[is_chosen], self.duration[is_chosen])
        return event.name, event

    @cached_property
    def is_heavy(self) -> Mask:
        """Whether each piece is a matmul, a convolution or attention, or helps with one."""
        by_operator = self.operator_named(lambda name: classify.operator_kind(name) in classify.TENSOR_CORE_KINDS)
        return by_operator | np.isin(self.kind, classify.TENSOR_CORE_KINDS)

    @cached_property
    def flops(self) -> Floats:
        return self._part_of_cost("flops")

    @cached_property
    def needed_flops(self) -> Floats:
        return self._part_of_cost("needed_flops")

    @cached_property
    def bytes(self) -> Floats:
        return self._part_of_cost("bytes")

    @cached_property
    def precision(self) -> Texts:
        """The precision of each piece, from its operator's type or from its kernel's name."""
        costs = (cost_of(*signature) for signature in self.signatures)
        by_type = np.array([cost.precision if cost else "" for cost in costs], "U8")[self.signature]
        if not self.on_device:
            return by_type
        by_name = self._by_name(classify.kernel_precision)
        # An operator's lesser kernels, such as one that converts a layout, count with its longest.
        order = np.lexsort((self.duration * np.isin(self.kind, classify.TENSOR_CORE_KINDS), self._call))
        longest_of_call = np.zeros(len(self), np.int64)
        longest_of_call[self._call[order]] = order
        follows_longest = self.operator_named(classify.is_tensor_operator) & self.is_heavy
        by_name = np.where(follows_longest, by_name[longest_of_call[self._call]], by_name)
        # Only a kernel's name can tell TF32 from fp32.
        needs_name = (by_type == "") | ((by_type == "fp32") & self.is_heavy)
        return np.where(needs_name, by_name, by_type)

    def _by_name(self, describe: Callable[[str], str]) -> Texts:
        names, index = np.unique(self.table.name[self.rows], return_inverse=True)
        return np.array([describe(self.table.names[name]) for name in names.tolist()], "U16")[index]

    def _part_of_cost(self, field: Literal["flops", "needed_flops", "bytes"]) -> Floats:
        """Share out a field of each call's `OperatorCost` among its pieces, by time. It is NaN where unknown."""
        costs = (cost_of(*signature) for signature in self.signatures)
        of_call = np.array([getattr(cost, field, None) for cost in costs], float)[self.signature]
        call_ns = np.maximum(np.bincount(self._call, self.duration), 1)[self._call]
        return of_call * self.duration / call_ns


@dataclass
class Waste:
    """Pieces of work that a fix would shorten."""

    is_chosen: Mask
    kept: dict[str, Floats]
    """For each fix, the result of `shares_left`. The first fix is advised, and a second is the other way to go."""
    kind: str | None = None
    on_host: Intervals = field(default_factory=Intervals.none)
    """The time for issuing these pieces, if the fix would spare that too."""


def shares_left(work: Work, *parts: tuple[Mask, Outcomes | Floats]) -> Floats:
    """Return the share of each piece's time that a fix leaves, with a row for each piece and a column for each outcome.

    Each part chooses pieces and gives their shares, either the same for all or with a row for every piece. A later part
    replaces an earlier one, and pieces that no part chooses keep all of their time.
    """
    kept = np.ones((len(work), len(Outcomes._fields)))
    for is_chosen, shares in parts:
        kept = np.where(is_chosen[:, None], shares, kept)
    return kept


def with_uncertainty(likely: Floats, factors: Outcomes) -> Floats:
    """Return all outcomes from the share of each piece that is likely left, and the factors by which it may be off."""
    return np.minimum(likely[:, None] * factors, 1)


def symptom_of(waste: Waste, work: Work, causes: Causes, measured: Intervals) -> Symptom:
    """Describe the waste, with the share of each cause's time that each of its fixes would leave."""
    start = work.table.start[work.rows]
    end = work.table.end(work.rows)
    cause_times = {cause: causes.of(cause) & measured for cause in (*COMPUTE, "copies")}
    piece_ns_by_cause = {cause: time.within(start, end) for cause, time in cause_times.items() if time.total}
    issuing = causes.of("small_ops") & measured

    savings = []
    for fix, kept in waste.kept.items():
        saved_shares = {}
        for cause, piece_ns in piece_ns_by_cause.items():
            # Kernels on several streams can run at once, so shares are of the pieces' time and not of the clock's.
            saved_shares[cause] = piece_ns @ (1 - kept) / max(piece_ns.sum(), cause_times[cause].total)
        if issuing.total:
            saved_shares["small_ops"] = np.full(len(Outcomes._fields), (issuing & waste.on_host).total / issuing.total)
        left_by_cause: dict[str, tuple[float, float, float]] = {}
        for cause, saved in saved_shares.items():
            worst, likely, best = np.round(np.clip(1 - saved, 0, 1), 4).tolist()
            if min(worst, likely, best) < 1:
                left_by_cause[cause] = (worst, likely, best)
        savings.append(Saving(fix, left_by_cause))

    time = (work.time(waste.is_chosen) | (waste.on_host & causes.of("small_ops"))) & measured
    culprit, event = work.costliest(waste.is_chosen)
    return Symptom(time.total / 1e3, int(waste.is_chosen.sum()), culprit, waste.kind, savings, event)


def _kernel_pieces(trace: RankTrace) -> tuple[Ints, Ints, Ints]:
    """Return each computing kernel's row, its operator's node, and the node of the graph's replay that launched it.

    The operator is the outermost of a known kind, and else the innermost.
    """
    host = trace.host
    is_compute = trace.is_device_compute
    innermost = trace.kernel_operator[is_compute]
    known = host.nearest(innermost, host.mask_of(host.outermost(_is_known_operator(trace))))
    replays = np.where(trace.is_from_graph, trace.launch, NO_NODE)
    return trace.device_rows[is_compute], np.where(known >= 0, known, innermost), replays[is_compute]


def _operator_pieces(trace: RankTrace) -> tuple[Ints, Ints, Ints]:
    """Return the same as `_kernel_pieces` for the operators that work for a while on the host."""
    host = trace.host
    works_itself = (host.kind == Kind.OPERATOR) & (trace.self_time > _MIN_SELF_SHARE * host.duration)
    works_itself &= ~trace.host_named(classify.is_matmul_or_conv_wrapper)
    is_piece = (_is_known_operator(trace) | works_itself) & trace.on_program_thread & (host.duration >= SMALL_WORK_NS)
    operators = host.outermost(is_piece)
    return host.rows[operators], operators, np.full(len(operators), NO_NODE)


def _is_known_operator(trace: RankTrace) -> Mask:
    has_known_kind = trace.host_named(lambda name: classify.operator_kind(name) != "other")
    return has_known_kind & (trace.host.kind == Kind.OPERATOR)


def _decode_signature(table: EventTable, key: int) -> tuple[str, bytes]:
    if key < 0:
        return "", b""
    name, dims = unpack_pair(key)
    return table.names[name], table.texts[dims]
