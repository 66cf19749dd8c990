"""Profile a script under `profiler run`, at the steps that a `StepFinder` finds in it.

`Stepper` starts and steps the profiler in the script's stead. Where the user has not chosen which steps to capture,
`Settling` asks for another capture once the job's warm-up is over.
"""

import contextlib
import pickle
import threading
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.utils.data import get_worker_info

from profiler.capture.collectors.stack_samples import LineSampler
from profiler.capture.private.exit_and_fork import reset_in_forked_child
from profiler.capture.private.imports import importing_our_modules
from profiler.capture.startup import StartupSampler, open_starting_file, watch_rendezvous
from profiler.common.errors import ProfilerError
from profiler.common.logs import log
from profiler.integrations.run_orders import RunOrders
from profiler.integrations.settling import STEPS_AHEAD, Settling
from profiler.integrations.step_finder import StepFinder

if TYPE_CHECKING:
    from profiler.capture.ledger import Capture
    from profiler.config.schema import ProfilerConfig
    from profiler.integrations.trainer import TrainerProfiler


class Stepper:
    """Starts a profiler in this process, and steps it at each step that is found.

    The profiler starts at the first optimizer, batch or forward pass. By then the script has its process group. A
    process that the script starts may never step, so there it waits for the first step, unless it must record that.
    Any thread of the script may be in here.
    """

    def __init__(self, orders: RunOrders, config: "ProfilerConfig | None") -> None:
        """Begin to look for steps. `config` is given in the launcher's own process, and is None in its children."""
        LineSampler.is_under_run = True
        self._orders = orders
        self._config = config
        self._begin_process(is_child=config is None)
        reset_in_forked_child(lambda: self._begin_process(is_child=True))
        needs_model = orders.on_forward or orders.is_monitored
        self.finder = StepFinder(
            on_forward=orders.on_forward,
            only=orders.only,
            on_step=self._step,
            before_work=self._before_work,
            on_model=self._attach if needs_model else None,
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

    def close(self) -> None:
        """Stop looking for steps. This does not stop the profiler."""
        self._startup_sampling.close()
        self.finder.unwatch()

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
        self.has_stepped = False
        self._is_started = False
        self._profiler: TrainerProfiler | None = None
        self._settling = Settling() if self._orders.has_default_window else None

    def _get_profiler(self) -> "TrainerProfiler | None":
        """Return this process's profiler, which is made on first use. A DataLoader's worker has none."""
        if get_worker_info() is not None:
            return None
        with self._lock:
            if self._profiler is None:
                with importing_our_modules():
                    from profiler.integrations.trainer import TrainerProfiler

                    config = pickle.loads(self._orders.pickled_config) if self._is_child else self._config
                    self._profiler = TrainerProfiler(config)
                if self._orders.has_default_window:
                    self._profiler.keep_captures_small()
            return self._profiler

    def _before_work(self) -> None:
        with self._lock:
            if self._is_started:
                return
            profiler = self._get_profiler()
            if profiler is None:
                return
            if self._is_child and not _records_first_step(profiler.config):
                profiler.follow_loader_workers()
            else:
                self._start(profiler, step=0)

    def _start(self, profiler: "TrainerProfiler", step: int) -> None:
        self._is_started = True
        self._startup_sampling.close()
        try:
            with importing_our_modules():
                if self._is_child:
                    profiler.start_in_child(step, self._orders.notes_folder)
                else:
                    profiler.start_in_launcher()
        except ProfilerError as error:
            if profiler.config.strict:
                error.is_for_the_job = True
                raise
            log.warning("%s The script goes on without profiling.", error)

    def _attach(self, model: torch.nn.Module) -> None:
        if profiler := self._get_profiler():
            profiler.attach(model)

    def _note_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if profiler := self._get_profiler():
            profiler.count_memory_of(optimizer)

    def _step(self) -> None:
        profiler = self._get_profiler()
        if profiler is None:
            return
        self.has_stepped = True
        with self._lock:
            was_started = self._is_started
            if not was_started:
                self._start(profiler, step=1)
        if was_started:
            profiler.step()  # The lock is not held here, since ending a capture can take seconds.
        with self._lock:
            step_count = self._settling.steps_to_capture(profiler.has_cut_a_capture) if self._settling else 0
        if step_count and profiler.run_of_first_rank:
            profiler.capture_soon(step_count, STEPS_AHEAD)


def _records_first_step(config: "ProfilerConfig") -> bool:
    if config.memory_profile.enable:
        return True
    return config.profile_type == "static" and config.static_param.start_step == 0
