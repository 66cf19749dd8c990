"""Profile a script under `profiler run`, at the steps that a `StepFinder` finds in it.

`Stepper` starts and steps the profiler in the script's stead, and starts it again if the finder comes to count other
steps. Where the user has not chosen which steps to capture, `Settling` asks for another capture once the job's warm-up
is over.
"""

import contextlib
import dataclasses
import functools
import pickle
import sys
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.utils.data import get_worker_info

from profiler.capture.collectors.stack_samples import LineSampler
from profiler.capture.position import find_position
from profiler.capture.private.distributed import has_process_group
from profiler.capture.private.drivers import can_count_devices_harmlessly
from profiler.capture.private.exit_and_fork import reset_in_forked_child
from profiler.capture.private.green_threads import GREEN_THREADS_MESSAGE, PATCHING_FUNCTIONS, has_green_threads
from profiler.capture.private.imports import after_import, importing_our_modules, is_importing_ours
from profiler.capture.private.threads import start_thread
from profiler.capture.probes.models import Method
from profiler.capture.probes.probe import Call, Probe
from profiler.capture.probes.torch_calls import EVAL_MODE, PROCESS_GROUP_MADE
from profiler.capture.startup import StartupSampler, open_starting_file, watch_rendezvous
from profiler.common.errors import ProfilerError
from profiler.common.logs import log
from profiler.integrations.child_notes import read_notes
from profiler.integrations.model_steps import WARM_UP_CALLS
from profiler.integrations.run_orders import RunOrders
from profiler.integrations.settling import STEPS_AHEAD, Settling
from profiler.integrations.step_finder import Recount, StepFinder
from profiler.records.step_on import StepFound

if TYPE_CHECKING:
    from profiler.capture.ledger import Capture
    from profiler.config.schema import ProfilerConfig
    from profiler.integrations.trainer import TrainerProfiler

# How often a script that has done no work yet looks whether the processes that it has started do the work.
_CHILD_POLL_SECONDS = 0.5
# One call of generate() has many passes, and the pause that ends a capture grows with their number.
_CAPTURED_GENERATIONS = 1
# A job whose first generation takes this long may not make many, so its next one is captured.
_LONG_GENERATION_SECONDS = 1.0
# A child that has imported one of these is taken for a server's worker.
_SERVER_MODULES = ("uvicorn.server", "gunicorn.workers.base", "aiohttp.web", "tornado.web")


