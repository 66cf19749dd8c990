"""What a window with memory events learns of the job's batch and its optimizers."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from profiler.capture.owners import Owners
from profiler.capture.probes.places import LOADER_FETCH
from profiler.capture.torch_compat.compile_log import has_compiled
from profiler.capture.torch_compat.compiling import is_compiling, uncompiled
from profiler.capture.torch_compat.eager_hook import EagerHook, hide_from_copies


class MemoryNotes:
    def __init__(self) -> None:
        self._hooks = contextlib.ExitStack()
        self._loaded, self._given = set[int](), set[int]()

    def watch(self, owners: Owners) -> None:
        self._hooks.callback(LOADER_FETCH.subscribe(self._on_batch))
        if has_compiled():
            return  # A new hook could have it compiled again.
        self._hooks.callback(register_optimizer_step_pre_hook(EagerHook(lambda one, *_: owners.add(one))).remove)
        for model in owners.models:
            # Where the sequence comes first, the input's first size is not the batch. A hook ends a layer's fast path.
            is_batch_first = all(getattr(one, "batch_first", True) for one in model.modules())
            if (
                is_batch_first
                and uncompiled(model) is model
                and not isinstance(model, torch.nn.TransformerEncoderLayer)
            ):
                hook = EagerHook(lambda _, args, kwargs: self._given.update(_sizes((args, kwargs))))
                handle = torch.nn.Module.register_forward_pre_hook(model, hook, with_kwargs=True)
                self._hooks.callback(hide_from_copies(handle))

    def unwatch(self) -> None:
        self._hooks.close()
        self._loaded, self._given = set(), set()

    @property
    def batch(self) -> int | None:
        """The largest. A DataLoader's is the one that the user sets."""
        return max(self._loaded or self._given, default=None)

    def _on_batch(self, fetch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        batch = fetch(*args, **kwargs)
        if not is_compiling():
            self._loaded.update(_sizes(batch))
        return batch


def _sizes(batch: object) -> set[int]:
    """The first size of its tensors, or nothing if they do not agree on one."""
    sizes = _first_sizes(batch, depth=3)
    return sizes - {0} if len(sizes) == 1 else set()


def _first_sizes(value: Any, depth: int) -> set[int]:
    if type(value) is torch.Tensor:
        return set(value.shape[:1]) if not value.is_nested else set()
    items = list(value.values()) if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    # A long list holds one tensor for each sample, and their sizes are not the batch's.
    return {size for item in items for size in _first_sizes(item, depth - 1)} if depth and len(items) <= 8 else set()
