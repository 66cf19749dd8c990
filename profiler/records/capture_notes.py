"""What a capture notes beside torch's events, and how the names of ranges get through torch unharmed.

`CaptureNotes` is the one declaration of the notes. The job fills it in as part of the manifest, the worker copies its
fields into the trace's `stepProfiler` metadata, and `read_notes` gets them back from there. To note something more, add
a field with a default to it, and fill that field in a collector (see capture/collectors/base.py).
"""

import contextlib
import itertools
import json
import re
from typing import Annotated, Any

import msgspec
from msgspec import Struct, field

from profiler.common.ranks import Rank
from profiler.common.stacks import Location, Stack, claim_file
from profiler.common.waits import ThreadState
from profiler.records.compile_history import CompileHistory
from profiler.records.memory import HeldMemory
from profiler.records.step_on import StepFound

NO_STACK = -1
"""Stands for the index of a stack where there is none."""

_ENCODED_NAME_PREFIX = "span-utf8:"
_ENCODED_NAME = re.compile(b'"' + _ENCODED_NAME_PREFIX.encode() + b'((?:[0-9a-f]{2})*)"')
# Torch leaves printable ASCII alone, except for the double quote and the backslash.
_NAME_THAT_TORCH_KEEPS = re.compile(r"[ !#-\[\]-~]+")
_WHOLE_NUMBER = re.compile(r"(\d{1,18})(\.0*)?")

CollectiveCall = tuple[int, str, str, int | None]
"""When it was called in Unix nanoseconds, its name in the trace, its group, and the global rank of its peer."""
_Size = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]


class Crowding(Struct):
    """The threads that wanted a core during a window, and the cores that the process may use."""

    cores: int
    operator_threads: int
    """How many threads torch uses for one operator."""
    ranks_on_host: int
    runnable_threads: float
    """How many of the process's threads were running or ready to run, on average."""


class CoreUse(Struct, gc=False):
    """How many cores a rank uses, and how many it may use."""

    used: float
    """How many cores a rank and its DataLoader workers kept busy, on average."""
    available: float
    """The rank's share of the cores that the job may use on its host."""


class MaskCount(Struct, gc=False):
    """The tokens in one attention mask."""

    rows: _Size
    width: _Size
    longest: _Size
    """The real tokens in the row that has most of them."""
    real: _Size
    """The tokens in all rows that are not padding."""
    where: str | None = None
    """The short text for `location`."""
    location: Location | None = None
    """The line that gave the mask to the model, or took it from a DataLoader."""


class CaptureNotes(Struct, kw_only=True):
    """What one rank knows of its capture, and torch's trace does not say.

    Each field is a key of the trace's `stepProfiler` metadata, in this order. Each needs a default, since a trace may
    come from an older release or from another tool. Keep long values last: `source` is looked for near a trace's start.
    """

    # Which capture this is.
    run: str | None = None
    rank: Rank | None = None
    world_size: Rank | None = None
    selected_ranks: str | None = None
    host: str | None = None
    source: str | None = None
    """What asked for the capture, such as the schedule or the monitor."""
    steps: list[int] = []
    partial: str | None = None
    """Why the capture ended early, if it did."""
    unfinished_step: int | None = None
    """The step that was recorded only in part, if there is one."""
    options: dict[str, Any] = {}
    versions: dict[str, str] = {}
    metadata: dict[str, Any] = {}
    """What the request for the capture came with."""

    # What was measured around it.
    pause_ms: float | None = None
    """How long the job stood still when the window ended."""
    unrecorded_step_ms: float | None = None
    """The usual step just before the window, or after an early one. Recording makes a step longer."""
    unrecorded_wait_ms: float | None = None
    """The part of that spent waiting for a DataLoader. Its workers may keep up only with the slower, recorded step."""
    starved_share: float | None = None
    """The part of the window in which the recording thread was ready to run but had no core."""
    marks_waits: bool = False
    """Whether each wait for a collective that Python made is a range in the trace."""
    calls: list[CollectiveCall] = []
    """What torch's events do not say of collectives on the host."""
    module_names: dict[str, str] = {}
    """The user's name for each module that the trace has."""
    call_lines: list[tuple[int, int]] = []
    """When each call from the user's code began, in Unix nanoseconds, and the line that made it."""
    crowding: Crowding | None = None
    core_use: CoreUse | None = None
    masks: list[MaskCount] = []
    compiled: CompileHistory | None = None
    spare_bytes: int | None = None
    """The memory that the steps leave free at their peak, on the device or else on the host."""
    held: list[HeldMemory] = []
    """The memory that was held when the window ended."""
    batch: int | None = None
    """The largest batch size that was seen. Only a window with memory events looks for it."""
    step_on: StepFound | None = None
    """What `profiler run` has taken for a step. It is None where the script calls step() itself."""
    is_samples_only: bool = False
    """Whether torch recorded nothing, so that the trace's events are all made from `samples`."""
    steps_made: int | None = None
    """How many steps the job finished during a capture of seconds."""
    thread_steps: list[tuple[int, int, int]] = []
    """Each step with its start and end in Unix nanoseconds, where several threads stepped. Torch marks one's alone."""
    samples: str = ""
    """`Samples` as JSON text, which costs the job least to write.

    The trace has them as an object. `read_notes` leaves that out, since its reader must warn if it is damaged.
    """


class Frame(Struct, array_like=True, gc=False):
    """One frame of a sampled stack. A frame is stored after its caller."""

    caller: int
    """An index into `Stacks.frames`, or NO_STACK for the outermost frame."""
    file: int
    """An index into `Stacks.files`."""
    line: int
    function: str


