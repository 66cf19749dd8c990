"""Read why torch.compile has compiled and where its graphs broke, from the lists that dynamo keeps anyway.

The lists are private, and hold only the latest 64 compilations. Reading them changes no log and imports nothing. Torch
2.6 does not note the guard that failed.

A guard or a graph break can quote a value, such as a training sample, so dynamo's words are filtered before they are
stored. Names in the code, shapes, types and small numbers are kept. No text is, also where it is a key of a dict.
"""

import builtins
import contextlib
import re
import sys
from traceback import FrameSummary
from typing import Any

import msgspec

from profiler.capture.collectors.base import Collector, EndedWindow
from profiler.common.stacks import OUR_FOLDER, Location, is_user_code, name_line, path_in_torch
from profiler.common.units import printable
from profiler.records.capture_notes import CaptureNotes
from profiler.records.compile_history import CompiledFunction, CompileHistory, GraphBreak, GuardChange

# These bound the size of a history.
_MAX_FUNCTIONS = 200
_MAX_BREAKS = 20
_MAX_TEXT_LENGTH = 240

# What dynamo's records say.
_COMPILE_ID = re.compile(r"(\d+)/(\d+)$")
_RESUMED_FUNCTION = re.compile(r"torch_dynamo_resume_in_(.+)_at_\d+")
_GUARD_ON_SHAPE = re.compile(r"(size|stride|rank) mismatch|\.(size|stride)\(\)")
_GUARD_ON_VALUE = re.compile(r" == (-?\d[\d.e+-]*|<number>)$")
_RECOMPILE_LIMIT = re.compile(r"(recompile|cache.size).limit", re.IGNORECASE)
_FIRST_SENTENCE_OF_EXPLANATION = re.compile(r"Explanation: (.+?)((?<!e\.g)\. |\.?$)", re.MULTILINE)
_PLAINER_REASONS = {"generic_jump": "A branch depends on the value of a tensor"}

# What may be stored of their words. A larger number or a longer constant could be the job's data.
_MAX_SMALL_NUMBER = 100_000
_MAX_CONSTANT_LENGTH = 40
_HIDDEN_TEXT = "<text>"
_STRING = r"""b?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
# A quote that is never closed hides all that follows.
_QUOTED = rf"{_STRING}|['\"].*"
_NUMBER = r"(?<![\w.])-?\d+(?:\.\d+)?(?:e[+-]?\d+)?(?![\w.])"
_CONSTANT = re.compile(rf"(?:{_NUMBER}|True|False|None|torch\.\w+|[\s,()\[\]])*")
_TENSOR_GUARD = re.compile(r"tensor '(.*)' ((?:size|stride|rank|dtype|requires_grad|dispatch key set) mismatch[^#]*)")
# Dynamo writes a variable as L['name'] or G['name'].
_VARIABLE = r"^[LG]\['(\w+)'\]|(?<=[ (])[LG]\['(\w+)'\]"


class CompileCollector(Collector):
    """Notes what torch.compile has done in the job up to the end of a window."""

    def __init__(self) -> None:
        super().__init__()
        self._log = CompileLog()

    def write_notes(self, notes: CaptureNotes, window: EndedWindow) -> None:
        self._log.update()
        notes.compiled = self._log.history()


class CompileLog:
    """Adds up dynamo's records over time, since dynamo forgets the older ones."""

    def __init__(self) -> None:
        self._functions: dict[int, CompiledFunction] = {}
        self._breaks: dict[str, GraphBreak] = {}
        self._seen_compilations: list[Any] = []
        """Dynamo's list as it was last read. Holding its items keeps their ids from being used again."""
        self._seen_breaks = 0

    def history(self) -> CompileHistory | None:
        """Return a copy of what has been read so far, or None if nothing was compiled."""
        if not self._functions:
            return None
        functions = [msgspec.structs.replace(function) for function in self._functions.values()]
        return CompileHistory(functions, list(self._breaks.values()))

    def update(self) -> bool:
        """Read dynamo's lists, and return whether anything is new."""
        compilations = _dynamo_list("_compilation_metrics")
        seen_ids = set(map(id, self._seen_compilations))
        new_compilations = [metrics for metrics in compilations if id(metrics) not in seen_ids]
        self._seen_compilations = compilations
        if not new_compilations:
            return False
        with contextlib.suppress(AttributeError, TypeError, ValueError):  # Another release may keep other fields.
            for metrics in new_compilations:
                self._add_compilation(metrics)
            self._add_new_breaks()
        return True

    def _add_compilation(self, metrics: Any) -> None:
        compile_id = _COMPILE_ID.search(str(metrics.compile_id))
        if not compile_id:
            return
        frame_number = int(compile_id[1])
        is_recompile = int(compile_id[2]) > 0
        if frame_number not in self._functions and len(self._functions) >= _MAX_FUNCTIONS:
            return
        function = self._functions.setdefault(frame_number, CompiledFunction(frame_number, None))

        if metrics.co_filename and not path_in_torch(metrics.co_filename).startswith("_dynamo/"):
            function.location = _location(metrics.co_filename, metrics.co_firstlineno, metrics.co_name)
            function.where = name_line(function.location)
        if is_recompile:
            function.recompile_us += metrics.duration_us or 0
            if metrics.co_name:
                function.recompiles += 1
        if guard := getattr(metrics, "recompile_reason", None):
            function.guard = _shortened(guard_without_values(_first_line(guard)))
            function.change = _change_seen_by(function.guard)

        if _RECOMPILE_LIMIT.search(f"{metrics.fail_type} {_shortened(metrics.fail_reason or '')}"):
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

    def _add_new_breaks(self) -> None:
        breaks = _dynamo_list("graph_break_reasons")
        if not breaks:
            return
        was_cleared = len(breaks) < self._seen_breaks
        new_breaks = breaks if was_cleared else breaks[self._seen_breaks :]
        for graph_break in new_breaks:
            self._add_break(graph_break.user_stack, graph_break.reason)
        self._seen_breaks = len(breaks)

    def _add_break(self, stack: list[FrameSummary], reason: str) -> None:
        frames = [frame for frame in stack if not path_in_torch(frame.filename)]
        # Torch's optimizers and our own step() break graphs on purpose.
        if not frames or frames[-1].filename.startswith(OUR_FOLDER) or "call_outside_graph" in reason:
            return
        if len(self._breaks) >= _MAX_BREAKS:
            return
        user_frames = [frame for frame in frames if is_user_code(frame.filename)]
        innermost = (user_frames or frames)[-1]
        location = _location(innermost.filename, innermost.lineno, innermost.name)
        where = name_line(location)
        self._breaks.setdefault(where, GraphBreak(where, reason_without_values(_plain_reason(reason)), location))


