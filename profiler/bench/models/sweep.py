"""Run every case of a model benchmark: build its engine, check its output, and only then time it.

A case is one engine, provider, precision and thread count, on one shape of input. Its output is checked against
PyTorch's in fp32 on the CPU. A case that fails becomes a row with an error, and the sweep goes on.
"""

import dataclasses
import datetime
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from profiler.bench.measuring import describe_machine, fixed_seed_and_threads, measure, require_device
from profiler.bench.models.model_under_test import Inputs, load_model
from profiler.bench.models.onnx_engine import PROVIDERS, OnnxEngine, OnnxFiles
from profiler.bench.models.options import Backend, BenchOptions, Precision, Shape
from profiler.bench.models.results import EngineName, Row
from profiler.bench.models.torch_engines import CompiledEngine, EagerEngine, ForwardEngine, GenerationEngine
from profiler.common.errors import ProfilerError, describe

Engine = ForwardEngine | GenerationEngine

_ENGINE_OF_BACKEND: dict[Backend, EngineName] = {
    "pytorch": "torch",
    "compile": "torch.compile",
    "onnx": "onnxruntime",
    "tensorrt": "onnxruntime",
}
_NO_PROVIDER = ""
_MAX_CACHED_REFERENCE_OUTPUTS = 32
_MAX_ERROR_LENGTH = 600
_MAX_FILE_NAME_LENGTH = 100
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")

# Without --atol, this is the tolerance, as a share of the largest value that PyTorch gives. Rounding to int8 moves
# single values so far that no such bound could tell it from damage, so it is judged by direction and by answer alone.
_RELATIVE_TOLERANCE = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.1}
_MIN_COSINE_SIMILARITY = 0.9
_MIN_TOP_AGREEMENT = 0.8
# An answer is clear if PyTorch gives it twice the probability of the next, which is this lead in the logits, or if its
# lead is this share of the logits' spread.
_CLEAR_LEAD = 0.69
_CLEAR_SHARE_OF_SPREAD = 0.25
# int8 is checked on about this many more samples, since a share of answers needs more than a few.
_EXTRA_INT8_SAMPLES = 16


@dataclass(frozen=True)
class _Setup:
    """What one engine is built for. It is then run on every shape."""

    engine: EngineName
    provider: str
    precision: Precision
    threads: int


