"""The brief answer for a job of several processes: its state, and then an answer for each of its main roles."""

import msgspec
from rich.console import Console

from profiler.analysis.loading.jobs import answers_by_role
from profiler.analysis.summary import Summary
from profiler.report import brief
from profiler.report.console import say


def as_json(summary: Summary) -> brief.JsonObject:
    """Return the brief JSON with a run and a capture for each role. The first of each is the most important."""
    answers = answers_by_role(summary)
    answers[0].warnings = summary.warnings
    job = msgspec.to_builtins(summary.job)
    del job["runs"]
    return brief.joined([brief.as_json(answer) for answer in answers], job)


def render(summary: Summary, console: Console) -> None:
    """Print the job's verdict, and the answer for each role under its name."""
    for warning in summary.warnings:
        say(console, f"warning: {warning}", "yellow")
    if summary.job:
        say(console, summary.job.verdict, "bold")
    for answer in answers_by_role(summary):
        run = answer.runs[0]
        title = f"{run.role}, run {run.name}"
        if answer.captures and answer.captures[0].ranks[0].run != run.name:
            title += ", with the capture of another process in that role"
        console.print()
        say(console, f"{title}:", "bold magenta")
        brief.render(answer, console)
