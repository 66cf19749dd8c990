"""The options of a model benchmark. In YAML the keys are the flags' names."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, convert

from profiler.common.errors import ConfigError
from profiler.config.documents import Block, Interpolator, read_document
from profiler.config.loading import read_values
from profiler.config.schema import Count, PositiveCount
from profiler.config.values import Location

Task = Literal["classification", "embedding", "text-generation", "token-classification", "question-answering"]
Backend = Literal["pytorch", "compile", "onnx", "tensorrt"]
Precision = Literal["fp32", "fp16", "bf16", "int8"]
_OTHER_NAMES = {"batch": "batch_size", "max_new_tokens": "new_tokens", "threads": "nb_threads"}


@dataclass(frozen=True)
class BenchOptions:
    """`profiler bench --help` describes each."""

    model: str = ""
    tokenizer: str | None = None
    task: Task | None = None
    generative_model: Literal["gpt", "t5"] | None = None
    backend: tuple[Backend, ...] = ("pytorch",)
    provider: tuple[str, ...] = ()
    precision: tuple[Precision, ...] = ("fp32",)
    quantization: bool = False
    batch_size: tuple[PositiveCount, ...] = (1,)
    seq_len: tuple[PositiveCount, ...] = (16,)
    batch_sizes: tuple[PositiveCount, ...] = ()
    sequence_lengths: tuple[PositiveCount, ...] = ()
    nb_threads: tuple[PositiveCount, ...] = ()
    device: str = "cpu"
    warmup: Count = 10
    nb_measures: PositiveCount = 100
    atol: Annotated[float, Meta(ge=0)] | None = None
    seed: Count = 0
    optimization_level: Literal["disable", "basic", "extended", "all"] = "all"
    io_binding: bool = False
    layers: PositiveCount | None = None
    trace: bool = False
    output: Location = "bench-results"
    new_tokens: PositiveCount | None = None

    @property
    def backends(self) -> list[str]:
        """PyTorch always runs: it is what the others are checked and compared against."""
        return list(dict.fromkeys(("pytorch", *self.backend)))

    @property
    def precisions(self) -> list[str]:
        return list(dict.fromkeys((*self.precision, *["int8"] * self.quantization)))

    @property
    def timed_shapes(self) -> list[tuple[int, int]]:
        batches, lengths = (
            self.batch_sizes or [_usual(self.batch_size)],
            self.sequence_lengths or [_usual(self.seq_len)],
        )
        return [(batch, length) for batch in dict.fromkeys(batches) for length in dict.fromkeys(lengths)]

    @property
    def extreme_shapes(self) -> list[tuple[int, int]]:
        """The least and the most, which are checked but not timed."""
        return (
            [(self.batch_size[at], self.seq_len[at]) for at in (0, -1)]
            if 3 in (len(self.batch_size), len(self.seq_len))
            else []
        )


def _usual(values: tuple[int, ...]) -> int:
    return values[len(values) // 2]


def load_options(path: Path | None, flags: Mapping[str, Any]) -> BenchOptions:
    """Flags win over the file."""
    document = read_document(path) if path else None
    if isinstance(document, Block):
        renamed = Block((_OTHER_NAMES.get(key, key.replace("-", "_")), value) for key, value in document.items())
        renamed.repeated += [_OTHER_NAMES.get(key, key.replace("-", "_")) for key in document.repeated]
        document = renamed
    values = read_values(BenchOptions, document, (), Interpolator(document)) | read_values(
        BenchOptions, flags, (), Interpolator({})
    )
    options = convert(values, BenchOptions)
    if not options.model:
        raise ConfigError("No model is given. Use --model with a name on the Hugging Face Hub or a folder.")
    for flag, sizes, sweep in (
        ("--batch-size", options.batch_size, "--batch-sizes"),
        ("--seq-len", options.seq_len, "--sequence-lengths"),
    ):
        if len(sizes) not in (1, 3) or list(sizes) != sorted(sizes):
            raise ConfigError(
                f"{flag} takes one value, or three in order: least, usual, most. To time several sizes, use {sweep}."
            )
    if options.provider and "onnx" not in options.backend:
        raise ConfigError("--provider only applies to ONNX Runtime. Add --backend onnx.")
    if options.new_tokens and {"onnx", "tensorrt"} & set(options.backend):
        raise ConfigError(
            "--new-tokens runs on pytorch and compile, since the ONNX export has no cache. Leave out one or the other."
        )
    return options
