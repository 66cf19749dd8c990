"""Count the real tokens in the attention masks of a window's steps.

A step only keeps a reference to each mask, so it launches no kernel and waits for none. The masks are counted once the
window has ended and the device has finished. No token is read.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from profiler.capture.collectors.base import Collector, EndedWindow
from profiler.capture.private.threads import current_frame, stack_of
from profiler.capture.private.torch_state import uncompiled, version_of
from profiler.capture.probes.probe import Call
from profiler.capture.probes.torch_calls import LOADER_FETCH, modules_of, observe_model
from profiler.capture.tracked_models import TrackedModels
from profiler.common.stacks import Location, is_user_code, name_line
from profiler.config.schema import StaticParam
from profiler.records.capture_notes import CaptureNotes, MaskCount

# The names of a mask, and whether True stands for padding in it.
_MASK_NAMES = {"attention_mask": False, "src_key_padding_mask": True, "key_padding_mask": True}
_INPUT_NAMES = ("input_ids", "inputs_embeds")
# A mask has a row for each sequence, and a column for each token.
_MASK_DIMENSIONS = 2
# These bound the memory that is kept alive, and the time that counting takes.
_MAX_MASKS = 32
_MAX_MASK_ELEMENTS = 1 << 20
# Only this many of a model's modules are searched for one that takes a mask.
_MAX_MODULES = 200


class _KeptMask(NamedTuple):
    tensor: torch.Tensor
    version: int | None
    """Torch's count of the tensor's changes when it was kept. There is none under inference_mode."""
    true_is_padding: bool
    location: Location | None


class PaddingCollector(Collector):
    """Looks for masks in the model's inputs. A DataLoader's batches stand in where the model's calls are not seen."""

    def __init__(self) -> None:
        super().__init__()
        self._given_to_models: list[_KeptMask] = []
        self._from_loaders: list[_KeptMask] = []

    def begin_recording(self, options: StaticParam, tracked: TrackedModels) -> None:
        self._subscriptions.callback(LOADER_FETCH.observe("Looking for masks in batches", self._on_batch))
        for model in tracked.models:
            if taker := _find_module_that_takes_masks(model):
                module, argument_names = taker
                observer = functools.partial(self._on_model_call, argument_names)
                self._subscriptions.callback(observe_model(module, "Looking for masks in the model's inputs", observer))

    def write_notes(self, notes: CaptureNotes, window: EndedWindow) -> None:
        masks = self._given_to_models or self._from_loaders
        if not window.device_has_finished or _may_have_changed(masks):
            return
        counts = []
        with contextlib.suppress(RuntimeError):  # The device has failed, or the job has freed a mask's storage.
            for mask in masks:
                counts.append(_count_tokens(mask))
        notes.masks = counts

    def release(self) -> None:
        super().release()
        self._given_to_models = []
        self._from_loaders = []

    def _on_model_call(self, argument_names: list[str], call: Call) -> None:
        positional = dict(zip(argument_names, call.args[1:], strict=False))
        _keep_masks(self._given_to_models, positional | call.kwargs)

    def _on_batch(self, call: Call) -> Iterator[None]:
        yield
        if isinstance(call.result, Mapping):
            _keep_masks(self._from_loaders, call.result)


def _find_module_that_takes_masks(model: torch.nn.Module) -> tuple[torch.nn.Module, list[str]] | None:
    """Return the outermost module whose forward pass takes a mask, and the names of its positional arguments."""
    eager_model = uncompiled(model)
    for module in itertools.islice(modules_of(eager_model), _MAX_MODULES):
        with contextlib.suppress(AttributeError, TypeError, ValueError, RuntimeError):
            argument_names = list(inspect.signature(module.forward).parameters)
            if _MASK_NAMES.keys().isdisjoint(argument_names):
                continue
            if eager_model is model:
                return module, argument_names
            if module is eager_model:
                return model, argument_names
            # Calls inside a compiled model are not seen. What it is given by name may still be a mask.
            return model, []
    return None


def _keep_masks(kept: list[_KeptMask], arguments: Mapping[Any, Any]) -> None:
    """Add the masks among a call's arguments, or among a batch's items, to `kept`."""
    if len(kept) >= _MAX_MASKS:
        return
    for name, true_is_padding in _MASK_NAMES.items():
        mask: Any = arguments.get(name)
        if _is_countable(mask) and _covers_only_the_inputs(mask, arguments):
            kept.append(_KeptMask(mask, version_of(mask), true_is_padding, _calling_user_line()))


def _is_countable(mask: Any) -> bool:
    if type(mask) is not torch.Tensor:
        return False
    return mask.dim() == _MASK_DIMENSIONS and 0 < mask.numel() <= _MAX_MASK_ELEMENTS and not mask.is_meta


def _covers_only_the_inputs(mask: torch.Tensor, arguments: Mapping[Any, Any]) -> bool:
    """Return False while decoding, when the mask also covers the cache, whose padding is not computed again."""
    inputs = [arguments[name] for name in _INPUT_NAMES if name in arguments]
    return all(tensor.shape[:_MASK_DIMENSIONS] == mask.shape for tensor in inputs if isinstance(tensor, torch.Tensor))


def _calling_user_line() -> Location | None:
    for location in reversed(stack_of(current_frame())):
        if is_user_code(location.file):
            return location
    return None


def _may_have_changed(masks: list[_KeptMask]) -> bool:
    """Return whether the job has changed a mask since it was kept, as it does with a buffer that it fills each step."""
    if any(version_of(mask.tensor) != mask.version for mask in masks):
        return True
    # Where torch does not count a tensor's changes, one that comes twice is taken for such a buffer.
    uncounted_ids = [id(mask.tensor) for mask in masks if mask.version is None]
    return len(set(uncounted_ids)) < len(uncounted_ids)


def _count_tokens(mask: _KeptMask) -> MaskCount:
    values = mask.tensor.detach().cpu()
    # An additive mask has 0 for a real token, and a large negative number for padding.
    zero_is_real = mask.true_is_padding or (values < 0).any()
    is_real = values == 0 if zero_is_real else values != 0
    lengths = is_real.sum(1)
    rows = len(values)
    width = values.shape[1]
    longest = int(lengths.max())
    real = int(lengths.sum())
    if real == 0:  # An additive mask without padding is all 0.
        longest = width
        real = rows * width
    where = name_line(mask.location) if mask.location else None
    return MaskCount(rows, width, longest, real, where, mask.location)
