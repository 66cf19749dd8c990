"""A forgiving JSON parser, for the few values that torch writes wrongly. Valid JSON parses as it should."""

import json
import math
import re
from collections import Counter
from decimal import Decimal
from typing import Any

import msgspec

MAX_DEPTH = 100
_MAX_STRAY_QUOTES = 200
_SPACE = re.compile(rb"\s*")
_KEY = re.compile(rb'"((?:[^\n\\]|\\.){0,4096}?)"\s*:', re.DOTALL)
_TO_QUOTE = re.compile(rb'[^"\\]*(?:\\.[^"\\]*)*"', re.DOTALL)
# A quote only ends a string if what follows could follow a string.
_AFTER_MEMBER = re.compile(rb'\s*(?:,\s*"(?:[^"\\\n]|\\.)*"\s*:|,?\s*\}\s*(?:[,\]}{]|\Z))')
_AFTER_ITEM = re.compile(rb'\s*(?:,\s*(?:["\[{\d-]|true|false|null|inf|nan)|,?\s*\]\s*(?:[,\]}]|\Z))')
# In torch's own layout a name ends where the pid begins, whatever it contains.
_TORCH_NAME = re.compile(rb'"([^\n]{0,65536}?)"(?=,\s*"pid": [^,\n]+,\s*"tid": [^,\n]+,\r?\n)')
_WORD = re.compile(rb"[\w.+-]+")
_NUMBER = re.compile(rb"-?\d{1,400}(\.\d+)?([eE][+-]?\d+)?")
_NOT_FINITE = re.compile(rb"[+-]?(inf|infinity|nan)", re.IGNORECASE)
_CONSTANTS = {b"true": True, b"false": False, b"null": None, b"True": True, b"False": False, b"None": None}
_ESCAPE_OR_STRAY = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})|([\\"\x00-\x1f])')


class Unrepairable(Exception):
    pass


class OutOfText(Unrepairable):
    """More of the file might complete the value."""


class ForgivingParser:
    def __init__(self, text: bytes, position: int = 0) -> None:
        self.text = text
        self.position = position
        self.repairs: Counter[str] = Counter()

    def value(self, depth: int = 0, after: re.Pattern[bytes] = _AFTER_MEMBER) -> Any:
        if depth > MAX_DEPTH:
            raise Unrepairable
        mark = self.peek()
        if mark == b"{":
            return self.fill({}, depth)
        if mark == b"[":
            return self._array(depth)
        return self._string(after) if mark == b'"' else self._word()

    def fill(self, members: dict[str, Any], depth: int = 0) -> dict[str, Any]:
        """Parse an object into `members`, which keeps what came before a fault."""
        self.position += 1
        while not self._closes(b"}"):
            key = _KEY.match(self.text, self.position)
            if key is None:
                raise OutOfText if len(self.text) - self.position < 4200 else Unrepairable
            self.position = key.end()
            name = self._unescape(key[1])
            self.peek()
            if name == "name" and depth == 0 and (whole := _TORCH_NAME.match(self.text, self.position)):
                self.position = whole.end()
                members[name] = self._unescape(whole[1])
            else:
                members[name] = self.value(depth + 1)
            self._separator(b"}")
        return members

    def peek(self) -> bytes:
        self.position = _SPACE.match(self.text, self.position).end()  # type: ignore[union-attr]
        if self.position >= len(self.text):
            raise OutOfText
        return self.text[self.position : self.position + 1]

    def _array(self, depth: int) -> list[Any]:
        self.position += 1
        items = []
        while not self._closes(b"]"):
            items.append(self.value(depth + 1, _AFTER_ITEM))
            self._separator(b"]")
        return items

    def _closes(self, closer: bytes) -> bool:
        closes = self.peek() == closer
        self.position += closes
        return closes

    def _separator(self, closer: bytes) -> None:
        mark = self.peek()
        if mark not in (b",", closer):
            raise Unrepairable
        self.position += mark == b","

    def _string(self, after: re.Pattern[bytes]) -> str:
        start = end = self.position + 1
        for _ in range(_MAX_STRAY_QUOTES):
            quote = _TO_QUOTE.match(self.text, end)
            if quote is None:
                raise OutOfText
            end = quote.end()
            if after.match(self.text, end):
                self.position = end
                return self._unescape(self.text[start : end - 1])
            if self.text.find(b"\n", start, end) >= 0:
                break
        raise Unrepairable

    def _unescape(self, raw: bytes) -> str:
        if b"\0" in raw:  # A hole in the file, which may have swallowed many events.
            raise Unrepairable
        faults = set()

        def repair_match(found: re.Match[str]) -> str:
            if found[1] is None:
                return found[0]
            faults.add("quotes" if found[1] == '"' else "escapes")
            return json.dumps(found[1])[1:-1]

        text: str = json.loads(f'"{_ESCAPE_OR_STRAY.sub(repair_match, raw.decode(errors="replace"))}"')
        self.repairs.update(faults)
        return text.encode(errors="replace").decode()  # Drops lone surrogates.

    def _word(self) -> Any:
        found = _WORD.match(self.text, self.position)
        if found is None:
            raise Unrepairable
        self.position = found.end()
        if self.position == len(self.text):
            raise OutOfText
        word = found[0]
        if word in _CONSTANTS:
            return _CONSTANTS[word]
        if number := _NUMBER.fullmatch(word):
            if not number[1] and not number[2] and len(word) < 20:
                return int(word)
            if math.isfinite(float(word)):
                return Decimal(word.decode())
        elif not _NOT_FINITE.fullmatch(word):
            raise Unrepairable
        self.repairs["non_finite_numbers"] += 1
        return word.decode()


# Numbers with a fraction are kept as Decimal, so that timestamps keep every digit.
encode = msgspec.json.Encoder(decimal_format="number").encode
