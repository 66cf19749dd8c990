"""Have a Python process below `profiler run` or `profiler compare` count its steps, once it has imported torch."""

import os
import sys

from profiler.capture.private.imports import after_import, first_import_folder, make_way_for_script
from profiler.integrations import run_orders


def follow_orders(imported_by_python: list[str]) -> None:
    """Python has yet to put the script's folder on the import path."""
    if kept_files := os.environ.get(run_orders.KEPT_FILES_VARIABLE):
        from profiler.integrations.file_writes import keep_files_before_writes

        keep_files_before_writes(kept_files)
    if compare_orders := os.environ.get(run_orders.COMPARE_VARIABLE):
        after_import("torch", lambda: _take_turns(compare_orders))
    else:
        orders = run_orders.inherited_orders()
        after_import("torch", lambda: _profile(orders))
    program = sys.argv[0]
    if program == "-c" and "multiprocessing" in sys.orig_argv[-1] + sys.orig_argv[-2]:
        folder = os.environ.get(run_orders.FOLDER_VARIABLE, "")  # It is about to be given its parent's import path.
    else:
        folder = first_import_folder(program, is_module=program in ("-c", "-m", ""))
        os.environ[run_orders.FOLDER_VARIABLE] = folder
    make_way_for_script([folder], imported_by_python)


def _take_turns(orders: str) -> None:
    from profiler.integrations.turn_taker import take_turns

    take_turns(orders)


def _profile(orders: run_orders.RunOrders) -> None:
    # A child that is itself `profiler run` has orders of its own.
    if not run_orders.is_launcher:
        from profiler.integrations.stepper import Stepper

        Stepper(orders, None)
