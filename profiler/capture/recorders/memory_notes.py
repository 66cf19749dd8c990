"""What a window with memory events learns of the job's batch and its optimizers."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from profiler.capture.owners import Owners
from profiler.capture.probes.loader_workers import batch_size_of
from profiler.capture.probes.places import LOADER_FETCH
from profiler.capture.torch_compat.compile_log import has_compiled
from profiler.capture.torch_compat.compiling import is_compiling, uncompiled
from profiler.capture.torch_compat.eager_hook import EagerHook, hide_from_copies


class MemoryNotes:
    def __init__(self) -> None:
        self._hooks, self._is_batch_first = contextlib.ExitStack(), True
        self._loaded, self._given = set[int](), set[int]()

    def watch(self, owners: Owners) -> None:
        self._is_batch_first = all(
            getattr(one, "batch_first", True) for model in owners.models for one in model.modules()
        )
        self._hooks.callback(LOADER_FETCH.subscribe(self._on_batch))
        if has_compiled():
            return  # A new hook could have it compiled again.
        self._hooks.callback(register_optimizer_step_pre_hook(EagerHook(lambda one, *_: owners.add(one))).remove)
        for model in owners.models if self._is_batch_first else ():
            # A hook would turn off an encoder layer's fast path.
            if uncompiled(model) is model and not isinstance(model, torch.nn.TransformerEncoderLayer):
                hook = EagerHook(lambda _, args, kwargs: self._given.update(_first_size((args, kwargs))))
                handle = torch.nn.Module.register_forward_pre_hook(model, hook, with_kwargs=True)
                self._hooks.callback(hide_from_copies(handle))

    def unwatch(self) -> None:
        self._hooks.close()
        self._loaded, self._given = set(), set()

    @property
    def batch(self) -> int | None:
        """The largest. A DataLoader's is the one that the user sets."""
        return max(self._loaded or self._given, default=None)

    def _on_batch(self, fetch: Callable[..., Any], batches: Any, /) -> Any:
        batch = fetch(batches)
        if not is_compiling():
            # An epoch's last batch can be smaller than the size that was set, and the sequence can come first.
            size = batch_size_of(batches)
            is_full = any(size in shape[:2] for shape in _shapes(batch))
            self._loaded.update({size} if size and is_full else _first_size(batch) if self._is_batch_first else ())
        return batch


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
