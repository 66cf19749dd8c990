"""Count the real tokens in the attention masks of a window's steps.

A step only keeps a reference to each mask, so it launches no kernel and waits for none. They are counted once the
window has ended and the device has finished. No token is read.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from profiler.capture.private.threads import own_frame, stack_of
from profiler.capture.private.torch_state import uncompiled, version_of
from profiler.capture.probes.probe import Call
from profiler.capture.probes.torch_calls import LOADER_FETCH, modules_of, observe_model
from profiler.common.stacks import is_user_code, name_line
from profiler.records.manifest import MaskCount

# The names of a mask, and whether True stands for padding in it.
_MASKS = {"attention_mask": False, "src_key_padding_mask": True, "key_padding_mask": True}
_MAX_MASKS, _MAX_ELEMENTS, _MAX_MODULES = 32, 1 << 20, 200


class _Seen(NamedTuple):
    mask: torch.Tensor
    version: int | None
    marks_padding: bool
    where: str | None


class AttentionMasks:
    def __init__(self) -> None:
        self._subscriptions = contextlib.ExitStack()
        self._given: list[_Seen] = []
        self._loaded: list[_Seen] = []

    def watch(self, models: Iterable[torch.nn.Module]) -> None:
        """A DataLoader's batches stand in where the model is not known, or its calls are not seen."""
        self._subscriptions.callback(LOADER_FETCH.observe("Looking for masks in batches", self._on_batch))
        for module, names in filter(None, map(_taker_of_masks, models)):
            observer = functools.partial(self._on_model_call, names)
            self._subscriptions.callback(observe_model(module, "Looking for masks in the model's inputs", observer))

    def unwatch(self) -> None:
        self._subscriptions.close()
        self._given, self._loaded = [], []

    def count(self) -> list[MaskCount]:
        """Nothing if the job has changed a mask since, as it does with a buffer that it fills for each step."""
        counts, seen = [], self._given or self._loaded
        if any(version_of(one.mask) != one.version for one in seen) or _repeats_a_buffer(seen):
            return []
        with contextlib.suppress(RuntimeError):  # The device has failed, or the job has freed a mask's storage.
            for mask, _, marks_padding, where in seen:
                on_host = mask.detach().cpu()
                # An additive mask has 0 for a real token, and a large negative number for padding.
                is_real = on_host == 0 if marks_padding or (on_host < 0).any() else on_host != 0
                lengths = is_real.sum(1)
                counts.append(MaskCount(len(mask), mask.shape[1], int(lengths.max()), int(lengths.sum()), where))
        # An additive mask without padding is all 0.
        return [one if one.real else replace(one, longest=one.width, real=one.rows * one.width) for one in counts]

    def _on_model_call(self, names: list[str], call: Call) -> None:
        _keep(self._given, dict(zip(names, call.args[1:], strict=False)) | call.kwargs)

    def _on_batch(self, call: Call) -> Iterator[None]:
        yield
        if isinstance(call.result, Mapping):
            _keep(self._loaded, call.result)


def _repeats_a_buffer(seen: list[_Seen]) -> bool:
    """Under inference_mode, torch does not count a tensor's changes."""
    uncounted = [id(one.mask) for one in seen if one.version is None]
    return len(set(uncounted)) < len(uncounted)


def _taker_of_masks(model: torch.nn.Module) -> tuple[torch.nn.Module, list[str]] | None:
    """The outermost module whose forward pass takes a mask, and the names of its arguments."""
    for module in itertools.islice(modules_of(uncompiled(model)), _MAX_MODULES):
        with contextlib.suppress(AttributeError, TypeError, ValueError, RuntimeError):
            names = list(inspect.signature(module.forward).parameters)
            if _MASKS.keys().isdisjoint(names):
                continue
            if uncompiled(model) is model:
                return module, names
            # Calls inside a compiled model are not seen. What it is given by name may still be a mask.
            return model, names if module is uncompiled(model) else []
    return None


def _keep(seen: list[_Seen], arguments: Mapping[Any, Any]) -> None:
    for name, marks_padding in _MASKS.items() if len(seen) < _MAX_MASKS else ():
        mask: Any = arguments.get(name)
        if type(mask) is torch.Tensor and mask.dim() == 2 and 0 < mask.numel() <= _MAX_ELEMENTS and not mask.is_meta:
            # While decoding, the mask also covers the cache, whose padding is not computed again.
            inputs = [arguments[key] for key in ("input_ids", "inputs_embeds") if key in arguments]
            if all(one.shape[:2] == mask.shape for one in inputs if isinstance(one, torch.Tensor)):
                frames = [frame for frame in stack_of(own_frame()) if is_user_code(frame.file)]
                seen.append(_Seen(mask, version_of(mask), marks_padding, name_line(frames[-1]) if frames else None))
