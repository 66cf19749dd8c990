"""Wrap a method so that only its outermost call counts, since one optimizer or loader may call another."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from profiler.capture.torch_compat.compiling import call_outside_graph


class Depth(threading.local):
    value = 0


def around_outermost(
    function: Callable[..., Any], depth: Depth, before: Callable[[], None], after: Callable[[Any], None]
) -> Callable[..., Any]:
    """`after` is given the method's owner."""

    def enter() -> None:
        if depth.value == 0:
            before()
        depth.value += 1

    def leave(owner: Any, has_finished: bool) -> None:
        depth.value -= 1
        if depth.value == 0 and has_finished:
            after(owner)

    @functools.wraps(function)
    def wrapper(owner: Any, *args: Any, **kwargs: Any) -> Any:
        call_outside_graph(enter)
        has_finished = False
        try:
            result = function(owner, *args, **kwargs)
            has_finished = True
            return result
        finally:
            call_outside_graph(leave, owner, has_finished)

    return wrapper
