"""Run every case: build its engine, check its output, and only then time it."""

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

from profiler.bench.measuring import controlled, describe_machine, measure, require_device
from profiler.bench.models.onnx_engine import PROVIDERS, OnnxFiles, OnnxRuntime
from profiler.bench.models.options import BenchOptions
from profiler.bench.models.results import Row
from profiler.bench.models.subject import OutputCheck, load_subject
from profiler.bench.models.torch_engines import Compiled, Eager, Engine, Generator
from profiler.common.errors import describe

_CHECKED_SAMPLES = 16
_ENGINE_NAMES = {"pytorch": "torch", "compile": "torch.compile", "onnx": "onnxruntime", "tensorrt": "onnxruntime"}


@dataclass(frozen=True)
class _Setup:
    engine: str
    provider: str
    precision: str
    threads: int


class Sweep:
    def __init__(self, options: BenchOptions) -> None:
        self._options = options
        self._device = require_device(options.device)
        self._machine = describe_machine(self._device)
        with controlled(options.seed, None):
            self._subject = load_subject(options)
        self._folder = Path(options.output) / file_name(
            options.model + (f"-{options.layers}-layers" if options.layers else "")
        )
        self._onnx = OnnxFiles(self._subject, self._folder)
        self._expected = functools.lru_cache(32)(self._reference_output)
        engines = dict.fromkeys(
            (_ENGINE_NAMES[backend], provider) for backend in options.backends for provider in self._providers(backend)
        )
        threads = dict.fromkeys(options.nb_threads or [torch.get_num_threads()])
        self._setups = [
            _Setup(engine, provider, precision, count)
            for (engine, provider), precision, count in itertools.product(engines, options.precisions, threads)
        ]

    def __len__(self) -> int:
        return len(self._setups) * len(self._options.timed_shapes)

    def rows(self, announce: Callable[[Row], None]) -> Iterator[Row]:
        for setup in self._setups:
            engine: Engine | Generator | None = None
            failure = None
            for batch, length in self._options.timed_shapes:
                row = self._new_row(setup, batch, length)
                announce(row)
                try:
                    with controlled(self._options.seed, setup.threads):
                        if failure is None:
                            engine = engine or self._build(setup)
                            self._run(engine, row)
                except Exception as error:
                    row.error = re.sub(r"\x1b\[[\d;]*m", "", describe(error))[:600]
                    failure = row.error if engine is None else None
                row.error = row.error or failure
                yield row

    def _providers(self, backend: str) -> list[str]:
        usual = "cpu" if self._device.type == "cpu" else "migraphx" if torch.version.hip else "cuda"
        asked = {"onnx": self._options.provider or [usual], "tensorrt": ["tensorrt"]}.get(backend, [""])
        return [PROVIDERS.get(name.lower(), name) for name in asked]

    def _build(self, setup: _Setup) -> Engine | Generator:
        if setup.provider:
            return OnnxRuntime(self._onnx, setup.precision, setup.provider, setup.threads, self._device, self._options)
        module = self._subject.converted(setup.precision, self._device)
        if self._options.new_tokens:
            return Generator(module, self._device, self._options.new_tokens, compiles=setup.engine != "torch")
        return (Eager if setup.engine == "torch" else Compiled)(module, self._device)

    def _new_row(self, setup: _Setup, batch: int, length: int) -> Row:
        options = self._options
        return Row(
            **vars(setup),
            model=options.model,
            task=self._subject.task,
            device=str(self._device),
            optimization_level=options.optimization_level if setup.provider else "",
            io_binding=options.io_binding and bool(setup.provider),
            layers=options.layers,
            inputs=len(self._subject.module.input_names),
            batch_size=batch,
            sequence_length=length,
            datetime=datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
            machine=self._machine,
            new_tokens=options.new_tokens,
        )

    def _run(self, engine: Engine | Generator, row: Row) -> None:
        options, shape = self._options, (row.batch_size, row.sequence_length)
        self._check(engine, row)
        inputs = self._subject.inputs(*shape, options.seed)
        row.measurement = measure(
            engine.bind(inputs),
            warmup=options.warmup,
            runs=options.nb_measures,
            batch_size=row.batch_size,
            device=str(self._device),
            seed=options.seed,
        )
        if isinstance(engine, Generator):
            row.generation = engine.times(options.warmup, options.nb_measures, row.batch_size)
        if row.provider and row.measurement.peak_device_bytes is not None:
            # Torch's allocator knows nothing of ONNX Runtime's.
            row.measurement = dataclasses.replace(row.measurement, peak_device_bytes=None)
        if options.trace:
            folder = self._folder / file_name(f"{row.label}-t{row.threads}-b{shape[0]}-s{shape[1]}")
            row.trace = engine.trace(inputs, folder)

    def _check(self, engine: Engine | Generator, row: Row) -> None:
        """Check 0 is on the timed input. The others have other tokens, and padding unless they are generated from."""
        options, shape = self._options, (row.batch_size, row.sequence_length)
        check, shapes = OutputCheck(row, options.atol), [shape, shape]
        takes_any_shape = not isinstance(engine, Generator) and engine.takes_any_shape
        shapes += [(shape[0] + 1, max(shape[1] - 1, 1)), *options.extreme_shapes] if takes_any_shape else [shape]
        if row.precision == "int8" and row.task != "text-generation":
            shapes += [shape] * (_CHECKED_SAMPLES // shape[0])  # A share of answers needs more than a few.
        for number, (batch, length) in enumerate(shapes):
            described = f"a {batch} x {length} input"
            if isinstance(engine, Generator):
                inputs = self._subject.inputs(batch, length, options.seed + number)
                scores, expected = engine.scores_beside_reference(inputs, self._subject.module)
                check.add([scores], [expected], described)
            else:
                outputs = engine.bind(self._subject.inputs(batch, length, options.seed + number, number > 0))()
                check.add(list(map(_as_tensor, outputs)), self._expected(batch, length, number), described)
        check.finish()

    def _reference_output(self, batch: int, length: int, number: int) -> list[Any]:
        inputs = self._subject.inputs(batch, length, self._options.seed + number, number > 0)
        return list(Eager(self._subject.module, torch.device("cpu")).bind(inputs)())


def _as_tensor(output: Any) -> Any:
    if torch.is_tensor(output):
        return output.float().cpu()
    return torch.tensor(output.numpy() if hasattr(output, "numpy") else output).float()


def file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text).strip("-.")[-100:] or "model"
