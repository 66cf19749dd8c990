"""What detectors know of a rank beyond its times. A trace and a monitor's record both give it."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from profiler.analysis.causes import COMPUTE
from profiler.analysis.rank_summary import Place, RankSummary, Symptom
from profiler.store.gpu_health import GpuHealth
from profiler.store.manifest import CoreUse
from profiler.trace import classify

PASSES = ("forward", "backward", "optimizer")


@dataclass(kw_only=True)
class RankFacts:
    number: int
    host: str | None
    on_device: bool
    places: dict[str, list[Place]]
    """By cause."""
    phases_us: dict[str, float]
    starved_share: float
    core_use: CoreUse | None
    loader: str | None
    """`no_workers`, `no_data_loader`, a `LoaderTrouble.kind`, or None where it is not known."""
    workers: int | None = None
    symptoms: dict[str, Symptom] = field(default_factory=dict)
    trace: RankSummary | None = None
    gpu: GpuHealth | None = None
    device_slowness: float | None = None
    """From the monitor: its kernels' time over its peers'."""
    is_speed_from_optimizer: bool = False

    def places_of(self, *causes: str) -> list[Place]:
        """Largest first, with one for each function."""
        joined: dict[str, Place] = {}
        every = [place for cause in causes for place in self.places.get(cause, ())]
        for place in sorted(every, key=lambda place: -place.time_us):
            if first := joined.get(place.function):
                place = replace(first, time_us=first.time_us + place.time_us, samples=first.samples + place.samples)
            joined[place.function] = place
        return sorted(joined.values(), key=lambda place: -place.time_us)

    def time_at(self, function: str, *causes: str) -> float:
        return sum(one.time_us for cause in causes for one in self.places.get(cause, ()) if one.function == function)

    def symptom(self, cause: str) -> Symptom:
        return self.symptoms.get(cause, Symptom())


def facts_of_trace(rank: RankSummary) -> RankFacts:
    return RankFacts(
        number=rank.number,
        host=rank.host,
        on_device=rank.device is not None,
        places=rank.places,
        phases_us={phase: rank.breakdown.of(phase) for phase in PASSES},
        starved_share=min(rank.starved_share or 0, 1),
        core_use=rank.core_use,
        loader=loader_kind(rank),
        workers=rank.loader.workers if rank.loader else None,
        symptoms=rank.symptoms,
        trace=rank,
    )


def with_parts(cause: str) -> tuple[str, ...]:
    return COMPUTE if cause == "compute" else (cause,)


def loader_kind(rank: RankSummary) -> str | None:
    waits = rank.symptoms.get("data_loading")
    if rank.loader or waits is None:
        return rank.loader.kind if rank.loader else None
    if classify.is_loading_without_workers(waits.culprit):
        return "no_workers"
    return None if classify.is_data_loader(waits.culprit) else "no_data_loader"
