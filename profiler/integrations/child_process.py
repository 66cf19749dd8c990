"""Have a Python process below `profiler run` or `profiler compare` count its steps, once it has imported torch.

This runs as each such process starts, and many of them never import torch. So all that is heavy is imported late.
"""

import os
import sys

from profiler.capture.private.imports import after_import, first_import_folder, make_way_for_script
from profiler.integrations import run_orders

# A process that imports one of these has threads already, and takes far longer over that than over importing ours.
_LIBRARIES_OF_HELPERS = ("numpy", "torch", "ray")


def follow_orders(imported_by_python: list[str]) -> None:
    """Set this process up as its environment variables ask.

    It is called before Python has put the script's folder on the import path. `imported_by_python` names the modules
    that were loaded before any of ours.
    """
    if kept_files_folder := os.environ.get(run_orders.KEPT_FILES_VARIABLE):
        from profiler.integrations.file_writes import keep_files_before_writes

        keep_files_before_writes(kept_files_folder)
    if compare_orders := os.environ.get(run_orders.COMPARE_VARIABLE):
        after_import("torch", lambda: _take_turns(compare_orders))
    else:
        orders = run_orders.inherited_orders()
        after_import("torch", lambda: _profile(orders))
        _answer_if_helper()

    if _is_started_by_multiprocessing():
        # It is about to be given its parent's import path.
        script_folder = os.environ.get(run_orders.SCRIPT_FOLDER_VARIABLE, "")
    else:
        program = sys.argv[0]
        script_folder = first_import_folder(program, is_module=program in ("-c", "-m", ""))
        os.environ[run_orders.SCRIPT_FOLDER_VARIABLE] = script_folder
    make_way_for_script([script_folder], imported_by_python)


def _is_started_by_multiprocessing() -> bool:
    return sys.argv[0] == "-c" and "multiprocessing" in sys.orig_argv[-1] + sys.orig_argv[-2]


def _answer_if_helper() -> None:
    """Have this process tell the job where it is, if it takes part in the work. A tool that the job runs does not."""
    if "--multiprocessing-fork" in sys.argv:
        _join_job()
    elif sys.argv[0] != "-c":  # Our own helpers and the servers of multiprocessing are started like that.
        for library in _LIBRARIES_OF_HELPERS:
            after_import(library, _join_job)


def _join_job() -> None:
    from profiler.capture.probes.helper_answers import join_job

    join_job()


def _take_turns(orders_json: str) -> None:
    from profiler.integrations.turn_taker import take_turns

    take_turns(orders_json)


def _profile(orders: run_orders.RunOrders) -> None:
    if run_orders.is_launcher:
        return  # A child that is itself `profiler run` has orders of its own.
    from profiler.capture.private.child_signals import note_signals_to_children
    from profiler.integrations.stepper import Stepper

    note_signals_to_children()
    Stepper(orders, None)  # The observers that it installs keep it alive.
