"""Mark where transformers' `generate()` begins, and each time that it has chosen tokens.

Every way of decoding asks its stopping criteria after each pass, outside compiled code, so a window can open in the
middle of a call.
"""

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from profiler.capture.probes.places import GENERATE, GENERATION_MODULE, STOPPING_CRITERIA
from profiler.capture.process.frames import own_frame
from profiler.capture.torch_compat.compiling import is_compiling
from profiler.trace.classify import GENERATED_PREFIX, GENERATION_BEGINS


class _Call(threading.local):
    depth = 0
    sequences: int | None = None
    """Beam search decodes more rows than that."""
    length: int | None = None


class GenerationMarks:
    def __init__(self) -> None:
        self._subscriptions, self._call = contextlib.ExitStack(), _Call()

    def watch(self, is_first_step: bool) -> None:
        """`profiler run` begins its first step inside the first pass, which the call's own mark has missed."""
        module = sys.modules.get(GENERATION_MODULE)
        if not hasattr(module, "GenerationMixin") or not hasattr(module, "StoppingCriteriaList"):
            return
        self._call = _Call()
        self._subscriptions.callback(GENERATE.subscribe(self._mark_start))
        self._subscriptions.callback(STOPPING_CRITERIA.subscribe(self._mark_tokens))
        if is_first_step and _is_generating():
            _mark(GENERATION_BEGINS)

    def unwatch(self) -> None:
        self._subscriptions.close()

    def _mark_start(self, generate: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return generate(model, *args, **kwargs)
        call = self._call
        call.depth += 1
        if call.depth == 1:
            given: list[Any] = [*args[:1], *map(kwargs.get, ("inputs", "input_ids", "inputs_embeds", "input_features"))]
            call.sequences = next((len(one) for one in given if torch.is_tensor(one) and one.dim() > 1), None)
            call.length = None
            _mark(GENERATION_BEGINS)
        try:
            return generate(model, *args, **kwargs)
        finally:
            call.depth -= 1

    def _mark_tokens(
        self, should_stop: Callable[..., Any], criteria: Any, /, input_ids: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # A deeper call is an assistant's, whose tokens are only proposals.
        if not is_compiling() and (call := self._call).depth <= 1 and torch.is_tensor(input_ids):
            length = input_ids.shape[-1]
            if (added := length - (call.length or length - 1)) > 0:
                call.length = length
                _mark(f"{GENERATED_PREFIX}{added * (call.sequences or len(input_ids))}")
        return should_stop(criteria, input_ids, *args, **kwargs)


def _mark(name: str) -> None:
    with torch.profiler.record_function(name):
        pass


def _is_generating() -> bool:
    frame: Any = own_frame()
    while frame and (frame.f_code.co_name, frame.f_globals.get("__name__")) != ("generate", GENERATION_MODULE):
        frame = frame.f_back
    return frame is not None
