"""Replace an attribute of a class or a module, and put it back."""

from collections.abc import Callable
from typing import Any

Undo = Callable[[], None]
_ABSENT = object()


def patch(owner: object, name: str, replacement: Any) -> Undo:
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, replacement)

    def undo() -> None:
        # If other code has wrapped ours since, removing ours would remove theirs too. Ours then stays below it.
        if vars(owner).get(name) is not replacement:
            return
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    return undo
