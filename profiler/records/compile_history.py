"""What torch.compile has done in a job. A manifest and a monitor record both hold it."""

from typing import Literal

from msgspec import Struct

from profiler.common.stacks import Location

GuardChange = Literal["shape", "value", "other"]


class CompiledFunction(Struct):
    """A function that torch.compile has compiled, and why it had to do so again."""

    frame: int
    """Torch's number for the function, which is the 3 in `Torch-Compiled Region: 3/0`."""
    where: str | None
    """None for one of torch's own modules, such as a Sequential."""
    recompiles: int = 0
    recompile_us: float = 0.0
    guard: str | None = None
    """The latest guard that failed, in torch's words, without text or large numbers."""
    change: GuardChange = "other"
    """What that guard saw change."""
    has_hit_limit: bool = False
    """Torch has given up compiling it, and runs it eagerly for new inputs."""
    location: Location | None = None


class GraphBreak(Struct):
    """A line at which torch.compile had to end a graph and go back to Python."""

    where: str
    reason: str
    location: Location | None = None


class CompileHistory(Struct):
    """The functions that were compiled, and the graph breaks in them."""

    functions: list[CompiledFunction] = []
    breaks: list[GraphBreak] = []

    @property
    def most_recompiled(self) -> CompiledFunction | None:
        """The function that has hit torch's limit, or else was compiled again most often.

        What follows a graph break is compiled again with its function, so the first of equals is chosen.
        """

        def severity(function: CompiledFunction) -> tuple[bool, int, int]:
            return function.has_hit_limit, function.recompiles, -function.frame

        recompiled = [function for function in self.functions if function.recompiles or function.has_hit_limit]
        return max(recompiled, key=severity, default=None)
