"""Combine ranks' summaries into the answer for a capture. It never needs the traces."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.causes import COLUMNS, on_path
from profiler.analysis.findings.engine import Answer, find_answer
from profiler.analysis.findings.problem import Evidence
from profiler.analysis.findings.sampled import describe_samples, is_samples_only
from profiler.analysis.findings.wording import Wording
from profiler.analysis.memory_notes import memory_notes
from profiler.analysis.model.critical_path import path_parts, time_on_path
from profiler.analysis.model.from_traces import model_of_capture
from profiler.analysis.model.graph import Graph
from profiler.analysis.model.matching import Matching, has_unnamed_groups
from profiler.analysis.model.step_model import StepModel
from profiler.analysis.pace import RunPace, Weight, weigh
from profiler.analysis.rank_summary import RankSummary
from profiler.analysis.summary import CaptureSummary, PathPart, Unreadable
from profiler.analysis.verdict import StepKind, Verdict
from profiler.common.ranks import parse_ranks
from profiler.common.units import counted, ranks_label


def combine_ranks(name: str, ranks: list[RankSummary], unreadable: Iterable[Unreadable] = ()) -> CaptureSummary:
    ranks = sorted(ranks, key=lambda rank: rank.number)
    capture = CaptureSummary(name=name, unreadable=list(unreadable), ranks=[])
    present = {rank.number for rank in ranks} | {trace.rank for trace in capture.unreadable}
    capture.missing_ranks = sorted(_expected_ranks(ranks) - present)
    capture.warnings = _warnings_on_traces(ranks, capture.missing_ranks, capture.unreadable)
    if not ranks:
        capture.verdict = "No trace could be read."
        return capture

    model, matching = model_of_capture(ranks)
    capture.ranks = [rank.trace for rank in model.ranks if rank.trace]
    answer = _give_answer(capture, model, weight=None)
    capture.warnings += [straggler.may_be_chance() for straggler in answer.doubted]
    capture.warnings += _warnings_on_model(ranks, model, matching)
    capture.memory_notes = memory_notes(capture.ranks)
    return capture


def weigh_by_run(capture: CaptureSummary, pace: RunPace | None) -> None:
    """Give the capture its answer anew, for the mean step of the monitored run in which it was taken."""
    if pace is None or not capture.critical_path or Wording.of_capture(capture.ranks).unit in ("block", "trace"):
        return
    if any(is_samples_only(rank) or rank.is_part_of_a_step for rank in capture.ranks):
        return
    model, _ = model_of_capture(capture.ranks)
    if model.step_us:
        recorded_us = {step.step: step.duration_us for step in capture.ranks[0].steps}
        _give_answer(capture, model, weigh(pace, model.step_us, recorded_us))


def _give_answer(capture: CaptureSummary, model: StepModel, weight: Weight | None) -> Answer:
    """Fill in the capture's times, findings and verdict."""
    wording = Wording.of_capture(capture.ranks)
    evidence = Evidence(model=model, traces=capture.ranks)
    path_times = time_on_path(model.graph)
    capture.step_us = round(model.graph.step_us, 3)
    capture.unrecorded_step_us = round(model.step_us, 3) if model.is_unrecorded else None
    capture.critical_path = path_parts(model, path_times)
    if weight:
        evidence.step_us = weight.step_us
        evidence.weight = weight.factor
        capture.unrecorded_step_us = round(weight.step_us, 3)
        _weigh_path(capture.critical_path, weight)
    has_only_samples = any(map(is_samples_only, capture.ranks))
    if has_only_samples:
        answer = Answer(problems=[], findings=[], best_step_us=model.step_us, doubted=[])
    else:
        answer = find_answer(evidence, wording)
    capture.best_step_us = round(answer.best_step_us, 3)
    capture.findings = answer.findings

    leading_index = int(path_times.sum(1).argmax())
    leading_rank = capture.ranks[leading_index]
    capture.lines = leading_rank.lines.lines
    capture.functions = leading_rank.lines.functions
    capture.samples = leading_rank.lines.samples
    capture.step_on = leading_rank.step_on
    if has_only_samples:
        describe_samples(capture, leading_rank, wording)
        return answer
    step_us = weight.step_us if weight else model.step_us
    capture.mfu = _mfu(leading_rank, step_us)
    kinds = _kinds_of_step(model.graph, leading_rank, leading_index)
    verdict = Verdict(capture, answer.problems, model, leading_rank, kinds, wording, weight)
    capture.verdict = verdict.text()
    capture.not_checked = verdict.not_checked()
    capture.notes = verdict.notes()
    return answer


def _weigh_path(parts: list[PathPart], weight: Weight) -> None:
    """Make the parts' unrecorded times add up to the run's mean step."""
    for part in parts:
        time_us = part.time_us if part.unrecorded_us is None else part.unrecorded_us
        part.unrecorded_us = round(time_us * weight.factor, 3)
    if uncaptured_us := round(weight.uncaptured_us, 3):
        parts.append(PathPart("uncaptured", time_us=0.0, ranks=[], unrecorded_us=uncaptured_us))


