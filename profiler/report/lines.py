"""Print the job's costliest lines, with what each spends its time on."""

from rich.console import Console

from profiler.analysis.lines import FEW_SAMPLES, FunctionShare, Line, Lines, margin_of_error
from profiler.analysis.summary import CaptureSummary, MonitoredRun
from profiler.common.units import counted
from profiler.common.waits import WAIT_NAMES
from profiler.report.console import say

_MAX_LINES = 5
_MAX_PARTS = 4
_MIN_SHARE = 0.02
"""A line, or a kind of time in one, with less of all the time is not printed."""
_MIN_SHARE_FOR_PARTS = 0.2
"""A line with less gets no list of its library's parts."""


def render_lines(answer: Lines | CaptureSummary | MonitoredRun, console: Console, max_lines: int = _MAX_LINES) -> None:
    """Print the costliest lines of an answer, if it has any."""
    if not answer.lines:
        return
    lines = [line for line in answer.lines[:max_lines] if line.share >= _MIN_SHARE] or answer.lines[:1]
    say(console, _heading(answer), "bold")
    width = max(len(line.where) for line in lines)
    for line in lines:
        say(console, f"{line.share:5.0%}  {line.where:{width}}  {_split(line)}")
        if line.held_up_by and line.waiting >= _MIN_SHARE:
            where = f", which is at {line.held_up_by.where}" if line.held_up_by.where else ""
            say(console, f"         It is held up by {line.held_up_by.name}{where}.")
        if line.share >= _MIN_SHARE_FOR_PARTS:
            for part in line.parts[:_MAX_PARTS]:
                say(console, f"      {part.share:5.0%}  {part.name}")
    if len(answer.functions) > 1:
        say(console, f"By function: {_functions_called_by(None, answer.functions)}.")


def _heading(answer: Lines | CaptureSummary | MonitoredRun) -> str:
    subject = "The costliest lines"
    if isinstance(answer, MonitoredRun):
        subject += " of the whole run"
    if not answer.samples:
        return f"{subject}:"
    heading = f"{subject}, from {counted(answer.samples, 'sample')}"
    if answer.samples >= FEW_SAMPLES:
        return f"{heading}:"
    margin = min(margin_of_error(share=0.5, samples=answer.samples), 1)
    return f"{heading}. Those are few, so a share may be off by {margin * 100:.0f} points:"


def _split(line: Line) -> str:
    """Return the kinds of a line's time, largest first."""
    waiting = f"waiting for {WAIT_NAMES[line.waits_for]}" if line.waits_for else "waiting"
    shares = {"Python": line.python, "operators": line.operators, waiting: line.waiting, "OS kernel": line.kernel}
    largest, *others = sorted(shares, key=shares.__getitem__, reverse=True)
    kinds = [largest, *(kind for kind in others if shares[kind] >= _MIN_SHARE)]
    return ", ".join(f"{kind} {shares[kind]:.0%}" for kind in kinds)


def _functions_called_by(caller: str | None, functions: list[FunctionShare]) -> str:
    texts = []
    for index, function in enumerate(functions):
        if function.called_by == caller:
            text = f"{function.name} {function.share:.0%}"
            if called := _functions_called_by(function.name, functions[index + 1 :]):
                text += f" (of which {called})"
            texts.append(text)
    return ", ".join(texts)
