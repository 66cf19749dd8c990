"""
Computation that a fix would shorten, and how much of each cause's time that fix would leave.

The pieces of a rank's computation: its kernels, or without a device its operators that work for a while.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from profiler.analysis.causes import COMPUTE
from profiler.analysis.rank.activity import Activity, costliest_event
from profiler.analysis.rank.causes import Causes
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.operator_costs import Inputs, cost_of, read_inputs
from profiler.analysis.rank.operators import shape_text
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import Event, Saving, Symptom
from profiler.analysis.thresholds import SMALL_WORK_NS
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import Ints, Mask

Floats = NDArray[np.float64]
Texts = NDArray[np.str_]


class Work:
    """Every array has one entry for each piece of the measured steps, by stream or thread and then by start."""

    def __init__(self, activity: Activity, windows: StepWindows, computing: Intervals) -> None:
        """`computing` is the time that counts as computation or as copying."""
        table, host = activity.table, activity.host
        self.activity, self.table, self.steps = activity, table, int(windows.complete.sum())
        self.on_device = activity.has_device
        is_known = activity.host_named(lambda name: classify.operator_kind(name) != "other")
        is_known &= host.kind == Kind.OPERATOR
        if self.on_device:
            rows, inner = (
                activity.device_rows[activity.is_device_compute],
                activity.kernel_operator[activity.is_device_compute],
            )
            is_outermost = np.zeros(len(host), bool)
            is_outermost[host.outermost(is_known)] = True
            owner = host.nearest(inner, is_outermost)
            owner, launch = np.where(owner >= 0, owner, inner), activity.launch[activity.is_device_compute]
            # All replays of a graph share its operators.
            replay = np.where(np.append(activity.host_named(classify.is_graph_launch), False)[launch], launch, -1)
        else:
            works_itself = (host.kind == Kind.OPERATOR) & (2 * activity.self_time > host.duration)
            works_itself &= ~activity.host_named(classify.only_wraps_a_product)
            owner = host.outermost(
                (is_known | works_itself) & activity.on_program_thread & (host.duration >= SMALL_WORK_NS)
            )
            rows, replay = host.rows[owner], np.full(len(owner), -1)
        is_kept = 4 * (computing & windows.measured).within(table.start[rows], table.end(rows)) > table.duration[rows]
        order = np.flatnonzero(is_kept)[np.lexsort((table.start[rows[is_kept]], table.lane[rows[is_kept]]))]
        self.rows: Ints = rows[order]
        self.owner: Ints = owner[order]
        """The host node of the operator that it works for, or a negative number."""
        self.duration: Ints = table.duration[self.rows]
        self._call = np.unique((replay[order].astype(np.int64) << 32) + self.owner, return_inverse=True)[1]
        self.kind = self._by_name(classify.kernel_kind if self.on_device else classify.operator_kind)
        owner_rows = np.append(host.rows, 0)[self.owner]
        keys = np.where(self.owner >= 0, (table.name[owner_rows].astype(np.int64) << 32) + table.dims[owner_rows], -1)
        distinct, self.signature = np.unique(keys, return_inverse=True)
        self.signatures = [
            (table.names[key >> 32], table.texts[key & 0xFFFFFFFF]) if key >= 0 else ("", b"")
            for key in distinct.tolist()
        ]
        """Each distinct operator with its inputs. `signature` points into this."""

    def __len__(self) -> int:
        return len(self.rows)

    def named(self, test: classify.NameTest) -> Mask:
        return self.table.name_flags(test)[self.table.name[self.rows]]

    def owned_by(self, test: classify.NameTest) -> Mask:
        return self.of_inputs(lambda name, _: bool(test(name))) > 0

    def called_by(self, test: classify.NameTest) -> Mask:
        """Whether it runs anywhere below an operator or a range of such a name."""
        return self.activity.host.nearest(self.owner, self.activity.host_named(test)) >= 0

    def of_inputs(self, figure: Callable[[str, Inputs], float]) -> Floats:
        """A figure from its operator's name and inputs."""
        return np.array([figure(name, read_inputs(text)) for name, text in self.signatures], float)[self.signature]

    def time(self, is_chosen: Mask) -> Intervals:
        return Intervals.of(self.table, self.rows[is_chosen])

    def step_us(self, is_chosen: Mask) -> float:
        return float(self.duration[is_chosen].sum() / 1e3 / self.steps)

    def costliest(self, is_chosen: Mask) -> tuple[str, Event]:
        """An operator with its shapes, or a kernel's name where the trace has no operator for it. And one call."""
        top = int(np.bincount(self.signature[is_chosen], self.duration[is_chosen]).argmax())
        name, text = self.signatures[top]
        if classify.is_tensor_operator(name) or not self.on_device:
            is_own = is_chosen & (self.signature == top)
            event = costliest_event(self.table, self.activity.host.rows[self.owner[is_own]], self.duration[is_own])
            return f"{name} {shape_text(text)}".strip(), event
        event = costliest_event(self.table, self.rows[is_chosen], self.duration[is_chosen])
        return event.name, event

    @cached_property
    def is_heavy(self) -> Mask:
        """It is a matmul, a convolution or attention, or helps with one."""
        by_operator = self.owned_by(lambda name: classify.operator_kind(name) in classify.HEAVY_KINDS)
        return by_operator | np.isin(self.kind, classify.HEAVY_KINDS)

    @cached_property
    def flops(self) -> Floats:
        """Its part of its operator's, by time. This and the next two are NaN where they are not known."""
        return self._part_of_cost("flops")

    @cached_property
    def needed_flops(self) -> Floats:
        return self._part_of_cost("needed_flops")

    @cached_property
    def bytes(self) -> Floats:
        return self._part_of_cost("bytes")

    @cached_property
    def precision(self) -> Texts:
        """What a kernel's name says, and else its operator's type. Only a name can tell TF32 from fp32."""
        costs = (cost_of(*signature) for signature in self.signatures)
        of_type = np.array([cost.precision if cost else "" for cost in costs], "U8")[self.signature]
        if not self.on_device:
            return of_type
        of_name = self._by_name(classify.kernel_precision)
        # An operator's lesser kernels, such as one that converts a layout, count with its longest.
        order = np.lexsort((self.duration * np.isin(self.kind, classify.HEAVY_KINDS), self._call))
        longest = np.zeros(len(self), np.int64)
        longest[self._call[order]] = order
        of_name = np.where(
            self.owned_by(classify.is_tensor_operator) & self.is_heavy, of_name[longest[self._call]], of_name
        )
        is_open = (of_type == "") | ((of_type == "fp32") & self.is_heavy)
        return np.where(is_open, of_name, of_type)

    def _by_name(self, describe: Callable[[str], str]) -> Texts:
        names, index = np.unique(self.table.name[self.rows], return_inverse=True)
        return np.array([describe(self.table.names[name]) for name in names.tolist()], "U16")[index]

    def _part_of_cost(self, field: str) -> Floats:
        costs = (cost_of(*signature) for signature in self.signatures)
        whole = np.array([getattr(cost, field, None) for cost in costs], float)[self.signature]
        return whole * self.duration / np.maximum(np.bincount(self._call, self.duration), 1)[self._call]


