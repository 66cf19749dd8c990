"""How a job has ended, from the exception that ends it."""

import re
import traceback

from profiler.store.attempt import Failure
from profiler.store.journal_notes import STOP_WAS_CALLED, Ended
from profiler.store.places import printable
from profiler.user_code import Frame, name_line, own_line

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|remote process exit|Timed out waiting|operation timeout"
)


def is_failure(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return error.code not in (None, 0) or _is_from_outside(error)
    return error is not None and not isinstance(error, GeneratorExit | StopIteration)


def ended_note(reason: str, error: BaseException | None, at: int) -> Ended:
    if error is None or not is_failure(error):
        return Ended(reason or STOP_WAS_CALLED, at)
    if isinstance(error, SystemExit) and isinstance(error.__context__, Exception):
        error = error.__context__  # torch.multiprocessing exits with status 1 in place of the error.
    name = printable(type(error).__name__)
    stack = [
        Frame(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    return Ended(
        f"the job ended with {name}",
        at,
        has_lost_a_peer=isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error))),
        ending="killed" if _is_from_outside(error) else "failed",
        failure=Failure(name, printable(name_line(*own_line(stack))) if stack else None),
    )


def _is_from_outside(error: BaseException) -> bool:
    """Lightning turns SIGTERM into an exception of that name."""
    return isinstance(error, KeyboardInterrupt) or "SIGTERM" in type(error).__name__
