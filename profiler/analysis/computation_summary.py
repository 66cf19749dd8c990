"""The part of a rank's summary that looks inside its computation. Times are means for one step."""

from msgspec import Struct


class Rates(Struct):
    source: str
    """`data_sheet`, `architecture` for an estimate from the multiprocessors, `measured` or `best_seen`."""
    flops_per_second: dict[str, float]
    """For `fp32`, `tf32`, `16-bit` and `fp8`, as far as the device has them."""
    bytes_per_second: float | None


class OperatorLimit(Struct, gc=False):
    """All calls of an operator with the same inputs."""

    name: str
    shapes: str
    precision: str
    step_us: float
    flops: float
    bytes: float
    bound: str
    """`compute` or `memory`."""
    share_of_limit: float
    """The time that it would take at the device's rates, over the time that it takes."""


class Roofline(Struct):
    rates: Rates
    compute_bound_us: float
    memory_bound_us: float
    unjudged_us: float
    """Kernels and operators that we do not know, or that have no shapes."""
    least_us: float
    """What the judged ones would take at the device's rates."""
    model_flops: float | None
    """Without recomputation. None unless the FLOPs of most matmuls are known."""
    operators: list[OperatorLimit]
    """The largest that were judged."""
    unjudged: list[tuple[str, float]]
    """And the largest that were not."""

    @property
    def judged_us(self) -> float:
        return self.compute_bound_us + self.memory_bound_us


class Saving(Struct):
    fix: str
    kept: dict[str, tuple[float, float, float]]
    """For each cause that it shortens, the share that is left at worst, most likely and at best."""


class Recomputation(Struct, gc=False):
    activation_bytes: int | None
    """An estimate of what keeping the recomputed activations would take."""
    spare_bytes: int | None
    repeated: float
    """The share of it that is a layer's second recomputation."""


class Decoding(Struct, gc=False):
    """Matmuls in decoding that take as long as reading their weights does."""

    batch: int
    step_us: float
    share_of_decoding: float
    bytes_per_second: float
    larger_batch: int
    speed_up: tuple[float, float, float]
    """Of tokens a second with that batch: at least, most likely and at most."""
