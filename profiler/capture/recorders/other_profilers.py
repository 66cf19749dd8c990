"""Learn that another profiler is about to start, from start() to stop(). Torch 2.6 refuses a second one instead."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.autograd import profiler as autograd_profiler

from profiler.capture.probes.places import PROFILER_STARTS
from profiler.capture.probes.probe import Call


class OtherProfilers:
    def __init__(self, is_ours: Callable[[Any], bool]) -> None:
        self.starts = 0
        self._is_ours = is_ours
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._make_way: Callable[[], None] | None = None
        self._subscriptions = contextlib.ExitStack()

    def watch(self, make_way: Callable[[], None]) -> None:
        self._make_way = make_way
        # Torch keeps no list of profilers that are warming up, so we search the heap for instances of their class.
        profile = autograd_profiler.profile
        self._seen.update(other for other in gc.get_referrers(profile) if type(other) is profile)
        for probe in PROFILER_STARTS:
            self._subscriptions.callback(probe.observe("Making way for another profiler", self._on_start))

    def unwatch(self) -> None:
        self._make_way = None
        self._subscriptions.close()

    def at_work(self) -> bool:
        return any(
            getattr(other, "entered", False)
            and getattr(other, "kineto_results", True) is None
            and not self._is_ours(other)
            for other in list(self._seen)
        )

    def _on_start(self, call: Call) -> Iterator[None]:
        other = call.args[0]
        if not self._make_way or self._is_ours(other):
            return
        self._seen.add(other)
        self._make_way()
        self.starts += 1
        yield
        if not call.has_returned:  # Older releases refuse it, and then it has taken nothing.
            self.starts -= 1
            self._seen.discard(other)
