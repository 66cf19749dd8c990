"""Read why torch.compile has compiled and where its graphs broke, from the lists that dynamo keeps anyway.

They are private, and hold only the latest 64 compilations. Reading them changes no log and imports nothing. Torch 2.6
does not note the guard that failed.
"""

import contextlib
import re
import sys
from traceback import FrameSummary
from typing import Any

import msgspec

from profiler.capture.torch_compat.guard_text import guard_without_values, reason_without_values
from profiler.store.compile_history import CompiledFunction, CompileHistory, GraphBreak
from profiler.store.places import printable
from profiler.user_code import OUR_FOLDER, is_user_code, name_line, path_in_torch

_MOST_FUNCTIONS, _MOST_BREAKS, _LONGEST_TEXT = 200, 20, 240
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+)_at_\d+")
_OF_SHAPE = re.compile(r"(size|stride|rank) mismatch|\.(size|stride)\(\)")
_OF_VALUE = re.compile(r" == (-?\d[\d.e+-]*|<number>)$")
_AT_LIMIT = re.compile(r"(recompile|cache.size).limit", re.IGNORECASE)
_PLAINER = {"generic_jump": "A branch depends on the value of a tensor"}


class CompileLog:
    def __init__(self) -> None:
        self._functions: dict[int, CompiledFunction] = {}
        self._breaks: dict[str, GraphBreak] = {}
        self._read: list[Any] = []
        self._breaks_read = 0

    def history(self) -> CompileHistory | None:
        functions = [msgspec.structs.replace(one) for one in self._functions.values()]
        return CompileHistory(functions, list(self._breaks.values())) if functions else None

    def update(self) -> bool:
        """Returns whether anything is new."""
        latest, known = _dynamo_list("_compilation_metrics"), set(map(id, self._read))
        new, self._read = [one for one in latest if id(one) not in known], latest
        with contextlib.suppress(AttributeError, TypeError, ValueError):  # Another release may keep other fields.
            for compilation in new:
                self._add_compilation(compilation)
            breaks = _dynamo_list("graph_break_reasons") if new else []
            for found in breaks[self._breaks_read if self._breaks_read <= len(breaks) else 0 :]:
                self._add_break(found.user_stack, found.reason)
            self._breaks_read = len(breaks) or self._breaks_read
        return bool(new)

    def _add_compilation(self, metrics: Any) -> None:
        found = re.search(r"(\d+)/(\d+)$", str(metrics.compile_id))
        if not found or (int(found[1]) not in self._functions and len(self._functions) >= _MOST_FUNCTIONS):
            return
        function = self._functions.setdefault(int(found[1]), CompiledFunction(int(found[1]), None))
        if metrics.co_filename and not path_in_torch(metrics.co_filename).startswith("_dynamo/"):
            function.where = _named(metrics.co_filename, metrics.co_firstlineno, metrics.co_name)
        if int(found[2]):
            function.recompile_us += metrics.duration_us or 0
            function.recompiles += bool(metrics.co_name)
        if guard := getattr(metrics, "recompile_reason", None):
            function.guard = _first_line(guard_without_values(guard.strip().partition("\n")[0]))
            if _OF_SHAPE.search(function.guard):
                function.change = "shape"
            else:
                function.change = "value" if _OF_VALUE.search(function.guard) else "other"
        if _AT_LIMIT.search(f"{metrics.fail_type} {_first_line(metrics.fail_reason or '')}"):
            function.has_hit_limit = True
        elif metrics.fail_user_frame_filename:
            # A break inside a loop leaves no graph at all, and dynamo gives up on the function.
            frame = FrameSummary(
                metrics.fail_user_frame_filename,
                metrics.fail_user_frame_lineno,
                metrics.co_name or "",
                lookup_line=False,
            )
            self._add_break([frame], metrics.fail_reason or "")

    def _add_break(self, stack: list[FrameSummary], reason: str) -> None:
        """Torch's optimizers and our own step() break graphs on purpose."""
        frames = [frame for frame in stack if not path_in_torch(frame.filename)]
        if not frames or frames[-1].filename.startswith(OUR_FOLDER) or "call_outside_graph" in reason:
            return
        frame = next((frame for frame in reversed(frames) if is_user_code(frame.filename)), frames[-1])
        where = _named(frame.filename, frame.lineno, frame.name)
        if len(self._breaks) < _MOST_BREAKS:
            explained = re.search(r"Explanation: (.+?)((?<!e\.g)\. |\.?$)", reason, re.MULTILINE)
            text = _PLAINER.get(reason.partition(" ")[0]) or _first_line(explained[1] if explained else reason)
            self._breaks.setdefault(where, GraphBreak(where, reason_without_values(text)))


def _dynamo_list(name: str) -> list[Any]:
    return list(getattr(sys.modules.get("torch._dynamo.utils"), name, ()))


def _named(file: str, line: int | None, function: str) -> str:
    return printable(name_line(file, line, _RESUMED.sub(r"\1", function)))


def _first_line(text: str) -> str:
    return printable(text.strip().partition("\n")[0][:_LONGEST_TEXT].rstrip("."))
