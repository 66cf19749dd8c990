"""A benchmark's latencies as a bar chart."""

import warnings
from pathlib import Path

from profiler.bench.models.results import Row
from profiler.errors import import_extra
from profiler.store.files import atomic_file

_COLOURS = {"torch": "#0072B2", "torch.compile": "#56B4E9", "onnxruntime": "#E69F00"}


def render(rows: list[Row], folder: Path) -> None:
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
