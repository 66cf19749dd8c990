"""Python imports this at the start of each process below `profiler run`. See `run_orders.py`."""

import contextlib
import importlib
import os
import sys

_ours = sys.modules.pop(__name__)
sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
# The process may be another Python, which lacks the profiler, or may have been given other variables.
with contextlib.suppress(Exception):
    importlib.import_module("profiler.integrations.child_process").follow_orders()
try:
    importlib.import_module(__name__)  # The one that Python would have found without ours.
except ModuleNotFoundError as error:
    if error.name != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _ours)
