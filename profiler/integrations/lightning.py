"""A callback for Lightning."""

import importlib.util
import sys
from typing import Any

from profiler.common.errors import import_extra
from profiler.integrations.trainer import TrainerProfiler, guarded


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
    """Takes the same config as Profiler. A step is a batch in which any optimizer steps."""

    _global_step = _iteration = 0

    def __init__(self, config: object = None) -> None:
        self.profiler = TrainerProfiler(config)

    @guarded
    def on_fit_start(self, *_: Any) -> None:
        self.profiler.follow_loader_workers()

    @guarded
    def on_train_start(self, trainer: Any, *_: Any) -> None:
        self._global_step = self._iteration = trainer.global_step
        if not trainer.lightning_module.automatic_optimization:
            # The global step counts each optimizer's step. Lightning's loggers count iterations, as we do.
            iterations = trainer.fit_loop.epoch_loop.on_save_checkpoint().get("_batches_that_stepped")
            self._iteration = min(iterations or trainer.global_step, trainer.global_step)
        self.profiler.count_memory_of(trainer.lightning_module, *trainer.optimizers)
        self.profiler.restart(self._iteration)

    @guarded
    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self.profiler.enter_phase(None)
        self.profiler.mark_forward(is_beginning=True)

    @guarded
    def on_before_backward(self, *_: Any) -> None:
        self.profiler.mark_forward(is_beginning=False)

    @guarded
    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if trainer.global_step == self._global_step:
            return  # Gradients are being accumulated.
        self._global_step, self._iteration = trainer.global_step, self._iteration + 1
        self.profiler.follow(self._iteration)
        if trainer.log_every_n_steps and self._iteration % trainer.log_every_n_steps == 0:
            for logger in trainer.loggers if (metrics := self.profiler.metrics_for_loggers()) else ():
                logger.log_metrics(metrics, step=self._iteration - 1)

    @guarded
    def on_validation_start(self, *_: Any) -> None:
        self.profiler.enter_phase(None)
        self.profiler.begin_interlude("validation")

    @guarded
    def on_validation_end(self, *_: Any) -> None:
        self.profiler.end_interlude()

    @guarded
    def on_save_checkpoint(self, *_: Any) -> None:
        self.profiler.ignore_step()
        # Nothing is called when the file is written, so the time runs until the next batch or validation.
        self.profiler.enter_phase("checkpoint")

    @guarded
    def on_train_end(self, *_: Any) -> None:
        self.profiler.end()

    @guarded
    def on_exception(self, _trainer: Any, _module: Any, exception: BaseException) -> None:
        self.profiler.end(exception)
