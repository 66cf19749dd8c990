"""What `profiler run` was asked to do, and how that reaches the Python processes that its script starts.

They inherit variables. One puts `child_site` on their import path, and Python imports its `sitecustomize` at start.
This file runs in every one of them, so it imports little.
"""

import base64
import os
import pickle
from typing import NamedTuple

VARIABLE = "PROFILER_RUN_ORDERS"
COMPARE_VARIABLE = "PROFILER_COMPARE_ORDERS"
KEPT_FILES_VARIABLE = "PROFILER_KEPT_FILES"
"""Under `profiler compare`, the folder that keeps the user's files as they were."""
FOLDER_VARIABLE = "PROFILER_SCRIPT_FOLDER"
"""For the processes of multiprocessing, which are only told their import path once they have started."""
_SITE_FOLDER = os.path.join(os.path.dirname(__file__), "child_site")
is_launcher = False


class RunOrders(NamedTuple):
    pickled_config: bytes
    on_forward: bool
    only: str | None
    is_monitored: bool
    notes_folder: str
    """Each process that is profiled leaves a note here for the launcher."""
    has_default_window: bool
    """Nobody has chosen its steps. So it is kept small, and is repeated if the steps have not settled by then."""


def pass_on(orders: RunOrders) -> None:
    global is_launcher
    is_launcher = True
    os.environ[VARIABLE] = base64.b64encode(pickle.dumps(tuple(orders))).decode()
    os.environ["PYTHONPATH"] = python_path_with_site()


def python_path_with_site() -> str:
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path and path != _SITE_FOLDER]
    return os.pathsep.join([_SITE_FOLDER, *paths])


def inherited_orders() -> RunOrders:
    return RunOrders(*pickle.loads(base64.b64decode(os.environ[VARIABLE])))
