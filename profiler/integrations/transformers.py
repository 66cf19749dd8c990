"""A callback that profiles the Trainer of Hugging Face's transformers."""

from typing import TYPE_CHECKING, Any

from profiler.capture.private.threads import find_calling_object
from profiler.common.errors import import_extra
from profiler.integrations.trainer import TrainerProfiler, guarded

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer
    from transformers import TrainerControl, TrainerState, TrainingArguments
    from transformers.trainer_callback import CallbackHandler

_TrainerCallback: Any = import_extra("transformers", "transformers").TrainerCallback


# Users' checkpoints may hold the classes of this file, so they keep their module, their names and their attributes.
class ProfilerCallback(_TrainerCallback):
    """Profiles training, with the same config as Profiler. Its steps are those of `state.global_step`."""

    def __init__(self, config: object = None) -> None:
        self.profiler = TrainerProfiler(config)

    @guarded
    def on_train_begin(
        self,
        args: "TrainingArguments",
        state: "TrainerState",
        control: "TrainerControl",
        model: "Module | None" = None,
        optimizer: "Optimizer | None" = None,
        **_: Any,
    ) -> None:
        self.profiler.count_memory_of(optimizer)
        self.profiler.restart(state.global_step)
        self.profiler.attach(model)
        # Loggers come before the user's callbacks, and the Trainer hands a callback no way to reach them. So we find
        # its CallbackHandler among our callers. That looks only a few frames up, so it must be called from the hook.
        handler = find_calling_object("callbacks")
        if handler and self.profiler.config.monitor.enable:
            _remove_metrics_callback(handler)
            handler.callbacks = [_MetricsForLoggers(self.profiler), *handler.callbacks]

    @guarded
    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.profiler.end_interlude()
        self.profiler.switch_timer(None)

    @guarded
    def on_step_end(
        self, args: "TrainingArguments", state: "TrainerState", control: "TrainerControl", **_: Any
    ) -> None:
        self.profiler.step_until(state.global_step)
        self._before_saving_or_evaluating(control)

    @guarded
    def on_epoch_end(
        self, args: "TrainingArguments", state: "TrainerState", control: "TrainerControl", **_: Any
    ) -> None:
        self._before_saving_or_evaluating(control)

    @guarded
    def on_log(self, args: "TrainingArguments", state: "TrainerState", control: "TrainerControl", **_: Any) -> None:
        self._time_checkpoint_if_next(control)

    @guarded
    def on_evaluate(
        self, args: "TrainingArguments", state: "TrainerState", control: "TrainerControl", **_: Any
    ) -> None:
        self.profiler.end_interlude()
        self._time_checkpoint_if_next(control)

    @guarded
    def on_save(self, *_: Any, **__: Any) -> None:
        self.profiler.switch_timer(None)

    @guarded
    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.profiler.end()
        if handler := find_calling_object("callbacks"):
            _remove_metrics_callback(handler)

    def _before_saving_or_evaluating(self, control: "TrainerControl") -> None:
        if control.should_save:
            self.profiler.ignore_step()
        if control.should_evaluate:
            self.profiler.begin_interlude("validation")
        if not control.should_log:
            self._time_checkpoint_if_next(control)

    def _time_checkpoint_if_next(self, control: "TrainerControl") -> None:
        """Start the checkpoint's timer, if saving is the next thing that the Trainer does.

        The Trainer logs, evaluates and saves in that order, and calls back only after each.
        """
        if control.should_save and not self.profiler.is_in_interlude:
            self.profiler.switch_timer("checkpoint")


class _MetricsForLoggers(_TrainerCallback):
    """Adds the monitor's metrics to each training log. It is the first callback, so that the loggers see them."""

    def __init__(self, profiler: TrainerProfiler) -> None:
        self.profiler = profiler

    @guarded
    def on_log(
        self,
        args: "TrainingArguments",
        state: "TrainerState",
        control: "TrainerControl",
        logs: dict[str, float] | None = None,
        **_: Any,
    ) -> None:
        if not logs or "loss" not in logs:
            return
        metrics = self.profiler.metrics_for_loggers()
        logs.update(metrics)
        if state.log_history:
            state.log_history[-1].update(metrics)


def _remove_metrics_callback(handler: "CallbackHandler") -> None:
    handler.callbacks = [callback for callback in handler.callbacks if not isinstance(callback, _MetricsForLoggers)]
