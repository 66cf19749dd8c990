"""
Torch turns a non-ASCII name into `unknown` and mangles quotes, so such names travel as hex.

Samples of a job's Python stacks, as they are published with its trace.
"""

import json
import re

from msgspec import Struct, field

NO_STACK = -1


class Frame(Struct, array_like=True, gc=False):
    """A stack is the index of its innermost frame. A frame comes after its caller."""

    caller: int
    file: int
    line: int
    function: str


class Stacks(Struct):
    files: list[str] = []
    is_user_file: list[bool] = []
    frames: list[Frame] = []


class LoaderWait(Struct, array_like=True, gc=False):
    """A sample at which the thread was waiting for a DataLoader's workers."""

    sample: int
    batch: int
    """Counted from the start of the epoch."""
    workers: int
    busy_workers: int | None
    """None if no worker answered."""
    stack: int
    """Of the worker whose batch is next."""


class BusyThread(Struct, array_like=True, gc=False):
    """The other Python thread that worked most since the sample before."""

    sample: int
    name: str
    stack: int
    stepping_cpu_ns: int
    """What the sampled thread used meanwhile."""
    held_up_ns: int
    """How long the sampled thread waited for the GIL meanwhile."""


class Samples(Struct):
    """Of the thread that steps."""

    began_ns: int = 0
    """Unix time."""
    after_ns: list[int] = []
    weight_ns: list[int] = []
    """How much time each stands for."""
    stack: list[int] = []
    stacks: Stacks = field(default_factory=Stacks)
    loop_stack: int = NO_STACK
    """From where step() was called."""
    loader_waits: list[LoaderWait] = []
    busy_threads: list[BusyThread] = []


PREFIX = "span-utf8:"
_SAFE = re.compile(r"[ !#-\[\]-~]+")
_ENCODED = re.compile(b'"' + PREFIX.encode() + b'((?:[0-9a-f]{2})*)"')


def encode_name(name: str) -> str:
    if _SAFE.fullmatch(name) and not name.startswith(PREFIX):
        return name
    return PREFIX + name.encode(errors="replace").hex()


def decode_names(text: bytes) -> tuple[bytes, int]:
    """Restore every encoded name in a piece of JSON, and count them."""

    def restore(found: re.Match[bytes]) -> bytes:
        return json.dumps(bytes.fromhex(found[1].decode()).decode(errors="replace"), ensure_ascii=False).encode()

    return _ENCODED.subn(restore, text)
