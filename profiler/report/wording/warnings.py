"""What limits an answer. People read these before it."""

from profiler.analysis import thresholds
from profiler.analysis.problems import Straggler
from profiler.analysis.rank_summary import RankSummary
from profiler.analysis.summary import Unreadable
from profiler.common.units import counted, duration, ranks_label

NOTHING_MATCHED = (
    "No collective could be matched across ranks, so who waits for whom cannot be told. Capture the same steps on all "
    "ranks."
)
GROUPS_GUESSED = (
    "The job has several process groups, and the traces do not say which a collective belongs to. Calls were paired by "
    "their order, sizes and times. A capture by this profiler records the groups."
)
PACE_DOES_NOT_FIT = (
    "The steps around the capture took too different a time to have done the same work, so what recording added is not "
    "known. Capture later steps, once they have settled."
)
TOO_FEW_STEPS = "The ranks have not reported enough steps in common, so who waits for whom cannot be told."
NO_COLLECTIVE = (
    "No collective was seen, so who waits for whom cannot be told. If the job has some, torch's flight recorder is "
    "off: set TORCH_FR_BUFFER_SIZE=2000, or on torch 2.6 TORCH_NCCL_TRACE_BUFFER_SIZE=2000."
)
_OLDER_SUMMARY = "Its summary is from an earlier release and its trace is gone, so much of its time is unknown."


def of_traces(ranks: list[RankSummary], missing: list[int], unreadable: list[Unreadable]) -> list[str]:
    """Ranks with the same warning share one line."""
    warnings = [f"{ranks_label(missing)}: no trace. A missing rank may be the slow one."] if missing else []
    warnings += [
        f"{'A trace' if bad.rank is None else f'Rank {bad.rank}'} is unreadable. {bad.error}" for bad in unreadable
    ]
    by_text: dict[str, list[int]] = {}
    for rank in ranks:
        partial = [f"The capture is partial, since {rank.partial}."] * bool(rank.partial)
        for text in (*rank.warnings, *partial, *[_OLDER_SUMMARY] * (rank.skeleton is None)):
            by_text.setdefault(text, []).append(rank.number)
    is_alone = len(ranks) == 1 and not ranks[0].number and (ranks[0].world_size or 1) == 1
    return warnings + [text if is_alone else f"{ranks_label(own)}: {text}" for text, own in by_text.items()]


def contradicted(count: int) -> str:
    return (
        f"{counted(count, 'collective')} could not be matched across ranks, since sizes or times disagree. Who waited "
        "for whom there cannot be told."
    )


def starved(share: float) -> str:
    return (
        f"The job was ready to run but had no core for {share:.0%} of the capture. That time is counted as whatever it "
        "was doing, so the shares and the gains are rough."
    )


def may_be_chance(straggler: Straggler) -> str:
    remedy = f"Capture {duration(thresholds.CORE_SPEED_LASTS_US)} or more." if straggler.worst.trace else ""
    return (
        f"{ranks_label(straggler.ranks)} took {straggler.share:.0%} of the step longer for the same work. A core's "
        f"speed varies as much, so whether that lasts cannot be told. {remedy}"
    ).strip()


def damaged_arrivals(error: Exception) -> str:
    return f"A monitor record's arrivals are damaged ({error}), so who waits for whom cannot be told."


def not_compared(ranks: list[int]) -> str:
    return f"{ranks_label(ranks)}: other steps than the rest, so not compared."


def no_record(ranks: list[int]) -> str:
    return f"{ranks_label(ranks)}: no monitor record. A missing rank may be the slow one."
