"""Count the steps of a job that does not train, from the top-level calls of its models.

A job may call several models for each input, change its model, or build it anew. So one model leads, and its calls are
the steps, until another takes over. The choice goes by the models' sizes and not by time, which differs between ranks
and says little on a GPU.
"""

import threading
import weakref
from dataclasses import dataclass, field
from typing import Literal

import torch

ModelStepEnd = Literal["forward", "generate"]

WARM_UP_CALLS = 2
"""This many calls at the start of a job may only warm it up, or check its shapes."""
# Another model takes over once it has been called this often in a row, if those calls together use as many weights as
# one of the leader's. Two calls are too few: a diffusion pipeline encodes a prompt and a negative prompt.
_MIN_CALLS_TO_LEAD = 3
# After this many calls in a row it takes over however small it is.
_MAX_CALLS_TO_LEAD = 256
# Generation and plain calls take over from each other once they have had this many times as much of the time.
_TIME_FACTOR_TO_LEAD = 2


@dataclass(eq=False)
class Model:
    """What is known of one model. It does not keep the model alive."""

    reference: weakref.ref[torch.nn.Module]
    model_class: type
    weights: int
    may_be_a_part: bool
    """Whether others of its class may be called for the same input, as the layers of a larger model are."""
    first_thread: int = field(default_factory=threading.get_ident)
    calls: int = 0
    """How many of its calls have been dealt with."""
    is_timed: bool = False

    @property
    def is_gone(self) -> bool:
        return self.reference() is None

    def is_replica_of(self, other: "Model") -> bool:
        """Return whether the two are copies, of which each serves other threads."""
        is_alike = self.model_class is other.model_class and self.weights == other.weights
        return is_alike and self.first_thread != other.first_thread


class LeadingCalls:
    """Counts the calls of whichever model leads."""

    def __init__(self) -> None:
        self.count = 0
        self.leader: Model | None = None
        self.nanoseconds = 0
        """The time in the calls of all models."""
        self._calls_since_leader: dict[Model, int] = {}

    def add(self, model: Model) -> bool:
        """Note a call that has returned, and return whether it ends a step. `count` may then change by any number."""
        is_new = not model.calls
        leader = self.leader
        if leader is None or model is leader:
            self.lead(model, self.count + 1)
        elif is_new and self.count <= WARM_UP_CALLS and self._is_larger(model, leader):
            self.lead(model, 1)
        elif leader.is_gone or (is_new and model.model_class is leader.model_class and not model.may_be_a_part):
            self.lead(model, self.count + 1 + self._calls_since_leader.get(model, 0))
        elif model.is_replica_of(leader):
            self.lead(leader, self.count + 1)
        else:
            return self._add_call_of_other(model, leader)
        return True

    def lead(self, model: Model, count: int) -> None:
        """Make the model the leader, with this many steps so far."""
        self.leader = model
        self.count = count
        self._calls_since_leader.clear()

    def _is_larger(self, model: Model, leader: Model) -> bool:
        """Return whether it is larger, and is not the leader built anew with other sizes."""
        is_built_anew = leader.is_gone and model.model_class is leader.model_class
        return model.weights > leader.weights and not is_built_anew

    def _add_call_of_other(self, model: Model, leader: Model) -> bool:
        calls = self._calls_since_leader.get(model, 0) + 1
        outweighs_leader = calls >= _MIN_CALLS_TO_LEAD and calls * model.weights >= leader.weights
        if outweighs_leader or calls >= _MAX_CALLS_TO_LEAD:
            earlier_steps = self.count if self.count > WARM_UP_CALLS else 0
            self.lead(model, earlier_steps + calls)
            return True
        if len(self._calls_since_leader) >= _MAX_CALLS_TO_LEAD and calls == 1:
            return False  # The table must not grow for good, beside a leader that is never called again.
        self._calls_since_leader[model] = calls
        return False


class ModelSteps:
    """Counts plain calls and calls of `generate()` apart, and chooses which of the two are the steps."""

    def __init__(self) -> None:
        self.kind: ModelStepEnd = "forward"
        self.calls: dict[ModelStepEnd, LeadingCalls] = {"forward": LeadingCalls(), "generate": LeadingCalls()}
        self._counts_before: dict[tuple[type, ModelStepEnd], dict[ModelStepEnd, tuple[int, int]]] = {}
        """For each class whose first call has been seen only in its parts, the counts and times before that call."""

    @property
    def count(self) -> int:
        return self.calls[self.kind].count

    def expect(self, model_class: type, kind: ModelStepEnd) -> None:
        """Note that a call of this class has begun unseen. Its parts stand for it until its next call is seen."""
        counts = {name: (calls.count, calls.nanoseconds) for name, calls in self.calls.items()}
        self._counts_before[model_class, kind] = counts

    def add(self, model: Model, kind: ModelStepEnd, nanoseconds: int) -> bool:
        """Note a call that has returned, and return whether it ends a step."""
        calls = self.calls[kind]
        counts_before = self._counts_before.pop((model.model_class, kind), None)
        if counts_before:
            self._take_back_parts(counts_before)
            calls.lead(model, calls.count + 1)
        calls.nanoseconds += nanoseconds
        if not calls.add(model):
            return False
        if kind != self.kind and self._should_take_over(kind):
            self.kind = kind
        return kind == self.kind

    def _take_back_parts(self, counts_before: dict[ModelStepEnd, tuple[int, int]]) -> None:
        for kind, (count, nanoseconds) in counts_before.items():
            self.calls[kind].count = count
            self.calls[kind].nanoseconds = nanoseconds

    def _should_take_over(self, kind: ModelStepEnd) -> bool:
        present = self.calls[self.kind]
        if not present.count or (kind == "generate" and present.count <= WARM_UP_CALLS):
            return True
        other = self.calls[kind]
        return other.count > WARM_UP_CALLS and other.nanoseconds > _TIME_FACTOR_TO_LEAD * present.nanoseconds
