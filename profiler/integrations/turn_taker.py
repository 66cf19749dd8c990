"""Inside a job under `profiler compare --command`: step only in the job's own turns, and say when each step ended."""

import dataclasses
import os
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import msgspec
import torch
from torch.utils.data import get_worker_info

from profiler.accelerators import used_accelerators
from profiler.capture import devices
from profiler.capture.position import find_position
from profiler.capture.probes.loader_workers import follow_workers
from profiler.capture.probes.probe import Call, Probe, outermost
from profiler.capture.process.frames import current_frames, stack_of
from profiler.capture.process.import_hook import after_import
from profiler.capture.process.own_imports import own_imports
from profiler.capture.torch_compat.process_groups import shortest_group_timeout
from profiler.integrations.first_losses import FirstLosses
from profiler.integrations.step_finder import StepFinder
from profiler.integrations.waiting_workers import keep_workers_from_getting_ahead
from profiler.store.turns import SOCKET_NAME, LaunchOrders, Report, Turn
from profiler.user_code import is_user_code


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
