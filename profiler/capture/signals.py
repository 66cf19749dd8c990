"""Keep a capture when the job is told to end, and then let it end just as it would have."""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from profiler.logs import log

# A Python handler only runs when the main thread is back in the interpreter. One stuck in a collective never is.
STUCK_SECONDS = 10.0


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class TerminationGuard:
    """Stands in front of the SIGTERM handler, only while a window is open."""

    def __init__(self, save: Callable[[], None]) -> None:
        self.is_fatal = False
        self._save = save
        self._handler: Any = None
        self._previous: Any = None
        self._held: list[Callable[[], Any]] | None = None
        self._pipe: tuple[int, int] | None = None
        self._is_handling = threading.Event()

    def install(self) -> None:
        if self._handler or not on_main_thread():
            return
        previous = signal.getsignal(signal.SIGTERM)
        is_default = previous == signal.SIG_DFL and not ctypes.pythonapi.PyOS_getsig(int(signal.SIGTERM))
        if not is_default and not callable(previous):
            return  # Ignored, or handled by native code that Python could not put back.

        def handler(number: int, frame: FrameType | None) -> None:
            # A handler installed after ours may chain to it. It would not have chained to the default.
            is_fatal = is_default and signal.getsignal(number) is handler
            self._is_handling.set()
            self._now_or_after_hold(lambda: self._terminate(previous, is_fatal, frame))

        self._handler, self._previous = handler, previous
        self._is_handling.clear()
        signal.signal(signal.SIGTERM, handler)
        if is_default:
            self._start_watchdog()

    def uninstall(self) -> None:
        if not self._handler or not on_main_thread():
            return
        if signal.getsignal(signal.SIGTERM) is self._handler:
            signal.signal(signal.SIGTERM, self._previous)
        self._handler = None
        if self._pipe:
            (_, write_end), self._pipe = self._pipe, None
            if (current := signal.set_wakeup_fd(-1)) != write_end:
                signal.set_wakeup_fd(current)
            os.close(write_end)

    @contextlib.contextmanager
    def holding(self, interrupts: bool = False) -> Iterator[None]:
        """Put SIGTERM off until the block is over. With `interrupts` Ctrl-C too, which would drop torch's result."""
        if not on_main_thread():
            yield
            return
        held: list[Callable[[], Any]] = []
        outer, self._held = self._held, held
        on_interrupt = signal.getsignal(signal.SIGINT) if interrupts else None
        if callable(on_interrupt):
            signal.signal(signal.SIGINT, lambda *arguments: held.append(lambda: on_interrupt(*arguments)))
        try:
            yield
        finally:
            if callable(on_interrupt):
                signal.signal(signal.SIGINT, on_interrupt)
            self._held = outer
            for action in held:
                self._now_or_after_hold(action)

    def _now_or_after_hold(self, action: Callable[[], Any]) -> None:
        if self._held is None:
            action()
        else:
            self._held.append(action)

    def _terminate(self, previous: Any, is_fatal: bool, frame: FrameType | None) -> None:
        self.is_fatal = is_fatal
        try:
            if is_fatal or callable(previous):
                self._save()
        finally:
            if is_fatal:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                os.kill(os.getpid(), signal.SIGTERM)
        if callable(previous):
            previous(signal.SIGTERM, frame)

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
                is_ours = signal.SIGTERM in numbers and signal.getsignal(signal.SIGTERM) is handler
                if is_ours and not self._is_handling.wait(STUCK_SECONDS):
                    log.warning("SIGTERM came while the main thread is stuck in native code. The open capture is lost.")
                    ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), None)
                    os.kill(os.getpid(), signal.SIGTERM)
