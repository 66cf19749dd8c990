"""PyTorch as an engine for `profiler bench`: eager or compiled, for one forward pass or for generating text."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, Protocol

import torch

from profiler.bench.inspecting import trace_calls
from profiler.bench.measuring import synchronizer
from profiler.bench.models.model_under_test import Inputs, TaskModule
from profiler.bench.models.results import GenerationTimes
from profiler.common.errors import import_extra


class ForwardEngine(Protocol):
    """A way to run one forward pass of the model."""

    takes_any_shape: bool
    """Whether it costs nothing to try another shape of input, so that the engine can be checked on several."""

    def bind(self, inputs: Inputs) -> Callable[[], Sequence[Any]]:
        """Return the call to time. Whatever can be done once, such as moving the inputs, is done here."""

    def trace(self, inputs: Inputs, folder: Path) -> str:
        """Capture a few calls in the folder, and return the path of the trace."""


class EagerEngine:
    """Runs the module as it is."""

    takes_any_shape = True

    def __init__(self, module: TaskModule, device: torch.device) -> None:
        self._module = module
        self._device = device

    def bind(self, inputs: Inputs) -> Callable[[], Sequence[torch.Tensor]]:
        tensors = [tensor.to(self._device) for tensor in inputs.values()]
        module = self._module_for(tensors[0].shape)

        def call() -> Sequence[torch.Tensor]:
            with torch.inference_mode():
                return module(*tensors)

        return call

    def trace(self, inputs: Inputs, folder: Path) -> str:
        return trace_calls(self.bind(inputs), folder)

    def _module_for(self, shape: torch.Size) -> torch.nn.Module:
        return self._module


class CompiledEngine(EagerEngine):
    """Runs the module under torch.compile, which compiles it anew whenever the shape changes."""

    takes_any_shape = False
    _compiled_shape: torch.Size | None = None

    def _module_for(self, shape: torch.Size) -> torch.nn.Module:
        if shape != self._compiled_shape:
            # Past its limit of recompilations, dynamo would run eagerly without a word.
            torch.compiler.reset()
            self._compiled_module = torch.compile(self._module, dynamic=False)
            self._compiled_shape = shape
        return self._compiled_module


class GenerationEngine:
    """Really generates text: greedily, with a cache, and for a fixed number of tokens. It notes each token's time."""

    def __init__(self, module: TaskModule, device: torch.device, new_tokens: int, compiles: bool) -> None:
        self._model = module.model
        self._device = device
        self._new_tokens = new_tokens
        self._synchronize = synchronizer(device)
        self._timestamps_by_call: list[list[float]] = []
        """For each call since `bind`, the time at which it began, and then the time at which each token was ready."""
        if compiles:
            torch.compiler.reset()
            self._model = copy.deepcopy(self._model)
            self._model.forward = torch.compile(self._model.forward, dynamic=True)

    def bind(self, inputs: Inputs, **generate_kwargs: bool) -> Callable[[], Any]:
        """Return the call to time, and forget the times of earlier calls."""
        transformers = import_extra("transformers", "bench")
        prompt = {name: inputs[name].to(self._device) for name in ("input_ids", "attention_mask")}
        settings = {
            "do_sample": False,
            "num_beams": 1,
            "use_cache": True,
            # With no token that ends a sequence, every call does the same work.
            "eos_token_id": None,
            "pad_token_id": 0,
        }
        if self._model.config.is_encoder_decoder:
            settings["decoder_start_token_id"] = self._decoder_start_token()
        self._timestamps_by_call = []
        criteria = transformers.StoppingCriteriaList([self._note_token])

        def call() -> Any:
            self._timestamps_by_call.append([perf_counter()])
            with torch.no_grad():
                return self._model.generate(
                    **prompt, **settings, **generate_kwargs, max_new_tokens=self._new_tokens, stopping_criteria=criteria
                )

        return call

    def trace(self, inputs: Inputs, folder: Path) -> str:
        """Capture a few calls in the folder, and return the path of the trace."""
        return trace_calls(self.bind(inputs), folder)

    def times(self, first_call: int, call_count: int, batch_size: int) -> GenerationTimes:
        """Return the median times of `call_count` of the calls since `bind`, from `first_call` on."""
        calls = self._timestamps_by_call[first_call : first_call + call_count]
        first_token_seconds = median(timestamps[1] - timestamps[0] for timestamps in calls)
        call_seconds = median(timestamps[-1] - timestamps[0] for timestamps in calls)
        time_per_token_ms = None
        if self._new_tokens > 1:
            further_tokens_seconds = median(timestamps[-1] - timestamps[1] for timestamps in calls)
            time_per_token_ms = further_tokens_seconds / (self._new_tokens - 1) * 1e3
        return GenerationTimes(
            time_to_first_token_ms=first_token_seconds * 1e3,
            time_per_token_ms=time_per_token_ms,
            tokens_per_second=batch_size * self._new_tokens / call_seconds,
        )

    def actual_and_expected_logits(self, inputs: Inputs, reference: TaskModule) -> tuple[torch.Tensor, torch.Tensor]:
        """Generate once, and return the logits for each new token, and the reference's logits for the same text.

        The reference gives its logits in one pass, without a cache.
        """
        generate = self.bind(inputs, return_dict_in_generate=True, output_logits=True)
        output = generate()
        text = output.sequences[:, :-1].cpu()
        if self._model.config.is_encoder_decoder:
            reference_inputs = [inputs["input_ids"], inputs["attention_mask"], text]
        else:
            reference_inputs = [text, torch.ones_like(text)]
        with torch.inference_mode():
            reference_logits = reference(*reference_inputs)[0]
            expected = reference_logits[:, -self._new_tokens :]
        actual = torch.stack(output.logits, 1).float().cpu()
        return actual, expected

    def _decoder_start_token(self) -> int:
        config = self._model.generation_config
        for token in (config.decoder_start_token_id, config.bos_token_id):
            if token is not None:
                return token
        return 0

    def _note_token(self, tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        """Note the time. generate() calls this after each token as a stopping criterion, and it stops nothing."""
        if self._synchronize:
            self._synchronize()  # The loop of generate() waits for the device too, straight after this.
        self._timestamps_by_call[-1].append(perf_counter())
        return tokens.new_zeros(len(tokens), dtype=torch.bool)