class Sweep:
    """All cases of one benchmark. Its length is the number of rows that it gives."""

    def __init__(self, options: BenchOptions) -> None:
        """Load the model. Raises ProfilerError if it, or the device, cannot be used."""
        self._options = options
        self._device = require_device(options.device)
        self._machine = describe_machine(self._device)
        with fixed_seed_and_threads(options.seed, None):
            self._model = load_model(options)
        model_name = f"{options.model}-{options.layers}-layers" if options.layers else options.model
        self._folder = Path(options.output) / safe_file_name(model_name)
        self._onnx_files = OnnxFiles(self._model, self._folder)
        self._reference_outputs = functools.lru_cache(_MAX_CACHED_REFERENCE_OUTPUTS)(self._run_reference)
        self._setups = self._list_setups()

    def __len__(self) -> int:
        return len(self._setups) * len(self._options.timed_shapes)

    def rows(self, announce: Callable[[Row], None]) -> Iterator[Row]:
        """Run each case, and yield its row. `announce` is given the row before the case runs."""
        for setup in self._setups:
            engine: Engine | None = None
            # An engine that cannot be built is not tried again, and all of its rows get the same error.
            build_error: str | None = None
            for batch_size, length in self._options.timed_shapes:
                row = self._new_row(setup, batch_size, length)
                announce(row)
                try:
                    with fixed_seed_and_threads(self._options.seed, setup.threads):
                        if build_error is None:
                            if engine is None:
                                engine = self._build_engine(setup)
                            self._run_case(engine, row)
                        else:
                            row.error = build_error
                except Exception as error:
                    row.error = _COLOUR_CODE.sub("", describe(error))[:_MAX_ERROR_LENGTH]
                    if engine is None:
                        build_error = row.error
                yield row

    def _list_setups(self) -> list[_Setup]:
        options = self._options
        engines = []
        for backend in options.backends:
            engines += [(_ENGINE_OF_BACKEND[backend], provider) for provider in self._providers_of(backend)]
        thread_counts = options.nb_threads or [torch.get_num_threads()]
        combinations = itertools.product(engines, options.precisions, thread_counts)
        setups = [
            _Setup(engine, provider, precision, threads) for (engine, provider), precision, threads in combinations
        ]
        return list(dict.fromkeys(setups))

    def _providers_of(self, backend: Backend) -> list[str]:
        """Return ONNX Runtime's full names of the providers on which this backend runs."""
        if backend == "tensorrt":
            return [PROVIDERS["tensorrt"]]
        if backend != "onnx":
            return [_NO_PROVIDER]
        if self._options.provider:
            return [PROVIDERS.get(name.lower(), name) for name in self._options.provider]
        if self._device.type == "cpu":
            return [PROVIDERS["cpu"]]
        if torch.version.hip:
            return [PROVIDERS["migraphx"]]
        return [PROVIDERS["cuda"]]

    def _build_engine(self, setup: _Setup) -> Engine:
        options = self._options
        if setup.provider:
            return OnnxEngine(self._onnx_files, setup.precision, setup.provider, setup.threads, self._device, options)
        module = self._model.converted(setup.precision, self._device)
        compiles = setup.engine != "torch"
        if options.new_tokens:
            return GenerationEngine(module, self._device, options.new_tokens, compiles)
        if compiles:
            return CompiledEngine(module, self._device)
        return EagerEngine(module, self._device)

    def _new_row(self, setup: _Setup, batch_size: int, length: int) -> Row:
        options = self._options
        is_onnx = bool(setup.provider)
        return Row(
            model=options.model,
            task=self._model.task,
            engine=setup.engine,
            provider=setup.provider,
            device=str(self._device),
            precision=setup.precision,
            optimization_level=options.optimization_level if is_onnx else "",
            io_binding=options.io_binding and is_onnx,
            layers=options.layers,
            inputs=len(self._model.module.input_names),
            threads=setup.threads,
            batch_size=batch_size,
            sequence_length=length,
            datetime=datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
            machine=self._machine,
            new_tokens=options.new_tokens,
        )

    def _run_case(self, engine: Engine, row: Row) -> None:
        """Check the engine, time it, trace it if that was asked for, and write the results into the row."""
        options = self._options
        self._check_output(engine, row)
        inputs = self._model.inputs(row.batch_size, row.sequence_length, options.seed)
        row.measurement = measure(
            engine.bind(inputs),
            warmup=options.warmup,
            runs=options.nb_measures,
            batch_size=row.batch_size,
            device=str(self._device),
            seed=options.seed,
        )
        if isinstance(engine, GenerationEngine):
            row.generation = engine.times(options.warmup, options.nb_measures, row.batch_size)
        if row.provider:
            # Torch's allocator knows nothing of ONNX Runtime's.
            row.measurement = dataclasses.replace(row.measurement, peak_device_bytes=None)
        if options.trace:
            folder_name = safe_file_name(f"{row.label}-t{row.threads}-b{row.batch_size}-s{row.sequence_length}")
            row.trace = engine.trace(inputs, self._folder / folder_name)

    def _check_output(self, engine: Engine, row: Row) -> None:
        """Check the engine on several inputs, and raise ProfilerError if its output is wrong.

        The first is the input that is timed. The others have other tokens, and padding unless they are prompts.
        """
        check = _OutputCheck(row, self._options.atol)
        for index, (batch_size, length) in enumerate(self._shapes_to_check(engine, row)):
            input_description = f"a {batch_size} x {length} input"
            if isinstance(engine, GenerationEngine):
                prompts = self._model.inputs(batch_size, length, self._options.seed + index)
                actual, expected = engine.actual_and_expected_logits(prompts, self._model.module)
                check.add([actual], [expected], input_description)
            else:
                call = engine.bind(self._inputs_to_check(batch_size, length, index))
                outputs = [_as_cpu_tensor(output) for output in call()]
                check.add(outputs, self._reference_outputs(batch_size, length, index), input_description)
        check.finish()

    def _shapes_to_check(self, engine: Engine, row: Row) -> list[Shape]:
        timed_shape = (row.batch_size, row.sequence_length)
        shapes = [timed_shape, timed_shape]
        if not isinstance(engine, GenerationEngine) and engine.takes_any_shape:
            shapes.append((row.batch_size + 1, max(row.sequence_length - 1, 1)))
            shapes += self._options.extreme_shapes
        else:
            shapes.append(timed_shape)
        if row.precision == "int8" and row.task != "text-generation":
            extra_batches = _EXTRA_INT8_SAMPLES // row.batch_size
            shapes += [timed_shape] * extra_batches
        return shapes

    def _inputs_to_check(self, batch_size: int, length: int, index: int) -> Inputs:
        return self._model.inputs(batch_size, length, self._options.seed + index, padded=index > 0)

    def _run_reference(self, batch_size: int, length: int, index: int) -> list[torch.Tensor]:
        reference = EagerEngine(self._model.module, torch.device("cpu"))
        call = reference.bind(self._inputs_to_check(batch_size, length, index))
        return list(call())


def safe_file_name(text: str) -> str:
    """Return the text as a name that is safe for a file or a folder. A long text keeps its end."""
    name = re.sub(r"[^\w.-]+", "-", text).strip("-.")
    return name[-_MAX_FILE_NAME_LENGTH:] or "model"


