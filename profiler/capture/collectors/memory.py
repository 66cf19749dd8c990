"""Note what holds the job's memory as a window ends.

A window with memory events also learns the job's batch size, and finds the optimizers that were not attached.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from profiler.capture.collectors.base import Collector, EndedWindow
from profiler.capture.probes.loader_workers import batch_size_of
from profiler.capture.probes.probe import Call
from profiler.capture.probes.torch_calls import (
    LOADER_FETCH,
    before_each_optimizer_step,
    modules_of,
    observe_model,
    stepping_optimizer,
)
from profiler.capture.tracked_models import TrackedModels
from profiler.config.schema import StaticParam
from profiler.records.capture_notes import CaptureNotes

# Tensors are looked for in this many levels of a batch's lists and dicts.
_MAX_DEPTH = 3
# A longer list holds one tensor for each sample, and their sizes are not the batch's.
_MAX_ITEMS = 8
# The batch is a tensor's first dimension, or its second where the sequence comes first.
_BATCH_DIMENSIONS = 2


class MemoryCollector(Collector):
    def __init__(self) -> None:
        super().__init__()
        self._is_batch_first = True
        self._sizes_from_loaders: set[int] = set()
        self._sizes_given_to_models: set[int] = set()

    def begin_recording(self, options: StaticParam, tracked: TrackedModels) -> None:
        if not options.memory:
            return
        self._is_batch_first = all(map(_is_batch_first, tracked.models))
        subscriptions = self._subscriptions
        subscriptions.callback(LOADER_FETCH.observe("Reading the DataLoader's batch size", self._on_batch))
        subscriptions.callback(
            before_each_optimizer_step("Finding the optimizers", lambda _: tracked.add(stepping_optimizer()))
        )
        if self._is_batch_first:
            for model in tracked.models:
                subscriptions.callback(observe_model(model, "Reading the model's batch size", self._on_model_call))

    def write_notes(self, notes: CaptureNotes, window: EndedWindow) -> None:
        if not window.device_has_finished:
            return
        notes.held = window.tracked.measure(window.world_size, bool(window.options.memory))
        # A DataLoader's batch size comes first, since that is the one that the user sets.
        notes.batch = max(self._sizes_from_loaders or self._sizes_given_to_models, default=None)

    def release(self) -> None:
        super().release()
        self._sizes_from_loaders = set()
        self._sizes_given_to_models = set()

    def _on_model_call(self, call: Call) -> None:
        if size := _common_first_size((call.args[1:], call.kwargs)):
            self._sizes_given_to_models.add(size)

    def _on_batch(self, call: Call) -> Iterator[None]:
        yield
        # An epoch's last batch can be smaller than the size that was set, so the batch must bear that size out.
        configured_size = batch_size_of(call.args[0])
        if configured_size and any(configured_size in shape[:_BATCH_DIMENSIONS] for shape in _shapes(call.result)):
            self._sizes_from_loaders.add(configured_size)
        elif self._is_batch_first and (size := _common_first_size(call.result)):
            self._sizes_from_loaders.add(size)


def _is_batch_first(model: torch.nn.Module) -> bool:
    return all(vars(module).get("batch_first", True) for module in modules_of(model))


def _common_first_size(batch: object) -> int | None:
    """Return the first dimension of a batch's tensors, or None if they do not agree on one."""
    sizes = {shape[0] for shape in _shapes(batch) if shape}
    return sizes.pop() if len(sizes) == 1 else None


def _shapes(value: Any, depth: int = _MAX_DEPTH) -> list[tuple[int, ...]]:
    """Return the shapes of the plain tensors in a value, which may hold them in lists, tuples and mappings."""
    if type(value) is torch.Tensor:
        return [] if value.is_nested else [tuple(value.shape)]
    items: Sequence[object]
    if isinstance(value, Mapping):
        items = list(value.values())
    elif isinstance(value, list | tuple):
        items = value
    else:
        return []
    if depth == 0 or len(items) > _MAX_ITEMS:
        return []
    shapes = []
    for item in items:
        shapes += _shapes(item, depth - 1)
    return shapes
