"""The rows of a model benchmark, and the forms in which they are kept and shown.

results.json has every row of every benchmark that was written to its folder. From the rows come a table for the
terminal, ONNX Runtime's two CSV layouts, and a bar chart. A failed row has no figures, so the CSV files and the chart
leave it out.
"""

import csv
import io
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from profiler.bench.measuring import Measurement
from profiler.common.errors import ProfilerError, import_extra
from profiler.common.units import counted
from profiler.report.console import new_console, new_table, say
from profiler.storage.file_systems import atomic_file, read_bytes, require_known_version, write_atomic
from profiler.storage.outputs import escape_csv_cell

if TYPE_CHECKING:
    from matplotlib.axes import Axes

EngineName = Literal["torch", "torch.compile", "onnxruntime"]

FORMAT_VERSION = 1
FILE_NAME = "results.json"
_DETAIL_FILE_NAME = "detail.csv"
_SUMMARY_FILE_NAME = "summary.csv"
_CHART_FILE_NAME = "latency.png"
_MAX_FILE_BYTES = 256 << 20

_CASE_HEADERS = ["Engine", "Threads", "Batch", "Length"]
_FORWARD_HEADERS = ["mean", "sd", "min", "max", "median", "95p", "99p", "QPS"]
_GENERATION_HEADERS = ["First token", "Each further", "Tokens/s", "median", "95p"]
_CHECK_HEADERS = ["Speed-up", "Max diff", "Cosine", "Same answer"]

