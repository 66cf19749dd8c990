"""`profiler trigger`."""

import os
import time
from typing import Annotated

import typer

from profiler.cli.shared import ControlFolder, JobName, choose_job, tell
from profiler.common.errors import ProfilerError
from profiler.common.ranks import format_ranks, parse_ranks
from profiler.common.units import ranks_label
from profiler.config.schema import Level
from profiler.config.values import Ranks, convert
from profiler.records.control import JobChannel, OptionChanges, Outcome, Plan, Request, SeenStatus

_POLL_SECONDS = 0.2
_ANSWER_SECONDS = 10.0
_UNDER_WAY = ("armed", "recording", "exported")


def command(
    folder: ControlFolder,
    steps: Annotated[int, typer.Option(min=1, help="How many steps to capture.")] = 1,
    ranks: Annotated[str | None, typer.Option(help="Such as 0-3,8. By default, all that the job profiles.")] = None,
    level: Annotated[str | None, typer.Option(help="level0, level1 or level2. By default, the job's.")] = None,
    start_step: Annotated[int | None, typer.Option(min=0, help="By default, as soon as possible.")] = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait for the traces, and print their paths and findings.")
    ] = False,
    timeout: Annotated[float | None, typer.Option(min=0, help="Stop waiting after this many seconds.")] = None,
    job: JobName = None,
) -> None:
    """Ask a running job for a capture."""
    request = Request(
        steps=steps,
        start_step=start_step,
        ranks=None if ranks is None else format_ranks(convert(ranks, Ranks, "--ranks")),
        options=OptionChanges(level=None if level is None else convert(level, Level, "--level")),
    )
    channel = choose_job(folder, job, must_be_running=True)
    deadline = time.monotonic() + (timeout if timeout is not None else float("inf") if wait else _ANSWER_SECONDS)
    answer = _await_plan(channel, request, deadline)
    if answer is None:
        tell("The job has not answered yet: it first needs a step or two to know its pace. The request stands.")
        raise typer.Exit(1 if wait else 0)
    number, plan = answer
    if plan.refused:
        raise ProfilerError(f"The job refused the request: {plan.refused}.")
    (tell if wait else print)(
        f"{ranks_label(parse_ranks(plan.ranks))} will capture steps "
        f"{format_ranks(range(plan.start_step, plan.end_step))}."
    )
    if wait:
        _show_result(_await_outcomes(channel, number, plan, deadline))


def _await_plan(channel: JobChannel, request: Request, deadline: float) -> tuple[int, Plan] | None:
    checked = set(channel.look()[0])
    request_id = channel.submit(request)
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        for number in set(channel.look()[0]) - checked:
            if plan := channel.read_plan(number):
                checked.add(number)
                if plan.request_id == request_id:
                    return number, plan
        if not any(seen.alive for seen in channel.read_statuses().values()):
            channel.withdraw(request_id)
            raise ProfilerError("No job is listening any more: it stopped or went silent before it answered.")
    return None


def _await_outcomes(channel: JobChannel, number: int, plan: Plan, deadline: float) -> dict[int, Outcome]:
    ranks, last_line = parse_ranks(plan.ranks), ""
    while True:
        statuses = channel.read_statuses()
        outcomes = {rank: _outcome(statuses.get(rank), number) for rank in ranks}
        states = [outcome.state for outcome in outcomes.values()]
        if not set(states) & set(_UNDER_WAY) or time.monotonic() > deadline:
            return outcomes
        step = max((seen.status.step for seen in statuses.values()), default=0)
        line = f"Step {step}: " + ", ".join(f"{states.count(state)} {state}" for state in sorted(set(states)))
        if line != last_line:
            tell(last_line := line)
        time.sleep(max(_POLL_SECONDS, len(ranks) / 256))


def _outcome(seen: SeenStatus | None, number: int) -> Outcome:
    if seen is None:
        return Outcome("missed", error="it has never reported")
    outcome = seen.status.outcomes.get(number, Outcome("armed"))
    if outcome.state in _UNDER_WAY and not seen.alive:
        cause = f", since {seen.status.cause}" if seen.status.cause else ""
        how = "has gone silent" if seen.silent else "stopped"
        return Outcome("missed", error=f"it {how} at step {seen.status.step}{cause}")
    return outcome


def _show_result(outcomes: dict[int, Outcome]) -> None:
    from profiler.analysis.loading.collect import analyse
    from profiler.report import console, terminal

    delivered = {rank: outcome for rank, outcome in outcomes.items() if outcome.state in ("published", "partial")}
    paths = [path for outcome in delivered.values() for path in outcome.paths]
    screen = console.new_console()
    for path in paths:
        console.say(screen, path)
    for rank, outcome in outcomes.items():
        if outcome.state != "published":
            verdict = "has a partial trace" if rank in delivered else "missed the capture"
            console.say(
                screen,
                f"Rank {rank} {verdict}: {outcome.error or f'it was still {outcome.state} at --timeout'}.",
                "yellow",
            )
    if paths:
        try:
            capture = analyse(os.path.dirname(paths[0])).captures[-1]
            terminal.render_answer(capture.verdict, capture.findings, capture.not_checked, screen)
        except ProfilerError as error:
            tell(f"warning: no findings from here. {error}")
    raise typer.Exit(0 if delivered else 1)
