"""
Read why torch.compile has compiled and where its graphs broke, from the lists that dynamo keeps anyway.

They are private, and hold only the latest 64 compilations. Reading them changes no log and imports nothing. Torch 2.6
does not note the guard that failed.

What may be stored of dynamo's words. A guard or a graph break can quote a value, such as a training sample.

Names in the code, shapes, types and small numbers are kept. No text is, also where it is a key of a dict.
"""

import builtins
import contextlib
import re
import sys
from traceback import FrameSummary
from typing import Any

import msgspec

from profiler.common.stacks import OUR_FOLDER, Location, is_user_code, name_line, path_in_torch
from profiler.common.units import printable
from profiler.records.compile_history import CompiledFunction, CompileHistory, GraphBreak

_STRING = r"""b?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_NUMBER = r"(?<![\w.])-?\d+(?:\.\d+)?(?:e[+-]?\d+)?(?![\w.])"
_ABOUT_A_TENSOR = re.compile(r"tensor '(.*)' ((?:size|stride|rank|dtype|requires_grad|dispatch key set) mismatch[^#]*)")
_CONSTANT = re.compile(rf"(?:{_NUMBER}|True|False|None|torch\.\w+|[\s,()\[\]])*")
_MAX_SMALL_NUMBER = 100_000
_MAX_CONSTANT_LENGTH = 40
_TEXT = "<text>"


def guard_without_values(guard: str) -> str:
    """`guard` is one line, such as `0/1: note == 'a sample'  # the line of code`."""
    guard = re.sub(r"^\d+/\d+: ", "", guard.strip())
    if about_a_tensor := _ABOUT_A_TENSOR.match(guard):
        return f"tensor '{_without_text(about_a_tensor[1])}' {_without_text(about_a_tensor[2])}".strip()
    guard = re.sub(r"\s+# .*", "", _without_text(guard))
    if re.search(r"\.(size|stride)\(\)", guard):
        return guard
    subject, equals, value = guard.partition(" == ")
    is_constant = len(value) <= _MAX_CONSTANT_LENGTH and _CONSTANT.fullmatch(value)
    if equals and not is_constant and value != _TEXT:
        value = "<value>"
    return re.sub(_NUMBER, _small_number, subject + equals + value)


def reason_without_values(reason: str) -> str:
    """Of a graph break. It quotes the names of types too, which stay."""

    def hide(found: re.Match[str]) -> str:
        name = found[0].strip("'")
        is_type = isinstance(getattr(builtins, name, None), type) or name.startswith("torch.")
        return found[0] if is_type else _TEXT

    return re.sub(rf"(?<!\w)(?:{_STRING}|['\"].*)", hide, reason)


def _without_text(code: str) -> str:
    """Dynamo writes a variable as L['name'] or G['name']. A quote that is never closed hides all that follows."""
    code = re.sub(r"^[LG]\['(\w+)'\]|(?<=[ (])[LG]\['(\w+)'\]", lambda found: found[1] or found[2], code)
    return re.sub(rf"{_STRING}|['\"].*", _TEXT, code)


def _small_number(found: re.Match[str]) -> str:
    number = float(found[0])
    if abs(number) >= _MAX_SMALL_NUMBER:
        return "<number>"
    return found[0] if number.is_integer() else f"{number:.3g}"


_MAX_FUNCTIONS, _MAX_BREAKS, _LONGEST_TEXT = 200, 20, 240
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
        if not found or (int(found[1]) not in self._functions and len(self._functions) >= _MAX_FUNCTIONS):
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
        if len(self._breaks) < _MAX_BREAKS:
            explained = re.search(r"Explanation: (.+?)((?<!e\.g)\. |\.?$)", reason, re.MULTILINE)
            text = _PLAINER.get(reason.partition(" ")[0]) or _first_line(explained[1] if explained else reason)
            self._breaks.setdefault(where, GraphBreak(where, reason_without_values(text)))


def _dynamo_list(name: str) -> list[Any]:
    return list(getattr(sys.modules.get("torch._dynamo.utils"), name, ()))


def _named(file: str, line: int | None, function: str) -> str:
    return printable(name_line(Location(file, line, _RESUMED.sub(r"\1", function))))


def _first_line(text: str) -> str:
    return printable(text.strip().partition("\n")[0][:_LONGEST_TEXT].rstrip("."))
