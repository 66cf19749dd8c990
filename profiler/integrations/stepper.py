"""Count the steps of a script that knows nothing of the profiler."""

import contextlib
import os
import weakref
from typing import Any

from profiler.capture.torch_compat.compiling import uncompiled
from profiler.capture.torch_compat.loader_fetches import watch_loaders
from profiler.capture.torch_compat.module_calls import after_each_forward, watch_models
from profiler.capture.torch_compat.optimizer_steps import watch_optimizers
from profiler.config.schema import ProfilerConfig
from profiler.errors import ProfilerError
from profiler.integrations.trainer import TrainerProfiler
from profiler.logs import log


class Stepper:
    """The profiler starts at the first optimizer, batch or forward. By then the script has its process group."""

    def __init__(self, config: ProfilerConfig, on_forward: bool, only: str | None) -> None:
        self.has_stepped = False
        self.seen: list[str] = []
        self._profiler = TrainerProfiler(config)
        self._on_forward, self._only = on_forward, only
        self._is_started = False
        self._pid = os.getpid()
        self._counts: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._patches = contextlib.ExitStack()
        self._patches.callback(watch_loaders(self._start))
        self._patches.callback(watch_optimizers(self._start, self._after_optimizer))
        if on_forward or config.monitor.enable:
            self._patches.callback(watch_models(self._consider_model))

    def unwatch(self) -> None:
        self._patches.close()

    def _start(self) -> None:
        if not self._is_started and os.getpid() == self._pid:
            self._is_started = True
            try:
                self._profiler.start()
            except ProfilerError as error:
                if self._profiler.config.strict:
                    raise
                log.warning("%s The script goes on without profiling.", error)

    def _after_optimizer(self, optimizer: Any) -> None:
        if not self._on_forward and self._is_counted(optimizer):
            self._step()

    def _consider_model(self, model: Any) -> bool:
        """Called as a top-level model begins. True ends the search."""
        if self._on_forward and not self._is_counted(model):
            return False
        self._start()
        self._profiler.attach(model)
        if self._on_forward:
            self._patches.callback(after_each_forward(model, self._step))
        return True

    def _is_counted(self, source: Any) -> bool:
        if source not in self._counts:
            name = type(uncompiled(source)).__name__
            self._counts[source] = self._only in (None, name, str(len(self.seen)))
            self.seen.append(f"{len(self.seen)} ({name})")
        return self._counts[source]

    def _step(self) -> None:
        self.has_stepped = True
        self._profiler.step()
