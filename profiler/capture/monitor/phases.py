"""Write in the journal when a fetch, a forward or backward pass or an optimizer's step begins and ends."""

import contextlib
from collections.abc import Callable
from threading import get_ident
from time import monotonic_ns
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from profiler.capture.clock import StepClock
from profiler.capture.probes.garbage_collections import watch_collections
from profiler.capture.probes.places import BACKWARD_PASS, EPOCH_START, LOADER_FETCH, SAVING
from profiler.capture.probes.probe import Subscriber
from profiler.capture.process.patch import Undo
from profiler.capture.torch_compat.compiling import is_compiling
from profiler.capture.torch_compat.eager_hook import hide_from_copies, mark_as_ours
from profiler.errors import ProfilerError
from profiler.store import journal
from profiler.store.journal import BACKWARD, FORWARD, LOADER, NO_GRAD, OPTIMIZER, PHASE_BEGINS, PHASE_ENDS, TIMER


def phase_hook(clock: StepClock, kind: int, phase: int) -> Callable[..., None]:
    """After a step's work the caches are cold, and a function costs less to call than an object does."""

    def hook(*_: object) -> None:
        if not is_compiling() and (write := clock.write):
            write(kind, phase, clock.step, get_ident(), monotonic_ns(), 0)

    return mark_as_ours(hook)


def time_phases(clock: StepClock) -> Undo:
    """All but the forward pass, which needs the model."""

    def timing(phase: int) -> Subscriber:
        def timed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not (write := clock.write):
                return function(*args, **kwargs)
            write(PHASE_BEGINS, phase, clock.step, get_ident(), monotonic_ns(), 0)
            try:
                return function(*args, **kwargs)
            finally:
                if clock.write is not None:  # A forked child returns through here too.
                    write(PHASE_ENDS, phase, clock.step, get_ident(), monotonic_ns(), 0)

        return timed

    def lasting(timer_of: Callable[[Any], int]) -> Subscriber:
        def timed(function: Callable[..., Any], first: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return function(first, *args, **kwargs)
            began, result = monotonic_ns(), function(first, *args, **kwargs)
            if write := clock.write:
                write(TIMER, timer_of(first), clock.step, get_ident(), now := monotonic_ns(), now - began)
            return result

        return timed

    undo = contextlib.ExitStack()
    undo.callback(EPOCH_START.subscribe(lasting(_kind_of_epoch)))
    undo.callback(SAVING.subscribe(lasting(lambda _: journal.SAVE)))
    undo.callback(LOADER_FETCH.subscribe(timing(LOADER)))
    undo.callback(BACKWARD_PASS.subscribe(timing(BACKWARD)))
    undo.callback(register_optimizer_step_pre_hook(phase_hook(clock, PHASE_BEGINS, OPTIMIZER)).remove)
    undo.callback(register_optimizer_step_post_hook(phase_hook(clock, PHASE_ENDS, OPTIMIZER)).remove)
    undo.callback(watch_collections(lambda nanoseconds, _: clock.add_timing("gc", nanoseconds)))
    return undo.close


def _kind_of_epoch(loader: Any) -> int:
    starts_workers = getattr(loader, "num_workers", 0) and not getattr(loader, "persistent_workers", False)
    return journal.EPOCH_WITH_NEW_WORKERS if starts_workers else journal.EPOCH


def time_forward(model: Any, clock: StepClock) -> Undo:
    def begin(*_: object) -> None:
        if not is_compiling() and (write := clock.write):
            write(PHASE_BEGINS, FORWARD, clock.step, get_ident(), monotonic_ns(), 0)
            if not torch.is_grad_enabled():
                write(TIMER, NO_GRAD, clock.step, get_ident(), monotonic_ns(), 0)

    # A rank that evaluates alone calls the model inside its DDP wrapper.
    model = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
    # A ScriptModule refuses its own methods, but runs hooks when Python calls it.
    module, undo = torch.nn.Module, contextlib.ExitStack()
    undo.callback(hide_from_copies(module.register_forward_pre_hook(model, mark_as_ours(begin))))
    undo.callback(hide_from_copies(module.register_forward_hook(model, phase_hook(clock, PHASE_ENDS, FORWARD))))
    return undo.close


def require_model(model: Any, optimizer: Any) -> None:
    # Lightning and Accelerate wrap the optimizer.
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(model, torch.nn.Module) or not isinstance(optimizer, torch.optim.Optimizer | None):
        raise ProfilerError(
            "attach(model, optimizer) takes a torch.nn.Module and, if you have one, a torch.optim.Optimizer."
        )
