"""Sets of global ranks, and their short form as text, such as `0-3,8`."""

import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Annotated

from msgspec import Meta

# As a set of ranks, this stands for all of them, however many the job has.
ALL_RANKS = (-1,)
MAX_RANK = 1_000_000
_RANK_RANGE = re.compile(r"(?P<first>\d{1,7})(?:-(?P<last>\d{1,7}))?")
_REMEDY = 'use all, a global rank such as 0, a list such as [0, 8], or ranges such as "0-3,8"'

Rank = Annotated[int, Meta(ge=0, le=MAX_RANK)]
"""A rank or a world size in a stored file."""


def parse_ranks(value: object) -> tuple[int, ...]:
    """Return the sorted ranks that a number, a text or a list gives, or ALL_RANKS. Raise ValueError with the remedy."""
    words = _split_into_words(value)
    if not words:
        raise ValueError(_REMEDY)
    if words <= {"all", "-1"}:
        return ALL_RANKS
    ranges = [_parse_range(word) for word in words]
    if sum(last - first for first, last in ranges) > MAX_RANK:
        raise ValueError(f"list at most {MAX_RANK:,} ranks, or use all")
    ranks: set[int] = set()
    for first, last in ranges:
        ranks.update(range(first, last + 1))
    return tuple(sorted(ranks))


def format_ranks(ranks: Iterable[int]) -> str:
    """Return the short form that `parse_ranks` reads, such as `0-3,8`."""
    # Each is the first and the last of some consecutive ranks.
    ranges: list[list[int]] = []
    for rank in sorted(ranks):
        if ranges and ranges[-1][1] == rank - 1:
            ranges[-1][1] = rank
        else:
            ranges.append([rank, rank])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)


def select_ranks(ranks: tuple[int, ...], world_size: int) -> list[int]:
    """Return those of the set that exist in a job of this size."""
    if ranks == ALL_RANKS:
        return list(range(world_size))
    return [rank for rank in ranks if rank < world_size]


def is_selected(ranks: tuple[int, ...], rank: int) -> bool:
    return ranks == ALL_RANKS or rank in ranks


def with_rank_prefix(rank: int, world_size: int, sentence: str) -> str:
    """Return a line for the job's log, which begins with the rank unless the job is a single process."""
    return f"Rank {rank}: {sentence}" if world_size > 1 else sentence


def _split_into_words(value: object) -> set[str]:
    """Return the words, such as `all`, `8` or `0-3`, in a value or a list of values."""
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
    for item in items:
        if isinstance(item, bool) or not isinstance(item, str | numbers.Real):
            raise ValueError(_REMEDY)
    text = ",".join(str(item) for item in items).lower()
    # `0 - 3` is one range, and `8.0` is rank 8.
    text = re.sub(r"(?<=\d)\s*-\s*(?=\d)", "-", text)
    return {word.removesuffix(".0") for word in re.split(r"[\s,;\[\]]+", text) if word}


def _parse_range(word: str) -> tuple[int, int]:
    """Return the first and the last rank of `0-3`, or of `8`."""
    match = _RANK_RANGE.fullmatch(word)
    if match is None:
        raise ValueError(_REMEDY)
    first = int(match["first"])
    last = int(match["last"] or first)
    if first > last:
        raise ValueError(_REMEDY)
    return first, last
