"""Python imports this at the start of each process below `profiler run` or `profiler compare`. See `run_orders.py`."""

import os
import sys


def _follow_orders() -> None:
    imported_by_python = list(sys.modules)
    try:
        from profiler.integrations.child_process import follow_orders

        follow_orders(imported_by_python)
    except Exception:  # The process may be another Python, which lacks the profiler, or may have other variables.
        if "PROFILER_KEPT_FILES" in os.environ:
            sys.addaudithook(_refuse_torch)


def _refuse_torch(event: str, arguments: tuple[object, ...]) -> None:
    """It would train to its end, with no step counted and nothing to protect the user's checkpoints."""
    if event == "import" and arguments[0] == "torch":
        raise SystemExit(f"profiler compare needs step-profiler in {sys.executable}. Install it there.")


_ours = sys.modules.pop(__name__)
sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
_follow_orders()
try:
    __import__(__name__)  # The one that Python would have found without ours.
except ModuleNotFoundError as error:
    if error.name != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _ours)
