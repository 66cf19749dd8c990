"""Mark in the trace where transformers' `generate()` begins, and each time that it has chosen tokens.

Every way of decoding asks its stopping criteria after each pass, outside compiled code, so a window can open in the
middle of a call.
"""

import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from profiler.capture.collectors.base import Collector
from profiler.capture.private.threads import current_frame
from profiler.capture.probes.probe import Call
from profiler.capture.probes.torch_calls import GENERATE, GENERATION_MODULE, STOPPING_CRITERIA
from profiler.trace.classify import GENERATED_PREFIX, GENERATION_BEGINS

# The arguments by which `generate()` can be given its prompts.
_PROMPT_ARGUMENTS = ("inputs", "input_ids", "inputs_embeds", "input_features")


class _Generation(threading.local):
    """The call of `generate()` that a thread is in."""

    depth = 0
    """How many calls are open. The model that assists another has a call of its own."""
    sequences: int | None = None
    """How many prompts it was given. Beam search decodes more rows than that."""
    length: int | None = None
    """How long the sequences were at the latest mark."""


class GenerationCollector(Collector):
    """Writes its marks as empty ranges into the trace itself, and so has no notes."""

    def __init__(self) -> None:
        super().__init__()
        self._generation = _Generation()

    def after_profiler_starts(self, step: int) -> None:
        module = sys.modules.get(GENERATION_MODULE)
        if not hasattr(module, "GenerationMixin") or not hasattr(module, "StoppingCriteriaList"):
            return
        self._generation = _Generation()
        self._subscriptions.callback(GENERATE.observe("Marking the start of generate()", self._mark_start))
        self._subscriptions.callback(STOPPING_CRITERIA.observe("Marking generated tokens", self._mark_tokens))
        # `profiler run` begins its first step inside the first pass, when it is too late to observe the call's start.
        if step == 0 and _is_inside_generate():
            _mark(GENERATION_BEGINS)

    def _mark_start(self, call: Call) -> Iterator[None]:
        generation = self._generation
        if generation.depth == 0:
            generation.sequences = _count_prompts(call)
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
        if generation.depth > 1 or not torch.is_tensor(input_ids):
            return
        length = input_ids.shape[-1]
        added = length - generation.length if generation.length else 1
        if added > 0:
            generation.length = length
            sequences = generation.sequences or len(input_ids)
            _mark(f"{GENERATED_PREFIX}{added * sequences}")


def _count_prompts(call: Call) -> int | None:
    """Return the batch size of a call of `generate()`, if its arguments show it."""
    first_positional = call.args[1:2]
    candidates: list[Any] = [*first_positional, *map(call.kwargs.get, _PROMPT_ARGUMENTS)]
    for candidate in candidates:
        if torch.is_tensor(candidate) and candidate.dim() > 1:
            return len(candidate)
    return None


def _mark(name: str) -> None:
    with torch.profiler.record_function(name):
        pass


def _is_inside_generate() -> bool:
    frame: FrameType | None = current_frame()
    while frame is not None:
        if frame.f_code.co_name == "generate" and frame.f_globals.get("__name__") == GENERATION_MODULE:
            return True
        frame = frame.f_back
    return False
