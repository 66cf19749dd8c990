"""A comparison of jobs, for a terminal and for a pull request."""

import re

from rich.console import Console

from profiler.comparison.result import JobComparison, JobResult, Losses
from profiler.figures import duration, size
from profiler.report.console import new_table, say, strip_control_codes


def render(comparison: JobComparison, console: Console) -> None:
    for line in _verdicts(comparison):
        say(console, line, "bold")
    console.print()
    headers, *rows = _table(comparison)
    console.print(new_table(headers, rows))
    console.print()
    for line in _details(comparison):
        say(console, line)


def markdown(comparison: JobComparison) -> str:
    headers, *rows = _table(comparison)
    table = [headers, ["---"] * len(headers), *([_escaped(cell) for cell in row] for row in rows)]
    parts = [
        *map(_escaped, _verdicts(comparison)),
        "\n".join(f"| {' | '.join(row)} |" for row in table),
        "\n".join(f"- {_escaped(line)}" for line in (*_details(comparison), *comparison.warnings)),
    ]
    return "\n\n".join(parts)


def change_of(result: JobResult) -> str:
    low, ratio, high = (f"{value - 1:+.1%}" for value in (result.low, result.ratio, result.high))
    return f"{ratio} ({low} to {high})"


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#~@$!])", r"\\\1", strip_control_codes(text))


def _label(number: int) -> str:
    return chr(ord("A") + number) if number < 26 else f"Job {number + 1}"


def _verdicts(comparison: JobComparison) -> list[str]:
    lines = []
    for number, result in list(enumerate(comparison.results.values()))[1:]:
        label, change = _label(number), f"its step changes by {change_of(result)}"
        if result.verdict == "cannot tell":
            line = f"It cannot be told whether {label} differs from A: {change}. Give more --seconds."
        elif result.verdict == "no difference":
            line = f"{label} shows no difference in speed from A: {change}."
        else:
            line = f"{label} is {result.verdict} than A: {change}."
        computes_something_else = result.losses and result.losses.verdict == "differ"
        lines.append(line + " But it computes something else." * bool(computes_something_else))
    return lines


def _table(comparison: JobComparison) -> list[list[str]]:
    results = list(comparison.results.values())
    has_device = any(result.peak_device_bytes for result in results)
    change = f"Change ({comparison.confidence:.0%} interval)"
    rows = [["Command", "Step", change, "Start-up", "Peak memory", *["Peak device memory"] * has_device]]
    for number, result in enumerate(results):
        rows.append(
            [
                f"{_label(number)}: {result.name}",
                duration(result.latency.mean_ms * 1e3),
                change_of(result) if number else "",
                duration(result.start_up_seconds * 1e6),
                size(result.peak_host_bytes),
                *[size(result.peak_device_bytes or 0)] * has_device,
            ]
        )
    return rows


def _details(comparison: JobComparison) -> list[str]:
    first, last = comparison.timed_steps
    lines = [f"Each was launched {comparison.launches} times, and timed between steps {first} and {last}."]
    for number, result in enumerate(comparison.results.values()):
        if result.losses:
            lines.append(_losses(_label(number), result.losses))
        lines += [
            f"In the captures, {_label(number)} spends {duration(abs(one.change_us))} a step "
            f"{'more' if one.change_us > 0 else 'less'} in {one.name}."
            for one in (*result.causes, *result.places)
        ]
        if result.verdict in ("faster", "slower") and not (result.causes or result.places):
            lines.append(f"Short captures of each do not show why {_label(number)} is {result.verdict}.")
    return lines


def _losses(label: str, losses: Losses) -> str:
    share = "" if losses.largest_difference is None else f" by {losses.largest_difference:.2%}"
    return {
        "agree": f"The first losses of {label} and A agree. They differ{share} at most.",
        "differ": f"The first losses of {label} and A differ{share}, in step {losses.step}.",
        "unseeded": f"Whether {label} computes the same as A cannot be told: the losses differ from launch to launch. "
        "Set a seed in both.",
        "unseen": f"Whether {label} computes the same as A was not checked: backward() got no finite loss.",
    }[losses.verdict]
