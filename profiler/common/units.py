"""Figures as people read them: times, sizes, rates, ranks, and a number with its noun."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from profiler.common.ranks import format_ranks

if TYPE_CHECKING:
    from profiler.records.memory import Holder

# A time is given in a larger unit only once it comes to this many of that unit, rounded or to three digits.
_MIN_WHOLE_UNITS = 2
_MIN_FRACTIONAL_UNITS = 3
# From this length of their list on, ranks are only counted.
_RANK_LIST_LIMIT_CHARACTERS = 60
# A damaged file can hold a time that `gmtime` refuses, so a later one is shown as this.
_MAX_UNIX_SECONDS = 1e10


def duration(microseconds: float) -> str:
    """Return a short time, such as `850 us`, `12.5 ms` or `3 s`."""
    for scale, unit in ((1e6, "s"), (1e3, "ms")):
        if abs(microseconds) >= scale:
            return f"{_three_digits(microseconds / scale)} {unit}"
    return f"{_three_digits(microseconds)} us"


def seconds_text(seconds: float) -> str:
    """Return a time like `duration`, and a long one as `12.5 min` or `4.25 h`."""
    for scale, unit in ((3600, "h"), (60, "min")):
        if seconds >= _MIN_FRACTIONAL_UNITS * scale:
            return f"{_three_digits(seconds / scale)} {unit}"
    return duration(seconds * 1e6)


def long_time(seconds: float) -> str:
    """Return a rounded time in words, such as `90 minutes` or `3 days`."""
    for scale, unit in ((86400, "day"), (3600, "hour"), (60, "minute")):
        if seconds >= _MIN_WHOLE_UNITS * scale:
            return counted(round(seconds / scale), unit)
    return counted(round(seconds), "second")


def utc_time(unix_seconds: float) -> str:
    """Return a date and time, such as `2025-01-31 12:00:00 UTC`."""
    clamped_seconds = min(max(unix_seconds, 0), _MAX_UNIX_SECONDS)
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(clamped_seconds))


def size(byte_count: float) -> str:
    """Return a size in decimal units, such as `604 MB`."""
    for scale, unit in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if abs(byte_count) >= scale:
            return f"{_three_digits(byte_count / scale)} {unit}"
    return f"{byte_count:.0f} B"


def flop_rate(per_second: float) -> str:
    if per_second >= 1e12:
        return f"{_three_digits(per_second / 1e12)} TFLOP/s"
    return f"{_three_digits(per_second / 1e9)} GFLOP/s"


def ranks_label(ranks: Sequence[int]) -> str:
    """Return `Rank 3` or `Ranks 0-3,8`, or `40 ranks` if their list would be long."""
    text = format_ranks(ranks)
    if len(ranks) == 1:
        return f"Rank {text}"
    if len(text) < _RANK_LIST_LIMIT_CHARACTERS:
        return f"Ranks {text}"
    return f"{len(ranks)} ranks"


def counted(count: float, thing: str) -> str:
    """Return `1 batch` or `2.5 batches`. `thing` is singular, and its last word takes the plural."""
    number = f"{count:,.1f}".removesuffix(".0")
    noun = thing if number == "1" else _plural(thing)
    return f"{number} {noun}"


def growth_text(holder: "Holder", bytes_per_second: float, seconds_left: float | None, device: str = "GPU") -> str:
    """Return the words for memory that keeps growing, which begin as in the middle of a sentence.

    They are here so that the job's log has the same words as the finding.
    """
    subjects = {
        "process": "the memory of the job's own process",
        "shared": "the shared memory that the job's own process holds",
        "workers": "the memory of the DataLoader's workers",
        "children": "the memory of the job's child processes",
        "dev_shm": "the shared memory in /dev/shm",
        "device": f"{device} memory",
    }
    text = f"{subjects[holder]} keeps growing, by {size(bytes_per_second * 60)} a minute."
    if seconds_left is not None:
        text += f" At that rate it would run out in {long_time(seconds_left)}."
    return text


def printable(text: str) -> str:
    """Replace what is not valid UTF-8, as a path can be, since JSON cannot hold it."""
    return text.encode(errors="replace").decode()


def _three_digits(value: float) -> str:
    """Return three significant digits, or a whole number if that has more."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _plural(noun: str) -> str:
    """Return the plural, by the few rules that our nouns need, as for `copy` and `batch`."""
    if noun.endswith("py"):
        return f"{noun[:-1]}ies"
    if noun.endswith("ch"):
        return f"{noun}es"
    return f"{noun}s"
