"""Name a process after the function or the script that it runs.

The function is read off the stack, since a pool's worker is only told of it with each task.
"""

import inspect
import os
import sys
import threading
import traceback
from types import FrameType

from profiler.common.stacks import is_user_code
from profiler.common.units import printable

# A process runs the user's work below one of these functions, each given with its module.
_MULTIPROCESSING_ENTRY = ("multiprocessing.process", "_bootstrap")
_RAY_ENTRY = ("ray._private.worker", "main_loop")
# The functions of these packages only pass a call on.
_PASSING_PACKAGES = {"torch", "profiler", "ray", "joblib", "loky", "dask", "distributed", *sys.stdlib_module_names}
# A method of one of these names says less than its class does.
_PLAIN_METHODS = ("run", "__call__")
_MAX_ROLE_LENGTH = 100


def find_role() -> str:
    """Return the name of this process's target, task or Ray actor, or else that of its script."""
    entry, frames = _frames_below_entry()
    role = _ray_actor_class() if entry == _RAY_ENTRY else None
    if entry and not role:
        role = next((_function_name(frame) for frame in frames if not _only_passes_on(frame)), None)
    return printable(role or _script_name())[:_MAX_ROLE_LENGTH]


def is_ray_worker() -> bool:
    entry, _ = _frames_below_entry()
    return entry == _RAY_ENTRY


def _frames_below_entry() -> tuple[tuple[str, str] | None, list[FrameType]]:
    """Return the main thread's innermost entry, and the frames below it, outermost first.

    A forked child has its parent's frames further out. Ray runs some work on other threads, so this one's follow.
    """
    main_frame = sys._current_frames().get(threading.main_thread().ident or 0)
    frames: list[FrameType] = []
    if threading.current_thread() is not threading.main_thread():
        frames += [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    for frame, _ in traceback.walk_stack(main_frame):
        function = (frame.f_globals.get("__name__", ""), frame.f_code.co_name)
        if function in (_MULTIPROCESSING_ENTRY, _RAY_ENTRY):
            return function, frames[::-1]
        frames.append(frame)
    return None, []


def _only_passes_on(frame: FrameType) -> bool:
    """Return whether the frame is a pool's, a lambda's, a comprehension's or a decorator's."""
    code = frame.f_code
    takes_anything = code.co_argcount == 0 and code.co_flags & inspect.CO_VARARGS
    if code.co_name.startswith("<") or (takes_anything and code.co_freevars):
        return True
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in _PASSING_PACKAGES and not is_user_code(code.co_filename)


def _function_name(frame: FrameType) -> str:
    code = frame.f_code
    if code.co_name in _PLAIN_METHODS and code.co_varnames[:1] == ("self",):
        return type(frame.f_locals.get("self")).__name__
    return code.co_name


def _ray_actor_class() -> str | None:
    """Return the class of the actor that this worker of Ray holds, or None if it runs tasks."""
    worker = getattr(sys.modules.get(_RAY_ENTRY[0]), "global_worker", None)
    return next((type(actor).__name__ for actor in getattr(worker, "actors", {}).values()), None)


def _script_name() -> str:
    """Return `train.py`, or `package.train` for a module that was run with -m."""
    module_name = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", "__main__")
    if module_name != "__main__":
        return module_name.removesuffix(".__main__")
    program = sys.argv[0] if sys.argv else ""
    return name_script(program)


def name_script(program: str) -> str:
    """Return the role of a process that runs this script or module."""
    if program in ("", "-", "-c"):
        return "python"
    return printable(os.path.basename(os.path.normpath(program)))
