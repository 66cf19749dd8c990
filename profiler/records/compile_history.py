"""What torch.compile has done in a job. A manifest and a monitor record both hold it."""

from typing import Literal

from msgspec import Struct

from profiler.common.stacks import Location


class CompiledFunction(Struct):
    frame: int
    """Torch's number for it, as in `Torch-Compiled Region: 3/0`."""
    where: str | None
    """None for one of torch's own modules, such as a Sequential."""
    recompiles: int = 0
    recompile_us: float = 0.0
    guard: str | None = None
    """The latest that failed, in torch's words, without text or large numbers."""
    change: Literal["shape", "value", "other"] = "other"
    """What that guard saw change."""
    has_hit_limit: bool = False
    """Torch has given up compiling it, and runs it eagerly for new inputs."""
    location: Location | None = None


class GraphBreak(Struct):
    where: str
    reason: str
    location: Location | None = None


class CompileHistory(Struct):
    functions: list[CompiledFunction] = []
    breaks: list[GraphBreak] = []

    @property
    def most_recompiled(self) -> CompiledFunction | None:
        """What follows a graph break is compiled again with its function, so of equals this is the first."""
        again = [one for one in self.functions if one.recompiles or one.has_hit_limit]
        return max(again, key=lambda one: (one.has_hit_limit, one.recompiles, -one.frame), default=None)
