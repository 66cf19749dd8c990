"""The stacks in torch's dumps and snapshots, which come innermost first and may have C++ frames among them."""

import re
from typing import Any

from profiler.store.places import printable

_MOST_FRAMES = 500
_NODE = re.compile(
    r"torch::autograd::(?:(?:generated::)?(\w+Backward\w*?|AccumulateGrad|CopySlices)::apply|CppNode<(?:\w+::)*(\w+))"
)


def lines_in(frames: Any) -> list[tuple[str, int, str]]:
    """The Python lines, outermost first."""
    return [
        (printable(file), line, printable(function))
        for frame in (frames[:_MOST_FRAMES][::-1] if isinstance(frames, list) else ())
        if isinstance(frame, dict)
        and isinstance(file := frame.get("filename"), str)
        and isinstance(function := frame.get("name"), str)
        and isinstance(line := frame.get("line"), int)
        and 0 <= line < 1 << 31
        and (file.endswith(".py") or file.startswith("<"))
    ]


def backward_node_in(frames: Any) -> str | None:
    """Autograd's thread has no Python frames, but its C++ ones name the node, such as `LogSoftmaxBackward0`."""
    names = (
        (frame.get("name") for frame in frames[:_MOST_FRAMES] if isinstance(frame, dict))
        if isinstance(frames, list)
        else ()
    )
    found = (_NODE.match(name) for name in names if isinstance(name, str))
    return next((printable(one[1] or one[2]) for one in found if one), None)