# summary.csv has one line for each combination of these columns of detail.csv, and one more column for each shape.
_SUMMARY_COLUMNS = (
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

_ENGINE_COLOURS = {"torch": "#0072B2", "torch.compile": "#56B4E9", "onnxruntime": "#E69F00"}
_CHART_WIDTH_INCHES = 9
# The chart's height is that of its title and caption, plus this much for each panel and for each bar.
_CHART_BASE_INCHES = 0.6
_PANEL_INCHES = 0.9
_BAR_INCHES = 0.3
_MAX_CHART_HEIGHT_INCHES = 200
_CHART_DPI = 120
_PANEL_TITLE_POINTS = 10
_CAPTION_POINTS = 9
_BAR_LABEL_GAP_POINTS = 4
# A panel is wider than its longest bar by this share, which leaves room for that bar's label.
_PANEL_MARGIN = 0.12


class GenerationTimes(msgspec.Struct):
    """The median times of a case that generates text."""

    time_to_first_token_ms: float
    time_per_token_ms: float | None
    """The time for each further token. It is None if only one is generated."""
    tokens_per_second: float
    """The new tokens of the whole batch, over the time of the whole call."""


class Row(msgspec.Struct, kw_only=True):
    """One case of a benchmark, with its figures or its error.

    The task, the engine and the precision are plain text here, so that reading a file does not depend on their values.
    """

    model: str
    task: str
    engine: str
    provider: str
    """ONNX Runtime's provider. Like `optimization_level`, it is empty for the other engines."""
    device: str
    precision: str
    optimization_level: str
    io_binding: bool
    layers: int | None
    """The value of --layers, if the model's own number was overridden."""
    inputs: int
    """How many input tensors the model takes."""
    threads: int
    batch_size: int
    sequence_length: int
    datetime: str
    machine: dict[str, Any]
    measurement: Measurement | None = None
    max_difference: float | None = None
    """The largest difference from PyTorch's fp32 output."""
    atol: float | None = None
    """The tolerance that applied to that difference."""
    cosine_similarity: float | None = None
    top_agreement: float | None = None
    """The share of PyTorch's clear answers that this engine gives too."""
    new_tokens: int | None = None
    """It is None where one forward pass is timed."""
    generation: GenerationTimes | None = None
    trace: str | None = None
    """The path of its trace, with --trace."""
    error: str | None = None

    @property
    def label(self) -> str:
        """The engine, provider and precision, such as "onnxruntime CPU fp32"."""
        words = [self.engine, self.provider.removesuffix("ExecutionProvider"), self.precision]
        return " ".join(word for word in words if word)


class Results(msgspec.Struct, kw_only=True):
    """The contents of results.json, and of what `--json` prints."""

    format_version: int = FORMAT_VERSION
    rows: list[Row]


# results.json.


def read_rows(folder: Path) -> list[Row]:
    """Return the rows of earlier benchmarks in the folder.

    Raises ProfilerError if a file that we would replace there is not ours, or cannot be read.
    """
    path = folder / FILE_NAME
    if not path.exists():
        for name in (_DETAIL_FILE_NAME, _SUMMARY_FILE_NAME, _CHART_FILE_NAME):
            if (folder / name).exists():
                raise ProfilerError(
                    f"{folder} has {name} but no {FILE_NAME}, so it is not ours to replace. Choose another --output."
                )
        return []
    try:
        results = msgspec.json.decode(read_bytes(str(path), _MAX_FILE_BYTES), type=Results)
    except (msgspec.DecodeError, ValueError) as error:
        raise ProfilerError(
            f"{path} is not a results file of ours ({error}). Move it, or choose another --output."
        ) from None
    require_known_version(results.format_version, FORMAT_VERSION, str(path))
    return results.rows


def write_rows(folder: Path, rows: list[Row]) -> None:
    """Replace the folder's results.json with one that has these rows."""
    encoded = msgspec.json.encode(Results(rows=rows))
    write_atomic(folder / FILE_NAME, msgspec.json.format(encoded, indent=1))


# The table for a terminal.


def render(rows: list[Row]) -> None:
    """Print the rows of one benchmark as a table, and below it their errors and traces."""
    first_row = rows[0]
    console = new_console()
    say(console, f"{first_row.model} ({first_row.task}) on {first_row.device}. Times are in ms.", "bold")
    if first_row.task == "text-generation":
        say(console, what_is_timed(first_row))
    time_headers = _GENERATION_HEADERS if first_row.new_tokens else _FORWARD_HEADERS
    console.print(new_table([*_CASE_HEADERS, *time_headers, *_CHECK_HEADERS], _table_cells(rows)))
    for row in rows:
        case = f"{row.label}, batch {row.batch_size}, length {row.sequence_length}"
        if row.error:
            say(console, f"{case}: failed: {row.error}", "red")
        elif row.trace:
            say(console, f"{case}: profiler analyse {row.trace}", "")


def what_is_timed(row: Row) -> str:
    """Return the sentence that tells the user of a text-generation model whether any text was generated."""
    if row.new_tokens:
        return f"Each call generates {counted(row.new_tokens, 'token')} for each prompt, greedily and with a cache."
    return "This times one forward pass without a cache, and generates nothing. To generate, add --new-tokens 32."


def _table_cells(rows: list[Row]) -> list[list[str]]:
    # A speed-up is against the first row of eager PyTorch that has the same threads and shape.
    baselines: dict[tuple[int, int, int], Measurement] = {}
    for row in rows:
        if row.measurement and row.engine == "torch":
            baselines.setdefault(_threads_and_shape(row), row.measurement)
    table = []
    for row in rows:
        cells = [row.label, str(row.threads), str(row.batch_size), str(row.sequence_length)]
        if row.measurement:
            cells += _time_cells(row.measurement, row.generation)
            cells += _check_cells(row, row.measurement, baselines.get(_threads_and_shape(row)))
        else:
            cells.append("failed")
        table.append(cells)
    return table


def _threads_and_shape(row: Row) -> tuple[int, int, int]:
    return row.threads, row.batch_size, row.sequence_length


def _time_cells(measurement: Measurement, generation: GenerationTimes | None) -> list[str]:
    if generation:
        figures = [
            generation.time_to_first_token_ms,
            generation.time_per_token_ms,
            generation.tokens_per_second,
            measurement.p50_ms,
            measurement.p95_ms,
        ]
    else:
        figures = [
            measurement.mean_ms,
            measurement.std_ms,
            measurement.min_ms,
            measurement.max_ms,
            measurement.p50_ms,
            measurement.p95_ms,
            measurement.p99_ms,
            measurement.qps,
        ]
    return ["-" if figure is None else f"{figure:,.2f}" for figure in figures]


def _check_cells(row: Row, measurement: Measurement, baseline: Measurement | None) -> list[str]:
    return [
        f"{baseline.p50_ms / measurement.p50_ms:.2f}x" if baseline else "-",
        f"{row.max_difference:.1e}",
        f"{row.cosine_similarity:.4f}",
        "-" if row.top_agreement is None else f"{row.top_agreement:.0%}",
    ]


# The CSV files.


def write_csv_files(rows: list[Row], folder: Path) -> None:
    """Write detail.csv and summary.csv in the layouts of ONNX Runtime's benchmark, unless every row has failed."""
    details = []
    summaries: dict[tuple[object, ...], dict[str, object]] = {}
    shapes = set()
    for row in rows:
        if not row.measurement:
            continue
        detail = _detail_record(row, row.measurement)
        details.append(detail)
        setup = {column: detail[column] for column in _SUMMARY_COLUMNS}
        summary = summaries.setdefault(tuple(setup.values()), setup)
        summary[_shape_column(row.batch_size, row.sequence_length)] = row.measurement.mean_ms
        shapes.add((row.batch_size, row.sequence_length))
    if not details:
        return
    shape_columns = [_shape_column(batch_size, length) for batch_size, length in sorted(shapes)]
    _write_csv(folder / _DETAIL_FILE_NAME, list(details[0]), details)
    _write_csv(folder / _SUMMARY_FILE_NAME, [*_SUMMARY_COLUMNS, *shape_columns], list(summaries.values()))


def _shape_column(batch_size: int, length: int) -> str:
    return f"b{batch_size}_s{length}"


def _detail_record(row: Row, measurement: Measurement) -> dict[str, object]:
    return {
        "engine": row.engine,
        "version": _engine_version(row),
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
        "test_times": measurement.runs,
        "QPS": measurement.qps,
        "average_latency_ms": measurement.mean_ms,
        "latency_variance": measurement.variance_ms2,
        "latency_90_percentile": measurement.p90_ms,
        "latency_95_percentile": measurement.p95_ms,
        "latency_99_percentile": measurement.p99_ms,
    }


def _engine_version(row: Row) -> str:
    versions = row.machine["versions"]
    if row.provider:
        return versions.get("onnxruntime-gpu", versions.get("onnxruntime", ""))
    return versions["torch"]


def _write_csv(path: Path, columns: list[str], records: list[dict[str, object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    for record in records:
        writer.writerow([_csv_cell(record.get(column)) for column in columns])
    write_atomic(path, text.getvalue().encode(errors="replace"))


def _csv_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    return escape_csv_cell(value)


# The chart.


def write_chart(rows: list[Row], folder: Path) -> None:
    """Draw the median latencies as bars. Each shape of input gets its own panel, since their scales differ widely."""
    bars_by_shape: dict[tuple[int, int], list[tuple[Row, Measurement]]] = {}
    for row in rows:
        if row.measurement:
            shape = (row.batch_size, row.sequence_length)
            bars_by_shape.setdefault(shape, []).append((row, row.measurement))
    if not bars_by_shape:
        return
    panel_count = len(bars_by_shape)
    bar_count = sum(len(bars) for bars in bars_by_shape.values())
    height = min(_CHART_BASE_INCHES + _PANEL_INCHES * panel_count + _BAR_INCHES * bar_count, _MAX_CHART_HEIGHT_INCHES)
    figure_class = import_extra("matplotlib.figure", "bench").Figure
    figure = figure_class(figsize=(_CHART_WIDTH_INCHES, height), layout="constrained")
    panels = figure.subplots(panel_count, squeeze=False)[:, 0]
    for panel, shape in zip(panels, sorted(bars_by_shape), strict=True):
        _draw_panel(panel, shape, bars_by_shape[shape])
    figure.suptitle(rows[0].model, parse_math=False)
    caption = "Median latency in ms. Whiskers run from the minimum to the 95th percentile."
    figure.supxlabel(caption, fontsize=_CAPTION_POINTS)
    with atomic_file(folder / _CHART_FILE_NAME) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Matplotlib warns of letters that the font lacks.
        figure.savefig(file, format="png", dpi=_CHART_DPI)


def _draw_panel(panel: "Axes", shape: tuple[int, int], bars: list[tuple[Row, Measurement]]) -> None:
    labels = [f"{row.label}, threads: {row.threads}" for row, _ in bars]
    colours = [_ENGINE_COLOURS[row.engine] for row, _ in bars]
    medians = [measurement.p50_ms for _, measurement in bars]
    left_whiskers = [measurement.p50_ms - measurement.min_ms for _, measurement in bars]
    right_whiskers = [measurement.p95_ms - measurement.p50_ms for _, measurement in bars]
    drawn_bars = panel.barh(labels, medians, xerr=[left_whiskers, right_whiskers], color=colours)
    panel.bar_label(drawn_bars, [f"{median:.3g} ms" for median in medians], padding=_BAR_LABEL_GAP_POINTS)
    batch_size, length = shape
    panel.set_title(f"batch {batch_size}, length {length}", loc="left", fontsize=_PANEL_TITLE_POINTS)
    panel.spines[["top", "right"]].set_visible(False)
    panel.margins(x=_PANEL_MARGIN)
    panel.invert_yaxis()
