"""
Inside a job under `profiler compare --command`: step only in the job's own turns, and say when each step ended.

Keep a DataLoader's workers from getting ahead while their job waits for its turn.

Stopping them is not enough: a read or a sleep that has begun would end all the same, and hide a slow loader. So a fetch
that has begun is let finish, and its batch is then held back until the job has run for as long as the fetch took.

The losses of a script's first steps: the values on which it calls backward().
"""

import contextlib
import dataclasses
import functools
import os
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import msgspec
import torch
from torch.utils.data import get_worker_info

from profiler.capture import devices
from profiler.capture.devices import is_capturing_graph
from profiler.capture.position import find_position
from profiler.capture.private.distributed import shortest_group_timeout
from profiler.capture.private.imports import after_import, own_imports
from profiler.capture.private.threads import current_frames, stack_of
from profiler.capture.private.torch_state import in_backward
from profiler.capture.probes.loader_workers import follow_workers
from profiler.capture.probes.probe import Call, Probe, outermost
from profiler.capture.probes.torch_calls import BACKWARD_PASS, LOSS_SCALING, WORKER_FETCHES
from profiler.common.accelerators import used_accelerators
from profiler.common.stacks import is_user_code
from profiler.integrations.step_finder import StepFinder
from profiler.records.comparison import LOSS_STEPS, SOCKET_NAME, JobClock, LaunchOrders, Report, Turn


class FirstLosses:
    def __init__(self) -> None:
        self.values: list[float | None] = []
        """For each step, the sum over its backward passes."""
        self._sum: float | None = None
        self._scaler: Any = None
        self._subscriptions = contextlib.ExitStack()
        self._subscriptions.callback(BACKWARD_PASS.observe("Reading the first losses", self._on_backward))
        self._subscriptions.callback(LOSS_SCALING.observe("Reading the loss's scale", self._on_scaling))

    def end_step(self) -> None:
        if len(self.values) < LOSS_STEPS:
            self.values.append(self._sum)
            self._sum = None
        else:
            self._subscriptions.close()

    def _on_scaling(self, call: Call) -> None:
        self._scaler = call.args[0]

    def _on_backward(self, call: Call) -> None:
        # torch.autograd.grad() comes through here too, and accumulates nothing.
        if not call.kwargs.get("accumulate_grad", True):
            return
        if len(self.values) < LOSS_STEPS and not in_backward() and not is_capturing_graph():
            with contextlib.suppress(AttributeError, RuntimeError, TypeError, ValueError):  # It is no plain number.
                (loss,) = call.args[0]
                scale = self._scaler.get_scale() if self._scaler else 1.0
                self._sum, self._scaler = (self._sum or 0.0) + float(loss.detach()) / scale, None


_LOOK_NS = 1_000_000


def keep_workers_from_getting_ahead(folder: str) -> None:
    clock_of_process = functools.cache(lambda _process: JobClock(folder))

    def hold_back(_: Call) -> Iterator[None]:
        if get_worker_info() is None:
            return
        clock = clock_of_process(os.getpid())
        with clock.fetching():
            on_jobs_clock, began, used = clock.running_ns(), time.monotonic_ns(), time.thread_time_ns()
            yield
            took, used = time.monotonic_ns() - began, time.thread_time_ns() - used
        while (left := on_jobs_clock + took - clock.running_ns()) > 0:
            # A fetch that computes would have competed with the job for a core.
            if used < took / 2:
                time.sleep(min(left, _LOOK_NS) / 1e9)

    for probe in WORKER_FETCHES:
        probe.observe("Keeping the DataLoader's workers from getting ahead", hold_back)


def take_turns(orders_json: str) -> None:
    TurnTaker(msgspec.json.decode(orders_json, type=LaunchOrders))


