"""Keep a capture when the job is told to end, and then let it end just as it would have."""

import _signal
import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from profiler.capture.process.threads import on_main_thread
from profiler.logs import log

# A Python handler only runs when the main thread is back in the interpreter, which one stuck in a collective never is.
STUCK_SECONDS = 10.0
_INTERRUPTS = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2)


class _LikeDefault(int):
    """A handler that `signal.getsignal` reports as SIG_DFL, which is 0.

    Code that installs its own handler inside a window then decides what to chain to just as it would have.
    """

    action: Callable[..., None]

    def __call__(self, *arguments: Any) -> None:
        self.action(*arguments)


class TerminationGuard:
    """Stands in front of the SIGTERM handler, only while a window is open. `save` is told if the job will die."""

    def __init__(self, save: Callable[[bool], None]) -> None:
        self._save = save
        self._handler: Any = None
        self._previous: Any = None
        self._held: list[Callable[[], Any]] | None = None
        self._pipe: tuple[int, int] | None = None
        self._is_handling = threading.Event()

    def install(self) -> None:
        if self._handler is not None or not on_main_thread():
            return
        previous = signal.getsignal(signal.SIGTERM)
        is_default = previous == signal.SIG_DFL and not ctypes.pythonapi.PyOS_getsig(int(signal.SIGTERM))
        if not is_default and not callable(previous):
            return  # Ignored, or handled by native code that Python could not put back.

        def handle(_number: int, frame: FrameType | None) -> None:
            self._is_handling.set()
            self._now_or_after_hold(lambda: self._terminate(previous, frame))

        self._handler, self._previous = handle, previous
        if is_default:
            self._handler = _LikeDefault()
            self._handler.action = handle
        self._is_handling.clear()
        _signal.signal(signal.SIGTERM, self._handler)
        if is_default:
            self._start_watchdog()

    def uninstall(self) -> None:
        if self._handler is None or not on_main_thread():
            return
        if _signal.getsignal(signal.SIGTERM) is self._handler:
            signal.signal(signal.SIGTERM, self._previous)
        self._handler = None
        if self._pipe:
            (_, write_end), self._pipe = self._pipe, None
            if (current := signal.set_wakeup_fd(-1)) != write_end:
                signal.set_wakeup_fd(current)
            os.close(write_end)

    @contextlib.contextmanager
    def holding(self, interrupts: bool = False) -> Iterator[None]:
        """Put SIGTERM off until the block is over.

        With `interrupts`, the other usual signals too: a handler that raises as torch stops would drop its result.
        """
        if not on_main_thread():
            yield
            return
        held: list[Callable[[], Any]] = []
        outer, self._held = self._held, held
        handlers: dict[int, Any] = {number: signal.getsignal(number) for number in _INTERRUPTS if interrupts}
        # Asyncio's handlers are left in place. They never raise, and installing one again would undo the setting
        # with which asyncio keeps system calls from being interrupted.
        handlers = {
            number: handler
            for number, handler in handlers.items()
            if callable(handler) and not getattr(handler, "__module__", "").startswith("asyncio.unix")
        }
        for number in handlers:
            signal.signal(number, lambda number, frame: held.append(lambda: handlers[number](number, frame)))
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            self._held = outer
            for action in held:
                self._now_or_after_hold(action)

    def _now_or_after_hold(self, action: Callable[[], Any]) -> None:
        if self._held is None:
            action()
        else:
            self._held.append(action)

    def _terminate(self, previous: Any, frame: FrameType | None) -> None:
        if callable(previous):
            self._save(False)
            previous(signal.SIGTERM, frame)
            return
        try:
            self._save(True)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGTERM)

    def _start_watchdog(self) -> None:
        read_end, write_end = self._pipe = os.pipe()
        os.set_blocking(write_end, False)
        if (taken := signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(taken)  # An event loop has it.
        threading.Thread(
            target=self._watch, args=(read_end, self._handler), name="profiler-sigterm", daemon=True
        ).start()

    def _watch(self, read_end: int, handler: Any) -> None:
        with open(read_end, "rb", buffering=0) as signals:
            while numbers := signals.read(64):
                is_ours = signal.SIGTERM in numbers and _signal.getsignal(signal.SIGTERM) is handler
                if is_ours and not self._is_handling.wait(STUCK_SECONDS):
                    log.warning("SIGTERM came while the main thread is stuck in native code. The open capture is lost.")
                    ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), None)
                    os.kill(os.getpid(), signal.SIGTERM)
