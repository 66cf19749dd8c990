"""Takes its function from the module beside it."""

from impl import work

__all__ = ["work"]
