"""The first lines of the answer for a capture, and what they leave out."""

from profiler.analysis import thresholds
from profiler.analysis.model.step_model import loader_kind
from profiler.analysis.problems import Answer, Imbalance, Straggler
from profiler.analysis.rank_summary import Generation, RankSummary
from profiler.analysis.summary import CaptureSummary
from profiler.common.units import counted, duration, ranks_label
from profiler.report.wording import computation, memory
from profiler.report.wording.terms import CAUSES, Job, agreeing, roughly

NO_TRACE = "No trace could be read."
_LISTED_KINDS, _LISTED_SHARE = 5, 0.1
# From here a difference between the recorded and the unrecorded step is worth a remark.
_NOTICEABLE = 0.05
StepKind = tuple[str, int, float, dict[str, float]]
"""A server's `prefill`, `decode` or `mixed`, with how many steps, their mean length, and the share of each cause."""


def verdict(
    capture: CaptureSummary, answer: Answer, rank: RankSummary, job: Job, may_be_waiting: bool, least_gain_us: float
) -> str:
    if not capture.critical_path:
        return f"The {job.unit} has no length, so nothing can be told."
    step = capture.reported_step_us
    text = f"{'A step' if job.unit == 'step' else f'The {job.unit}'} takes {duration(step)}"
    text += f" ({duration(capture.step_us)} while recording)." if capture.step_us - step > _NOTICEABLE * step else "."
    fixes = [problem for problem in answer.problems if problem.gain.high_us and not problem.explains]
    if fixes:
        these = agreeing(len(fixes), "this fix", "these fixes")
        text += f" With {these} it would take about {roughly(answer.best_step_us)}"
        text += ", if the DataLoader's workers keep up." if _may_outrun_workers(capture) else "."
    if fixes and isinstance(first := fixes[0], Straggler):
        why = f", because of {CAUSES[first.cause]}" if first.cause not in (None, "unknown") else ""
        return f"{text} The other ranks wait for {ranks_label(first.ranks).lower()}{why}."
    if fixes and isinstance(fixes[0], Imbalance):
        return f"{text} The ranks wait for each other in turn."
    cause, share = capture.shares_by_cause[0]
    if cause == "unknown":
        return f"{text} What {share:.0%} of it goes to cannot be told."
    if cause == "python" and all(rank.waits_for_requests for rank in capture.ranks):
        return f"{text} {share:.0%} of that is waiting for a request or other input. Capture a server under load."
    if cause == "communication" and may_be_waiting:
        return f"{text} {share:.0%} of it is communication, and whether that is transfer or waiting cannot be told."
    if fixes:
        return text
    largest = f"{'Most of it' if share > 0.5 else 'Its largest part'} is {CAUSES[cause]} ({share:.0%})."
    if answer.problems:
        return f"{text} {largest} What the fixes below would take off a step is not known."
    inside = [computation.nearness(rank, job), computation.largest_kernels(rank)] * (cause == "compute")
    return " ".join(
        filter(
            None, [text, largest, f"No fix was found for it that would save {roughly(least_gain_us)} or more.", *inside]
        )
    )


def _may_outrun_workers(capture: CaptureSummary) -> bool:
    """How fast workers can load is only seen while the job waits for them."""
    has_workers = any(
        loader_kind(rank) not in ("no_workers", "no_data_loader")
        for rank in capture.ranks
        if "data_loading" in rank.symptoms
    )
    is_much_faster = (capture.best_step_us or 0) < (1 - thresholds.MIN_COMMON_SHARE) * capture.reported_step_us
    return has_workers and is_much_faster and all(finding.fix != "loader_workers" for finding in capture.findings)


def who_holds_back(capture: CaptureSummary, is_matched: bool, may_be_chance: bool) -> str:
    if blame := [finding.message for finding in capture.findings if finding.id in ("straggler", "imbalance")]:
        return " ".join(blame)
    absent = capture.missing_ranks + [bad.rank for bad in capture.unreadable if bad.rank is not None]
    count = len(capture.ranks)
    if not capture.critical_path:
        why = capture.verdict
    elif absent:
        why = f"There is no readable trace of {ranks_label(sorted(absent)).lower()}."
    elif count < (capture.ranks[0].world_size or 1) or (count == 1 and capture.ranks[0].collectives):
        why = "The job has other ranks, whose traces are not here."
    elif count == 1:
        return "This job has one rank."
    elif not is_matched:
        why = "Too few collectives could be matched across ranks."
    elif may_be_chance:
        why = "One was late, but for so short a time that it may be chance."
    else:
        return "No rank holds the others back."
    return f"Whether a rank holds the others back cannot be told. {why}"


