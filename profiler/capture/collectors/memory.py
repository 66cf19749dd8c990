"""What a window with memory events learns of the job's batch and its optimizers."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from profiler.capture.probes.loader_workers import batch_size_of
from profiler.capture.probes.probe import Call
from profiler.capture.probes.torch_calls import (
    LOADER_FETCH,
    before_each_step,
    modules_of,
    observe_model,
    stepping_optimizer,
)
from profiler.capture.tracked_models import TrackedModels


class MemoryNotes:
    def __init__(self) -> None:
        self._subscriptions = contextlib.ExitStack()
        self._is_batch_first = True
        self._loaded: set[int] = set()
        self._given: set[int] = set()

    def watch(self, owners: TrackedModels) -> None:
        modules = (module for model in owners.models for module in modules_of(model))
        self._is_batch_first = all(vars(module).get("batch_first", True) for module in modules)
        undo = self._subscriptions
        undo.callback(LOADER_FETCH.observe("Reading the DataLoader's batch size", self._on_batch))
        undo.callback(before_each_step("Finding the optimizers", lambda _: owners.add(stepping_optimizer())))
        for model in owners.models if self._is_batch_first else ():
            undo.callback(observe_model(model, "Reading the model's batch size", self._on_model_call))

    def unwatch(self) -> None:
        self._subscriptions.close()
        self._loaded, self._given = set(), set()

    @property
    def batch(self) -> int | None:
        """The largest. A DataLoader's is the one that the user sets."""
        return max(self._loaded or self._given, default=None)

    def _on_model_call(self, call: Call) -> None:
        self._given.update(_first_size((call.args[1:], call.kwargs)))

    def _on_batch(self, call: Call) -> Iterator[None]:
        yield
        # An epoch's last batch can be smaller than the size that was set, and the sequence can come first.
        size = batch_size_of(call.args[0])
        if size and any(size in shape[:2] for shape in _shapes(call.result)):
            self._loaded.add(size)
        elif self._is_batch_first:
            self._loaded.update(_first_size(call.result))


def _first_size(batch: object) -> set[int]:
    """Nothing if its tensors do not agree on one."""
    sizes = {size for shape in _shapes(batch) for size in shape[:1]}
    return sizes - {0} if len(sizes) == 1 else set()


def _shapes(value: Any, depth: int = 3) -> list[tuple[int, ...]]:
    if type(value) is torch.Tensor:
        return [] if value.is_nested else [tuple(value.shape)]
    items = list(value.values()) if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    # A long list holds one tensor for each sample, and their sizes are not the batch's.
    return [shape for item in items for shape in _shapes(item, depth - 1)] if depth and len(items) <= 8 else []
