"""What `profiler run` was asked to do, and how that reaches the Python processes that its script starts.

Those processes inherit environment variables. One holds the orders. Another, PYTHONPATH, puts the folder `child_site`
on their import path, so that Python imports our `sitecustomize` as it starts. `profiler compare --command` reaches its
jobs in the same way.

Every such process imports this file, whether it uses torch or not. So it may import only light standard modules.
"""

import base64
import os
import pickle
from typing import NamedTuple

from profiler.records.step_on import StepChoice

RUN_VARIABLE = "PROFILER_RUN_ORDERS"
"""Under `profiler run`, it holds the encoded RunOrders."""
COMPARE_VARIABLE = "PROFILER_COMPARE_ORDERS"
"""Under `profiler compare`, it holds the LaunchOrders as JSON."""
KEPT_FILES_VARIABLE = "PROFILER_KEPT_FILES"
"""Under `profiler compare`, it names the folder that keeps the user's files as they were."""
SCRIPT_FOLDER_VARIABLE = "PROFILER_SCRIPT_FOLDER"
"""It names the script's folder for the processes of multiprocessing, which only get their import path once started."""

# Without a config, `profiler run` captures these steps, so that a job of a dozen steps gets its answer too.
FIRST_STEP = 5
CAPTURED_STEPS = 5

_SITE_FOLDER = os.path.join(os.path.dirname(__file__), "child_site")

is_launcher = False
"""Whether this process is itself `profiler run`."""


class RunOrders(NamedTuple):
    """All that a process below `profiler run` needs in order to profile itself."""

    pickled_config: bytes
    step_on: StepChoice
    only: str | None
    """The value of --only, which names the one optimizer or model whose calls count."""
    is_monitored: bool
    notes_folder: str
    """Each process that is profiled leaves a note here for the launcher."""
    has_default_window: bool
    """Whether the user left it to us which steps are captured.

    Such a capture is kept small, and is repeated if the steps have not settled by then.
    """


def pass_on_to_children(orders: RunOrders) -> None:
    """Set the environment variables through which every Python process below this one gets the orders."""
    global is_launcher
    is_launcher = True
    os.environ[RUN_VARIABLE] = base64.b64encode(pickle.dumps(tuple(orders))).decode()
    os.environ["PYTHONPATH"] = python_path_with_site()


def inherited_orders() -> RunOrders:
    """Return the orders of the `profiler run` above this process. Raises KeyError if there is none."""
    fields = pickle.loads(base64.b64decode(os.environ[RUN_VARIABLE]))
    return RunOrders(*fields)


def python_path_with_site() -> str:
    """Return the present PYTHONPATH, with the folder of our `sitecustomize` at its front."""
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    other_folders = [folder for folder in folders if folder and folder != _SITE_FOLDER]
    return os.pathsep.join([_SITE_FOLDER, *other_folders])