class Stepper:
    """Starts a profiler in this process, and steps it at each step that is found.

    The script's own process starts it as soon as it knows its rank, so that a script without steps is monitored too,
    and no request has to wait for that. At the latest it starts at the first optimizer, batch or forward pass. A
    process that the script starts may never step, so there it waits for the first step, unless it must record that or
    is a server's worker.
    Any thread of the script may be in here.
    """

    def __init__(self, orders: RunOrders, config: "ProfilerConfig | None") -> None:
        """Begin to look for steps. `config` is given in the launcher's own process, and is None in its children."""
        LineSampler.is_under_run = True
        self._orders = orders
        self._config = config
        self.has_given_up = False
        """Whether this process is left alone from now on, and nothing more is to be said of it."""
        self._begin_process(is_child=config is None)
        reset_in_forked_child(lambda: self._begin_process(is_child=True))
        self.finder = StepFinder(
            step_on=orders.step_on,
            only=orders.only,
            on_step=self._step,
            on_recount=self._recount,
            before_work=self._before_work,
            on_model=self._follow_model,
            on_optimizer=self._note_optimizer,
        )
        if orders.is_monitored:
            watch_rendezvous(lambda: pickle.loads(orders.pickled_config))
        self._startup_sampling = contextlib.ExitStack()
        if config and config.enable and orders.is_monitored:
            starting_file = open_starting_file(Path(config.dynamic_param.config_path).absolute())
            self._startup_sampling.callback(starting_file.remove)
            sampler = StartupSampler(starting_file.report)
            self._startup_sampling.callback(sampler.close)

        self._subscriptions = contextlib.ExitStack()
        self._stop_awaiting_eval = EVAL_MODE.observe("Getting ready for inference", self._on_eval)
        self._subscriptions.callback(self._stop_awaiting_eval)
        if torch.distributed.is_available():
            self._subscriptions.callback(PROCESS_GROUP_MADE.observe("Noticing the process group", self._on_group))
        if has_green_threads():
            self._before_patching()
            return
        for module in PATCHING_FUNCTIONS:
            self._subscriptions.callback(after_import(module, functools.partial(self._observe_patching, module)))
        self._start_early()

    def close(self) -> None:
        """Stop looking for steps. This does not stop the profiler."""
        self._startup_sampling.close()
        self._subscriptions.close()
        self.finder.unwatch()
        self._leave_work_to_children()
        self._has_begun_work.set()

    @property
    def has_worked(self) -> bool:
        return self._has_begun_work.is_set() or self.has_stepped

    @property
    def has_stepped(self) -> bool:
        return self._found != "none"

    @property
    def has_loop(self) -> bool:
        """Whether this process has trained, or has called a model more often than to check it."""
        return self._found in ("optimizer", "backward") or self._step_count > WARM_UP_CALLS

    @property
    def captures(self) -> "list[Capture]":
        return self._profiler.captures if self._profiler else []

    @property
    def run_of_first_rank(self) -> str | None:
        """The run's name, if this process is rank 0 and its profiler has started."""
        return self._profiler.run_of_first_rank if self._profiler else None

    def _begin_process(self, is_child: bool) -> None:
        """Start with no profiler and no step. A forked child does this again."""
        self._lock = threading.RLock()
        self._is_child = is_child
        self._is_started = False
        self._profiler: TrainerProfiler | None = None
        self._settling: Settling | None = None
        self._has_begun_work = threading.Event()
        self._work_began_at = 0.0
        self._children_thread: threading.Thread | None = None
        self._found: StepFound = "none"
        self._step_count = 0
        """How many steps the job has made, as the finder counts them."""
        self._surplus_steps = 0
        """How many steps the profiler is ahead of that count. It stands still until the job has made them."""
        self._must_start_again = False
        self._is_first_generation = False

    def _get_profiler(self) -> "TrainerProfiler | None":
        """Return this process's profiler, which is made on first use. A DataLoader's worker has none."""
        if get_worker_info() is not None:
            return None
        with self._lock:
            if self._profiler is None:
                with importing_our_modules():
                    from profiler.integrations.trainer import TrainerProfiler

                    self._profiler = TrainerProfiler(self._original_config())
                if self._orders.has_default_window:
                    self._profiler.keep_captures_small()
            return self._profiler

    def _original_config(self) -> "ProfilerConfig":
        if self._config is None or self._is_child:
            config: ProfilerConfig = pickle.loads(self._orders.pickled_config)
            return config
        return self._config

    # Starting

    def _start_early(self, is_server: bool = False) -> None:
        """Start before the job's work, if this is the script's own process or a server's, and it knows its rank."""
        with self._lock:
            will_work = is_server if self._is_child else not self._has_working_children()
            if self._is_started or not will_work:
                return
            # The script imports our Profiler or a callback before torch, and we cannot import those halfway.
            if is_importing_ours():
                return
            config = self._original_config()
            if not config.enable or _opens_window_at_start(config) or not can_count_devices_harmlessly():
                return
            # Ranks agree on their run's name through their process group, so all of them wait for that.
            if not has_process_group() and find_position().world_size > 1:
                return
            profiler = self._get_profiler()
            if profiler is None:
                return
            # A config that cannot work is reported when the work begins, and not from inside `import torch`.
            with contextlib.suppress(ProfilerError):
                self._start_or_raise(profiler)
                self._is_started = True
            if self._is_started and not self._is_child and not self._children_thread:
                self._children_thread = start_thread("children", self._watch_children)

    def _on_eval(self, _: Call) -> None:
        """Do now what would otherwise fall into the first request. Nearly every server calls `eval()` before that."""
        self._stop_awaiting_eval()
        if self._get_profiler():
            self._start_early(is_server=any(module in sys.modules for module in _SERVER_MODULES))

    def _on_group(self, _: Call) -> None:
        """Start as the rank that a new process group makes of this process."""
        with self._lock:
            profiler = self._profiler
            if self._is_started and profiler and not self.has_loop and profiler.has_moved:
                self._start_again(profiler)
            else:
                self._start_early()

    def _before_work(self) -> None:
        if self._has_begun_work.is_set():
            return
        with self._lock:
            profiler = self._get_profiler()
            if profiler is None:
                return
            self._work_began_at = time.monotonic()
            self._has_begun_work.set()
            if self._is_started:
                return
            if self._is_child and not _records_first_step(profiler.config):
                profiler.follow_loader_workers()
            else:
                self._start(profiler)

    def _start(self, profiler: "TrainerProfiler") -> None:
        self._is_started = True
        try:
            self._start_or_raise(profiler)
        except ProfilerError as error:
            if profiler.config.strict:
                error.is_for_the_job = True
                raise
            log.warning("%s The script goes on without profiling.", error)

    def _start_or_raise(self, profiler: "TrainerProfiler") -> None:
        """Start the profiler at the job's present step."""
        self._startup_sampling.close()
        self._surplus_steps = 0
        if self._orders.has_default_window:
            self._settling = Settling()
            # Ranks that begin within the first few steps must keep the same window.
            delay = self._step_count if self._step_count > WARM_UP_CALLS + 1 else 0
            profiler.config = _with_later_window(profiler.config, self._original_config(), delay)
        with importing_our_modules():
            if self._is_child:
                profiler.start_in_child(self._step_count, self._orders.notes_folder)
            else:
                profiler.start_in_launcher(self._step_count)
        profiler.note_step_on(self._found)

    def _start_again(self, profiler: "TrainerProfiler") -> bool:
        """Take back what the profiler has counted, and start it at the present step. Return whether that was done."""
        with importing_our_modules():
            is_withdrawn = profiler.withdraw(keeps_run=not profiler.has_moved)
        self._must_start_again = not is_withdrawn
        if is_withdrawn:
            self._start(profiler)
        return is_withdrawn

    # A script that brings in green threads, or only prints its help

    def give_up(self) -> None:
        """Stop for good, and end our threads. A run in which no work was done is taken back."""
        with self._lock:
            self.has_given_up = True
            has_worked = self.has_worked
            self.close()
            if self._is_started and self._profiler and not has_worked:
                self._is_started = not self._profiler.withdraw(keeps_run=False)
        if self._is_started and self._profiler:
            self._profiler.stop()
        if self._children_thread:
            self._children_thread.join(_CHILD_POLL_SECONDS)

    def _observe_patching(self, module: str) -> None:
        for name in PATCHING_FUNCTIONS[module]:
            if hasattr(sys.modules[module], name) and not self.has_given_up:
                probe = Probe(lambda: sys.modules[module], name)
                self._subscriptions.callback(probe.observe("Making way for green threads", self._before_patching))

    def _before_patching(self, _: Call | None = None) -> None:
        log.warning("%s The script goes on without profiling.", GREEN_THREADS_MESSAGE)
        self.give_up()

    # A script that only starts the processes which do the work

    def _watch_children(self) -> None:
        while self._is_started and not self._has_begun_work.wait(_CHILD_POLL_SECONDS):
            self._leave_work_to_children()

    def _has_working_children(self) -> bool:
        return bool(read_notes(self._orders.notes_folder))

    def _leave_work_to_children(self) -> None:
        """Take this process's run back if it has done no work, while a process that it has started has stepped."""
        with self._lock:
            is_idle = self._is_started and not self.has_worked
            if is_idle and not self._is_child and self._profiler and self._has_working_children():
                self._is_started = not self._profiler.withdraw(keeps_run=False)

    # Stepping

    def _follow_model(self, model: torch.nn.Module, method: Method) -> None:
        if profiler := self._get_profiler():
            profiler.follow_model(model, method)

    def _note_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if profiler := self._get_profiler():
            profiler.count_memory_of(optimizer)

    def _recount(self, recount: Recount) -> None:
        """Bring the profiler's count into line with the finder's. A small difference needs no new start."""
        profiler = self._get_profiler()
        if profiler is None:
            return
        self._before_work()
        with self._lock:
            counted_steps = self._step_count + self._surplus_steps
            is_same_kind = recount.kind == self._found
            self._is_first_generation = recount.kind == "generate" and not is_same_kind
            self._found = recount.kind
            self._step_count = recount.earlier_steps
            if not self._is_started:
                return
            is_early = max(counted_steps, recount.earlier_steps) <= WARM_UP_CALLS
            goes_on = is_same_kind and WARM_UP_CALLS < counted_steps <= recount.earlier_steps
            if is_early or goes_on:
                self._surplus_steps = max(counted_steps - recount.earlier_steps, 0)
                profiler.skip_steps(max(recount.earlier_steps - counted_steps, 0))
                profiler.note_step_on(recount.kind)
            else:
                self._must_start_again = True

    def _step(self) -> None:
        profiler = self._get_profiler()
        if profiler is None:
            return
        with self._lock:
            is_counted = self._count_step(profiler)
            if self._is_first_generation:
                self._is_first_generation = False
                self._plan_captures_of_generation(profiler)
        if not is_counted:
            profiler.step()  # The lock is not held here, since ending a capture can take seconds.
        with self._lock:
            step_count = self._settling.steps_to_capture(profiler.has_cut_a_capture) if self._settling else 0
        if self._found == "generate":
            step_count = min(step_count, _CAPTURED_GENERATIONS)
        if step_count and profiler.run_of_first_rank:
            profiler.capture_soon(step_count, STEPS_AHEAD)

    def _count_step(self, profiler: "TrainerProfiler") -> bool:
        """Count a step that has ended. Return True if the profiler has it already, and so must not be stepped."""
        self._step_count += 1
        if not self._is_started:
            self._start(profiler)
            return True
        if self._must_start_again:
            return self._start_again(profiler)
        if self._surplus_steps:
            self._surplus_steps -= 1
            return True
        return False

    def _plan_captures_of_generation(self, profiler: "TrainerProfiler") -> None:
        if not self._orders.has_default_window:
            return
        profiler.shorten_default_window(_CAPTURED_GENERATIONS)
        is_long = time.monotonic() - self._work_began_at >= _LONG_GENERATION_SECONDS
        if is_long and self._step_count <= WARM_UP_CALLS and find_position().world_size == 1:
            profiler.capture_soon(_CAPTURED_GENERATIONS, steps_ahead=1)


def _records_first_step(config: "ProfilerConfig") -> bool:
    if config.memory_profile.enable:
        return True
    return config.profile_type == "static" and config.static_param.start_step == 0


def _opens_window_at_start(config: "ProfilerConfig") -> bool:
    """Return whether a recorder would run from start() on, and so through all of the script's set-up."""
    schedule = config.static_param
    warms_up_at_start = config.profile_type == "static" and schedule.start_step <= schedule.warmup_steps
    return warms_up_at_start or _records_first_step(config)


def _with_later_window(config: "ProfilerConfig", original: "ProfilerConfig", steps: int) -> "ProfilerConfig":
    """Return the config with the original's window put off by that many steps, for a count that begins late."""
    schedule = original.static_param
    later = dataclasses.replace(schedule, start_step=schedule.start_step + steps, end_step=schedule.end_step + steps)
    return dataclasses.replace(config, static_param=later)
