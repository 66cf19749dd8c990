"""A capture's model once more, for what the summary leaves out: some fixes alone, and where the path runs."""

from collections import defaultdict
from dataclasses import dataclass, field

from profiler.analysis.detectors.engine import choose_fixes, step_with
from profiler.analysis.model.critical_path import walk_path
from profiler.analysis.model.from_traces import model_of_capture
from profiler.analysis.model.step_model import StepModel
from profiler.analysis.rank_summary import Event
from profiler.analysis.summary import CaptureSummary
from profiler.report.wording.verdict import who_holds_back

# Every set of the selectable fixes is replayed, so a large job has fewer.
_MOST_SELECTABLE, _LEAST_SELECTABLE, _MOST_POINTS_REPLAYED = 7, 2, 1_000_000
Stretches = list[tuple[float, float]]


@dataclass
class ToShow:
    """What the answer adds to one rank's timeline."""

    on_path: Stretches
    events: list[Event]


@dataclass
class Exploration:
    steps_us: list[float] = field(default_factory=list)
    """The step with each set of the first few fixes. Bit n of the index stands for the nth item of the answer."""
    on_path: dict[int, Stretches] = field(default_factory=dict)
    """For each rank, when the critical path is on it, in its own microseconds."""
    on_ranks: str = ""
    """A sentence on whether one holds the others back."""

    def time_on_path(self, rank: int) -> float:
        return sum(end - start for start, end in self.on_path.get(rank, []))

    def to_show(self, capture: CaptureSummary, rank: int) -> ToShow:
        events = [finding.event[1] for finding in capture.findings if finding.event and finding.event[0] == rank]
        return ToShow(self.on_path.get(rank, []), events)


def explore(capture: CaptureSummary) -> Exploration:
    if not capture.critical_path:
        return Exploration(on_ranks=who_holds_back(capture, is_matched=False, may_be_chance=False))
    model, _ = model_of_capture(capture.ranks)
    advice = choose_fixes(model)
    room = (_MOST_POINTS_REPLAYED // len(model.graph.at)).bit_length() - 1
    fixes = advice.fixes[: min(max(room, _LEAST_SELECTABLE), _MOST_SELECTABLE)]
    steps = [
        round(step_with(model, [fix for bit, fix in enumerate(fixes) if chosen >> bit & 1]), 3)
        for chosen in range(1 << len(fixes))
    ]
    is_matched = bool(model.graph.links) and not model.may_be_waiting
    return Exploration(steps, _on_path(model), who_holds_back(capture, is_matched, bool(advice.doubted)))


def _on_path(model: StepModel) -> dict[int, Stretches]:
    graph, stretches, has_reached_start = model.graph, defaultdict(list), False
    for point, time, is_wait in walk_path(graph):
        rank = graph.rank[point]
        if has_reached_start and point == graph.first[rank + 1] - 1:
            break  # From here on, the last step stands for the one before the capture.
        has_reached_start = graph.step[point] == 0 and graph.steps[rank] > 1
        end = graph.at[point] - graph.shifts[rank] - (0 if is_wait else graph.waited[point])
        stretches[model.ranks[rank].number].append((float(end - time), float(end)))
    return dict(stretches)
