"""Learn that another profiler is about to start, by wrapping the methods that start one.

Torch has one recorder for each process. A second profiler takes it from the first, which then crashes at export.
Torch 2.6 refuses the second one instead. The wrappers stand from start() to stop().
"""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable
from typing import Any

from torch.autograd import profiler as autograd_profiler

from profiler.capture.torch_compat.patch import patch


class OtherProfilers:
    def __init__(self, is_ours: Callable[[Any], bool]) -> None:
        self.starts = 0
        self._is_ours = is_ours
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._make_way: Callable[[], None] | None = None
        self._patches = contextlib.ExitStack()

    def watch(self, make_way: Callable[[], None]) -> None:
        self._make_way = make_way
        # Torch keeps no list of profilers that are warming up, so we search the heap for instances of their class.
        profile = autograd_profiler.profile
        self._seen.update(other for other in gc.get_referrers(profile) if type(other) is profile)
        self._wrap(profile, "_prepare_trace")
        self._wrap(autograd_profiler.emit_nvtx, "__enter__")
        self._wrap(autograd_profiler.emit_itt, "__enter__")

    def unwatch(self) -> None:
        self._make_way = None
        self._patches.close()

    def at_work(self) -> bool:
        return any(
            getattr(other, "entered", False)
            and getattr(other, "kineto_results", True) is None
            and not self._is_ours(other)
            for other in list(self._seen)
        )

    def _wrap(self, owner: type, name: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(other: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._make_way or self._is_ours(other):
                return original(other, *args, **kwargs)
            self._seen.add(other)
            self._make_way()
            self.starts += 1
            try:
                return original(other, *args, **kwargs)
            except RuntimeError:  # Older releases refuse it, and then it has taken nothing.
                self.starts -= 1
                self._seen.discard(other)
                raise

        self._patches.callback(patch(owner, name, wrapper))
