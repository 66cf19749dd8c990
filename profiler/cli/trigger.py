"""`profiler trigger`: ask a running job for a capture, through its control folder.

The command leaves a request there. The job answers with a numbered plan, which names the ranks and the steps. Each
rank then reports in its status what has become of that plan.
"""

import math
import os
import time
from collections import Counter
from typing import Annotated

import typer

from profiler.cli.shared import ControlFolder, JobName, choose_job, print_stderr, warn
from profiler.common.errors import ProfilerError
from profiler.common.ranks import format_ranks, parse_ranks
from profiler.common.units import ranks_label
from profiler.config.schema import Level
from profiler.config.values import Ranks, convert
from profiler.records.control import JobChannel, OptionChanges, Outcome, Plan, Request, SeenStatus

_POLL_SECONDS = 0.2
# Each rank has a status file, so a large job is polled less often.
_MAX_STATUS_READS_PER_SECOND = 256
# Without --wait or --timeout, the job has this long to answer.
_ANSWER_SECONDS = 10.0
_STATES_UNDER_WAY = ("armed", "recording", "exported")
_STATES_WITH_A_TRACE = ("published", "partial")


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
    if timeout is None:
        timeout = math.inf if wait else _ANSWER_SECONDS
    deadline = time.monotonic() + timeout

    answer = _submit_and_await_plan(channel, request, deadline)
    if answer is None:
        print_stderr("The job has not answered yet: it first needs a step or two to know its pace. The request stands.")
        raise typer.Exit(1 if wait else 0)
    plan_number, plan = answer
    if plan.refused:
        raise ProfilerError(f"The job refused the request: {plan.refused}.")

    planned_steps = format_ranks(range(plan.start_step, plan.end_step))
    announcement = f"{ranks_label(parse_ranks(plan.ranks))} will capture steps {planned_steps}."
    if not wait:
        print(announcement)
        return
    print_stderr(announcement)
    outcomes = _await_outcomes(channel, plan_number, plan, deadline)
    _print_outcomes(outcomes)
    has_trace = any(outcome.state in _STATES_WITH_A_TRACE for outcome in outcomes.values())
    raise typer.Exit(0 if has_trace else 1)


def _submit_and_await_plan(channel: JobChannel, request: Request, deadline: float) -> tuple[int, Plan] | None:
    """Return the plan that answers the request, with its number, or None if there is none by the deadline."""
    checked_numbers = _plan_numbers(channel)
    request_id = channel.submit(request)
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        for number in _plan_numbers(channel) - checked_numbers:
            plan = channel.read_plan(number)
            if plan:
                checked_numbers.add(number)
                if plan.request_id == request_id:
                    return number, plan
        if not any(seen.alive for seen in channel.read_statuses().values()):
            channel.withdraw(request_id)
            raise ProfilerError("No job is listening any more: it stopped or went silent before it answered.")
    return None


def _plan_numbers(channel: JobChannel) -> set[int]:
    numbers, _request_ids = channel.look()
    return set(numbers)


def _await_outcomes(channel: JobChannel, plan_number: int, plan: Plan, deadline: float) -> dict[int, Outcome]:
    """Print the progress until every rank is done or the deadline has passed, and return the outcomes by rank."""
    ranks = parse_ranks(plan.ranks)
    last_line = ""
    while True:
        statuses = channel.read_statuses()
        outcomes = {rank: _outcome_on_rank(statuses.get(rank), plan_number) for rank in ranks}
        state_counts = Counter(outcome.state for outcome in outcomes.values())
        is_under_way = any(state in _STATES_UNDER_WAY for state in state_counts)
        if not is_under_way or time.monotonic() > deadline:
            return outcomes
        step = max((seen.status.step for seen in statuses.values()), default=0)
        counts = ", ".join(f"{count} {state}" for state, count in sorted(state_counts.items()))
        line = f"Step {step}: {counts}"
        if line != last_line:
            print_stderr(line)
            last_line = line
        time.sleep(max(_POLL_SECONDS, len(ranks) / _MAX_STATUS_READS_PER_SECOND))


def _outcome_on_rank(seen: SeenStatus | None, plan_number: int) -> Outcome:
    """Return what a rank says of the plan. A rank that is gone before it has finished has missed it."""
    if seen is None:
        return Outcome("missed", error="it has never reported")
    outcome = seen.status.outcomes.get(plan_number, Outcome("armed"))
    if outcome.state in _STATES_UNDER_WAY and not seen.alive:
        how_it_ended = "has gone silent" if seen.silent else "stopped"
        error = f"it {how_it_ended} at step {seen.status.step}"
        if seen.status.cause:
            error += f", since {seen.status.cause}"
        return Outcome("missed", error=error)
    return outcome


def _print_outcomes(outcomes: dict[int, Outcome]) -> None:
    """Print the paths of the traces, the ranks that have no whole trace, and the findings."""
    from profiler.analysis.loading.collect import analyse
    from profiler.report import console, terminal

    paths = []
    for outcome in outcomes.values():
        if outcome.state in _STATES_WITH_A_TRACE:
            paths += outcome.paths
    screen = console.new_console()
    for path in paths:
        console.say(screen, path)
    for rank, outcome in outcomes.items():
        if outcome.state != "published":
            verdict = "has a partial trace" if outcome.state == "partial" else "missed the capture"
            reason = outcome.error or f"it was still {outcome.state} at --timeout"
            console.say(screen, f"Rank {rank} {verdict}: {reason}.", "yellow")
    if paths:
        try:
            capture = analyse(os.path.dirname(paths[0])).captures[-1]
            terminal.render_answer(capture.verdict, capture.findings, capture.not_checked, screen)
        except ProfilerError as error:
            warn(f"no findings from here. {error}")
