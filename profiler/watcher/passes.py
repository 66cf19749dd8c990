"""Runs of the model that no backward pass follows, and the evidence on whether such a run is an evaluation.

That passes run without gradients is no evidence, since a rollout's do too. Nor is `model.eval()` by itself, which
libraries for reinforcement learning call before each rollout.
"""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

from profiler.records.journal import EPOCH, FORWARD, LOADER, NO_GRAD

# A backward pass belongs to the forward pass, the batch and the start of an epoch just before it, latest first.
_EVENTS_OF_A_BACKWARD_PASS = (FORWARD, LOADER, EPOCH)
# The last pass of a run is taken to be at most this many times as long as the others.
_LAST_PASS_FACTOR = 2
# This bounds the watcher's memory.
_MAX_INPUTS = 64

MIN_ROLLOUT_PASSES = 3
"""Fewer passes than this are part of many a step, such as those of a target network or a discriminator."""
# One fetch is no sign of another DataLoader, since it may be the one that found the epoch to be over.
_MIN_FETCHES = 2
# A rollout that generates from a batch of prompts runs the model more often than this for each batch.
_MAX_PASSES_PER_BATCH = 2
# A rollout gives the model one observation or token at a time. That is less than this share of a training batch.
_MIN_SHARE_OF_BATCH = 0.25
# Each of the weaker signs also holds for the rollouts of some programs, so this many must agree.
_MIN_SIGNS = 2


class ModelInput(NamedTuple):
    """How the model is called."""

    elements: int = 0
    """The size of its first tensor, or 0 if that is not known."""
    is_in_eval_mode: bool = False
    has_gradients: bool = False


@dataclass(slots=True)
class Passes:
    """A run of batches and forward passes that no backward pass has followed."""

    span: tuple[int, int]
    until_ns: int
    """When the backward pass after it began, or else the end of `span`."""
    fetches: int
    forwards: int
    without_gradients: int
    usual_input: ModelInput

    @property
    def count(self) -> int:
        return max(self.fetches, self.forwards)


@dataclass
class Training:
    """What is known of the passes from which the job learns."""

    latest_input: ModelInput | None = None
    takes_batches: bool = False
    """It takes them from a DataLoader."""
    began_with_passes: bool = False
    """Passes without gradients came before the first backward pass, as they must where training needs them."""


def is_evaluation(passes: Passes, training: Training) -> bool:
    """Return whether there is evidence that the passes only measure the model, and that training does not need them."""
    trained_input = training.latest_input or ModelInput()
    own_input = passes.usual_input
    has_changed_mode = own_input.is_in_eval_mode and not trained_input.is_in_eval_mode
    has_trained_without = not training.began_with_passes

    if passes.fetches >= _MIN_FETCHES:
        goes_through_batches = passes.forwards <= _MAX_PASSES_PER_BATCH * passes.fetches
        if has_trained_without or (goes_through_batches and (training.takes_batches or has_changed_mode)):
            return True
    # A recurrent cell is called once for each token, and the backward pass at the end goes through all of the calls.
    if own_input.has_gradients and not has_changed_mode:
        return False
    if 0 < own_input.elements < _MIN_SHARE_OF_BATCH * trained_input.elements:
        return False
    has_same_batches = 0 < own_input.elements == trained_input.elements
    return sum([has_changed_mode, has_trained_without, has_same_batches]) >= _MIN_SIGNS


class PassRun:
    """The batches, forward passes and starts of epochs since the last backward pass or step."""

    def __init__(self) -> None:
        self.events: deque[tuple[int, int]] = deque(maxlen=len(_EVENTS_OF_A_BACKWARD_PASS) + 1)
        """The name and the start of the latest: those that a backward pass may claim, and the one before."""
        self.counts: defaultdict[int, int] = defaultdict(int)
        self._inputs = Counter[ModelInput]()
        self._first_ns = 0
        self._last_ns = 0

    def add_event(self, name: int, time_ns: int, begins: bool) -> None:
        if begins:
            self._first_ns = self._first_ns or time_ns
            self.events.append((name, time_ns))
            self.counts[name] += 1
        self._last_ns = time_ns

    def add_input(self, model_input: ModelInput) -> None:
        if len(self._inputs) < _MAX_INPUTS or model_input in self._inputs:
            self._inputs[model_input] += 1

    def clear(self) -> None:
        self.events.clear()
        self.counts.clear()
        self._inputs.clear()
        self._first_ns = 0

    def passes(self, backward_ns: int | None = None) -> Passes | None:
        """Return the run so far. If a backward pass ends it at that time, the last batch and pass are left out."""
        events = list(self.events)
        end_ns = self._last_ns
        fetches = self.counts[LOADER]
        forwards = self.counts[FORWARD]
        if backward_ns is not None:
            for name in _EVENTS_OF_A_BACKWARD_PASS:
                if events and events[-1][0] == name:
                    end_ns = events.pop()[1]
                    if name == LOADER:
                        fetches -= 1
                    elif name == FORWARD:
                        forwards -= 1
        count = max(fetches, forwards)
        if count <= 0:
            return None
        if count > 1 and events:
            # The last pass takes about as long as the others. What comes after that is something else.
            last_start_ns = events[-1][1]
            pass_ns = (last_start_ns - self._first_ns) // (count - 1)
            if backward_ns is None:
                end_ns += pass_ns
            else:
                end_ns = min(end_ns, last_start_ns + _LAST_PASS_FACTOR * pass_ns)
        usual_input = max(self._inputs, key=self._inputs.__getitem__, default=ModelInput())
        span = (self._first_ns, end_ns)
        return Passes(span, backward_ns or end_ns, fetches, forwards, self.counts[NO_GRAD], usual_input)


def longer(earlier: Passes | None, later: Passes | None) -> Passes | None:
    if earlier is None or (later is not None and later.count > earlier.count):
        return later
    return earlier
