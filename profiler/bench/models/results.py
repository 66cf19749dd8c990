"""The rows of a benchmark, and the file that keeps them."""

from pathlib import Path
from typing import Any

import msgspec

from profiler.bench.measuring import Measurement
from profiler.errors import ProfilerError
from profiler.store.files import require_known_version, write_atomic
from profiler.store.places import read_bytes

FORMAT_VERSION = 1
FILE_NAME = "results.json"
_MADE_FROM_IT = ("detail.csv", "summary.csv", "latency.png")
_MOST_BYTES = 256 << 20


class GenerationTimes(msgspec.Struct):
    time_to_first_token_ms: float
    time_per_token_ms: float | None
    """For each further one."""
    tokens_per_second: float
    """Of the whole batch, over the whole call."""


class Row(msgspec.Struct, kw_only=True):
    model: str
    task: str
    engine: str
    provider: str
    device: str
    precision: str
    optimization_level: str
    io_binding: bool
    layers: int | None
    inputs: int
    threads: int
    batch_size: int
    sequence_length: int
    datetime: str
    machine: dict[str, Any]
    measurement: Measurement | None = None
    max_difference: float | None = None
    """From PyTorch's fp32 output."""
    atol: float | None = None
    cosine_similarity: float | None = None
    top_agreement: float | None = None
    """The share of PyTorch's clear answers that it gives too."""
    new_tokens: int | None = None
    """None where one forward pass is timed."""
    generation: GenerationTimes | None = None
    trace: str | None = None
    error: str | None = None

    @property
    def label(self) -> str:
        provider = self.provider.removesuffix("ExecutionProvider")
        return " ".join(filter(None, (self.engine, provider, self.precision)))


class Results(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    rows: list[Row]


def read_rows(folder: Path) -> list[Row]:
    path = folder / FILE_NAME
    if not path.exists():
        if theirs := [name for name in _MADE_FROM_IT if (folder / name).exists()]:
            raise ProfilerError(
                f"{folder} has {theirs[0]} but no {FILE_NAME}, so it is not ours to replace. Choose another --output."
            )
        return []
    try:
        results = msgspec.json.decode(read_bytes(str(path), _MOST_BYTES), type=Results)
    except (msgspec.DecodeError, ValueError) as error:
        raise ProfilerError(
            f"{path} is not a results file of ours ({error}). Move it, or choose another --output."
        ) from None
    require_known_version(results.format_version, FORMAT_VERSION, str(path))
    return results.rows


def write_rows(folder: Path, rows: list[Row]) -> None:
    write_atomic(folder / FILE_NAME, msgspec.json.format(msgspec.json.encode(Results(rows=rows)), indent=1))
