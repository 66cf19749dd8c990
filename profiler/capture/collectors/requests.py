"""Write in the journal when each of a server's handlers has begun and ended, and how large the model's input was.

This serves the monitor. Only a handler during which a step has ended is written. The probes are installed at the first
step, and go at the first backward pass, so a job that trains never has them. watcher/request_finder.py reads the
entries.
"""

import contextlib
import contextvars
import functools
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic_ns

from profiler.capture.clock import StepClock
from profiler.capture.guard import Guard
from profiler.capture.probes import handlers
from profiler.capture.probes.handlers import LibraryProbe
from profiler.capture.probes.probe import Call, Observer
from profiler.capture.probes.torch_calls import BACKWARD_PASS
from profiler.records.journal import REQUEST_ENDS, REQUEST_INPUT, WriteEntry
from profiler.records.monitor_record import REQUEST_SCOPES, RequestScope

_ACTIVITY = "Timing requests"


@dataclass(slots=True)
class _Handler:
    """The work on one request. It holds none of the job's objects."""

    scope: RequestScope
    began_ns: int
    future_id: int = 0
    steps: int = 0
    last_step: int = 0
    thread: int = 0
    """The thread that made its last step."""
    has_ended: bool = False


class _ThreadState(threading.local):
    handler: _Handler | None = None
    input_size: int = 0
    """The size of the model's inputs since the thread's last step."""


# An async server hands its task's context on to the thread that runs a plain endpoint.
_handler_of_task = contextvars.ContextVar[_Handler | None]("profiler_request", default=None)


class RequestEdges:
    """Follows the job's handlers until `close`, or until the job turns out to train."""

    def __init__(self, clock: StepClock, write: WriteEntry) -> None:
        """`write` is the journal's own, since these entries do not wait for a GPU."""
        self._clock = clock
        self._write = write
        self._state = _ThreadState()
        self._latest_step = (0, 0, 0)
        """When the latest step of any thread ended, its number, and its thread."""
        self._module_count = 0
        self._install_lock = threading.Lock()
        self._is_closed = False
        self._absent_probes: dict[LibraryProbe, Observer] = {
            handlers.WORK_ITEM_BEGINS: self._begin_work_item,
            **dict.fromkeys(handlers.WORK_ITEM_ENDS, self._end_work_item),
            handlers.QUEUE_GET: self._on_queue_get,
            handlers.HTTP_REQUEST_BEGINS: self._begin_http_request,
            handlers.HTTP_REQUEST: self._end_http_request,
            handlers.CONNECTION: self._on_connection,
            **dict.fromkeys(handlers.EVENT_LOOP_REQUESTS, self._on_event_loop_request),
        }
        self._subscriptions = contextlib.ExitStack()
        self._subscriptions.callback(BACKWARD_PASS.observe(_ACTIVITY, lambda _: self.close()))
        clock.on_step = functools.partial(Guard(_ACTIVITY).run, self._note_step)
        clock.on_model_input = self._note_input

    def close(self) -> None:
        self._is_closed = True
        self._clock.on_step = None
        self._clock.on_model_input = None
        self._subscriptions.close()

    def _note_step(self, step: int, thread: int) -> None:
        """Give the step that has just ended to the handler that is running."""
        if len(sys.modules) != self._module_count:
            self._install_probes()
        self._latest_step = (monotonic_ns(), step, thread)
        state = self._state
        if state.input_size:
            self._write(REQUEST_INPUT, 0, step, thread, 0, state.input_size)
            state.input_size = 0
        handler = _handler_of_task.get()
        # A task that a request has started can outlive it.
        if handler is None or handler.has_ended:
            handler = state.handler
        if handler:
            handler.steps += 1
            handler.last_step = step
            handler.thread = thread

    def _note_input(self, size: int) -> None:
        self._state.input_size += size

    def _install_probes(self) -> None:
        """Observe the libraries that the job has imported by now. No thread waits for another that does so."""
        if not self._install_lock.acquire(blocking=False):
            return
        try:
            self._module_count = len(sys.modules)
            for probe in [probe for probe in self._absent_probes if probe.is_available()]:
                self._subscriptions.callback(probe.observe(_ACTIVITY, self._absent_probes.pop(probe)))
        finally:
            self._install_lock.release()
        if self._is_closed:
            self._subscriptions.close()  # Another thread has stopped the profiler meanwhile.

    def _begin_work_item(self, call: Call) -> None:
        self._state.handler = _Handler("work_item", monotonic_ns(), future_id=id(call.args[0]))

    def _end_work_item(self, call: Call) -> None:
        handler = self._state.handler
        # A handler may set the results of other futures than its own.
        if handler and handler.future_id == id(call.args[0]):
            self._end_on_thread()

    def _on_queue_get(self, call: Call) -> Iterator[None]:
        state = self._state
        handler = state.handler
        if handler and handler.scope == "queue":
            self._end_on_thread()
        elif handler and handler.scope == "work_item" and handler.steps > 1:
            state.handler = None  # This work item is a worker's whole loop.
        yield
        if call.has_returned and state.handler is None:
            state.handler = _Handler("queue", monotonic_ns())

    def _begin_http_request(self, _: Call) -> None:
        self._state.handler = _Handler("http", monotonic_ns())

    def _end_http_request(self, _: Call) -> Iterator[None]:
        yield
        self._end_on_thread()

    def _on_connection(self, _: Call) -> Iterator[None]:
        handler = _Handler("connection", monotonic_ns())
        self._state.handler = handler
        yield
        if handler.steps > 1:
            self._state.handler = None  # The connection has carried several requests, and waited between them.
        self._end_on_thread()

    def _on_event_loop_request(self, _: Call) -> Iterator[None]:
        handler = _Handler("event_loop", monotonic_ns())
        _handler_of_task.set(handler)
        yield
        self._end(handler)

    def _end_on_thread(self) -> None:
        handler = self._state.handler
        self._state.handler = None
        if handler:
            self._end(handler)

    def _end(self, handler: _Handler) -> None:
        handler.has_ended = True
        stepped_ns, step, thread = self._latest_step
        if handler.steps:
            self._write_request(handler)
        elif handler.scope in ("http", "event_loop") and stepped_ns > handler.began_ns:
            # It may have waited for a thread or a task that runs the model on batches of requests.
            self._write_request(_Handler("handed_on", handler.began_ns, steps=1, last_step=step, thread=thread))

    def _write_request(self, handler: _Handler) -> None:
        now_ns = monotonic_ns()
        name = handler.steps * len(REQUEST_SCOPES) + REQUEST_SCOPES.index(handler.scope)
        self._write(REQUEST_ENDS, name, handler.last_step, handler.thread, now_ns, now_ns - handler.began_ns)
