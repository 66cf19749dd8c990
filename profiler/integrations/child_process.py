"""Have a Python process below `profiler run` count its steps, once it has imported torch."""

from profiler.capture.process.import_hook import after_import
from profiler.integrations import run_orders


def follow_orders() -> None:
    orders = run_orders.inherited_orders()

    def watch_steps() -> None:
        # A child that is itself `profiler run` has orders of its own.
        if not run_orders.is_launcher:
            from profiler.integrations.stepper import Stepper

            Stepper(orders, None)

    after_import("torch", watch_steps)
