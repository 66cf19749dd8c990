"""Notice replays of a CUDA graph that holds a step, since they run no Python of it. Only `profiler run` does this."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from profiler.capture.probes.places import GRAPH_CAPTURE_END, GRAPH_REPLAY
from profiler.capture.probes.probe import Probe


class GraphReplays:
    def __init__(self, after_replay: Callable[[bool], None]) -> None:
        """`after_replay` is told whether the graph holds a step."""
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self._holds_step = False
        self._subscriptions = contextlib.ExitStack()
        self._after(GRAPH_CAPTURE_END, self._sort)
        self._after(GRAPH_REPLAY, lambda graph: after_replay(graph in self._graphs))

    def note_step(self) -> None:
        """The graph that is being captured holds one."""
        self._holds_step = True

    def unwatch(self) -> None:
        self._subscriptions.close()

    def _sort(self, graph: Any) -> None:
        (self._graphs.add if self._holds_step else self._graphs.discard)(graph)
        self._holds_step = False

    def _after(self, probe: Probe, action: Callable[[Any], None]) -> None:
        def watched(method: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = method(graph, *args, **kwargs)
            action(graph)
            return result

        self._subscriptions.callback(probe.subscribe(watched))
