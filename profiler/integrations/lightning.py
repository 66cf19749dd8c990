"""A callback that profiles a Lightning Trainer."""

import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from profiler.common.errors import import_extra
from profiler.integrations.trainer import TrainerProfiler, guarded

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_PACKAGE_NAMES = ("lightning.pytorch", "pytorch_lightning")


def _base_classes() -> list[type]:
    """Return the Callback class of each Lightning package that is imported, or else of the one that is installed.

    Lightning ships under two names, and each accepts only its own callbacks.
    """
    names = [name for name in _PACKAGE_NAMES if name in sys.modules]
    if not importlib.util.find_spec("lightning") and importlib.util.find_spec("pytorch_lightning"):
        installed_name = "pytorch_lightning"
    else:
        installed_name = "lightning.pytorch"
    return [import_extra(name, "lightning").Callback for name in names or [installed_name]]


# Users' checkpoints may hold this class, so it keeps its module, its name and its attributes.
class ProfilerCallback(*_base_classes()):  # type: ignore[misc]
    """Profiles training, with the same config as Profiler. A step is a batch in which any optimizer steps."""

    _global_step = 0
    """The trainer's global step, as last seen."""
    _iteration = 0
    """How many batches have had an optimizer step. This is the profiler's step."""

    def __init__(self, config: object = None) -> None:
        self.profiler = TrainerProfiler(config)

    @guarded
    def on_fit_start(self, *_: Any) -> None:
        self.profiler.follow_loader_workers()

    @guarded
    def on_train_start(self, trainer: "Trainer", *_: Any) -> None:
        self._global_step = trainer.global_step
        self._iteration = trainer.global_step
        if not trainer.lightning_module.automatic_optimization:
            # The global step counts each optimizer's step. Lightning's loggers count iterations, as we do.
            iterations = trainer.fit_loop.epoch_loop.on_save_checkpoint().get("_batches_that_stepped")
            if iterations:
                self._iteration = min(iterations, trainer.global_step)
        self.profiler.count_memory_of(trainer.lightning_module, *trainer.optimizers)
        self.profiler.restart(self._iteration)

    @guarded
    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self.profiler.switch_timer(None)
        self.profiler.mark_forward(is_beginning=True)

    @guarded
    def on_before_backward(self, *_: Any) -> None:
        self.profiler.mark_forward(is_beginning=False)

    @guarded
    def on_train_batch_end(self, trainer: "Trainer", *_: Any, **__: Any) -> None:
        if trainer.global_step == self._global_step:
            return  # Gradients are being accumulated.
        self._global_step = trainer.global_step
        self._iteration += 1
        self.profiler.step_until(self._iteration)
        if trainer.log_every_n_steps and self._iteration % trainer.log_every_n_steps == 0:
            metrics = self.profiler.metrics_for_loggers()
            if metrics:
                for logger in trainer.loggers:
                    logger.log_metrics(metrics, step=self._iteration - 1)

    @guarded
    def on_validation_start(self, *_: Any) -> None:
        self.profiler.switch_timer(None)
        self.profiler.begin_interlude("validation")

    @guarded
    def on_validation_end(self, *_: Any) -> None:
        self.profiler.end_interlude()

    @guarded
    def on_save_checkpoint(self, *_: Any) -> None:
        self.profiler.ignore_step()
        # Nothing is called once the file is written, so the timer runs until the next batch or validation.
        self.profiler.switch_timer("checkpoint")

    @guarded
    def on_train_end(self, *_: Any) -> None:
        self.profiler.end()

    @guarded
    def on_exception(self, _trainer: "Trainer", _module: "LightningModule", exception: BaseException) -> None:
        self.profiler.end(exception)
