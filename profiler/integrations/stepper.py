"""Count the steps of a script that knows nothing of the profiler."""

import os
import weakref
from typing import Any

from profiler.capture.engines import interception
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
        interception.watch_loaders(self._start, lambda nanoseconds: self._profiler.add_time("data", nanoseconds))
        interception.watch_optimizers(self._start, self._after_optimizer)
        if on_forward or config.monitor.enable:
            interception.watch_models(self._consider_model)

    def _start(self) -> None:
        if not self._is_started and os.getpid() == self._pid:
            self._is_started = True
            try:
                self._profiler.start()
            except ProfilerError as error:
                if self._profiler.config.strict:
                    raise
                log.warning("%s The script goes on without profiling.", error)

    def _after_optimizer(self, optimizer: Any, nanoseconds: int) -> None:
        self._profiler.add_time("optimizer", nanoseconds)
        if not self._on_forward and self._is_counted(optimizer):
            self._step()

    def _consider_model(self, model: Any) -> bool:
        """Called as a top-level model begins. True ends the search."""
        if self._on_forward and not self._is_counted(model):
            return False
        self._start()
        self._profiler.attach(model)
        if self._on_forward:
            interception.after_each_forward(model, self._step)
        return True

    def _is_counted(self, source: Any) -> bool:
        if source not in self._counts:
            name = type(getattr(source, "_orig_mod", source)).__name__
            self._counts[source] = self._only in (None, name, str(len(self.seen)))
            self.seen.append(f"{len(self.seen)} ({name})")
        return self._counts[source]

    def _step(self) -> None:
        self.has_stepped = True
        self._profiler.step()
