"""Count the steps of a script that knows nothing of the profiler."""

import contextlib
import os
import pickle
import weakref
from typing import TYPE_CHECKING, Any

from torch.utils.data import get_worker_info

from profiler.capture.devices import is_capturing_graph
from profiler.capture.probes.module_calls import around_each_forward, watch_models
from profiler.capture.probes.optimizer_steps import watch_optimizers
from profiler.capture.probes.outermost_call import around_outermost
from profiler.capture.probes.places import BACKWARD_PASS, LOADER_FETCH
from profiler.capture.torch_compat.backward import in_backward
from profiler.capture.torch_compat.compiling import uncompiled
from profiler.errors import ProfilerError
from profiler.integrations.graph_replays import GraphReplays
from profiler.integrations.iterations import Iterations, call_key
from profiler.integrations.run_orders import RunOrders
from profiler.logs import log

if TYPE_CHECKING:
    from profiler.config.schema import ProfilerConfig
    from profiler.integrations.trainer import TrainerProfiler


class Stepper:
    """The profiler starts at the first optimizer, batch or forward. By then the script has its process group.

    A process that the script starts may never step, so there it waits for the first step, unless it must record that.
    """

    def __init__(self, orders: RunOrders, config: "ProfilerConfig | None") -> None:
        """`config` is given in the launcher's own process."""
        self.seen: list[str] = []
        self._orders, self._config, self._pid = orders, config, os.getpid()
        self._begin_process(is_child=config is None)
        self._counts: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._subscriptions = contextlib.ExitStack()
        self._subscriptions.callback(LOADER_FETCH.subscribe(around_outermost(self._before_work)))
        self._subscriptions.callback(watch_optimizers(self._before_work, self._after_optimizer))
        self._graphs = GraphReplays(self._after_replay)
        self._subscriptions.callback(self._graphs.unwatch)
        if not orders.on_forward:
            self._subscriptions.callback(
                BACKWARD_PASS.subscribe(around_outermost(self._before_backward, self._after_backward))
            )
        if orders.on_forward or orders.is_monitored:
            self._subscriptions.callback(watch_models(self._consider_model))

    @property
    def captures(self) -> list[Any]:
        return self._profiler.captures if self._profiler else []

    def unwatch(self) -> None:
        self._subscriptions.close()

    def _begin_process(self, is_child: bool) -> None:
        self.has_stepped = self._is_started = self._step_is_due = self._is_in_forward = False
        self._is_child, self._iterations = is_child, Iterations()
        self._profiler: TrainerProfiler | None = None

    def _own_profiler(self) -> "TrainerProfiler | None":
        """None in a DataLoader's worker."""
        if get_worker_info() is not None:
            return None
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._begin_process(is_child=True)
        if self._profiler is None:
            from profiler.integrations.trainer import TrainerProfiler

            config = None if self._is_child else self._config
            self._profiler = TrainerProfiler(config or pickle.loads(self._orders.pickled_config))
        return self._profiler

    def _before_work(self) -> None:
        if (profiler := self._own_profiler()) and not self._is_started:
            if not self._is_child or _records_first_step(profiler.config):
                self._start(profiler, step=0)
            else:
                profiler.follow_loader_workers()

    def _start(self, profiler: "TrainerProfiler", step: int) -> None:
        self._is_started = True
        try:
            if self._is_child:
                profiler.start_in_child(step, self._orders.notes_folder)
            else:
                profiler.start()
        except ProfilerError as error:
            if profiler.config.strict:
                raise
            log.warning("%s The script goes on without profiling.", error)

    def _before_backward(self) -> None:
        """Beside a device, a pass inside another runs on autograd's own thread, and counts as outermost there."""
        if not in_backward():
            self._iterations.note_work()

    def _after_backward(self, _: object) -> None:
        if self._step_is_due and not in_backward():
            self._step_is_due = False
            self._step()

    def _after_optimizer(self, optimizer: Any) -> None:
        if self._orders.on_forward or not self._is_counted(optimizer):
            return
        if is_capturing_graph():
            self._graphs.note_step()
        elif in_backward():
            self._step_is_due = True  # Optimizers in gradient hooks. No window can open or end before the pass does.
        elif self._iterations.is_ended_by(call_key(optimizer)):
            self._step()

    def _before_forward(self) -> None:
        self._is_in_forward = True

    def _after_forward(self) -> None:
        self._is_in_forward = False
        self._graphs.note_step() if is_capturing_graph() else self._step()

    def _after_replay(self, holds_step: bool) -> None:
        """Any other graph may hold the backward pass for an optimizer that runs eagerly."""
        # A model from make_graphed_callables replays its graph inside its own call, which counts already.
        self._step() if holds_step and not self._is_in_forward else self._iterations.note_work()

    def _consider_model(self, model: Any) -> bool:
        """Called as a top-level model begins. True ends the search."""
        if self._orders.on_forward and not self._is_counted(model):
            return False
        self._before_work()
        if profiler := self._own_profiler():
            profiler.attach(model)
            if self._orders.on_forward:
                self._subscriptions.callback(around_each_forward(model, self._before_forward, self._after_forward))
        return True

    def _is_counted(self, source: Any) -> bool:
        if source not in self._counts:
            name = type(uncompiled(source)).__name__
            self._counts[source] = self._orders.only in (None, name, str(len(self.seen)))
            self.seen.append(f"{len(self.seen)} ({name})")
        return self._counts[source]

    def _step(self) -> None:
        if profiler := self._own_profiler():
            self.has_stepped = True
            profiler.step() if self._is_started else self._start(profiler, step=1)


def _records_first_step(config: "ProfilerConfig") -> bool:
    return config.memory_profile.enable or (config.profile_type == "static" and config.static_param.start_step == 0)
