"""A callback for Lightning."""

import importlib.util
import sys
from typing import Any

from profiler.errors import import_extra
from profiler.integrations.trainer import TrainerProfiler


def _callback_classes() -> list[type]:
    """Lightning ships under two names, and each accepts only its own callbacks."""
    loaded: list[str] = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
    installed = (
        "pytorch_lightning"
        if not importlib.util.find_spec("lightning") and importlib.util.find_spec("pytorch_lightning")
        else "lightning.pytorch"
    )
    return [import_extra(name, "lightning").Callback for name in loaded or [installed]]


class ProfilerCallback(*_callback_classes()):  # type: ignore[misc]
    """Takes the same config as Profiler. Steps are `trainer.global_step`."""

    def __init__(self, config: object = None) -> None:
        self.profiler = TrainerProfiler(config)

    def on_fit_start(self, *_: Any) -> None:
        self.profiler.follow_loader_workers()

    def on_train_start(self, trainer: Any, *_: Any) -> None:
        self.profiler.restart(trainer.global_step)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self.profiler.enter_phase(None)
        self.profiler.mark_phase("forward", True)

    def on_before_backward(self, *_: Any) -> None:
        self.profiler.mark_phase("forward", False)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        is_new = self.profiler.follow(trainer.global_step)
        if is_new and trainer.log_every_n_steps and trainer.global_step % trainer.log_every_n_steps == 0:
            for logger in trainer.loggers if (metrics := self.profiler.metrics_for_loggers()) else ():
                logger.log_metrics(metrics, step=trainer.global_step - 1)

    def on_validation_start(self, *_: Any) -> None:
        self.profiler.enter_phase(None)
        self.profiler.begin_interlude("validation")

    def on_validation_end(self, *_: Any) -> None:
        self.profiler.end_interlude()

    def on_save_checkpoint(self, *_: Any) -> None:
        self.profiler.ignore_step()
        # Nothing is called when the file is written, so the time runs until the next batch or validation.
        self.profiler.enter_phase("checkpoint")

    def on_train_end(self, *_: Any) -> None:
        self.profiler.end()

    def on_exception(self, _trainer: Any, _module: Any, exception: BaseException) -> None:
        self.profiler.end(exception)
