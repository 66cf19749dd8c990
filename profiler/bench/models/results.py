"""
A benchmark's latencies as a bar chart.

ONNX Runtime's detail and summary CSV layouts. Failed rows have no figures, so they are only in results.json.

A benchmark's rows, for a terminal.

The rows of a benchmark, and the file that keeps them.
"""

import csv
import io
import warnings
from pathlib import Path
from typing import Any

import msgspec

from profiler.bench.measuring import Measurement
from profiler.common.errors import ProfilerError, import_extra
from profiler.common.units import counted
from profiler.report.console import new_console, new_table, say
from profiler.storage.file_systems import atomic_file, read_bytes, require_known_version, write_atomic
from profiler.storage.outputs import as_text

FORMAT_VERSION = 1
FILE_NAME = "results.json"
_MADE_FROM_IT = ("detail.csv", "summary.csv", "latency.png")
_MAX_BYTES = 256 << 20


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
        results = msgspec.json.decode(read_bytes(str(path), _MAX_BYTES), type=Results)
    except (msgspec.DecodeError, ValueError) as error:
        raise ProfilerError(
            f"{path} is not a results file of ours ({error}). Move it, or choose another --output."
        ) from None
    require_known_version(results.format_version, FORMAT_VERSION, str(path))
    return results.rows


def write_rows(folder: Path, rows: list[Row]) -> None:
    write_atomic(folder / FILE_NAME, msgspec.json.format(msgspec.json.encode(Results(rows=rows)), indent=1))


_CASE = ["Engine", "Threads", "Batch", "Length"]
_OF_A_PASS = ["mean", "sd", "min", "max", "median", "95p", "99p", "QPS"]
_OF_GENERATION = ["First token", "Each further", "Tokens/s", "median", "95p"]
_CHECKS = ["Speed-up", "Max diff", "Cosine", "Same answer"]


def what_is_timed(row: Row) -> str:
    if row.new_tokens:
        return f"Each call generates {counted(row.new_tokens, 'token')} for each prompt, greedily and with a cache."
    return "This times one forward pass without a cache, and generates nothing. To generate, add --new-tokens 32."


def render(rows: list[Row]) -> None:
    first, console = rows[0], new_console()
    baselines = {_case(row): row.measurement for row in reversed(rows) if row.measurement and row.engine == "torch"}
    cells = [[row.label, *map(str, _case(row)), *_figures(row, baselines.get(_case(row)))] for row in rows]
    say(console, f"{first.model} ({first.task}) on {first.device}. Times are in ms.", "bold")
    if first.task == "text-generation":
        say(console, what_is_timed(first))
    console.print(new_table([*_CASE, *(_OF_GENERATION if first.new_tokens else _OF_A_PASS), *_CHECKS], cells))
    for row in rows:
        if row.error or row.trace:
            outcome = f"failed: {row.error}" if row.error else f"profiler analyse {row.trace}"
            case = f"{row.label}, batch {row.batch_size}, length {row.sequence_length}"
            say(console, f"{case}: {outcome}", "red" if row.error else "")


def _case(row: Row) -> tuple[int, int, int]:
    return row.threads, row.batch_size, row.sequence_length


def _figures(row: Row, baseline: Measurement | None) -> list[str]:
    found = row.measurement
    if not found:
        return ["failed"]
    figures: list[float | None]
    if made := row.generation:
        figures = [made.time_to_first_token_ms, made.time_per_token_ms, made.tokens_per_second]
        figures += [found.p50_ms, found.p95_ms]
    else:
        figures = [found.mean_ms, found.std_ms, found.min_ms, found.max_ms]
        figures += [found.p50_ms, found.p95_ms, found.p99_ms, found.qps]
    return [
        *("-" if figure is None else f"{figure:,.2f}" for figure in figures),
        f"{baseline.p50_ms / found.p50_ms:.2f}x" if baseline else "-",
        f"{row.max_difference:.1e}",
        f"{row.cosine_similarity:.4f}",
        "-" if row.top_agreement is None else f"{row.top_agreement:.0%}",
    ]


_SUMMARY_KEYS = (
    "model_name",
    "inputs",
    "custom_layer_num",
    "engine",
    "version",
    "providers",
    "device",
    "precision",
    "optimizer",
    "io_binding",
    "threads",
)


