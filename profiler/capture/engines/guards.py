"""Guards against the two ways in which other code makes torch.profiler crash."""

import functools
import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler as autograd_profiler


class OtherProfilers:
    """Torch has one recorder for each process. A second user takes it from the first, which then crashes."""

    def __init__(self, is_ours: Callable[[Any], bool]) -> None:
        self.starts = 0
        self._is_ours = is_ours
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._make_way: Callable[[], None] | None = None
        self._wrapped: list[tuple[type, str, Any, Any]] = []

    def watch(self, make_way: Callable[[], None]) -> None:
        self._make_way = make_way
        # One that is only warming up shows nowhere else. Instances refer to their class.
        profile = autograd_profiler.profile
        self._seen.update(other for other in gc.get_referrers(profile) if type(other) is profile)
        self._wrap(profile, "_prepare_trace")
        self._wrap(autograd_profiler.emit_nvtx, "__enter__")
        self._wrap(autograd_profiler.emit_itt, "__enter__")

    def unwatch(self) -> None:
        self._make_way = None
        while self._wrapped:
            owner, name, original, wrapper = self._wrapped.pop()
            # If someone wrapped it after us, ours stays underneath and does nothing.
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)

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

        self._wrapped.append((owner, name, original, wrapper))
        setattr(owner, name, wrapper)


class OpenRanges:
    """Closes the `record_function` ranges that are open when a capture ends.

    Closed during a later capture, such a range would write to memory that the first one freed. Closing twice is
    harmless. While a window is open this object stands on the class as a descriptor, and so sees each `self.record =`.
    Wrapping `__enter__` instead would break TorchScript, which compiles that method from its source.
    """

    def __init__(self) -> None:
        self._ranges: weakref.WeakSet[Any] = weakref.WeakSet()

    def __set__(self, owner: Any, record: Any) -> None:
        owner.__dict__["record"] = record
        if record is not None:
            self._ranges.add(owner)

    def watch(self) -> None:
        autograd_profiler.record_function.record = self

    def close_all(self) -> None:
        for open_range in self.forget():
            torch.ops.profiler._record_function_exit._RecordFunction(open_range.record)

    def forget(self) -> list[Any]:
        if vars(autograd_profiler.record_function).get("record") is self:
            del autograd_profiler.record_function.record
        ranges, self._ranges = list(self._ranges), weakref.WeakSet()
        return ranges
