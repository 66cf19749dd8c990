"""What costs the job time outside its steps: starting, and failing."""

import math

from profiler.analysis import thresholds
from profiler.analysis.problems import LostWork, Problem, SlowStart
from profiler.analysis.rank_summary import Place
from profiler.analysis.summary import WallClock

_FIX_FOR_DETAIL = {
    "skipping_batches": "resume_loader_state",
    "loading": "load_faster",
    "process_group": "start_together",
}


def find_job_costs(clock: WallClock) -> list[Problem]:
    return list(filter(None, (_slow_start(clock), _lost_work(clock)))) if clock.total_seconds else []


def _slow_start(clock: WallClock) -> SlowStart | None:
    """Every job imports torch, and no fix would spare it that."""
    parts = [part for part in clock.parts if part.activity in ("startup", "compile")]
    own = [part for part in parts if part.detail != "imports" and part.where]
    avoidable = sum(part.seconds for part in own)
    if avoidable < max(thresholds.MIN_STARTUP_SECONDS, thresholds.MIN_COMMON_SHARE * clock.total_seconds):
        return None
    seconds, largest = sum(part.seconds for part in parts), own[0]
    return SlowStart(
        id="startup",
        ranks=[],
        share=min(seconds / clock.total_seconds, 1),
        place=Place.of_line(largest.where),
        fix="cache_compilation"
        if largest.activity == "compile"
        else _FIX_FOR_DETAIL.get(largest.detail or "", "prepare_before_the_job"),
        seconds=seconds,
        parts=[largest, *(part for part in parts if part is not largest)],
        attempts=len(clock.attempts),
    )


def _lost_work(clock: WallClock) -> LostWork | None:
    """The interval is Young's: the square root of twice a checkpoint's cost times the time between failures."""
    failures = sum(attempt.state in ("failed", "killed") or attempt.steps_lost > 0 for attempt in clock.attempts)
    lost, down = clock.seconds_in("lost"), clock.seconds_in("down")
    if not (failures and lost) or (len(clock.attempts) == 1 and not clock.checkpoints):
        return None
    between = (clock.total_seconds - down) / failures
    cost = clock.seconds_in("checkpoint") / clock.checkpoints if clock.checkpoints else None
    return LostWork(
        id="lost_work",
        ranks=[],
        share=min((lost + down) / clock.total_seconds, 1),
        fix="checkpoint_interval",
        failures=failures,
        steps=sum(attempt.steps_lost for attempt in clock.attempts),
        lost_seconds=lost,
        down_seconds=down,
        seconds_between_failures=between,
        checkpoint_seconds=cost,
        present_interval=clock.seconds_in("training", "lost") / clock.checkpoints if clock.checkpoints else None,
        best_interval=math.sqrt(2 * cost * between) if cost else None,
    )
