"""Mark where transformers' `generate()` begins, and each time that it has chosen tokens.

Every way of decoding asks its stopping criteria after each pass, outside compiled code, so a window can open in the
middle of a call.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch

from profiler.capture.private.threads import own_frame
from profiler.capture.probes.probe import Call
from profiler.capture.probes.torch_calls import GENERATE, GENERATION_MODULE, STOPPING_CRITERIA
from profiler.trace.classify import GENERATED_PREFIX, GENERATION_BEGINS


class _Generation(threading.local):
    depth = 0
    sequences: int | None = None
    """Beam search decodes more rows than that."""
    length: int | None = None


class GenerationMarks:
    def __init__(self) -> None:
        self._subscriptions = contextlib.ExitStack()
        self._generation = _Generation()

    def watch(self, is_first_step: bool) -> None:
        """`profiler run` begins its first step inside the first pass, which the call's own mark has missed."""
        module = sys.modules.get(GENERATION_MODULE)
        if not hasattr(module, "GenerationMixin") or not hasattr(module, "StoppingCriteriaList"):
            return
        self._generation = _Generation()
        self._subscriptions.callback(GENERATE.observe("Marking the start of generate()", self._mark_start))
        self._subscriptions.callback(STOPPING_CRITERIA.observe("Marking generated tokens", self._mark_tokens))
        if is_first_step and _is_generating():
            _mark(GENERATION_BEGINS)

    def unwatch(self) -> None:
        self._subscriptions.close()

    def _mark_start(self, call: Call) -> Iterator[None]:
        generation = self._generation
        if generation.depth == 0:
            by_name = map(call.kwargs.get, ("inputs", "input_ids", "inputs_embeds", "input_features"))
            given: list[Any] = [*call.args[1:2], *by_name]
            generation.sequences = next((len(one) for one in given if torch.is_tensor(one) and one.dim() > 1), None)
            generation.length = None
            _mark(GENERATION_BEGINS)
        generation.depth += 1
        try:
            yield
        finally:
            generation.depth -= 1

    def _mark_tokens(self, call: Call) -> None:
        generation = self._generation
        input_ids: Any = call.args[1] if len(call.args) > 1 else call.kwargs.get("input_ids")
        # A deeper call is an assistant's, whose tokens are only proposals.
        if generation.depth <= 1 and torch.is_tensor(input_ids):
            length = input_ids.shape[-1]
            if (added := length - (generation.length or length - 1)) > 0:
                generation.length = length
                _mark(f"{GENERATED_PREFIX}{added * (generation.sequences or len(input_ids))}")


def _mark(name: str) -> None:
    with torch.profiler.record_function(name):
        pass


def _is_generating() -> bool:
    frame: Any = own_frame()
    while frame and (frame.f_code.co_name, frame.f_globals.get("__name__")) != ("generate", GENERATION_MODULE):
        frame = frame.f_back
    return frame is not None
