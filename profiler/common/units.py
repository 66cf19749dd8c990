"""
A number with its noun.

Figures as people read them.
"""

import time
from collections.abc import Sequence

from profiler.common.ranks import format_ranks


def duration(microseconds: float) -> str:
    for scale, unit in ((1e6, "s"), (1e3, "ms")):
        if abs(microseconds) >= scale:
            return f"{_three_digits(microseconds / scale)} {unit}"
    return f"{_three_digits(microseconds)} us"


def size(count: float) -> str:
    for scale, unit in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if abs(count) >= scale:
            return f"{_three_digits(count / scale)} {unit}"
    return f"{count:.0f} B"


def flop_rate(per_second: float) -> str:
    scale, unit = (1e12, "TFLOP/s") if per_second >= 1e12 else (1e9, "GFLOP/s")
    return f"{_three_digits(per_second / scale)} {unit}"


def ranks_label(ranks: Sequence[int]) -> str:
    text = format_ranks(ranks)
    if len(ranks) == 1:
        return f"Rank {text}"
    return f"Ranks {text}" if len(text) < 60 else f"{len(ranks)} ranks"


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def long_time(seconds: float) -> str:
    for scale, unit in ((86400, "day"), (3600, "hour"), (60, "minute")):
        if seconds >= 2 * scale:
            return counted(round(seconds / scale), unit)
    return counted(round(seconds), "second")


def seconds_text(seconds: float) -> str:
    for scale, unit in ((3600, "h"), (60, "min")):
        if seconds >= 3 * scale:
            return f"{_three_digits(seconds / scale)} {unit}"
    return duration(seconds * 1e6)


def utc_time(unix_seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(min(max(unix_seconds, 0), 1e10)))


def growth_text(holder: str, bytes_per_second: float, seconds_left: float | None, device: str = "GPU") -> str:
    """The job's log has the same words as the finding. They begin as in the middle of a sentence."""
    what = {
        "process": "the memory of the training process",
        "shared": "the shared memory that the training process holds",
        "workers": "the memory of the DataLoader's workers",
        "children": "the memory of the job's child processes",
        "dev_shm": "the shared memory in /dev/shm",
        "device": f"{device} memory",
    }[holder]
    left = "" if seconds_left is None else f" At that rate it would run out in {long_time(seconds_left)}."
    return f"{what} keeps growing, by {size(bytes_per_second * 60)} a minute.{left}"


def counted(count: float, thing: str) -> str:
    """`thing` is singular, and its last word takes the plural."""
    plural = f"{thing[:-1]}ies" if thing.endswith("py") else f"{thing}es" if thing.endswith("ch") else f"{thing}s"
    number = f"{count:,.1f}".removesuffix(".0")
    return f"{number} {thing if number == '1' else plural}"


def printable(text: str) -> str:
    """Replace what is not valid UTF-8, as a path can be, since JSON cannot hold it."""
    return text.encode(errors="replace").decode()
