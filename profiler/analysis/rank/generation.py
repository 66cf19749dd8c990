"""Tell prefill from decoding, in the calls of `generate()` or in the steps of a server.

Our captures put one mark where `generate()` begins, and one after each pass of the model with the number of tokens
that it added. The first pass of a call is its prefill, and the others decode.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from profiler.analysis.causes import on_path
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.rank_trace import RankTrace, sorted_by_start
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import Generation
from profiler.trace import classify
from profiler.trace.classify import ServingStepKind
from profiler.trace.table import Ints


class Passes(NamedTuple):
    """The passes of a model that generates text. Their kinds are `prefill`, `decode` and, in a server, `mixed`."""

    generation: Generation | None
    """The figures of the calls of `generate()`, if the trace has any."""
    step_kinds: list[ServingStepKind | None]
    """The kind of each step that is one pass."""
    time_by_kind: dict[ServingStepKind, Intervals]


def find_passes(trace: RankTrace, windows: StepWindows, cause_times: dict[str, Intervals]) -> Passes:
    """Return the passes that the marks inside `generate()` show, or else those that are a server's steps."""
    times, tokens = _read_marks(trace)
    if not len(times):
        return _served_passes(windows)
    step_kinds = _step_kinds(windows, times, times[tokens == 0])
    is_early_in_last_step = 0 <= times[-1] - windows.real_start[-1] < windows.real_end[-1] - times[-1]
    if step_kinds[-1] and windows.complete[-1] and is_early_in_last_step:
        # A step that ends with the model's forward pass ends just before that token's mark, so the mark is added.
        earlier_counts = tokens[tokens > 0]
        times = np.append(times, windows.real_end[-1])
        tokens = np.append(tokens, earlier_counts[-1] if len(earlier_counts) else 1)

    is_pass = tokens[1:] > 0
    if not is_pass.any():
        return _served_passes(windows)
    between_marks = Intervals(times[:-1], times[1:])
    follows_a_pass = tokens[:-1] > 0
    prefill = between_marks.where(is_pass & ~follows_a_pass)
    decode = between_marks.where(is_pass & follows_a_pass)
    token_count = int(tokens[1:].sum())
    decoded_per_sequence = float(_tokens_per_sequence(tokens)[1:][follows_a_pass].sum())
    generation = Generation(
        prefills=len(prefill.start),
        decodes=len(decode.start),
        tokens=token_count,
        time_to_first_token_us=_us_per_token(prefill, len(prefill.start)),
        time_per_token_us=_us_per_token(decode, decoded_per_sequence),
        tokens_per_second=round(token_count / max(prefill.total + decode.total, 1) * 1e9, 3),
        prefill_causes=_cause_shares(prefill, cause_times),
        decode_causes=_cause_shares(decode, cause_times),
    )
    return Passes(generation, step_kinds, {"prefill": prefill, "decode": decode})


def causes_by_kind(
    passes: Passes, cause_times: dict[str, Intervals], windows: StepWindows
) -> dict[ServingStepKind, dict[str, float]]:
    """Return for each kind of pass its microseconds in each cause, as a mean over all measured steps."""
    by_kind = {}
    for kind, pass_time in passes.time_by_kind.items():
        by_cause = {}
        for cause, cause_time in cause_times.items():
            step_us = round((cause_time & pass_time & windows.measured).total / 1e3 / windows.measured_count, 3)
            if step_us:
                by_cause[cause] = step_us
        if by_cause:
            by_kind[kind] = by_cause
    return by_kind


def _read_marks(trace: RankTrace) -> tuple[Ints, Ints]:
    """Return the time and the number of tokens of each mark. A mark with no tokens begins a call."""
    table = trace.table
    rows = np.flatnonzero(table.named(lambda name: classify.generated_tokens(name) is not None))
    rows = sorted_by_start(table, rows)
    tokens = np.array([classify.generated_tokens(table.names[name]) for name in table.name[rows]], np.int64)
    times = table.start[rows]
    if len(rows) and trace.has_device:
        # A token is there once the GPU has done what was launched before its mark.
        work_end = np.zeros(len(times) + 1, np.int64)
        np.maximum.at(work_end, np.searchsorted(times, trace.launch_time), table.end(trace.device_rows))
        times = np.maximum(times, np.maximum.accumulate(work_end)[:-1])
    return times, tokens


def _served_passes(windows: StepWindows) -> Passes:
    steps = Intervals(windows.real_start, windows.real_end)
    kinds = np.array(windows.kinds)
    time_by_kind = {kind: steps.where(kinds == kind) for kind in dict.fromkeys(windows.kinds) if kind}
    return Passes(None, windows.kinds, time_by_kind)


def _step_kinds(windows: StepWindows, mark_times: Ints, call_starts: Ints) -> list[ServingStepKind | None]:
    """Return each step's kind if each step is one pass. A step that is a whole request has both kinds, so gets none."""

    def count_in_each_step(times: Ints) -> Ints:
        return np.searchsorted(times, windows.real_end) - np.searchsorted(times, windows.real_start)

    mark_counts = count_in_each_step(mark_times)
    call_counts = count_in_each_step(call_starts)
    kinds: list[ServingStepKind | None] = [None] * len(mark_counts)
    if len(mark_counts) < 2 or (mark_counts - call_counts).max() > 1:
        return kinds
    for step in range(len(kinds)):
        if call_counts[step]:
            kinds[step] = "prefill"
        elif mark_counts[step]:
            kinds[step] = "decode"
    return kinds


def _tokens_per_sequence(tokens: Ints) -> Ints:
    """Return how many tokens each mark adds to one sequence of the batch, which with assisted decoding can be several.

    The fewest tokens that a pass of a call adds are taken as that call's batch size.
    """
    call = np.cumsum(tokens == 0)
    batch_size = np.full(len(tokens) + 1, tokens.max())
    np.minimum.at(batch_size, call[tokens > 0], tokens[tokens > 0])
    return tokens // batch_size[call]


def _us_per_token(passes: Intervals, tokens: float) -> float | None:
    return round(passes.total / tokens / 1e3, 3) if tokens else None


def _cause_shares(passes: Intervals, cause_times: dict[str, Intervals]) -> dict[str, float]:
    """Return each cause's share of the passes' time, largest first."""
    ns_by_cause = Counter[str]()
    for cause, time in cause_times.items():
        ns_by_cause[on_path(cause)] += int(time.within(passes.start, passes.end).sum())
    total_ns = ns_by_cause.total()
    return {cause: round(time_ns / total_ns, 3) for cause, time_ns in ns_by_cause.most_common() if time_ns}
