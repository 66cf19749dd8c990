"""Inside a job under `profiler compare --command`: have each file kept as it is, before the job first changes it.

Python's audit events tell of all that Python itself does to a file. Libraries that open files in native code are
wrapped, each where it is given the path.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from profiler.capture.private.imports import after_import
from profiler.records.kept_files import KeptFiles

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_NOT_FILES = ("/dev/", "/proc/", "/sys/")
# For each event, the positions of each path that it changes and of the open folder that this is relative to.
_CHANGES_OF_NAMES: dict[str, list[tuple[int, int]]] = {
    "os.link": [(1, 3)],
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.rmdir": [(0, 1)],
    "os.symlink": [(1, 2)],
}
# These change the file that a symbolic link leads to.
_CHANGES_OF_CONTENTS = {"open", "os.chmod", "os.truncate", "os.utime", "sqlite3.connect"}
_EVENTS = {*_CHANGES_OF_NAMES, *_CHANGES_OF_CONTENTS}
# The module, the function's path in it, and the position and name of its argument that is the file.
_NATIVE_WRITERS = (
    ("torch", "_C.PyTorchFileWriter.__init__", 1, "name"),
    ("torch", "_C.ScriptModule.save", 1, "filename"),
    ("torch", "_C.ScriptModule._save_for_mobile", 1, "filename"),
    ("torch", "_C.ScriptFunction.save", 1, "filename"),
    ("safetensors", "serialize_file", 1, "filename"),
    ("tokenizers", "Tokenizer.save", 1, "path"),
    ("pyarrow.parquet", "ParquetWriter.__init__", 1, "where"),
)


def keep_files_before_writes(folder: str) -> None:
    """For the rest of the process. If a file cannot be kept, the job's write fails, and the file stays as it is."""
    keeper = _Keeper(folder)

    # Python calls this for every id() and every import, so it does little else.
    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            keeper.before_event(event, arguments)

    sys.addaudithook(on_event)
    after_import("torch", lambda: _hide_from_compiler(on_event))
    for module, function, position, keyword in _NATIVE_WRITERS:
        after_import(module, functools.partial(_wrap_writer, keeper, module, function, position, keyword))
    after_import("tokenizers", lambda: _wrap_vocabulary_writer(keeper))
    after_import("h5py", lambda: _wrap_h5py(keeper))


class _Keeper:
    def __init__(self, folder: str) -> None:
        self._files = KeptFiles(folder)
        self._ours = os.path.dirname(folder) + os.sep
        self._thread = threading.local()

    def before_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _CHANGES_OF_NAMES:
            is_move = event == "os.rename"
            places = _CHANGES_OF_NAMES[event]
            paths = [self._keep(arguments[path], arguments[folder], False, is_move) for path, folder in places]
            if is_move and paths[0] and paths[1]:
                self._files.note_move(paths[0], paths[1])
        elif event == "sqlite3.connect":
            self._before_database(arguments[0])
        elif event != "open" or arguments[2] & _WRITING_FLAGS:
            self.before_write(arguments[0])

    def before_write(self, path: object) -> None:
        self._keep(path, None, follows_links=True)

    def _before_database(self, database: Any) -> None:
        path, _, options = os.fsdecode(database).removeprefix("file:").partition("?")
        if path not in ("", ":memory:") and "mode=ro" not in options:
            for suffix in ("", "-wal", "-journal"):
                self.before_write(path + suffix)

    def _keep(self, given: object, folder: int | None, follows_links: bool, is_move: bool = False) -> str | None:
        """Returns the full path, if that is one to keep."""
        # A file that is already open has been kept. What we write in order to keep one is not the job's.
        if not isinstance(given, str | bytes | os.PathLike) or getattr(self._thread, "is_keeping", False):
            return None
        self._thread.is_keeping = True
        try:
            path = _real_path(os.fsdecode(given), folder, follows_links)
            if path and not path.startswith(self._ours) and "__pycache__" not in path.split(os.sep):
                self._files.keep(path, with_contents=is_move)
                return path
            return None
        except OSError as error:
            remedy = "Set TMPDIR to a folder with room for a copy, or give --allow-writes"
            raise PermissionError(f"profiler compare cannot keep {given!r} as it is ({error}). {remedy}.") from None
        finally:
            self._thread.is_keeping = False


def _real_path(path: str, folder: int | None, follows_links: bool) -> str | None:
    """None for what is no file of the user's. A worker's batches come through /dev/shm, and need no keeping."""
    if folder is not None and folder >= 0:
        path = os.path.join(os.readlink(f"/proc/self/fd/{folder}"), path)
    if not path or "\0" in path:
        return None
    parent, name = os.path.split(path.rstrip("/") or "/")
    if follows_links or name in ("", ".", ".."):
        path = os.path.realpath(path)
    else:
        path = os.path.join(os.path.realpath(parent), name)
    is_in_memory_folder = path.startswith("/dev/shm/") and not name.startswith(("torch_", "sem.", "psm_"))
    return None if path.startswith(_NOT_FILES) and not is_in_memory_folder else path


def _hide_from_compiler(on_event: Callable[..., None]) -> None:
    from profiler.capture.private.torch_state import never_compile_below

    never_compile_below(on_event)


def _wrap_writer(keeper: _Keeper, module: str, function: str, position: int, keyword: str) -> None:
    *owners, name = function.split(".")
    owner = functools.reduce(getattr, owners, sys.modules[module])
    write = getattr(owner, name)

    @functools.wraps(write)
    def keep_and_write(*args: Any, **kwargs: Any) -> Any:
        keeper.before_write(args[position] if len(args) > position else kwargs.get(keyword))
        return write(*args, **kwargs)

    setattr(owner, name, keep_and_write)


def _wrap_vocabulary_writer(keeper: _Keeper) -> None:
    """It is given a folder, and names the files itself."""
    model_class = sys.modules["tokenizers"].models.Model
    save = model_class.save

    @functools.wraps(save)
    def keep_and_save(model: Any, folder: str, prefix: str | None = None, name: str | None = None) -> Any:
        start = f"{prefix or name}-" if prefix or name else ""
        for file in ("vocab.json", "vocab.txt", "merges.txt", "unigram.json"):
            keeper.before_write(os.path.join(folder, start + file))
        return save(model, folder, prefix or name)

    model_class.save = keep_and_save


def _wrap_h5py(keeper: _Keeper) -> None:
    """Its one way to open a file is also for reading, and a dataset that is only read must not be copied."""
    file_class = sys.modules["h5py"].File
    open_file = file_class.__init__

    @functools.wraps(open_file)
    def keep_and_open(file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        if mode != "r":
            keeper.before_write(name)
        open_file(file, name, mode, *args, **kwargs)

    file_class.__init__ = keep_and_open
