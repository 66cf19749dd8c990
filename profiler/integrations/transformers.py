"""A callback for the transformers Trainer."""

from typing import Any

from profiler.errors import import_extra
from profiler.integrations.trainer import TrainerProfiler


class ProfilerCallback(import_extra("transformers", "transformers").TrainerCallback):  # type: ignore[misc]
    """Takes the same config as Profiler. Steps are `state.global_step`."""

    def __init__(self, config: object = None) -> None:
        self.profiler = TrainerProfiler(config)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self.profiler.restart(state.global_step)
        self.profiler.attach(model)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.profiler.end_interlude()
        self.profiler.enter_phase(None)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.profiler.enter_phase("optimizer")

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.profiler.enter_phase(None)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.profiler.follow(state.global_step)
        # The Trainer fetches all of a step's batches before the step begins.
        self.profiler.enter_phase("data")
        self._before_saving_or_evaluating(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._before_saving_or_evaluating(control)

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self.profiler.end_interlude()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.profiler.end()

    def _before_saving_or_evaluating(self, control: Any) -> None:
        if control.should_save:
            self.profiler.ignore_step()
        if control.should_evaluate:
            self.profiler.begin_interlude("validation")
