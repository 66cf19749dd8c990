"""Have each file copied before a job under `profiler compare --command` first changes it.

Python's audit events tell of all that Python itself does to a file. Libraries that open files in native code are
wrapped, each where it is given the path. Every Python process of the job imports this as it starts, so it must stay
light.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from profiler.capture.private.imports import after_import
from profiler.records.kept_files import KeptFiles


class _PathArgument(NamedTuple):
    """Where a path stands among the arguments of an audit event."""

    path_index: int
    dir_fd_index: int
    """The position of the open folder that the path is relative to."""


class _NativeWriter(NamedTuple):
    """A function that writes a file without an audit event, and its argument that names the file."""

    module: str
    function: str
    """The dotted path to the function inside its module."""
    position: int
    keyword: str


_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/")
_SHARED_MEMORY_FOLDER = "/dev/shm/"
# A DataLoader worker's batches come through such files in shared memory, which need no keeping.
_SHARED_MEMORY_PREFIXES = ("torch_", "sem.", "psm_")
_SQLITE_SUFFIXES = ("", "-wal", "-journal")
_VOCABULARY_FILES = ("vocab.json", "vocab.txt", "merges.txt", "unigram.json")

# These events add, remove or move a name. They change a symbolic link itself, and not the file that it leads to.
_EVENTS_CHANGING_NAMES = {
    "os.link": [_PathArgument(path_index=1, dir_fd_index=3)],
    "os.mkdir": [_PathArgument(path_index=0, dir_fd_index=2)],
    "os.remove": [_PathArgument(path_index=0, dir_fd_index=1)],
    "os.rename": [_PathArgument(path_index=0, dir_fd_index=2), _PathArgument(path_index=1, dir_fd_index=3)],
    "os.rmdir": [_PathArgument(path_index=0, dir_fd_index=1)],
    "os.symlink": [_PathArgument(path_index=1, dir_fd_index=2)],
}
# These events change the file that a symbolic link leads to. The path is their first argument.
_EVENTS_CHANGING_CONTENTS = {"open", "os.chmod", "os.truncate", "os.utime", "sqlite3.connect"}
_EVENTS = {*_EVENTS_CHANGING_NAMES, *_EVENTS_CHANGING_CONTENTS}

_NATIVE_WRITERS = (
    _NativeWriter("torch", "_C.PyTorchFileWriter.__init__", 1, "name"),
    _NativeWriter("torch", "_C.ScriptModule.save", 1, "filename"),
    _NativeWriter("torch", "_C.ScriptModule._save_for_mobile", 1, "filename"),
    _NativeWriter("torch", "_C.ScriptFunction.save", 1, "filename"),
    _NativeWriter("safetensors", "serialize_file", 1, "filename"),
    _NativeWriter("tokenizers", "Tokenizer.save", 1, "path"),
    _NativeWriter("pyarrow.parquet", "ParquetWriter.__init__", 1, "where"),
)


def keep_files_before_writes(folder: str) -> None:
    """For the rest of this process, copy each file into `folder` before it is first changed.

    If a file cannot be kept, the job's write fails, and the file stays as it is.
    """
    keeper = _FileKeeper(folder)

    # Python calls this for every id() and every import, so it does little else.
    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            keeper.before_event(event, arguments)

    sys.addaudithook(on_event)
    after_import("torch", lambda: _hide_from_compiler(on_event))
    for writer in _NATIVE_WRITERS:
        after_import(writer.module, functools.partial(_wrap_native_writer, keeper, writer))
    after_import("tokenizers", lambda: _wrap_vocabulary_writer(keeper))
    after_import("h5py", lambda: _wrap_h5py(keeper))


class _FileKeeper:
    """Works out which paths an operation is about to change, and has them kept."""

    def __init__(self, folder: str) -> None:
        self._kept_files = KeptFiles(folder)
        self._our_folder = os.path.dirname(folder) + os.sep
        self._thread_state = threading.local()

    def before_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS_CHANGING_NAMES:
            self._before_change_of_names(event, arguments)
        elif event == "sqlite3.connect":
            self._before_opening_database(arguments[0])
        elif event == "open":
            flags = arguments[2]
            if flags & _WRITING_FLAGS:
                self.before_write(arguments[0])
        else:
            self.before_write(arguments[0])

    def before_write(self, target: object) -> None:
        self._keep(target, dir_fd=None, follows_links=True)

    def _before_change_of_names(self, event: str, arguments: tuple[Any, ...]) -> None:
        is_move = event == "os.rename"
        paths = []
        for path_index, dir_fd_index in _EVENTS_CHANGING_NAMES[event]:
            path = self._keep(arguments[path_index], arguments[dir_fd_index], follows_links=False, is_move=is_move)
            paths.append(path)
        if is_move:
            source, destination = paths
            if source and destination:
                self._kept_files.note_move(source, destination)

    def _before_opening_database(self, database: str | bytes | os.PathLike[str]) -> None:
        path, _, options = os.fsdecode(database).removeprefix("file:").partition("?")
        if path not in ("", ":memory:") and "mode=ro" not in options:
            for suffix in _SQLITE_SUFFIXES:
                self.before_write(path + suffix)

    def _keep(self, target: object, dir_fd: int | None, follows_links: bool, is_move: bool = False) -> str | None:
        """Keep the file that `target` names, and return its full path. Return None if it needs no keeping."""
        if not isinstance(target, str | bytes | os.PathLike):
            return None  # A file that is already open has been kept.
        if getattr(self._thread_state, "is_keeping", False):
            return None  # What we write in order to keep a file is not the job's.
        self._thread_state.is_keeping = True
        try:
            path = _real_path(os.fsdecode(target), dir_fd, follows_links)
            if not path or path.startswith(self._our_folder) or "__pycache__" in path.split(os.sep):
                return None
            self._kept_files.keep(path, with_contents=is_move)
            return path
        except OSError as error:
            remedy = "Set TMPDIR to a folder with room for a copy, or give --allow-writes"
            raise PermissionError(f"profiler compare cannot keep {target!r} as it is ({error}). {remedy}.") from None
        finally:
            self._thread_state.is_keeping = False


def _real_path(path: str, dir_fd: int | None, follows_links: bool) -> str | None:
    """Return the absolute path, or None for what is no file of the user's."""
    if dir_fd is not None and dir_fd >= 0:
        path = os.path.join(os.readlink(f"/proc/self/fd/{dir_fd}"), path)
    if not path or "\0" in path:
        return None
    parent, name = os.path.split(path.rstrip("/") or "/")
    if follows_links or name in ("", ".", ".."):
        path = os.path.realpath(path)
    else:
        path = os.path.join(os.path.realpath(parent), name)
    if path.startswith(_SHARED_MEMORY_FOLDER):
        return None if name.startswith(_SHARED_MEMORY_PREFIXES) else path
    return None if path.startswith(_SYSTEM_FOLDERS) else path


