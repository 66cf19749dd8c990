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

from profiler.cli.shared import ControlFolder, JobName, analyse_and_warn, choose_job, print_stderr, warn
from profiler.common.errors import ProfilerError
from profiler.common.ranks import format_ranks, parse_ranks
from profiler.common.units import ranks_label
from profiler.config.schema import Level
from profiler.config.values import Ranks, convert
from profiler.records.control import JobChannel, OptionChanges, Outcome, Plan, Request, SeenStatus, require_seconds

_POLL_SECONDS = 0.2
# Each rank has a status file, so a large job is polled less often.
_MAX_STATUS_READS_PER_SECOND = 256
# Without --wait or --timeout, the job has this long to answer.
_ANSWER_SECONDS = 10.0
# A wait for steps says so once the job has made none for this long.
_STILL_SECONDS = 5.0
_USE_SECONDS = "To capture an idle server or a job that makes no step, use --seconds 5"
_STANDS_STILL = f"The job is making no step just now, and the capture waits for its steps. {_USE_SECONDS}."
_STATES_UNDER_WAY = ("armed", "recording", "exported")
_STATES_WITH_A_TRACE = ("published", "partial")


def command(
    folder: ControlFolder,
    steps: Annotated[int | None, typer.Option(min=1, help="How many steps to capture. By default, one.")] = None,
    seconds: Annotated[
        float | None, typer.Option(help="Sample all threads for this long instead: for a server, or without steps.")
    ] = None,
    ranks: Annotated[str | None, typer.Option(help="Such as 0-3,8. By default, all that the job profiles.")] = None,
    level: Annotated[str | None, typer.Option(help="level0, level1 or level2. By default, the job's.")] = None,
    start_step: Annotated[int | None, typer.Option(min=0, help="By default, as soon as possible.")] = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait for the traces, and print their paths and analysis.")
    ] = False,
    timeout: Annotated[float | None, typer.Option(min=0, help="Stop waiting after this many seconds.")] = None,
    job: JobName = None,
) -> None:
    """Ask a running job for a capture."""
    request = Request(
        steps=steps or 1,
        start_step=start_step,
        ranks=None if ranks is None else format_ranks(convert(ranks, Ranks, "--ranks")),
        options=OptionChanges(level=None if level is None else convert(level, Level, "--level")),
    )
    if seconds is not None:
        request.seconds = require_seconds(seconds, "--seconds")
        _refuse_beside_seconds({"--steps": steps, "--start-step": start_step, "--level": level})
    channel = choose_job(folder, job, must_be_running=True)
    if seconds and not all(seen.status.captures_seconds for seen in channel.read_statuses().values()):
        raise ProfilerError(
            "The job runs an earlier step-profiler, which does not know --seconds. Use --steps, or `profiler attach`."
        )
    if timeout is None:
        timeout = math.inf if wait else _ANSWER_SECONDS
    deadline = time.monotonic() + timeout

    answer = _submit_and_await_plan(channel, request, deadline)
    if answer is None:
        why = "" if seconds else f": it first needs a step or two to know its pace. {_USE_SECONDS}"
        print_stderr(f"The job has not answered yet{why}. The request stands.")
        raise typer.Exit(1 if wait else 0)
    plan_number, plan = answer
    if plan.refused:
        raise ProfilerError(f"The job refused the request: {plan.refused}.")

    extent = f"{seconds:g} s" if seconds else f"steps {format_ranks(range(plan.start_step, plan.end_step))}"
    announcement = f"{ranks_label(parse_ranks(plan.ranks))} will capture {extent}."
    if not wait:
        print(announcement)
        if not seconds and all(seen.status.steps_per_second == 0 for seen in channel.read_statuses().values()):
            print_stderr(_STANDS_STILL)
        return
    print_stderr(announcement)
    outcomes = _await_outcomes(channel, plan_number, plan, deadline)
    _print_outcomes(outcomes)
    if not seconds and any(outcome.state in ("armed", "recording") for outcome in outcomes.values()):
        print_stderr(f"{_USE_SECONDS}.")
    has_trace = any(outcome.state in _STATES_WITH_A_TRACE for outcome in outcomes.values())
    raise typer.Exit(0 if has_trace else 1)


def _refuse_beside_seconds(values_by_option: dict[str, object]) -> None:
    for option, value in values_by_option.items():
        if value is not None:
            raise ProfilerError(f"{option} is for a capture of steps, and --seconds for one of time. Keep one of them.")


class _StandstillWatch:
    """Says once that the job makes no step, while a request waits for steps."""

    def __init__(self, request: Request) -> None:
        self._is_watching = not request.seconds
        self._step: int | None = None
        self._changed_at = time.monotonic()

    def observe(self, statuses: dict[int, SeenStatus]) -> None:
        step = _furthest_step(statuses)
        if step != self._step:
            self._step = step
            self._changed_at = time.monotonic()
        elif self._is_watching and time.monotonic() - self._changed_at > _STILL_SECONDS:
            self._is_watching = False
            print_stderr(_STANDS_STILL)


def _furthest_step(statuses: dict[int, SeenStatus]) -> int:
    return max((seen.status.step for seen in statuses.values()), default=0)


def _submit_and_await_plan(channel: JobChannel, request: Request, deadline: float) -> tuple[int, Plan] | None:
    """Return the plan that answers the request, with its number, or None if there is none by the deadline."""
    checked_numbers = _plan_numbers(channel)
    request_id = channel.submit(request)
    standstill = _StandstillWatch(request)
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        for number in _plan_numbers(channel) - checked_numbers:
            plan = channel.read_plan(number)
            if plan:
                checked_numbers.add(number)
                if plan.request_id == request_id:
                    return number, plan
        statuses = channel.read_statuses()
        standstill.observe(statuses)
        if not any(seen.alive for seen in statuses.values()):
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
    standstill = _StandstillWatch(plan.request)
    while True:
        statuses = channel.read_statuses()
        outcomes = {rank: _outcome_on_rank(statuses.get(rank), plan_number) for rank in ranks}
        state_counts = Counter(outcome.state for outcome in outcomes.values())
        is_under_way = any(state in _STATES_UNDER_WAY for state in state_counts)
        if not is_under_way or time.monotonic() > deadline:
            return outcomes
        if "exported" not in state_counts:
            standstill.observe(statuses)
        counts = ", ".join(f"{count} {state}" for state, count in sorted(state_counts.items()))
        line = counts if plan.request.seconds else f"Step {_furthest_step(statuses)}: {counts}"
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
    """Print the paths of the traces, the ranks that have no whole trace, and what `analyse` says of them."""
    from profiler.report import console, terminal

    paths = []
    for outcome in outcomes.values():
        if outcome.state in _STATES_WITH_A_TRACE:
            paths += outcome.paths
    screen = console.new_console()
    for path in paths:
        console.say(screen, path)
    for rank, outcome in outcomes.items():
        if outcome.state == "exported" and not outcome.error:
            console.say(screen, f"Rank {rank} has captured, but had not published its trace at --timeout.", "yellow")
        elif outcome.state != "published":
            verdict = "has a partial trace" if outcome.state == "partial" else "missed the capture"
            reason = outcome.error or f"it was still {outcome.state} at --timeout"
            console.say(screen, f"Rank {rank} {verdict}: {reason}.", "yellow")
    if paths:
        try:
            terminal.render(analyse_and_warn(os.path.dirname(paths[0])), screen)
        except ProfilerError as error:
            warn(f"no findings from here. {error}")
