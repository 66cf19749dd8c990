"""
PyTorch as an engine that really generates: greedily, with a cache, and for a fixed number of tokens.

PyTorch as an engine: eager, and compiled.
"""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, Protocol

import torch

from profiler.bench.inspecting import trace_calls
from profiler.bench.measuring import synchronizer
from profiler.bench.models.results import GenerationTimes
from profiler.bench.models.subject import Inputs, TaskModule
from profiler.common.errors import import_extra


class Engine(Protocol):
    takes_any_shape: bool
    """Whether another shape is free to try, so that it can be checked on several."""

    def bind(self, inputs: Inputs) -> Callable[[], Sequence[Any]]:
        """The call to time. Whatever can be done once, such as moving the inputs, is done here."""

    def trace(self, inputs: Inputs, folder: Path) -> str: ...


class Eager:
    takes_any_shape = True

    def __init__(self, module: Any, device: Any) -> None:
        self._module = module
        self._device = device

    def bind(self, inputs: Inputs) -> Callable[[], Sequence[Any]]:
        tensors = [tensor.to(self._device) for tensor in inputs.values()]
        module = self._module_for(tensors[0].shape)

        def call() -> Sequence[Any]:
            with torch.inference_mode():
                return module(*tensors)

        return call

    def trace(self, inputs: Inputs, folder: Path) -> str:
        return trace_calls(self.bind(inputs), folder)

    def _module_for(self, shape: Any) -> Any:
        return self._module


class Compiled(Eager):
    takes_any_shape = False
    _shape: Any = None

    def _module_for(self, shape: Any) -> Any:
        if shape != self._shape:
            # Past its limit of recompilations, dynamo would run eagerly without a word.
            torch.compiler.reset()
            self._shape, self._compiled = shape, torch.compile(self._module, dynamic=False)
        return self._compiled


class Generator:
    def __init__(self, module: Any, device: Any, new_tokens: int, compiles: bool) -> None:
        self._model, self._device, self._new_tokens = module.model, device, new_tokens
        self._synchronize = synchronizer(device) or (lambda: None)
        self._calls: list[list[float]] = []
        if compiles:
            torch.compiler.reset()
            self._model = copy.deepcopy(self._model)
            self._model.forward = torch.compile(self._model.forward, dynamic=True)

    def bind(self, inputs: Inputs, **more: Any) -> Callable[[], Any]:
        transformers, own = import_extra("transformers", "bench"), self._model.generation_config
        prompt = {name: inputs[name].to(self._device) for name in ("input_ids", "attention_mask")}
        start = next((token for token in (own.decoder_start_token_id, own.bos_token_id) if token is not None), 0)
        # With no token that ends a sequence, every call does the same work.
        settings = {"do_sample": False, "num_beams": 1, "use_cache": True, "eos_token_id": None, "pad_token_id": 0}
        settings |= {"decoder_start_token_id": start} if self._model.config.is_encoder_decoder else {}
        self._calls, criteria = [], transformers.StoppingCriteriaList([self._note_token])

        def call() -> Any:
            self._calls.append([perf_counter()])
            with torch.no_grad():
                return self._model.generate(
                    **prompt, **settings, **more, max_new_tokens=self._new_tokens, stopping_criteria=criteria
                )

        return call

    def trace(self, inputs: Inputs, folder: Path) -> str:
        return trace_calls(self.bind(inputs), folder)

    def times(self, first: int, count: int, batch_size: int) -> GenerationTimes:
        """Medians over `count` of the calls since `bind`."""
        calls, further = self._calls[first : first + count], self._new_tokens - 1
        return GenerationTimes(
            time_to_first_token_ms=median(at[1] - at[0] for at in calls) * 1e3,
            time_per_token_ms=median(at[-1] - at[1] for at in calls) / further * 1e3 if further else None,
            tokens_per_second=batch_size * self._new_tokens / median(at[-1] - at[0] for at in calls),
        )

    def scores_beside_reference(self, inputs: Inputs, reference: TaskModule) -> tuple[Any, Any]:
        """Its scores for each new token, and the reference's for the same text, from one pass without a cache."""
        output = self.bind(inputs, return_dict_in_generate=True, output_logits=True)()
        text = output.sequences[:, :-1].cpu()
        is_seq2seq = self._model.config.is_encoder_decoder
        given = (inputs["input_ids"], inputs["attention_mask"], text) if is_seq2seq else (text, torch.ones_like(text))
        with torch.inference_mode():
            expected = reference(*given)[0][:, -self._new_tokens :]
        return torch.stack(output.logits, 1).float().cpu(), expected

    def _note_token(self, tokens: Any, *_: Any, **__: Any) -> Any:
        self._synchronize()  # The loop of generate() does so too, straight after this.
        self._calls[-1].append(perf_counter())
        return tokens.new_zeros(len(tokens), dtype=torch.bool)
