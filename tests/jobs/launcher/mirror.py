"""Prints how it was started, then fails in the way that its argument names."""

import pickle
import sys


class Mine:
    pass


print(sys.argv, __name__, __file__, __spec__ and __spec__.name, sys.path[0], "torch" in sys.modules)
print(type(pickle.loads(pickle.dumps(Mine()))))
# The test puts this where only the right sys.path finds it.
import sibling  # noqa: E402, F401


def fail():
    raise {"exit": SystemExit(7), "error": OSError("mine"), "interrupt": KeyboardInterrupt()}[sys.argv[1]]


fail()
