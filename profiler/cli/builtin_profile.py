"""Give `profiler compare` a built-in `profile` while it imports the user's files."""

import builtins
import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def tolerating_profile_decorator() -> Iterator[None]:
    """Files written for kernprof use `@profile` without importing it."""
    is_ours = not hasattr(builtins, "profile")
    if is_ours:
        vars(builtins)["profile"] = lambda function: function
    try:
        yield
    finally:
        if is_ours:
            del vars(builtins)["profile"]
