"""The stacks in torch's dumps and snapshots, which come innermost first and may have C++ frames among them."""

from typing import Any

from profiler.store.places import printable

_MOST_FRAMES = 500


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
