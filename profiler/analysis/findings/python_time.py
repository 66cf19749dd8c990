"""Time in Python itself: the user's code, garbage collection, waits for the GIL, and more threads than cores."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.causes import COMPUTE, IDLE, SMALL_OPS
from profiler.analysis.findings.costs import Cost
from profiler.analysis.findings.fixes import SAVES_MOST, SAVES_NEARLY_ALL, Kept, define_fix, fix_for
from profiler.analysis.findings.gains import Candidate, Change, shrink
from profiler.analysis.findings.problem import Description, Problem
from profiler.analysis.findings.wording import Wording
from profiler.analysis.model.graph import Floats
from profiler.analysis.model.step_model import RankFacts, StepModel
from profiler.common.units import counted
from profiler.records.capture_notes import Crowding

_MAX_THREADS_PER_CORE = 1.25
"""Of the threads that are ready to run. Short-lived helpers put a healthy process a little above 1."""
_MIN_STEADY_SHARE = 0.25
"""A place is in every step if each has this share of its mean time."""
_CAUSES_ON_CPU = (*SMALL_OPS, "python", "host_compute", "gc_pause")
"""What needs a core even in a job on a GPU."""

SPEED_UP_PYTHON = define_fix(
    "speed_up_python",
    "Make that line faster, as tensor or NumPy operations do for a loop over numbers. If its result is the same each "
    "time, compute it once and keep it.",
    SAVES_MOST,
    treats={"cause": ["python"]},
)
PREPARE_ONCE = define_fix(
    "prepare_once",
    "If that line gives the same data in every epoch, as tokenising does, prepare it before the loop and index into "
    "it. Otherwise make the line itself faster.",
    SAVES_NEARLY_ALL,
    treats={"python_role": ["prepares"]},
)
RUN_LESS_OFTEN = define_fix(
    "run_less_often",
    "If training does not need its result, run it under `if step % 100 == 0:`. If it makes the next batch, move it "
    "into a Dataset with DataLoader workers.",
    SAVES_NEARLY_ALL,
    treats={"python_role": ["beside"]},
)
FREEZE_GC = define_fix(
    "freeze_gc",
    "Call gc.freeze() once, after set-up, and remove any gc.collect() from the loop.",
    SAVES_MOST,
    treats={"cause": ["gc_pause"]},
)
MOVE_THREAD_TO_PROCESS = define_fix(
    "move_thread_to_process",
    "Run that thread's work in another process, as multiprocessing.Process does.",
    SAVES_MOST,
    treats={"cause": ["contention"]},
)
FEWER_THREADS = define_fix(
    "fewer_threads",
    "torch.set_num_threads({threads}), and shrink other thread pools.",
    # Threads that outnumber the cores also spin and switch, so more can be saved than the time spent without a core.
    Kept(0.7, 0.0, -2.0),
)


@dataclass(kw_only=True)
class Python(Cost):
    causes = ("python",)
    min_share = thresholds.MIN_COMMON_SHARE
    is_split_by_function = True

    @classmethod
    def applies_to(cls, model: StepModel) -> bool:
        """A summary from before 0.8 counts an idle server's wait for requests as Python, and nothing there is slow."""
        is_idle = all(rank.trace and rank.trace.waits_for_requests for rank in model.ranks)
        return (not is_idle or bool(model.mean(IDLE).any())) and not _may_be_want_of_a_core(model)

    def plan_fix(self, model: StepModel, part: Floats) -> Change | None:
        if self.place:
            self.fix = fix_for("python_role", self.place.role, default=SPEED_UP_PYTHON)
        return super().plan_fix(model, part)

    def clause(self, wording: Wording) -> str:
        if self.is_whole_cause or self.place:
            return "Python runs outside any operator"
        return "Python also runs outside any operator at many other places"

    def evidence_of_cause(self, wording: Wording) -> list[str]:
        lines = []
        if self.is_whole_cause and self.symptom.kind and not self.place:
            lines.append(f"Its longest stretch is {self.symptom.kind} {self.culprit}.")
        is_from_another_tool = self.worst.trace and not self.worst.trace.run
        if is_from_another_tool and not self.worst.places.get("python"):
            lines.append("To see its line, capture with this profiler, or with with_stack=True.")
        return lines


@dataclass(kw_only=True)
class GarbageCollection(Cost):
    causes = ("gc_pause",)
    what_happens = "Python's garbage collector pauses the job"
    event_noun = "collection"


@dataclass(kw_only=True)
class GilWait(Cost):
    causes = ("contention",)
    min_share = thresholds.MIN_COMMON_SHARE

    def clause(self, wording: Wording) -> str:
        thread = self.symptom.culprit
        holder = f"the thread {thread}" if thread else "another thread"
        return f"the job waits for the GIL, which {holder} holds"


@dataclass(kw_only=True)
class CrowdedCores(Problem):
    crowding: Crowding

    def describe(self, wording: Wording) -> Description:
        crowding = self.crowding
        waits = f"the thread that steps waits for a core {self.share:.0%} of the time"
        message = wording.on_ranks(self.ranks, f"there are more threads than cores, so {waits}.")
        evidence = (
            f"It may use {counted(crowding.cores, 'core')}, on a host with {counted(crowding.ranks_on_host, 'rank')}. "
            f"Torch has {counted(crowding.operator_threads, 'thread')} for an operator, and on average "
            f"{crowding.runnable_threads:g} threads wanted a core."
        )
        return Description(message, [evidence])

    def advice(self, wording: Wording) -> str:
        return self.fix.advice.format(threads=max(self.crowding.cores // self.crowding.ranks_on_host, 1))


def find_crowded_cores(model: StepModel) -> Iterator[Candidate]:
    """Find ranks that run more threads than they have cores. Other processes on the cores only get a warning."""
    starved_shares = np.array([rank.starved_share if _has_too_many_threads(rank) else 0.0 for rank in model.ranks])
    worst = model.ranks[int(starved_shares.argmax())]
    share = float(starved_shares.max())
    if share < thresholds.MIN_COMMON_SHARE:
        return
    assert worst.trace and worst.trace.crowding
    problem = CrowdedCores(
        id="contention",
        ranks=model.affected(starved_shares),
        share=share,
        fix=FEWER_THREADS,
        time_us=share * model.step_us,
        crowding=worst.trace.crowding,
    )
    causes = _CAUSES_ON_CPU if model.on_device else (*_CAUSES_ON_CPU, *COMPUTE, "copies")
    yield Candidate(problem, shrink(model, causes, FEWER_THREADS.kept, starved_shares))


def _may_be_want_of_a_core(model: StepModel) -> bool:
    """Return whether the gaps between operators may only be the moments in which the job had no core.

    Those fall anywhere, while the job's own Python is at the same place in every step.
    """
    if model.starved_share < thresholds.MIN_STARVED_SHARE:
        return False
    if model.share(model.mean("python").max()) > model.starved_share:
        return False
    places = [place for rank in model.ranks for place in rank.places_of("python")]
    return not any(place.least_us >= _MIN_STEADY_SHARE * place.time_us > 0 for place in places)


def _has_too_many_threads(rank: RankFacts) -> bool:
    crowding = rank.trace.crowding if rank.trace else None
    if crowding is None or crowding.ranks_on_host < 1:
        return False
    # Ranks that are pinned have their cores to themselves, but then a pool of that size keeps no thread waiting.
    pools_overlap = crowding.operator_threads > max(crowding.cores / crowding.ranks_on_host, 1)
    own_cores = 1 if pools_overlap else crowding.cores
    return crowding.runnable_threads > _MAX_THREADS_PER_CORE * own_cores
