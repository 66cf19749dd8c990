"""A callback for the transformers Trainer."""

from typing import Any

from profiler.capture.private.threads import owner_of_caller
from profiler.common.errors import import_extra
from profiler.integrations.trainer import TrainerProfiler, guarded

_Callback: Any = import_extra("transformers", "transformers").TrainerCallback


class ProfilerCallback(_Callback):
    """Takes the same config as Profiler. Steps are `state.global_step`."""

    def __init__(self, config: object = None) -> None:
        self.profiler = TrainerProfiler(config)

    @guarded
    def on_train_begin(
        self, args: Any, state: Any, control: Any, model: Any = None, optimizer: Any = None, **_: Any
    ) -> None:
        self.profiler.count_memory_of(optimizer)
        self.profiler.restart(state.global_step)
        self.profiler.attach(model)
        # Loggers come before the user's callbacks, and the Trainer hands a callback no way to reach them.
        handler = owner_of_caller("callbacks")
        if handler and self.profiler.config.monitor.enable:
            _remove_metrics_callback(handler)
            handler.callbacks = [_MetricsForLoggers(self.profiler), *handler.callbacks]

    @guarded
    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.profiler.end_interlude()
        self.profiler.enter_phase(None)

    @guarded
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.profiler.follow(state.global_step)
        self._before_saving_or_evaluating(control)

    @guarded
    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._before_saving_or_evaluating(control)

    @guarded
    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._time_checkpoint_if_next(control)

    @guarded
    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.profiler.end_interlude()
        self._time_checkpoint_if_next(control)

    @guarded
    def on_save(self, *_: Any, **__: Any) -> None:
        self.profiler.enter_phase(None)

    @guarded
    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.profiler.end()
        if handler := owner_of_caller("callbacks"):
            _remove_metrics_callback(handler)

    def _before_saving_or_evaluating(self, control: Any) -> None:
        if control.should_save:
            self.profiler.ignore_step()
        if control.should_evaluate:
            self.profiler.begin_interlude("validation")
        if not control.should_log:
            self._time_checkpoint_if_next(control)

    def _time_checkpoint_if_next(self, control: Any) -> None:
        """The Trainer logs, evaluates and saves in that order, and calls back only after each."""
        if control.should_save and not self.profiler.is_in_interlude:
            self.profiler.enter_phase("checkpoint")


def _remove_metrics_callback(handler: Any) -> None:
    handler.callbacks = [callback for callback in handler.callbacks if not isinstance(callback, _MetricsForLoggers)]


class _MetricsForLoggers(_Callback):
    def __init__(self, profiler: TrainerProfiler) -> None:
        self.profiler = profiler

    @guarded
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if logs and "loss" in logs:
            logs.update(metrics := self.profiler.metrics_for_loggers())
            for latest in state.log_history[-1:]:
                latest.update(metrics)
