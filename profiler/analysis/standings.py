"""Where ranks stand in a job that has stopped moving, and what that adds up to."""

from dataclasses import dataclass, field
from typing import Literal

from profiler.records.monitor_record import Call

State = Literal["no_record", "died", "stopped", "silent", "suspended", "native", "last_call", "device"]
_SAME_SIZES = ("all_reduce", "allreduce", "broadcast", "reduce")


@dataclass(kw_only=True)
class Standing:
    rank: int
    calls: list[Call] = field(default_factory=list)
    where: str | None = None
    stack: list[str] = field(default_factory=list)
    step: int | None = None
    waits: bool = False
    """Its stack shows it waiting for other ranks."""
    state: State | None = None
    """None if it is simply at `where`. With `last_call`, that is only where it made its last collective."""
    ended: str | None = None
    stack_age_seconds: float | None = None
    stuck_in: Call | None = None

    @property
    def sizes(self) -> str:
        """Of the call that it is stuck in, if all ranks must give the same."""
        return self.stuck_in.sizes if self.stuck_in and self.stuck_in.operation in _SAME_SIZES else ""


@dataclass(kw_only=True)
class Deadlock:
    fix: str
    culprits: list[Standing] = field(default_factory=list)
    waiting: list[Standing] = field(default_factory=list)
    behind: list[Standing] = field(default_factory=list)
    """These wait for ranks that wait."""
    unheard: list[int] = field(default_factory=list)
    """Ranks that are waited for, and cannot be blamed."""
    absent: list[int] = field(default_factory=list)
    calls_differ: bool = False
    where: str | None = None
    is_order_known: bool = True
    step: int | None = None
    has_ended: bool = False
    seconds: float | None = None
    share: float = 1.0


@dataclass(kw_only=True)
class LostRanks:
    """On gloo a dead rank hangs nobody: its peers end with an error."""

    ranks: list[int]
    how: str | None
    survivors: list[int]
    step: int
