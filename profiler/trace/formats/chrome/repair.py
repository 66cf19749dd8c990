"""A forgiving JSON parser, for the few values that torch writes wrongly.

It accepts quotes, backslashes and control characters that a string has not escaped, `inf` and `nan`, and Python's
`True`, `False` and `None`. Valid JSON parses as it should. The parser is slow, so it is only given the single events,
or the metadata, that the fast decoder has refused.
"""

import json
import math
import re
from collections import Counter
from decimal import Decimal
from typing import Any

import msgspec

_MAX_DEPTH = 100
"""A value that is nested more deeply is given up, long before Python's stack would overflow."""
_MAX_STRAY_QUOTES = 200
"""A string that has not ended after this many quotes is given up."""
_MAX_INTEGER_LENGTH = 19
"""A longer whole number may not fit into 64 bits, so it is kept as a Decimal."""
_KEY_LOOKAHEAD_BYTES = 4200
"""This is a little more than the longest key that `_KEY` matches. With less text left, a key may only be cut short."""

_SPACE = re.compile(rb"\s*")
_KEY = re.compile(rb'"((?:[^\n\\]|\\.){0,4096}?)"\s*:', re.DOTALL)
_TO_NEXT_QUOTE = re.compile(rb'[^"\\]*(?:\\.[^"\\]*)*"', re.DOTALL)
# A quote only ends a string if what follows could follow a string, in an object or in an array.
_AFTER_MEMBER = re.compile(rb'\s*(?:,\s*"(?:[^"\\\n]|\\.)*"\s*:|,?\s*\}\s*(?:[,\]}{]|\Z))')
_AFTER_ITEM = re.compile(rb'\s*(?:,\s*(?:["\[{\d-]|true|false|null|inf|nan)|,?\s*\]\s*(?:[,\]}]|\Z))')
# In torch's own layout a name ends where the pid begins, whatever it contains.
_TORCH_NAME = re.compile(rb'"([^\n]{0,65536}?)"(?=,\s*"pid": [^,\n]+,\s*"tid": [^,\n]+,\r?\n)')
_WORD = re.compile(rb"[\w.+-]+")
_NUMBER = re.compile(rb"-?\d{1,400}(\.\d+)?([eE][+-]?\d+)?")
_NOT_FINITE = re.compile(rb"[+-]?(inf|infinity|nan)", re.IGNORECASE)
_CONSTANTS = {b"true": True, b"false": False, b"null": None, b"True": True, b"False": False, b"None": None}
# This matches a valid escape, or else, as group 1, a character that should have been escaped.
_ESCAPE_OR_STRAY = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})|([\\"\x00-\x1f])')

encode = msgspec.json.Encoder(decimal_format="number").encode
"""Encode a parsed value as valid JSON. Numbers with a fraction are Decimals, so that timestamps keep every digit."""


class Unrepairable(Exception):
    """The text is no value, even to the forgiving parser."""


class OutOfText(Unrepairable):
    """The text ends inside a value, so more of the file might complete it."""


class ForgivingParser:
    """Parses values from `text`, beginning at `position`, which moves on past what has been parsed."""

    def __init__(self, text: bytes, position: int = 0) -> None:
        self.text = text
        self.position = position
        self.repairs: Counter[str] = Counter()
        """What had to be repaired, as in `Damage.repairs`."""

    def peek(self) -> bytes:
        """Skip white space, and return the next character without consuming it."""
        self.position = _SPACE.match(self.text, self.position).end()  # type: ignore[union-attr]
        if self.position >= len(self.text):
            raise OutOfText
        return self.text[self.position : self.position + 1]

    def parse_value(self, depth: int = 0, after_string: re.Pattern[bytes] = _AFTER_MEMBER) -> Any:
        """Parse any value. If it is a string, it ends at the first quote that `after_string` follows."""
        if depth > _MAX_DEPTH:
            raise Unrepairable
        character = self.peek()
        if character == b"{":
            return self.parse_object({}, depth)
        if character == b"[":
            return self._parse_array(depth)
        if character == b'"':
            return self._parse_string(after_string)
        return self._parse_word()

    def parse_object(self, members: dict[str, Any], depth: int = 0) -> dict[str, Any]:
        """Parse an object into `members`, so that the caller keeps what came before a fault."""
        self.position += 1
        while not self._consume(b"}"):
            key = self._parse_key()
            self.peek()  # This skips the space before the value.
            is_event_name = key == "name" and depth == 0
            torch_name = _TORCH_NAME.match(self.text, self.position) if is_event_name else None
            if torch_name:
                self.position = torch_name.end()
                members[key] = self._unescape(torch_name[1])
            else:
                members[key] = self.parse_value(depth + 1)
            self._expect_comma_or(b"}")
        return members

    def _parse_key(self) -> str:
        key = _KEY.match(self.text, self.position)
        if key is None:
            if len(self.text) - self.position < _KEY_LOOKAHEAD_BYTES:
                raise OutOfText
            raise Unrepairable
        self.position = key.end()
        return self._unescape(key[1])

    def _parse_array(self, depth: int) -> list[Any]:
        self.position += 1
        items = []
        while not self._consume(b"]"):
            items.append(self.parse_value(depth + 1, _AFTER_ITEM))
            self._expect_comma_or(b"]")
        return items

    def _parse_string(self, after_string: re.Pattern[bytes]) -> str:
        start = self.position + 1
        end = start
        for _ in range(_MAX_STRAY_QUOTES):
            to_quote = _TO_NEXT_QUOTE.match(self.text, end)
            if to_quote is None:
                raise OutOfText
            end = to_quote.end()
            if after_string.match(self.text, end):
                self.position = end
                return self._unescape(self.text[start : end - 1])
            # The search for the closing quote does not go on beyond the string's line.
            if self.text.find(b"\n", start, end) >= 0:
                break
        raise Unrepairable

    def _parse_word(self) -> bool | int | Decimal | str | None:
        """Parse a number or a constant. A number that is not finite becomes a string, since JSON has no such number."""
        match = _WORD.match(self.text, self.position)
        if match is None:
            raise Unrepairable
        self.position = match.end()
        if self.position == len(self.text):
            raise OutOfText
        word = match[0]
        if word in _CONSTANTS:
            return _CONSTANTS[word]
        if number := _NUMBER.fullmatch(word):
            fraction, exponent = number.groups()
            if not fraction and not exponent and len(word) <= _MAX_INTEGER_LENGTH:
                return int(word)
            if math.isfinite(float(word)):
                return Decimal(word.decode())
        elif not _NOT_FINITE.fullmatch(word):
            raise Unrepairable
        self.repairs["non_finite_numbers"] += 1
        return word.decode()

    def _consume(self, character: bytes) -> bool:
        """Move past the next character if it is this one, and return whether it was."""
        if self.peek() != character:
            return False
        self.position += 1
        return True

    def _expect_comma_or(self, closing_bracket: bytes) -> None:
        """Move past a comma. A closing bracket is left for the caller, and anything else is a fault."""
        if not self._consume(b",") and self.peek() != closing_bracket:
            raise Unrepairable

    def _unescape(self, raw: bytes) -> str:
        """Return the string that these bytes between two quotes stand for, and count what they should have escaped."""
        if b"\0" in raw:
            # This is a hole in the file, which may have swallowed many events.
            raise Unrepairable
        faults = set()

        def escape_stray(match: re.Match[str]) -> str:
            stray = match[1]
            if stray is None:
                return match[0]
            faults.add("quotes" if stray == '"' else "escapes")
            return json.dumps(stray)[1:-1]

        escaped = _ESCAPE_OR_STRAY.sub(escape_stray, raw.decode(errors="replace"))
        text: str = json.loads(f'"{escaped}"')
        self.repairs.update(faults)
        # The round trip replaces lone surrogates, which cannot be written as UTF-8.
        return text.encode(errors="replace").decode()
