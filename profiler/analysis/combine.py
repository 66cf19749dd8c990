"""Combine ranks' summaries into the answer for a capture. It never needs the traces."""

import contextlib
from collections import Counter
from collections.abc import Iterable

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.causes import COLUMNS, on_path
from profiler.analysis.detectors.engine import find_answer
from profiler.analysis.detectors.memory_growth import find_step_growth
from profiler.analysis.model.critical_path import path_parts, time_on_path
from profiler.analysis.model.from_traces import model_of_capture
from profiler.analysis.model.graph import Graph
from profiler.analysis.model.matching import Matching, has_unnamed_groups
from profiler.analysis.model.step_model import StepModel
from profiler.analysis.rank_summary import RankSummary
from profiler.analysis.summary import CaptureSummary, Unreadable
from profiler.common.ranks import parse_ranks
from profiler.report.wording import verdict, warnings
from profiler.report.wording.findings import finding_of
from profiler.report.wording.memory import memory_lines
from profiler.report.wording.terms import Job


def combine_ranks(name: str, ranks: list[RankSummary], unreadable: Iterable[Unreadable] = ()) -> CaptureSummary:
    ranks = sorted(ranks, key=lambda rank: rank.number)
    capture = CaptureSummary(name=name, verdict=verdict.NO_TRACE, unreadable=list(unreadable), ranks=[])
    present = {rank.number for rank in ranks} | {bad.rank for bad in capture.unreadable}
    capture.missing_ranks = sorted(_expected(ranks) - present)
    capture.warnings = warnings.of_traces(ranks, capture.missing_ranks, capture.unreadable)
    if not ranks:
        return capture

    model, matching = model_of_capture(ranks)
    answer, job = find_answer(model), Job.of_capture(model.ranks)
    times = time_on_path(model.graph)
    capture.ranks = [rank.trace for rank in model.ranks if rank.trace]
    capture.step_us = round(model.graph.step_us, 3)
    capture.unrecorded_step_us = round(model.step_us, 3) if model.is_unrecorded else None
    capture.best_step_us = round(answer.best_step_us, 3)
    capture.critical_path = path_parts(model, times)
    capture.findings = [finding_of(one, job) for one in (*answer.problems, find_step_growth(ranks)) if one]
    capture.warnings += [*map(warnings.may_be_chance, answer.doubted), *_doubts(ranks, model, matching)]

    leading = int(times.sum(1).argmax())
    rank, kinds = capture.ranks[leading], _kinds_of_step(model.graph, capture.ranks[leading], leading)
    capture.mfu, capture.not_checked = _mfu(rank, model.step_us), verdict.not_checked(capture, rank, job)
    first_line = verdict.verdict(
        capture, answer, rank, job, model.may_be_waiting, model.least_us(thresholds.MIN_GAIN, spread_us=0)
    )
    capture.verdict = verdict.with_kinds_of_step(first_line, kinds, rank.generation)
    capture.notes = verdict.describe_kinds(kinds if len(kinds) == 1 and not rank.generation else [])
    capture.notes += verdict.notes(capture, rank, job)
    capture.memory_notes = memory_lines(capture.ranks)
    return capture


def _mfu(rank: RankSummary, step_us: float) -> float | None:
    """A CPU is set against its rate in fp32. The best rate seen is no peak."""
    roofline = rank.roofline
    if not (roofline and roofline.model_flops and step_us) or roofline.rates.source == "best_seen":
        return None
    peak = roofline.rates.flops_per_second.get("16-bit" if rank.device else "fp32")
    return round(roofline.model_flops / (step_us / 1e6) / peak, 4) if peak else None


def _doubts(ranks: list[RankSummary], model: StepModel, matching: Matching) -> list[str]:
    doubts = []
    if len(ranks) > 1:
        if not matching.matches and any(rank.collectives for rank in ranks):
            doubts.append(warnings.NOTHING_MATCHED)
        elif matching.contradicted:
            doubts.append(warnings.contradicted(matching.contradicted))
        if any(map(has_unnamed_groups, ranks)):
            doubts.append(warnings.GROUPS_GUESSED)
    if (
        not model.is_unrecorded
        and any(rank.unrecorded_step_us for rank in ranks)
        and model.step_us >= model.least_us(0)
    ):
        doubts.append(warnings.PACE_DOES_NOT_FIT)
    if model.starved_share >= thresholds.STARVED_SHARE:
        doubts.append(warnings.starved(model.starved_share))
    return doubts


def _kinds_of_step(graph: Graph, rank: RankSummary, index: int) -> list[verdict.StepKind]:
    kind_of = {step.step: step.kind for step in rank.steps}
    kinds, found = [kind_of.get(number) for number in graph.step_numbers(index)], []
    for kind in ("prefill", "decode", "mixed"):
        if steps := [at for at, own in enumerate(kinds) if own == kind]:
            points = (graph.rank == index) & np.isin(graph.step, steps)
            times = Counter(communication=graph.waited[points].sum())
            for cause, time in zip(COLUMNS, graph.work[points].sum(0), strict=True):
                times[on_path(cause)] += time
            total = float(times.total()) or 1
            found.append((kind, len(steps), total / len(steps), {cause: time / total for cause, time in times.items()}))
    return found


def _expected(ranks: list[RankSummary]) -> set[int]:
    if not ranks:
        return set()
    if ranks[0].selected_ranks:
        with contextlib.suppress(ValueError):
            return set(parse_ranks(ranks[0].selected_ranks)) - {-1}
    return set(range(ranks[0].world_size or 0))


def set_memory_limit(capture: CaptureSummary, limit: int) -> None:
    """On the host it bounds the tensors alone, as a device of that size would."""
    for rank in capture.ranks:
        if budget := rank.memory_budget:
            rank.memory_budget = budget.with_limit(limit, 0 if budget.device == "cpu" else budget.outside_bytes)
    if any(rank.event_count for rank in capture.ranks):
        capture.memory_notes = memory_lines(capture.ranks)