def set_memory_limit(capture: CaptureSummary, limit: int) -> None:
    """Work out what fits in another limit. On the host it bounds the tensors alone, as a GPU of that size would."""
    for rank in capture.ranks:
        if budget := rank.memory_budget:
            outside_bytes = 0 if budget.device == "cpu" else budget.outside_bytes
            rank.memory_budget = budget.with_limit(limit, outside_bytes)
    is_snapshot = not any(rank.event_count for rank in capture.ranks)
    if not is_snapshot:
        capture.memory_notes = memory_notes(capture.ranks)


def _expected_ranks(ranks: list[RankSummary]) -> set[int]:
    if not ranks:
        return set()
    if ranks[0].selected_ranks:
        with contextlib.suppress(ValueError):
            return set(parse_ranks(ranks[0].selected_ranks)) - {-1}
    return set(range(ranks[0].world_size or 0))


def _mfu(rank: RankSummary, step_us: float) -> float | None:
    """Return the model's rate over the device's peak. A CPU's peak is its rate in fp32. The best rate seen is none."""
    roofline = rank.roofline
    if not (roofline and roofline.model_flops and step_us) or roofline.rates.source == "best_seen":
        return None
    peak = roofline.rates.flops_per_second.get("16-bit" if rank.device else "fp32")
    return round(roofline.model_flops / (step_us / 1e6) / peak, 4) if peak else None


def _kinds_of_step(graph: Graph, rank: RankSummary, rank_index: int) -> list[StepKind]:
    """Split a server's steps into prefill, decoding and mixed ones."""
    kind_of_step = {step.step: step.kind for step in rank.steps}
    step_numbers = graph.step_numbers(rank_index)
    kinds = []
    for kind in ("prefill", "decode", "mixed"):
        steps = [index for index, number in enumerate(step_numbers) if kind_of_step.get(number) == kind]
        if not steps:
            continue
        points = (graph.rank == rank_index) & np.isin(graph.step, steps)
        times_us = Counter(communication=graph.waited[points].sum())
        for cause, time_us in zip(COLUMNS, graph.work[points].sum(0), strict=True):
            times_us[on_path(cause)] += time_us
        total_us = float(times_us.total()) or 1
        shares = {cause: time_us / total_us for cause, time_us in times_us.items()}
        kinds.append(StepKind(kind, len(steps), total_us / len(steps), shares))
    return kinds


def _warnings_on_traces(ranks: list[RankSummary], missing: list[int], unreadable: list[Unreadable]) -> list[str]:
    """Say what is wrong with the traces. Missing ranks come first, and ranks with the same warning share one line."""
    warnings = []
    if missing:
        warnings.append(f"{ranks_label(missing)}: no trace. A missing rank may be the slow one.")
    for trace in unreadable:
        subject = "A trace" if trace.rank is None else f"Rank {trace.rank}"
        warnings.append(f"{subject} is unreadable. {trace.error}")

    ranks_by_warning = defaultdict(list)
    for rank in ranks:
        for warning in rank.warnings:
            ranks_by_warning[warning].append(rank.number)
        if rank.partial:
            ranks_by_warning[f"The capture is partial, since {rank.partial}."].append(rank.number)
    is_single_process = len(ranks) == 1 and not ranks[0].number and (ranks[0].world_size or 1) == 1
    for warning, numbers in ranks_by_warning.items():
        warnings.append(warning if is_single_process else f"{ranks_label(numbers)}: {warning}")
    return warnings


def _warnings_on_model(ranks: list[RankSummary], model: StepModel, matching: Matching) -> list[str]:
    """Say where the model of the step rests on a guess, or lacks something."""
    warnings = []
    if len(ranks) > 1:
        if not matching.matches and any(rank.collectives for rank in ranks):
            warnings.append(
                "No collective could be matched across ranks, so who waits for whom cannot be told. Capture the same "
                "steps on all ranks."
            )
        elif matching.contradicted:
            warnings.append(
                f"{counted(matching.contradicted, 'collective')} could not be matched across ranks, since sizes or "
                "times disagree. Who waited for whom there cannot be told."
            )
        if any(map(has_unnamed_groups, ranks)):
            warnings.append(
                "The job has several process groups, and the traces do not say which a collective belongs to. Calls "
                "were paired by their order, sizes and times. A capture by this profiler records the groups."
            )
    has_unused_pace = not model.is_unrecorded and any(rank.unrecorded_step_us for rank in ranks)
    if has_unused_pace and model.step_us >= model.least_us(0):
        warnings.append(
            "The steps around the capture took too different a time to have done the same work, so what recording "
            "added is not known. Capture later steps, once they have settled."
        )
    if model.starved_share >= thresholds.MIN_STARVED_SHARE:
        warnings.append(
            f"The job was ready to run but had no core for {model.starved_share:.0%} of the capture. That time is "
            "counted as whatever it was doing, so the shares and the gains are rough."
        )
    return warnings
