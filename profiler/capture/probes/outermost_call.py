"""A subscriber that acts only on the outermost call, since one optimizer or loader may call another."""

import threading
from collections.abc import Callable
from typing import Any

from profiler.capture.probes.probe import Subscriber
from profiler.capture.torch_compat.compiling import eager_caller


class Depth(threading.local):
    value = 0


def around_outermost(before: Callable[[], None], after: Callable[[Any], None] = lambda _: None) -> Subscriber:
    """`after` is given the first argument, which for a method is its owner."""
    depth = Depth()

    def enter() -> None:
        if depth.value == 0:
            before()
        depth.value += 1

    def leave(owner: Any, has_finished: bool) -> None:
        depth.value -= 1
        if depth.value == 0 and has_finished:
            after(owner)

    def subscriber(function: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        eager_caller()(enter)
        has_finished = False
        try:
            result = function(owner, *args, **kwargs)
            has_finished = True
            return result
        finally:
            eager_caller()(leave, owner, has_finished)

    return subscriber
