"""Inside a job under `profiler compare --command`: step only in the job's own turns, and say when each step ended.

After its first step, and after each turn, every process that steps sends a `Report` and waits for the next `Turn`.
The other end of that socket is `profiler.bench.jobs.launch`.
"""

import contextlib
import dataclasses
import functools
import math
import os
import socket
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec
import torch
from torch.utils.data import get_worker_info

from profiler.capture import devices
from profiler.capture.position import find_position
from profiler.capture.private.distributed import shortest_group_timeout
from profiler.capture.private.imports import after_import, importing_our_modules
from profiler.capture.private.threads import current_frames, stack_of
from profiler.capture.private.torch_state import in_backward
from profiler.capture.probes.helper_answers import follow_children
from profiler.capture.probes.probe import Call, Probe, outermost
from profiler.capture.probes.torch_calls import BACKWARD_PASS, LOSS_SCALING, WORKER_FETCHES
from profiler.common.accelerators import used_accelerators
from profiler.common.stacks import is_user_code
from profiler.integrations.model_steps import WARM_UP_CALLS
from profiler.integrations.step_finder import Recount, StepFinder
from profiler.records.comparison import LOSS_STEPS, SOCKET_NAME, JobClock, LaunchOrders, Report, Turn

if TYPE_CHECKING:
    from profiler.capture.profiler import Profiler

_MAX_TURN_MESSAGE_BYTES = 1 << 16
# A worker that holds a batch back sleeps for at most this long before it reads the job's clock again.
_MAX_SLEEP_NS = 1_000_000
# A fetch counts as computing, and not as waiting, if it has used the CPU for this share of its time.
_MIN_CPU_SHARE_OF_COMPUTING = 0.5
# A turn with a capture first spends this share of its steps on using up the batches that the loader has made during
# the last export.
_UNCAPTURED_SHARE_OF_TURN = 0.5


def take_turns(orders_json: str) -> None:
    """Have this process step only in its turns, from now until it ends."""
    orders = msgspec.json.decode(orders_json, type=LaunchOrders)
    TurnTaker(orders)  # The observers that it installs keep it alive.


class TurnTaker:
    """Counts this process's steps, and blocks in the last step of each turn until it is given the next."""

    def __init__(self, orders: LaunchOrders) -> None:
        self._orders = orders
        self._losses = FirstLosses()
        self._scripts_profiler: Profiler | None = None
        """The Profiler that the script itself has started, if any."""
        self._warm_up_calls_left = 0
        self._begin_process()
        # A job that has an optimizer is compared in its training, however long it takes to get there.
        self._finder = StepFinder(
            orders.step_on, orders.only, self._on_found_step, self._on_recount, optimizer_seconds=math.inf
        )
        _keep_workers_from_getting_ahead(orders.folder)
        after_import("profiler.capture.profiler", self._take_steps_from_scripts_profiler)
        if orders.will_capture:
            follow_children()

    def _begin_process(self) -> None:
        """Start with a turn of one step, and no connection. A forked child does this again at its first step."""
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._socket: socket.socket | None = None
        self._steps_left = 1
        self._step_ends_ns: list[int] = []
        self._capturing_profiler: Profiler | None = None
        """Our own Profiler, during a turn that is captured."""

    def _take_steps_from_scripts_profiler(self) -> None:
        """Let the script's own Profiler say where steps end, since it knows best. It records nothing here."""
        from profiler.capture.profiler import Profiler

        def before_start(call: Call) -> None:
            profiler = call.args[0]
            if profiler is self._capturing_profiler:
                return
            memory_profile = dataclasses.replace(profiler.config.memory_profile, enable=False)
            profiler.config = dataclasses.replace(profiler.config, enable=False, memory_profile=memory_profile)
            if self._scripts_profiler is None:
                self._scripts_profiler = profiler

        def on_step(call: Call) -> Iterator[None]:
            yield
            if call.args[0] is self._scripts_profiler:
                self._step()

        def before_stop(call: Call) -> None:
            if call.args[0] is self._scripts_profiler:
                self._scripts_profiler = None

        # Only the outermost step() counts, since inside compiled code it calls itself again outside the graph.
        observers = {"start": before_start, "step": outermost(on_step), "_stop": before_stop}
        for method_name, observer in observers.items():
            Probe(lambda: Profiler, method_name).observe("Following the script's own Profiler", observer)

    def _on_recount(self, recount: Recount) -> None:
        """Pass over a model's first calls, which in a job that is about to train may only check its shapes."""
        is_first_guess = self._orders.step_on == "auto" and self._socket is None
        is_inference = recount.kind in ("forward", "generate")
        self._warm_up_calls_left = WARM_UP_CALLS if is_first_guess and is_inference else 0

    def _on_found_step(self) -> None:
        if self._warm_up_calls_left:
            self._warm_up_calls_left -= 1
        elif self._scripts_profiler is None:
            self._step()

    def _step(self) -> None:
        if get_worker_info() is not None:
            return
        if self._pid != os.getpid():
            self._begin_process()
        with self._lock:
            self._losses.end_step()
            if self._capturing_profiler:
                self._capturing_profiler.step()
            self._steps_left -= 1
            if self._steps_left > 0 or devices.is_capturing_graph():
                self._step_ends_ns.append(time.monotonic_ns())
            else:
                turn = self._wait_for_turn(self._end_turn())
                self._begin_turn(turn)

    def _end_turn(self) -> Report:
        """Wait until the GPUs have finished the turn's work, and return the report on it."""
        used_devices = []
        for _, module in used_accelerators(torch):
            used_devices += [(module, index) for index in devices.used_device_indexes(module)]
        for module, index in used_devices:
            module.synchronize(index)
        step_ends_ns = [*self._step_ends_ns, time.monotonic_ns()]
        self._step_ends_ns = []
        if self._capturing_profiler:
            self._capturing_profiler.stop()
            self._capturing_profiler = None
        return Report(
            process=self._pid,
            process_group=os.getpgrp(),
            ranks_on_host=_ranks_on_host(),
            step_ends_ns=step_ends_ns,
            losses=self._losses.values,
            peak_device_bytes=devices.peak_bytes(used_devices),
            group_timeout_seconds=shortest_group_timeout(),
            has_busy_threads=_has_busy_threads(),
            step_on=None if self._scripts_profiler else self._finder.kind,
        )

    def _wait_for_turn(self, report: Report) -> Turn:
        """Send the report, and block until the next turn is given."""
        try:
            if self._socket is None:
                self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                self._socket.setblocking(True)  # The job may have set a default timeout.
                self._socket.connect(os.path.join(self._orders.folder, SOCKET_NAME))
            self._socket.send(msgspec.msgpack.encode(report), socket.MSG_NOSIGNAL)
            return msgspec.msgpack.decode(self._socket.recv(_MAX_TURN_MESSAGE_BYTES), type=Turn)
        except (OSError, msgspec.DecodeError):
            os._exit(1)  # The comparison is over, and nobody has asked for the job to train on.

    def _begin_turn(self, turn: Turn) -> None:
        self._steps_left = turn.steps
        if not turn.capture_to:
            return
        with importing_our_modules():
            from profiler.capture.profiler import Profiler

        static_param = {
            "save_path": turn.capture_to,
            "start_step": int(turn.steps * _UNCAPTURED_SHARE_OF_TURN),
            "end_step": turn.steps,
            "level": "level0",
            "analyse_flag": False,
        }
        self._capturing_profiler = Profiler({"static_param": static_param})
        self._capturing_profiler.start()


