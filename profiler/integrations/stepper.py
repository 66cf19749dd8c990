"""Profile a script that knows nothing of the profiler, at the steps that are found in it."""

import contextlib
import pickle
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.utils.data import get_worker_info

from profiler.capture.monitor import StartupSampler
from profiler.capture.private.exit_and_fork import forget_in_child
from profiler.capture.private.imports import own_imports
from profiler.common.errors import ProfilerError
from profiler.common.logs import log
from profiler.integrations.run_orders import STEPS_AHEAD, RunOrders, Settling
from profiler.integrations.step_finder import StepFinder
from profiler.records.control import StartingFile

if TYPE_CHECKING:
    from profiler.config.schema import ProfilerConfig
    from profiler.integrations.trainer import TrainerProfiler


class Stepper:
    """The profiler starts at the first optimizer, batch or forward. By then the script has its process group.

    A process that the script starts may never step, so there it waits for the first step, unless it must record that.
    Any thread of the script may be in here.
    """

    def __init__(self, orders: RunOrders, config: "ProfilerConfig | None") -> None:
        """`config` is given in the launcher's own process."""
        self._orders = orders
        self._config = config
        self._begin_process(is_child=config is None)
        forget_in_child(lambda: self._begin_process(is_child=True))
        attach = self._attach if orders.on_forward or orders.is_monitored else None
        self.finder = StepFinder(
            orders.on_forward, orders.only, self._step, self._before_work, attach, self._note_optimizer
        )
        self._startup = contextlib.ExitStack()
        if config and config.enable and orders.is_monitored:
            starting = StartingFile(Path(config.dynamic_param.config_path).absolute())
            self._startup.callback(starting.remove)
            self._startup.callback(StartupSampler(starting.report).close)

    def close(self) -> None:
        self._startup.close()
        self.finder.unwatch()

    @property
    def captures(self) -> list[Any]:
        return self._profiler.captures if self._profiler else []

    @property
    def run_to_answer_for(self) -> str | None:
        return self._profiler.run_of_first_rank if self._profiler else None

    def _begin_process(self, is_child: bool) -> None:
        self._lock = threading.RLock()
        self._is_child = is_child
        self.has_stepped = False
        self._is_started = False
        self._profiler: TrainerProfiler | None = None
        self._settling = Settling() if self._orders.has_default_window else None

    def _own_profiler(self) -> "TrainerProfiler | None":
        """None in a DataLoader's worker."""
        if get_worker_info() is not None:
            return None
        with self._lock:
            if self._profiler is None:
                with own_imports():
                    from profiler.integrations.trainer import TrainerProfiler

                    config = None if self._is_child else self._config
                    self._profiler = TrainerProfiler(config or pickle.loads(self._orders.pickled_config))
                if self._orders.has_default_window:
                    self._profiler.keep_captures_small()
            return self._profiler

    def _before_work(self) -> None:
        with self._lock:
            if not self._is_started and (profiler := self._own_profiler()):
                if not self._is_child or _records_first_step(profiler.config):
                    self._start(profiler, step=0)
                else:
                    profiler.follow_loader_workers()

    def _start(self, profiler: "TrainerProfiler", step: int) -> None:
        self._is_started = True
        self._startup.close()
        try:
            with own_imports():
                if self._is_child:
                    profiler.start_in_child(step, self._orders.notes_folder)
                else:
                    profiler.start_in_launcher()
        except ProfilerError as error:
            if profiler.config.strict:
                error.is_for_the_job = True
                raise
            log.warning("%s The script goes on without profiling.", error)

    def _attach(self, model: Any) -> None:
        if profiler := self._own_profiler():
            profiler.attach(model)

    def _note_optimizer(self, optimizer: Any) -> None:
        if profiler := self._own_profiler():
            profiler.count_memory_of(optimizer)

    def _step(self) -> None:
        profiler = self._own_profiler()
        if profiler is None:
            return
        self.has_stepped = True
        with self._lock:
            was_started = self._is_started
            if not was_started:
                self._start(profiler, step=1)
        if was_started:
            profiler.step()  # Without the lock, since ending a capture can take seconds.
        with self._lock:
            steps = self._settling.steps_to_capture(profiler.has_cut_a_capture) if self._settling else 0
        if steps and profiler.run_of_first_rank:
            profiler.capture_soon(steps, STEPS_AHEAD)


def _records_first_step(config: "ProfilerConfig") -> bool:
    return config.memory_profile.enable or (config.profile_type == "static" and config.static_param.start_step == 0)
