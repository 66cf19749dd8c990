"""The first of our code to run in each Python process below `profiler run` or `profiler compare`.

Python imports it at start, since its folder is on PYTHONPATH: see `run_orders.py`. It takes that folder off the import
path, hands over to `child_process.py`, and then imports the `sitecustomize` that it has hidden, if there is one.
"""

import os
import sys


def _follow_orders() -> None:
    imported_by_python = list(sys.modules)
    try:
        from profiler.integrations.child_process import follow_orders

        follow_orders(imported_by_python)
    except Exception:
        # The process may be another Python, which lacks the profiler, or it may have other environment variables.
        if "PROFILER_KEPT_FILES" in os.environ:
            sys.addaudithook(_refuse_torch)


def _refuse_torch(event: str, arguments: tuple[object, ...]) -> None:
    """End the process if it imports torch.

    Otherwise it would train to its end, with no step counted and nothing to protect the user's checkpoints.
    """
    if event == "import" and arguments[0] == "torch":
        raise SystemExit(f"profiler compare needs step-profiler in {sys.executable}. Install it there.")


_this_module = sys.modules.pop(__name__)
sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
_follow_orders()
try:
    __import__(__name__)  # This finds the module that Python would have found without ours.
except ModuleNotFoundError as error:
    if error.name != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _this_module)