def _hide_from_compiler(on_event: Callable[..., None]) -> None:
    from profiler.capture.private.torch_state import never_compile_below

    never_compile_below(on_event)


def _wrap_native_writer(keeper: _FileKeeper, writer: _NativeWriter) -> None:
    *owner_names, function_name = writer.function.split(".")
    owner = functools.reduce(getattr, owner_names, sys.modules[writer.module])
    write = getattr(owner, function_name)
    position = writer.position
    keyword = writer.keyword

    @functools.wraps(write)
    def keep_and_write(*args: Any, **kwargs: Any) -> Any:
        target = args[position] if len(args) > position else kwargs.get(keyword)
        keeper.before_write(target)
        return write(*args, **kwargs)

    setattr(owner, function_name, keep_and_write)


def _wrap_vocabulary_writer(keeper: _FileKeeper) -> None:
    """Wrap `tokenizers.models.Model.save`, which is given a folder and names the files itself."""
    model_class = sys.modules["tokenizers"].models.Model
    save = model_class.save

    @functools.wraps(save)
    def keep_and_save(model: Any, folder: str, prefix: str | None = None, name: str | None = None) -> Any:
        prefix = prefix or name
        for file_name in _VOCABULARY_FILES:
            full_name = f"{prefix}-{file_name}" if prefix else file_name
            keeper.before_write(os.path.join(folder, full_name))
        return save(model, folder, prefix)

    model_class.save = keep_and_save


def _wrap_h5py(keeper: _FileKeeper) -> None:
    """Wrap `h5py.File`. It opens files for reading too, and a dataset that is only read must not be copied."""
    file_class = sys.modules["h5py"].File
    open_file = file_class.__init__

    @functools.wraps(open_file)
    def keep_and_open(file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        if mode != "r":
            keeper.before_write(name)
        open_file(file, name, mode, *args, **kwargs)

    file_class.__init__ = keep_and_open