class _OutputCheck:
    """Decides whether an engine's output is still the model's answer.

    It takes the outputs for several inputs, writes its figures into the row, and raises ProfilerError if they fail.
    Its comparisons are written so that a NaN fails them.
    """

    def __init__(self, row: Row, atol: float | None) -> None:
        self._row = row
        self._given_atol = atol
        # The cosine similarity over all outputs is made of these three sums.
        self._dot_product = 0.0
        self._actual_squares = 0.0
        self._expected_squares = 0.0
        self._clear_answers = 0
        self._agreed_answers = 0

    def add(self, actual: list[torch.Tensor], expected: list[torch.Tensor], input_description: str) -> None:
        """Check the engine's outputs for one input against the reference's, value by value."""
        if [output.shape for output in actual] != [output.shape for output in expected]:
            raise ProfilerError(
                f"Wrong output: its shape is {tuple(actual[0].shape)}, and PyTorch's is {tuple(expected[0].shape)}"
            )
        pairs = list(zip(actual, expected, strict=True))
        difference = max(_largest_difference(*pair) for pair in pairs)
        atol = self._tolerance_for(expected)
        is_beyond_tolerance = atol is not None and not difference <= atol
        row = self._row
        if row.max_difference is None or difference > row.max_difference or is_beyond_tolerance:
            row.max_difference = difference
            row.atol = atol
        if is_beyond_tolerance:
            raise ProfilerError(
                f"Wrong output: on {input_description} it differs from PyTorch's fp32 by {difference:.3g}, beyond "
                f"{atol:.3g}. If that is acceptable, raise --atol"
            )
        for actual_output, expected_output in pairs:
            self._add_vectors(actual_output.flatten(0, -2).double(), expected_output.flatten(0, -2).double())

    def finish(self) -> None:
        """Check the direction and the answers of all outputs together. With --atol, they are only noted."""
        row = self._row
        row.cosine_similarity = self._cosine_similarity()
        row.top_agreement = round(self._agreed_answers / self._clear_answers, 6) if self._clear_answers else None
        if self._given_atol is not None:
            return
        remedy = "If that is acceptable, give --atol, which then is the only check"
        if not row.cosine_similarity >= _MIN_COSINE_SIMILARITY:
            raise ProfilerError(
                f"Wrong output: its cosine similarity to PyTorch's fp32 is {row.cosine_similarity:.3f}, below "
                f"{_MIN_COSINE_SIMILARITY}. {remedy}"
            )
        if row.top_agreement is not None and row.top_agreement < _MIN_TOP_AGREEMENT:
            raise ProfilerError(
                f"Wrong output: it gives PyTorch's top answer in {self._agreed_answers} of {self._clear_answers} clear "
                f"cases, below {_MIN_TOP_AGREEMENT:.0%}. {remedy}"
            )

    def _tolerance_for(self, expected: list[torch.Tensor]) -> float | None:
        if self._given_atol is not None:
            return self._given_atol
        if self._row.precision not in _RELATIVE_TOLERANCE:
            return None
        largest_value = max(float(output.abs().max()) for output in expected)
        return _RELATIVE_TOLERANCE[self._row.precision] * largest_value

    def _add_vectors(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        """Add two matrices, in which each row is one embedding, or the logits of one answer's choices."""
        has_choices = self._row.task != "embedding" and expected.shape[1] > 1
        if has_choices:
            # Adding a number to all logits changes no answer, and would make any two rows look alike.
            actual = actual - actual.mean(1, keepdim=True)
            expected = expected - expected.mean(1, keepdim=True)
            self._count_answers(actual, expected)
        self._dot_product += float((actual * expected).sum())
        self._actual_squares += float(actual.square().sum())
        self._expected_squares += float(expected.square().sum())

    def _count_answers(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        best, second_best = expected.topk(2).values.T
        spread = float(expected.max() - expected.min())
        is_clear = best - second_best >= min(_CLEAR_LEAD, _CLEAR_SHARE_OF_SPREAD * spread)
        is_same_answer = actual.argmax(1) == expected.argmax(1)
        self._clear_answers += int(is_clear.sum())
        self._agreed_answers += int((is_clear & is_same_answer).sum())

    def _cosine_similarity(self) -> float:
        product_of_squares = self._actual_squares * self._expected_squares
        if product_of_squares > 0:
            return round(self._dot_product / product_of_squares**0.5, 6)
        # An output of only zeros has no direction, and is like nothing but another such output.
        return 1.0 if self._actual_squares == self._expected_squares else 0.0


def _largest_difference(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the largest absolute difference, where a NaN counts as an infinite one."""
    return float((actual - expected).abs().nan_to_num(torch.inf).max())


def _as_cpu_tensor(output: Any) -> torch.Tensor:
    """Return an engine's output, which is a tensor, an OrtValue or a NumPy array, in fp32 on the CPU."""
    if torch.is_tensor(output):
        return output.float().cpu()
    array = output.numpy() if hasattr(output, "numpy") else output
    return torch.tensor(array).float()
