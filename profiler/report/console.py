"""Printing to a terminal, such that names from traces stay plain text: no markup, and no escape codes."""

import re
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""Control codes, line separators, marks that change the direction of text, and surrogates."""
_PIPE_WIDTH = 150
"""The width of output that does not go to a terminal."""
_MAX_CELL_LENGTH = 70
_ELLIPSIS = "..."


def new_console(stream: TextIO | None = None) -> Console:
    """Return a console that writes to the stream, or else to stdout, and interprets nothing that it prints."""
    stream = stream or sys.stdout
    width = None if stream.isatty() else _PIPE_WIDTH
    # In a notebook, rich would display its output there and write nothing to the stream.
    return Console(file=stream, markup=False, highlight=False, emoji=False, width=width, force_jupyter=False)


def say(console: Console, text: str, style: str = "") -> None:
    """Print one line, and leave it to the terminal to wrap, so that paths can be copied and sentences searched for."""
    console.print(_plain_text(text, style), soft_wrap=True)


def new_table(headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> Table:
    """Return a table whose first `text_columns` columns are aligned left. The rest hold numbers, and align right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, header_style="bold")
    for index, header in enumerate(headers):
        table.add_column(_plain_text(header), justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    return table


def strip_control_codes(text: str) -> str:
    """Replace each control character with its escape, as Python would write it in a string."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def _cell(text: str) -> Text:
    if len(text) > _MAX_CELL_LENGTH:
        text = text[: _MAX_CELL_LENGTH - len(_ELLIPSIS)] + _ELLIPSIS
    return _plain_text(text)


def _plain_text(text: str, style: str = "") -> Text:
    return Text(strip_control_codes(text), style)