def guard_without_values(guard: str) -> str:
    """Return what may be stored of a guard, which is one line such as `0/1: note == 'a sample'  # the line of code`."""
    guard = re.sub(r"^\d+/\d+: ", "", guard.strip())
    if tensor_guard := _TENSOR_GUARD.match(guard):
        return f"tensor '{_without_text(tensor_guard[1])}' {_without_text(tensor_guard[2])}".strip()
    guard = re.sub(r"\s+# .*", "", _without_text(guard))
    if re.search(r"\.(size|stride)\(\)", guard):
        return guard
    subject, equals, value = guard.partition(" == ")
    is_constant = len(value) <= _MAX_CONSTANT_LENGTH and _CONSTANT.fullmatch(value)
    if equals and not is_constant and value != _HIDDEN_TEXT:
        value = "<value>"
    return re.sub(_NUMBER, _hide_large_number, subject + equals + value)


def reason_without_values(reason: str) -> str:
    """Return what may be stored of the reason for a graph break. It quotes the names of types too, and those stay."""

    def hide_unless_type(quoted: re.Match[str]) -> str:
        name = quoted[0].strip("'")
        is_type = isinstance(getattr(builtins, name, None), type) or name.startswith("torch.")
        return quoted[0] if is_type else _HIDDEN_TEXT

    return re.sub(rf"(?<!\w)(?:{_QUOTED})", hide_unless_type, reason)


def _without_text(code: str) -> str:
    """Give the variables in a piece of a guard their plain names, and hide all else that is quoted."""
    code = re.sub(_VARIABLE, lambda variable: variable[1] or variable[2], code)
    return re.sub(_QUOTED, _HIDDEN_TEXT, code)


def _hide_large_number(match: re.Match[str]) -> str:
    """Return the text for a number. A small one stays, and a fraction is rounded to three digits."""
    number = float(match[0])
    if abs(number) >= _MAX_SMALL_NUMBER:
        return "<number>"
    return match[0] if number.is_integer() else f"{number:.3g}"


def _dynamo_list(name: str) -> list[Any]:
    """Return a copy of one of dynamo's lists. It is empty if the job has not imported dynamo."""
    return list(getattr(sys.modules.get("torch._dynamo.utils"), name, ()))


def _location(file: str, line: int | None, function: str) -> Location:
    """Return a place in compiled code. What dynamo resumes after a graph break is named after the user's function."""
    return Location(printable(file), line, printable(_RESUMED_FUNCTION.sub(r"\1", function)))


def _change_seen_by(guard: str) -> GuardChange:
    if _GUARD_ON_SHAPE.search(guard):
        return "shape"
    if _GUARD_ON_VALUE.search(guard):
        return "value"
    return "other"


def _plain_reason(reason: str) -> str:
    """Return one short sentence for a graph break, of which dynamo may write several paragraphs."""
    first_word = reason.partition(" ")[0]
    if first_word in _PLAINER_REASONS:
        return _PLAINER_REASONS[first_word]
    explanation = _FIRST_SENTENCE_OF_EXPLANATION.search(reason)
    return _shortened(explanation[1] if explanation else reason)


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


def _shortened(text: str) -> str:
    """Return the start of the first line, without a full stop."""
    return printable(_first_line(text)[:_MAX_TEXT_LENGTH].rstrip("."))