class FirstLosses:
    """Reads the losses of a script's first steps, which are the values on which it calls backward()."""

    def __init__(self) -> None:
        self.values: list[float | None] = []
        """For each step, the sum over its backward passes, or None if no loss could be read."""
        self._sum_of_step: float | None = None
        self._scaler: torch.amp.GradScaler | None = None
        """The GradScaler that has scaled the coming loss, if any."""
        self._subscriptions = contextlib.ExitStack()
        self._subscriptions.callback(BACKWARD_PASS.observe("Reading the first losses", self._on_backward))
        self._subscriptions.callback(LOSS_SCALING.observe("Reading the loss's scale", self._on_scaling))

    def end_step(self) -> None:
        if len(self.values) < LOSS_STEPS:
            self.values.append(self._sum_of_step)
            self._sum_of_step = None
        else:
            self._subscriptions.close()

    def _on_scaling(self, call: Call) -> None:
        self._scaler = call.args[0]

    def _on_backward(self, call: Call) -> None:
        # torch.autograd.grad() comes through here too, and accumulates nothing.
        if not call.kwargs.get("accumulate_grad", True):
            return
        if len(self.values) >= LOSS_STEPS or in_backward() or devices.is_capturing_graph():
            return
        # The loss may be no plain number.
        with contextlib.suppress(AttributeError, RuntimeError, TypeError, ValueError):
            (loss,) = call.args[0]
            scale = self._scaler.get_scale() if self._scaler else 1.0
            unscaled_loss = float(loss.detach()) / scale
            self._sum_of_step = (self._sum_of_step or 0.0) + unscaled_loss
            self._scaler = None


def _keep_workers_from_getting_ahead(folder: str) -> None:
    """Keep a DataLoader's workers from getting ahead while their job waits for its turn.

    Stopping them is not enough: a read or a sleep that has begun would end all the same, and hide a slow loader. So a
    fetch that has begun may finish, and its batch is then held back until the job has run for as long as the fetch
    took.
    """

    @functools.cache
    def clock_of_process(_pid: int) -> JobClock:
        return JobClock(folder)

    def hold_back(_: Call) -> Iterator[None]:
        if get_worker_info() is None:
            return
        clock = clock_of_process(os.getpid())
        with clock.fetching():
            job_start_ns = clock.running_ns()
            wall_start_ns = time.monotonic_ns()
            cpu_start_ns = time.thread_time_ns()
            yield
            wall_ns = time.monotonic_ns() - wall_start_ns
            cpu_ns = time.thread_time_ns() - cpu_start_ns
        # A fetch that computes would have competed with the job for a core, so its worker spins and does not sleep.
        was_computing = cpu_ns >= wall_ns * _MIN_CPU_SHARE_OF_COMPUTING
        due_ns = job_start_ns + wall_ns
        while (left_ns := due_ns - clock.running_ns()) > 0:
            if not was_computing:
                time.sleep(min(left_ns, _MAX_SLEEP_NS) / 1e9)

    for probe in WORKER_FETCHES:
        probe.observe("Keeping the DataLoader's workers from getting ahead", hold_back)


def _ranks_on_host() -> int:
    local_world_size = os.environ.get("LOCAL_WORLD_SIZE", "")
    if local_world_size.isdecimal():
        return int(local_world_size)
    return find_position().world_size


def _has_busy_threads() -> bool:
    """Return whether another thread is in the user's code, such as one that reads the next batch.

    The main thread does not count, since it may only be waiting for this one.
    """
    ignored_threads = (threading.get_ident(), threading.main_thread().ident)
    stacks = [stack_of(frame) for thread, frame in current_frames().items() if thread not in ignored_threads]
    return any(is_user_code(location.file) for stack in stacks for location in stack)
