"""Have a Python process below `profiler run` or `profiler compare` count its steps, once it has imported torch."""

import os

from profiler.capture.process.import_hook import after_import
from profiler.integrations import run_orders


def follow_orders() -> None:
    if compare_orders := os.environ.get(run_orders.COMPARE_VARIABLE):
        after_import("torch", lambda: _take_turns(compare_orders))
    else:
        orders = run_orders.inherited_orders()
        after_import("torch", lambda: _profile(orders))


def _take_turns(orders: str) -> None:
    from profiler.integrations.turn_taker import take_turns

    take_turns(orders)


def _profile(orders: run_orders.RunOrders) -> None:
    # A child that is itself `profiler run` has orders of its own.
    if not run_orders.is_launcher:
        from profiler.integrations.stepper import Stepper

        Stepper(orders, None)