def write_csv_files(rows: list[Row], folder: Path) -> None:
    details = [_detail(row, row.measurement) for row in rows if row.measurement]
    if not details:
        return
    sizes = sorted({(detail["batch_size"], detail["sequence_length"]) for detail in details})
    summaries: dict[tuple[Any, ...], dict[str, Any]] = {}
    for detail in details:
        setup = {key: detail[key] for key in _SUMMARY_KEYS}
        summaries.setdefault(tuple(setup.values()), setup)[f"b{detail['batch_size']}_s{detail['sequence_length']}"] = (
            detail["average_latency_ms"]
        )
    _write(folder / "detail.csv", list(details[0]), details)
    _write(
        folder / "summary.csv",
        [*_SUMMARY_KEYS, *(f"b{batch}_s{length}" for batch, length in sizes)],
        list(summaries.values()),
    )


def _detail(row: Row, measured: Measurement) -> dict[str, Any]:
    versions = row.machine["versions"]
    return {
        "engine": row.engine,
        "version": versions.get("onnxruntime-gpu", versions.get("onnxruntime", ""))
        if row.provider
        else versions["torch"],
        "providers": row.provider,
        "device": row.device,
        "precision": row.precision,
        "optimizer": row.optimization_level,
        "io_binding": row.io_binding,
        "model_name": f"{row.model} (new tokens: {row.new_tokens})" if row.new_tokens else row.model,
        "inputs": row.inputs,
        "threads": row.threads,
        "batch_size": row.batch_size,
        "sequence_length": row.sequence_length,
        "custom_layer_num": row.layers,
        "datetime": row.datetime,
        "test_times": measured.runs,
        "QPS": measured.qps,
        "average_latency_ms": measured.mean_ms,
        "latency_variance": measured.variance_ms2,
        "latency_90_percentile": measured.p90_ms,
        "latency_95_percentile": measured.p95_ms,
        "latency_99_percentile": measured.p99_ms,
    }


def _write(path: Path, columns: list[str], records: list[dict[str, Any]]) -> None:
    text = io.StringIO()
    cells = ([record.get(column) for column in columns] for record in records)
    csv.writer(text).writerows(
        [columns, *([f"{cell:.6g}" if isinstance(cell, float) else as_text(cell) for cell in row] for row in cells)]
    )
    write_atomic(path, text.getvalue().encode(errors="replace"))


_COLOURS = {"torch": "#0072B2", "torch.compile": "#56B4E9", "onnxruntime": "#E69F00"}


def write_chart(rows: list[Row], folder: Path) -> None:
    """One panel for each input size, since their scales differ widely."""
    timed = [(row, row.measurement) for row in rows if row.measurement]
    sizes = sorted({(row.batch_size, row.sequence_length) for row, _ in timed})
    if not timed:
        return
    figure = import_extra("matplotlib.figure", "bench").Figure(
        figsize=(9, min(0.6 + 0.9 * len(sizes) + 0.3 * len(timed), 200)), layout="constrained"
    )
    for panel, size in zip(figure.subplots(len(sizes), squeeze=False)[:, 0], sizes, strict=True):
        bars = [(row, measured) for row, measured in timed if (row.batch_size, row.sequence_length) == size]
        medians = [measured.p50_ms for _, measured in bars]
        whiskers = [
            [measured.p50_ms - measured.min_ms for _, measured in bars],
            [measured.p95_ms - measured.p50_ms for _, measured in bars],
        ]
        drawn = panel.barh(
            [f"{row.label}, threads: {row.threads}" for row, _ in bars],
            medians,
            xerr=whiskers,
            color=[_COLOURS[row.engine] for row, _ in bars],
        )
        panel.bar_label(drawn, [f"{median:.3g} ms" for median in medians], padding=4)
        panel.set_title(f"batch {size[0]}, length {size[1]}", loc="left", fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
        panel.margins(x=0.12)
        panel.invert_yaxis()
    figure.suptitle(rows[0].model, parse_math=False)
    figure.supxlabel("Median latency in ms. Whiskers run from the minimum to the 95th percentile.", fontsize=9)
    with atomic_file(folder / "latency.png") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of letters that the font lacks.
        figure.savefig(file, format="png", dpi=120)