def not_checked(capture: CaptureSummary, rank: RankSummary, job: Job) -> list[str]:
    """Each completes "Not checked: ..."."""
    ranks, lines = capture.ranks, []
    if dict(capture.shares_by_cause).get("compute", 0) > 0.5:
        lines += computation.not_checked(rank, job)
    if _may_outrun_workers(capture):
        lines.append("whether the DataLoader's workers can feed a shorter step. Profile again after the fix.")
    lines += memory.not_checked(ranks)
    if ranks[0].is_part_of_a_step:
        lines.append("the rest of the step, which was not recorded.")
    if job.unit == "step" and ranks[0].measured_steps == 1:
        lines.append("whether other steps are like this one. Capture five or more.")
    if (
        capture.unrecorded_step_us is None
        and dict(capture.shares_by_cause).get("small_ops", 0) >= thresholds.MIN_COMMON_SHARE
    ):
        lines.append(
            "how much recording slowed the CPU. Times and gains are for the recorded job, and may be too high."
        )
    return lines


def describe_kinds(kinds: list[StepKind]) -> list[str]:
    return [
        f"{kind.capitalize()}: {counted(count, 'step')} of {duration(length)} ({_listed(shares)})."
        for kind, count, length, shares in kinds
    ]


def describe_generation(generation: Generation) -> str:
    first, further = generation.time_to_first_token_us, generation.time_per_token_us
    parts = [
        "The capture holds no whole prefill."
        if first is None
        else f"Prefill: the first token takes {duration(first)} ({_listed(generation.prefill_causes)}).",
        "The capture holds no decoding."
        if further is None
        else f"Decode: each further token takes {duration(further)} ({_listed(generation.decode_causes)}).",
    ]
    tokens = counted(generation.tokens, "token")
    rate = f"While recording, that is {generation.tokens_per_second:,.1f} tokens a second, over {tokens}."
    return " ".join([*parts, rate])


def with_kinds_of_step(text: str, kinds: list[StepKind], generation: Generation | None) -> str:
    """A server's prefill and decode steps differ too much for one mean, so each kind is told by itself."""
    if generation:
        return f"{text} {describe_generation(generation)}"
    return " ".join([text, "That is a mean over unlike steps.", *describe_kinds(kinds)]) if len(kinds) > 1 else text


def _listed(shares: dict[str, float]) -> str:
    largest = sorted(shares.items(), key=lambda pair: -pair[1])
    return ", ".join(f"{CAUSES.get(cause, cause)} {share:.0%}" for cause, share in largest if share >= _LISTED_SHARE)


def notes(capture: CaptureSummary, rank: RankSummary, job: Job) -> list[str]:
    """`rank` is the one with most of the critical path."""
    lines = computation.notes(rank, capture.mfu, capture.reported_step_us, {one.id for one in capture.findings}, job)
    if (nearness := computation.nearness(rank, job)) not in capture.verdict:
        lines.insert(0, nearness)
    if rank.device and (idle := rank.device.idle_us / (rank.device.span_us or 1)) >= _LISTED_SHARE:
        whose = f"Rank {rank.number}'s" if job.has_ranks else "The"
        recording = " while recording" * bool(capture.unrecorded_step_us)
        lines.insert(0, f"{whose} {job.device} is idle {idle:.0%} of the time{recording}, with no work to run.")
    blocked = rank.symptoms.get("host_sync")
    if blocked and all(finding.id != "host_sync" for finding in capture.findings):
        share = blocked.time_us / rank.measured_steps / max(capture.step_us, 1e-9)
        if share >= _LISTED_SHARE:
            is_busy = rank.device is not None and rank.device.idle_us < 0.2 * rank.device.span_us
            lines.append(
                f"The CPU is blocked for {min(share, 1):.0%} of the {job.unit}, mostly in {blocked.culprit[:160]}."
                + f" That costs little, since the {job.device} has work meanwhile." * is_busy
            )
    if rank.steps_from:
        how = "end where the optimizer steps" if rank.steps_from == "optimizer" else "are the work that repeats"
        lines.append(f"The trace has no usable step marks, so its steps {how}.")
    return lines
