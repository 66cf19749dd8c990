"""Wait for every device that the job uses, but not for good: one whose NCCL peer has died never finishes."""

import time
from collections.abc import Callable
from typing import Any

import torch

from profiler.accelerators import used_accelerators
from profiler.capture import devices
from profiler.capture.process.threads import start_thread
from profiler.errors import describe

_LOOK_SECONDS = 0.05


def wait_for_devices(patience_seconds: Callable[[], float]) -> str | None:
    """Returns why they have not finished, if so. The patience is asked for again and again, since SIGTERM cuts it."""
    used = [(module, index) for _, module in used_accelerators(torch) for index in devices.contexts(module)]
    if not used:
        return None
    errors: list[Exception] = []
    try:
        thread = start_thread("device-wait", _synchronise, used, errors)
    except RuntimeError:  # Python starts no thread while it is exiting.
        return _poll(used, patience_seconds)

    def is_done() -> bool:
        thread.join(_LOOK_SECONDS)
        return not thread.is_alive()

    return _wait(is_done, patience_seconds) or (_reported(errors[0]) if errors else None)


def _synchronise(used: list[tuple[Any, int]], errors: list[Exception]) -> None:
    for module, index in used:
        try:
            module.set_device(index)  # A new thread begins on device 0, where this rank may have no context.
            module.synchronize(index)
        except Exception as error:
            errors.append(error)


def _poll(used: list[tuple[Any, int]], patience_seconds: Callable[[], float]) -> str | None:
    """This only sees each device's current stream."""

    def is_done() -> bool:
        time.sleep(_LOOK_SECONDS)
        return all(module.current_stream(index).query() for module, index in used)

    try:
        return _wait(is_done, patience_seconds)
    except RuntimeError as error:
        return _reported(error)


def _wait(is_done: Callable[[], bool], patience_seconds: Callable[[], float]) -> str | None:
    began = time.monotonic()
    while not is_done():
        if time.monotonic() - began >= (seconds := patience_seconds()):
            return f"the device did not finish its work within {seconds:g} s, so its last kernels are missing"
    return None


def _reported(error: Exception) -> str:
    return f"the device reported an error ({describe(error)[:200]})"
