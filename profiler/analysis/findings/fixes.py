"""The one table of fixes. Each family of findings adds its own rows, with `define_fix`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from profiler.analysis.ids import FixId


class Kept(NamedTuple):
    """The share of the time that is left after a fix. docs/model.md says where the figures come from."""

    worst: float
    likely: float
    best: float


SAVES_ALL = Kept(0.0, 0.0, 0.0)
SAVES_NEARLY_ALL = Kept(0.15, 0.02, 0.0)
SAVES_MOST = Kept(0.25, 0.05, 0.0)
NOT_REPLAYED = Kept(1.0, 1.0, 1.0)
"""The default, for a fix that makes no step shorter, or whose figures analysis/rank/computation works out."""

Observation = Literal[
    "cause",
    "loader_trouble",
    "python_role",
    "wait",
    "guard_change",
    "interlude",
    "startup_detail",
    "growing_holder",
    "shortage",
    "deadlock",
]
"""The kinds of evidence that pick a fix by themselves."""


@dataclass(frozen=True)
class Fix:
    id: FixId
    advice: str
    """The change to type. `{device}` stands for "GPU", or for another accelerator."""
    kept: Kept = NOT_REPLAYED
    """The share of the problem's time that the fix leaves, from which its gain is worked out."""
    min_gain: float | None = None
    """A fix that takes much work must save this share of the step to be advised."""
    is_remedy: bool = True
    """This is False where the advice only says how to learn more."""


FIXES: dict[str, Fix] = {}
_FIX_BY_OBSERVATION: dict[tuple[Observation, str | None], Fix] = {}


def define_fix(
    id: FixId,
    advice: str,
    kept: Kept = NOT_REPLAYED,
    *,
    treats: Mapping[Observation, Sequence[str]] | None = None,
    min_gain: float | None = None,
    is_remedy: bool = True,
) -> Fix:
    """Add a row to the table. `treats` lists the observations for which `fix_for` returns this fix."""
    if id in FIXES:
        raise ValueError(f"The fix {id} is defined twice. Import it from the family that has it.")
    fix = Fix(id, advice, kept, min_gain, is_remedy)
    FIXES[id] = fix
    for observation, values in (treats or {}).items():
        for value in values:
            _FIX_BY_OBSERVATION[observation, value] = fix
    return fix


def fix_for(observation: Observation, value: str | None, default: Fix | None = None) -> Fix:
    """Return the fix that treats an observation, such as the cause `gc_pause`, or else the default."""
    if default is None:
        return _FIX_BY_OBSERVATION[observation, value]
    return _FIX_BY_OBSERVATION.get((observation, value), default)