class Stacks(Struct):
    """Stacks that share their common frames. A stack is known by the index of its innermost frame."""

    files: list[str] = []
    is_user_file: list[bool] = []
    frames: list[Frame] = []

    def __post_init__(self) -> None:
        """Only the job knows which installed packages are the user's. A process that reads this learns it here."""
        for file in self.user_files():
            claim_file(file)

    def user_files(self) -> set[str]:
        return set(itertools.compress(self.files, self.is_user_file))

    def stack(self, number: int) -> Stack:
        """Return the stack with this number, which is empty for NO_STACK. Raises IndexError if it is damaged."""
        stack = []
        while number != NO_STACK:
            frame = self.frames[number]
            if not NO_STACK <= frame.caller < number:
                raise IndexError("a frame is stored before its caller")
            stack.append(Location(self.files[frame.file], frame.line, frame.function))
            number = frame.caller
        return stack[::-1]


class LoaderWait(Struct, array_like=True, gc=False):
    """A sample at which the thread was waiting for a DataLoader's workers."""

    sample: int
    batch: int
    """The number of the awaited batch, counted from the start of the epoch."""
    workers: int
    busy_workers: int | None
    """None if no worker answered."""
    stack: int
    """The stack of the worker whose batch is next."""


class BusyThread(Struct, array_like=True, gc=False):
    """The other Python thread that worked most since the sample before."""

    sample: int
    name: str
    stack: int
    stepping_cpu_ns: int
    """The CPU time that the sampled thread used meanwhile."""
    held_up_ns: int
    """How long the sampled thread waited for the GIL meanwhile."""


class ThreadSample(Struct, array_like=True, gc=False):
    """What another of the job's threads was doing at a sample. One that waits outside the user's code has none."""

    sample: int
    thread: int
    """Python's id of the thread."""
    name: str
    stack: int
    state: ThreadState
    kernel_share: float


class WaitedFor(Struct, array_like=True, gc=False):
    """The thread or the process of the job that the sampled thread was waiting for at a sample."""

    sample: int
    name: str
    """For people, such as `the process rollout`."""
    stack: int


class Samples(Struct):
    """Samples of the Python stack of the thread that calls step(). The first three lists have an item for each."""

    began_ns: int = 0
    """When sampling began, in Unix time."""
    after_ns: list[int] = []
    """How long after `began_ns` each sample was taken."""
    weight_ns: list[int] = []
    """How much time each sample stands for."""
    stack: list[int] = []
    stacks: Stacks = field(default_factory=Stacks)
    loop_stack: int = NO_STACK
    """The stack from which step() was called."""
    loader_waits: list[LoaderWait] = []
    busy_threads: list[BusyThread] = []
    state: list[ThreadState] = []
    """This and the next two lists have an item for each sample too. They are empty in a trace from before 0.8."""
    kernel_share: list[float] = []
    """The part of the thread's CPU time since the sample before that it spent in the operating system's kernel."""
    thread: list[int] = []
    """Python's id of the sampled thread. The monitor samples whichever thread has stepped last."""
    other_threads: list[ThreadSample] = []
    waited_for: list[WaitedFor] = []


def notes_as_metadata(notes: CaptureNotes) -> dict[str, Any]:
    """Return the notes as a trace's metadata has them. The fields that a manifest adds are left out."""
    metadata = {name: getattr(notes, name) for name in CaptureNotes.__struct_fields__}
    metadata["samples"] = json.loads(notes.samples or "null")
    return metadata


def read_notes(metadata: object) -> CaptureNotes:
    """Read a trace's `stepProfiler` metadata. A field that is absent or damaged gets its default, and the rest stay."""
    notes = CaptureNotes()
    if not isinstance(metadata, dict):
        return notes
    for declared in msgspec.structs.fields(CaptureNotes):
        if declared.name in metadata:
            # msgspec raises the second for text that is not valid UTF-8, where a number was expected.
            with contextlib.suppress(msgspec.ValidationError, UnicodeEncodeError):
                setattr(notes, declared.name, _convert(metadata[declared.name], declared.type))
    return notes


def encode_name(name: str) -> str:
    """Return a name for a range that torch will not damage. `decode_names` restores it.

    Torch turns a non-ASCII name into `unknown` and mangles quotes, so such names travel as hex.
    """
    if _NAME_THAT_TORCH_KEEPS.fullmatch(name) and not name.startswith(_ENCODED_NAME_PREFIX):
        return name
    return _ENCODED_NAME_PREFIX + name.encode(errors="replace").hex()


def decode_names(text: bytes) -> tuple[bytes, int]:
    """Restore every encoded name in a piece of JSON, and count them."""

    def restore(match: re.Match[bytes]) -> bytes:
        name = bytes.fromhex(match[1].decode()).decode(errors="replace")
        return json.dumps(name, ensure_ascii=False).encode()

    return _ENCODED_NAME.subn(restore, text)


def as_whole_number(value: object) -> int | None:
    """Return the whole number that a tool which rewrote a trace has saved as "0" or 0.0, or None if it is none."""
    match = _WHOLE_NUMBER.fullmatch(str(value).strip()) if isinstance(value, str | float) else None
    return int(match[1]) if match else None


def _convert(value: object, wanted_type: Any) -> object:
    """Convert a value from JSON, and accept a whole number in the forms that other tools give it."""
    try:
        return msgspec.convert(value, wanted_type)
    except msgspec.ValidationError:
        whole_number = as_whole_number(value)
        if whole_number is None:
            raise
        return msgspec.convert(whole_number, wanted_type)