Kept = tuple[float, float, float] | Floats
"""The share of a piece's time that is left at worst, most likely and at best. An array has a row for each piece."""


@dataclass
class Waste:
    is_chosen: Mask
    kept: dict[str, Floats]
    """For each fix, by piece and outcome. The first is advised, and a second is the other way to go."""
    kind: str | None = None
    on_host: Intervals = field(default_factory=Intervals.none)
    """Time for issuing these pieces that the fix would also spare."""


def leaving(work: Work, *parts: tuple[Mask, Kept]) -> Floats:
    """By piece and outcome. A later part replaces an earlier one, and other pieces stay as they are."""
    kept = np.ones((len(work), 3))
    for is_chosen, own in parts:
        kept = np.where(is_chosen[:, None], own, kept)
    return kept


def around(likely: Floats, worst: float, best: float) -> Floats:
    """From what is most likely left of each piece, and the factors by which that may be off."""
    return np.minimum(likely[:, None] * (worst, 1, best), 1)


def symptom_of(waste: Waste, work: Work, causes: Causes, measured: Intervals) -> Symptom:
    start, end, savings = work.table.start[work.rows], work.table.end(work.rows), []
    times = {cause: time for cause in (*COMPUTE, "copies") if (time := causes.of(cause) & measured).total}
    # Kernels on several streams can run at once, so shares are taken of the pieces' time and not of the clock's.
    inside = {cause: time.within(start, end) for cause, time in times.items()}
    for fix, kept in waste.kept.items():
        saved = {cause: own @ (1 - kept) / max(own.sum(), times[cause].total) for cause, own in inside.items()}
        if issuing := (causes.of("small_ops") & measured).total:
            saved["small_ops"] = np.full(3, (causes.of("small_ops") & measured & waste.on_host).total / issuing)
        left = {cause: np.round(np.clip(1 - shares, 0, 1), 4).tolist() for cause, shares in saved.items()}
        savings.append(Saving(fix, {cause: (own[0], own[1], own[2]) for cause, own in left.items() if min(own) < 1}))
    time = (work.time(waste.is_chosen) | (waste.on_host & causes.of("small_ops"))) & measured
    culprit, event = work.costliest(waste.is_chosen)
    return Symptom(time.total / 1e3, int(waste.is_chosen.sum()), culprit, waste.kind, savings, event)
