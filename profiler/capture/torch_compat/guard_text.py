"""What may be stored of dynamo's words. A guard or a graph break can quote a value, such as a training sample.

Names in the code, shapes, types and small numbers are kept. No text is, also where it is a key of a dict.
"""

import builtins
import re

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
