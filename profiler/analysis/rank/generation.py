"""Prefill and decoding, from the marks that a capture puts inside `generate()`."""

from collections import Counter

import numpy as np

from profiler.analysis.causes import on_path
from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import Generation
from profiler.trace import classify
from profiler.trace.table import Ints


def find_generation(
    activity: Activity, windows: StepWindows, causes: dict[str, Intervals]
) -> tuple[Generation | None, list[str | None], dict[str, Intervals]]:
    """Also returns each step's kind, and the time in passes of each kind."""
    table = activity.table
    rows = np.flatnonzero(table.named(lambda name: classify.generated_tokens(name) is not None))
    rows = rows[np.argsort(table.start[rows], kind="stable")]
    tokens = np.array([classify.generated_tokens(table.names[name]) for name in table.name[rows]], np.int64)
    if not len(rows):
        return None, windows.kinds, _served_steps(windows)
    at = table.start[rows]
    if activity.has_device:
        # A token is there once the device has done what was launched before its mark.
        done = np.zeros(len(at) + 1, np.int64)
        np.maximum.at(done, np.searchsorted(at, activity.issued), table.end(activity.device_rows))
        at = np.maximum(at, np.maximum.accumulate(done)[:-1])
    kinds = _kinds(windows, at, at[tokens == 0])
    if kinds[-1] and windows.complete[-1] and 0 <= at[-1] - windows.own_start[-1] < windows.own_end[-1] - at[-1]:
        # A step that ends with the model's forward pass ends just before that token's mark.
        at, tokens = np.append(at, windows.own_end[-1]), np.append(tokens, np.append(1, tokens[tokens > 0])[-1])
    is_pass = tokens[1:] > 0
    if not is_pass.any():
        return None, windows.kinds, _served_steps(windows)
    passes = Intervals(at[:-1], at[1:])
    prefill, decode = passes.where(is_pass & (tokens[:-1] == 0)), passes.where(is_pass & (tokens[:-1] > 0))
    generation = Generation(
        prefills=len(prefill.start),
        decodes=len(decode.start),
        tokens=int(tokens[1:].sum()),
        time_to_first_token_us=_mean_us(prefill, len(prefill.start)),
        time_per_token_us=_mean_us(decode, float(_tokens_of_a_sequence(tokens)[1:][tokens[:-1] > 0].sum())),
        tokens_per_second=round(int(tokens[1:].sum()) / max(prefill.total + decode.total, 1) * 1e9, 3),
        prefill_causes=_shares(prefill, causes),
        decode_causes=_shares(decode, causes),
    )
    return generation, kinds, {"prefill": prefill, "decode": decode}


def _served_steps(windows: StepWindows) -> dict[str, Intervals]:
    steps, kinds = Intervals(windows.own_start, windows.own_end), np.array(windows.kinds)
    return {kind: steps.where(kinds == kind) for kind in filter(None, dict.fromkeys(windows.kinds))}


def causes_by_kind(
    passes: dict[str, Intervals], times: dict[str, Intervals], windows: StepWindows
) -> dict[str, dict[str, float]]:
    def each_step(time: Intervals) -> float:
        return round((time & windows.measured).total / 1e3 / int(windows.complete.sum()), 3)

    found = {kind: {cause: each_step(time & own) for cause, time in times.items()} for kind, own in passes.items()}
    return {
        kind: {cause: time for cause, time in own.items() if time} for kind, own in found.items() if any(own.values())
    }


def _mean_us(passes: Intervals, tokens: float) -> float | None:
    return round(passes.total / tokens / 1e3, 3) if tokens else None


def _tokens_of_a_sequence(tokens: Ints) -> Ints:
    """With assisted decoding a pass can give several. The least of a call's passes is taken as its batch size."""
    call, batch = np.cumsum(tokens == 0), np.full(len(tokens) + 1, tokens.max())
    np.minimum.at(batch, call[tokens > 0], tokens[tokens > 0])
    return tokens // batch[call]


def _shares(passes: Intervals, causes: dict[str, Intervals]) -> dict[str, float]:
    times = Counter[str]()
    for cause, time in causes.items():
        times[on_path(cause)] += int(time.within(passes.start, passes.end).sum())
    total = sum(times.values())
    return {
        cause: round(times[cause] / total, 3) for cause in sorted(times, key=lambda one: -times[one]) if times[cause]
    }


def _kinds(windows: StepWindows, marks: Ints, beginnings: Ints) -> list[str | None]:
    """None unless each step is one pass. A step that is a whole request has both kinds."""
    counts, begins = (
        np.searchsorted(times, windows.own_end) - np.searchsorted(times, windows.own_start)
        for times in (marks, beginnings)
    )
    if len(counts) < 2 or (counts - begins).max() > 1:
        return [None] * len(counts)
    return ["prefill" if begun else "decode" if count else None for count, begun in zip(counts, begins, strict=True)]
