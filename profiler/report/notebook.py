"""One capture as plain HTML, for a notebook's cell. It has no script, which notebooks strip."""

from collections.abc import Iterable, Sequence
from html import escape

from profiler.analysis.rank_summary import RankSummary
from profiler.analysis.summary import CaptureSummary, Finding, with_causes
from profiler.figures import duration
from profiler.report.wording.terms import CAUSES

_MOST_ROWS = 15


def render(capture: CaptureSummary) -> str:
    rank = capture.ranks[0]
    path = ", ".join(f"{CAUSES[cause]} {share:.0%}" for cause, share in capture.shares_by_cause if share >= 0.005)
    findings = "".join(_item(*pair) for pair in with_causes(capture.findings))
    warnings = "".join(f"<p>Warning: {escape(text)}</p>" for text in capture.warnings)
    lines = [*(f"Not checked: {text}" for text in capture.not_checked), f"Critical path: {path}", *capture.notes]
    kernels = [
        [kernel.name, kernel.operator or "", f"{kernel.count:,}", duration(kernel.total_us)]
        for kernel in rank.kernels[:_MOST_ROWS]
    ]
    return (
        f"<div>{warnings}<p><b>{escape(capture.verdict)}</b></p><ol>{findings}</ol>"
        f"<p>{'<br>'.join(map(escape, lines))}</p>"
        f"{_operators(rank)}{_table(['Kernel', 'Launched by', 'Calls', 'Time'], kernels, text_columns=2)}</div>"
    )


def _item(finding: Finding, cause: Finding | None) -> str:
    message = f"{finding.message} {cause.message}" if cause else finding.message
    lines = [f"Fix: {finding.advice} {finding.saving}", *finding.evidence]
    return f"<li><b>{escape(message)}</b><br>{'<br>'.join(map(escape, lines))}</li>"


def _operators(rank: RankSummary) -> str:
    operators = sorted(
        (operator for operator in rank.operators if not operator.is_range),
        key=lambda operator: (-operator.self_device_us, -operator.self_host_us),
    )
    rows = [
        [one.name, one.source or "", f"{one.count:,}", duration(one.self_host_us), duration(one.total_host_us)]
        + [duration(one.self_device_us)] * bool(rank.device)
        for one in operators[:_MOST_ROWS]
    ]
    headers = ["Operator", "Source", "Calls", "Self host", "Total host", *["Device"] * bool(rank.device)]
    return _table(headers, rows, text_columns=2)


def _table(headers: list[str], rows: Sequence[list[str]], text_columns: int) -> str:
    def line(tag: str, cells: Iterable[str]) -> str:
        sides = ["left"] * text_columns + ["right"] * len(headers)
        pairs = zip(cells, sides, strict=False)
        return "".join(f'<{tag} style="text-align: {side}">{escape(cell[:120])}</{tag}>' for cell, side in pairs)

    body = "".join(f"<tr>{line('td', row)}</tr>" for row in rows)
    return f"<table><thead><tr>{line('th', headers)}</tr></thead><tbody>{body}</tbody></table>" if rows else ""