class TurnTaker:
    def __init__(self, orders: LaunchOrders) -> None:
        self._orders, self._losses = orders, FirstLosses()
        self._scripts_profiler: object = None
        self._begin_process()
        self._finder = StepFinder(orders.on_forward, orders.only, self._on_found_step)
        keep_workers_from_getting_ahead(orders.folder)
        after_import("profiler.capture.profiler", self._take_steps_from_profilers)
        if orders.will_capture:
            follow_workers()

    def _begin_process(self) -> None:
        self._process, self._lock = os.getpid(), threading.RLock()
        self._socket: socket.socket | None = None
        self._steps_left, self._step_ends = 1, list[int]()
        self._capturing: Any = None

    def _take_steps_from_profilers(self) -> None:
        """A script's own Profiler knows best where its steps end. It records nothing here."""
        from profiler.capture.profiler import Profiler

        def before_start(call: Call) -> None:
            profiler = call.args[0]
            if profiler is not self._capturing:
                memory = dataclasses.replace(profiler.config.memory_profile, enable=False)
                profiler.config = dataclasses.replace(profiler.config, enable=False, memory_profile=memory)
                self._scripts_profiler = self._scripts_profiler or profiler

        def on_step(call: Call) -> Iterator[None]:
            yield
            if call.args[0] is self._scripts_profiler:
                self._step()

        def before_stop(call: Call) -> None:
            if call.args[0] is self._scripts_profiler:
                self._scripts_profiler = None

        # Inside compiled code, step() calls itself again outside the graph.
        observers = {"start": before_start, "step": outermost(on_step), "_stop": before_stop}
        for name, observer in observers.items():
            Probe(lambda: Profiler, name).observe("Following the script's own Profiler", observer)

    def _on_found_step(self) -> None:
        if self._scripts_profiler is None:
            self._step()

    def _step(self) -> None:
        if get_worker_info() is not None:
            return
        if self._process != os.getpid():
            self._begin_process()
        with self._lock:
            self._losses.end_step()
            if self._capturing:
                self._capturing.step()
            self._steps_left -= 1
            if self._steps_left > 0 or devices.is_capturing_graph():
                self._step_ends.append(time.monotonic_ns())
            else:
                self._end_turn()

    def _end_turn(self) -> None:
        used = [(module, index) for _, module in used_accelerators(torch) for index in devices.contexts(module)]
        for module, index in used:
            module.synchronize(index)
        ends, self._step_ends = [*self._step_ends, time.monotonic_ns()], []
        if self._capturing:
            self._capturing.stop()
            self._capturing = None
        said = os.environ.get("LOCAL_WORLD_SIZE", "")
        turn = self._wait_for_turn(
            Report(
                process=self._process,
                process_group=os.getpgrp(),
                ranks_on_host=int(said) if said.isdecimal() else find_position().world_size,
                step_ends_ns=ends,
                losses=self._losses.values,
                peak_device_bytes=devices.peak_bytes(used),
                group_timeout_seconds=shortest_group_timeout(),
                has_busy_threads=_has_busy_threads(),
            )
        )
        self._steps_left = turn.steps
        if turn.capture_to:
            with own_imports():
                from profiler.capture.profiler import Profiler

            # The first half of the turn uses up the batches that the loader has made during the last export.
            window = {"save_path": turn.capture_to, "start_step": turn.steps // 2, "end_step": turn.steps}
            self._capturing = Profiler({"static_param": {**window, "level": "level0", "analyse_flag": False}})
            self._capturing.start()

    def _wait_for_turn(self, report: Report) -> Turn:
        try:
            if self._socket is None:
                self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                self._socket.setblocking(True)  # The job may have set a default timeout.
                self._socket.connect(os.path.join(self._orders.folder, SOCKET_NAME))
            self._socket.send(msgspec.msgpack.encode(report), socket.MSG_NOSIGNAL)
            return msgspec.msgpack.decode(self._socket.recv(1 << 16), type=Turn)
        except (OSError, msgspec.DecodeError):
            os._exit(1)  # The comparison is over, and nobody has asked for the job to train on.


def _has_busy_threads() -> bool:
    """Such as one that reads the next batch. The main thread may only be waiting for this one."""
    ours = (threading.get_ident(), threading.main_thread().ident)
    stacks = [stack_of(frame) for thread, frame in current_frames().items() if thread not in ours]
    return any(is_user_code(frame.file) for stack in stacks for frame in stack)
