"""The options of a model benchmark, from its flags and its YAML file. In YAML the keys are the flags' names."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, convert

from profiler.common.errors import ConfigError
from profiler.config.documents import Block, Interpolator, read_document
from profiler.config.loading import read_values
from profiler.config.schema import Count, PositiveCount
from profiler.config.values import FolderPath

Task = Literal["classification", "embedding", "text-generation", "token-classification", "question-answering"]
Backend = Literal["pytorch", "compile", "onnx", "tensorrt"]
Precision = Literal["fp32", "fp16", "bf16", "int8"]
OptimizationLevel = Literal["disable", "basic", "extended", "all"]
Shape = tuple[int, int]
"""A batch size and a sequence length."""

# These are other spellings that a YAML file may use for a key.
_KEY_ALIASES = {"batch": "batch_size", "max_new_tokens": "new_tokens", "threads": "nb_threads"}
# --batch-size and --seq-len take one value, or a range of this many: the least, the usual and the most.
_RANGE_LENGTH = 3


@dataclass(frozen=True)
class BenchOptions:
    """One field for each flag of `profiler bench`, whose --help describes them."""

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
    optimization_level: OptimizationLevel = "all"
    io_binding: bool = False
    layers: PositiveCount | None = None
    trace: bool = False
    output: FolderPath = "bench-results"
    new_tokens: PositiveCount | None = None

    @property
    def backends(self) -> list[Backend]:
        """The backends to run. PyTorch is always the first, since the others are checked and compared against it."""
        backends: list[Backend] = ["pytorch", *self.backend]
        return list(dict.fromkeys(backends))

    @property
    def precisions(self) -> list[Precision]:
        """The precisions to run, with int8 added by --quantization."""
        precisions = list(self.precision)
        if self.quantization:
            precisions.append("int8")
        return list(dict.fromkeys(precisions))

    @property
    def timed_shapes(self) -> list[Shape]:
        """Each batch size with each sequence length."""
        batch_sizes = dict.fromkeys(self.batch_sizes or [_usual_size(self.batch_size)])
        lengths = dict.fromkeys(self.sequence_lengths or [_usual_size(self.seq_len)])
        return [(batch_size, length) for batch_size in batch_sizes for length in lengths]

    @property
    def extreme_shapes(self) -> list[Shape]:
        """The smallest and the largest shape, where a range was given. They are checked but not timed."""
        if _RANGE_LENGTH not in (len(self.batch_size), len(self.seq_len)):
            return []
        smallest = (self.batch_size[0], self.seq_len[0])
        largest = (self.batch_size[-1], self.seq_len[-1])
        return [smallest, largest]


def load_options(path: Path | None, flags: Mapping[str, object]) -> BenchOptions:
    """Return the options from the file, if any, and from the flags, which win. Raises ConfigError if they are wrong."""
    document = read_document(path) if path else None
    if isinstance(document, Block):
        document = _with_field_names(document)
    file_values = read_values(BenchOptions, document, (), Interpolator(document))
    flag_values = read_values(BenchOptions, flags, (), Interpolator({}))
    options = convert(file_values | flag_values, BenchOptions)
    _validate(options)
    return options


def _usual_size(sizes: tuple[int, ...]) -> int:
    """Return the only size, or the middle one of a range."""
    return sizes[len(sizes) // 2]


def _with_field_names(document: Block) -> Block:
    renamed = Block((_field_name(key), value) for key, value in document.items())
    renamed.repeated += [_field_name(key) for key in document.repeated]
    return renamed


def _field_name(key: str) -> str:
    return _KEY_ALIASES.get(key, key.replace("-", "_"))


def _validate(options: BenchOptions) -> None:
    if not options.model:
        raise ConfigError("No model is given. Use --model with a name on the Hugging Face Hub or a folder.")
    _require_size_or_range(options.batch_size, flag="--batch-size", plural_flag="--batch-sizes")
    _require_size_or_range(options.seq_len, flag="--seq-len", plural_flag="--sequence-lengths")
    if options.provider and "onnx" not in options.backend:
        raise ConfigError("--provider only applies to ONNX Runtime. Add --backend onnx.")
    uses_onnx_export = "onnx" in options.backend or "tensorrt" in options.backend
    if options.new_tokens and uses_onnx_export:
        raise ConfigError(
            "--new-tokens runs on pytorch and compile, since the ONNX export has no cache. Leave out one or the other."
        )


def _require_size_or_range(sizes: tuple[int, ...], flag: str, plural_flag: str) -> None:
    if len(sizes) not in (1, _RANGE_LENGTH) or list(sizes) != sorted(sizes):
        raise ConfigError(
            f"{flag} takes one value, or three in order: least, usual, most. To time several sizes, use {plural_flag}."
        )
