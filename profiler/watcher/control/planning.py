"""Turn a request into a plan."""

from pathlib import PurePosixPath

from profiler.ranks import format_ranks, parse_ranks, select_ranks
from profiler.schedule import Schedule
from profiler.store.control import FORMAT_VERSION, Plan, Request
from profiler.store.journal_notes import JobDescription


def make_plan(
    request_id: str, request: Request, job: JobDescription, schedule: Schedule, earliest: int, step: int
) -> Plan:
    """`earliest` is the first step that every rank can be sure to reach after reading the plan."""
    try:
        _check(request, job.dynamic_param.max_steps)
        ranks = _ranks(request, job)
        start = _start(request, schedule, earliest, step)
    except ValueError as refusal:
        return Plan(request_id=request_id, refused=str(refusal))
    return Plan(request_id=request_id, request=request, start_step=start, end_step=start + request.steps, ranks=ranks)


def _check(request: Request, max_steps: int) -> None:
    if request.format_version > FORMAT_VERSION:
        raise ValueError("it comes from a newer step-profiler than the job's")
    if not 1 <= request.steps <= max_steps or not 0 <= (request.options.warmup_steps or 0) <= max_steps:
        raise ValueError(
            f"it asks for {request.steps} steps, and the job allows 1 to {max_steps}, warm-up likewise "
            "(dynamic_param.max_steps)"
        )
    folder = PurePosixPath(request.subfolder)
    if folder.is_absolute() or ".." in folder.parts:
        raise ValueError("its folder is not below save_path")


def _ranks(request: Request, job: JobDescription) -> str:
    listening = select_ranks(job.ranks, job.world_size)
    asked = parse_ranks(request.ranks or "all")
    if asked == (-1,):
        asked = tuple(listening)
    if absent := set(asked) - set(listening):
        raise ValueError(
            f"rank {format_ranks(absent)} is not among the ranks that this job profiles ({format_ranks(listening)})"
        )
    if not asked:
        raise ValueError("the job's config selects no rank")
    return format_ranks(asked)


def _start(request: Request, schedule: Schedule, earliest: int, step: int) -> int:
    if request.start_step is not None and request.start_step <= step:
        raise ValueError(
            f"the job is at step {step}, past start step {request.start_step}. Ask for a later step, or for none"
        )
    start = schedule.free_start(earliest if request.start_step is None else request.start_step, request.steps)
    if start is None or request.start_step not in (None, start):
        raise ValueError("its steps overlap another capture. Ask for other steps")
    return start
