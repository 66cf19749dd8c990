"""Notice replays of a CUDA graph that holds a step, since they run no Python of it. Only `profiler run` does this."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from profiler.capture.probes.places import GRAPH_CAPTURE_END, GRAPH_REPLAY
from profiler.capture.probes.probe import Call


class GraphReplays:
    def __init__(self, after_replay: Callable[[bool], None]) -> None:
        """`after_replay` is told whether the graph holds a step."""
        self._after_replay = after_replay
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self._holds_step = False
        self._subscriptions = contextlib.ExitStack()
        self._subscriptions.callback(GRAPH_CAPTURE_END.observe("Noticing new CUDA graphs", self._on_capture_end))
        self._subscriptions.callback(GRAPH_REPLAY.observe("Counting replays of CUDA graphs", self._on_replay))

    def note_step(self) -> None:
        """The graph that is being captured holds one."""
        self._holds_step = True

    def unwatch(self) -> None:
        self._subscriptions.close()

    def _on_capture_end(self, call: Call) -> Iterator[None]:
        yield
        if call.has_returned and self._holds_step:
            self._graphs.add(call.args[0])
        else:
            self._graphs.discard(call.args[0])
        self._holds_step = False

    def _on_replay(self, call: Call) -> Iterator[None]:
        yield
        if call.has_returned:
            self._after_replay(call.args[0] in self._graphs)
