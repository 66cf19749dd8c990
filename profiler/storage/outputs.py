"""Write a file that the user has named, without doing harm.

Only a file of the kind that we are about to write is replaced, and never an input. A pipe or a device is written to.
Text in a CSV file is kept from becoming a formula when a spreadsheet opens it.
"""

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from profiler.common.errors import ProfilerError
from profiler.common.urls import is_url
from profiler.storage import file_systems
from profiler.storage.file_kinds import first_bytes, split_nsight_part

# The file descriptors of standard output and standard error.
_STANDARD_STREAMS = (1, 2)
_FORMULA_SIGNS = ("=", "+", "-", "@")
_FORMULA_WHITESPACE = ("\t", "\r")


@dataclass(frozen=True)
class OutputKind:
    """A kind of file that we write, and so may replace."""

    name: str
    """What a message calls it, as in "it is not a report of ours"."""
    beginning: bytes
    """A pattern that the first bytes of every such file match, once it is decompressed."""


@contextlib.contextmanager
def open_output(path: str, kind: OutputKind, inputs: Iterable[str] = ()) -> Iterator[BinaryIO]:
    """Open `path` for writing, if `require_replaceable` allows it.

    A file appears whole or not at all. A link to it stays a link, and it keeps its permissions.
    """
    require_replaceable(path, kind, inputs)
    if is_url(path):
        with file_systems.create(path) as file:
            yield file
    elif is_stream(path):
        with open(path, "ab") as file:
            yield file
    else:
        target = Path(os.path.realpath(path))
        with file_systems.atomic_file(target, keeps_permissions=True) as file:
            yield file


def is_stream(path: str) -> bool:
    """Return whether `path` is a pipe, a terminal, or the file that this process's own output is redirected to."""
    try:
        status = os.stat(path)
        if stat.S_ISFIFO(status.st_mode) or stat.S_ISCHR(status.st_mode):
            return True
        return any(os.path.samestat(status, os.fstat(stream)) for stream in _STANDARD_STREAMS)
    except OSError:
        return False


def require_replaceable(path: str, kind: OutputKind, inputs: Iterable[str] = ()) -> None:
    """Raise ProfilerError if `path` is an input, or holds anything but an earlier, writable file of this kind."""
    if not file_systems.exists(path):
        return
    if any(_holds_input(path, input_path) for input_path in inputs):
        raise ProfilerError(f"{path} is one of the inputs, so it is left as it is. Choose another name.")
    if is_stream(path):
        return
    if not is_url(path) and not os.path.isfile(path):
        raise ProfilerError(f"{path} is a folder or a disk. Give the name of a file.")
    if file_systems.file_size(path) and not re.match(kind.beginning, first_bytes(path), re.DOTALL):
        raise ProfilerError(
            f"{path} exists and is not {kind.name}, so it is left as it is. Choose another name, or delete it first."
        )
    if not is_url(path) and not os.access(path, os.W_OK):
        raise ProfilerError(f"{path} is write-protected, so it is left as it is. Choose another name.")


def escape_csv_cell(cell: object) -> object:
    """Return a CSV cell with a quote before text that a spreadsheet would take for a formula, and without NULs."""
    if not isinstance(cell, str):
        return cell
    text = cell.replace("\0", "\ufffd")
    if cell.lstrip().startswith(_FORMULA_SIGNS) or cell.startswith(_FORMULA_WHITESPACE):
        return "'" + text
    return text


def _holds_input(path: str, input_path: str) -> bool:
    """Return whether `path` is that input, or the archive or the Nsight Systems export that the input is inside."""
    member = file_systems.split_member(input_path)
    if member:
        input_path, _ = member
    input_file, _ = split_nsight_part(input_path)
    try:
        return input_file == path or os.path.samefile(input_file, path)
    except OSError:
        return False
