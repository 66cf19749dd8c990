"""Sets of global ranks, and their short form as text."""

import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Annotated

from msgspec import Meta

ALL_RANKS = (-1,)
MAX_RANK = 1_000_000
Rank = Annotated[int, Meta(ge=0, le=MAX_RANK)]
"""A rank or a world size in a stored file."""
_RANK_RANGE = re.compile(r"(\d{1,7})(?:-(\d{1,7}))?")


def parse_ranks(value: object) -> tuple[int, ...]:
    remedy = 'use all, a global rank such as 0, a list such as [0, 8], or ranges such as "0-3,8"'
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
    if any(isinstance(item, bool) or not isinstance(item, str | numbers.Real) for item in items):
        raise ValueError(remedy)
    text = re.sub(r"(?<=\d)\s*-\s*(?=\d)", "-", ",".join(map(str, items)).lower())
    words = {word.removesuffix(".0") for word in re.split(r"[\s,;\[\]]+", text) if word}
    if words and words <= {"all", "-1"}:
        return ALL_RANKS
    ranges = [(int(found[1]), int(found[2] or found[1])) for found in map(_RANK_RANGE.fullmatch, words) if found]
    if not words or len(ranges) < len(words) or any(low > high for low, high in ranges):
        raise ValueError(remedy)
    if sum(high - low for low, high in ranges) > MAX_RANK:
        raise ValueError(f"list at most {MAX_RANK:,} ranks, or use all")
    return tuple(sorted({rank for low, high in ranges for rank in range(low, high + 1)}))


def format_ranks(ranks: Iterable[int]) -> str:
    """The short form that `parse_ranks` reads: 0-3,8."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)


def select_ranks(ranks: tuple[int, ...], world_size: int) -> list[int]:
    return list(range(world_size)) if ranks == ALL_RANKS else [rank for rank in ranks if rank < world_size]


def is_selected(ranks: tuple[int, ...], rank: int) -> bool:
    return ranks == ALL_RANKS or rank in ranks


def said_by_rank(rank: int, world_size: int, sentence: str) -> str:
    """A line of the job's log. A single process has no rank."""
    return f"Rank {rank}: {sentence}" if world_size > 1 else sentence
