"""Write in the journal when a fetch, a forward or backward pass or an optimizer's step begins and ends."""

import contextlib
from collections.abc import Callable, Iterator
from threading import get_ident
from time import monotonic_ns
from typing import Any

import torch

from profiler.capture.clock import StepClock
from profiler.capture.guard import Undo
from profiler.capture.probes.probe import Call, Observer
from profiler.capture.probes.torch_calls import (
    BACKWARD_PASS,
    EPOCH_START,
    LOADER_FETCH,
    SAVING,
    after_each_step,
    before_each_step,
    observe_model,
    watch_collections,
)
from profiler.common.errors import ProfilerError
from profiler.records import journal
from profiler.records.journal import BACKWARD, FORWARD, LOADER, NO_GRAD, OPTIMIZER, PHASE_BEGINS, PHASE_ENDS, TIMER


def mark_phase(clock: StepClock, kind: int, phase: int) -> None:
    if write := clock.write:
        write(kind, phase, clock.step, get_ident(), monotonic_ns(), 0)


def time_phases(clock: StepClock) -> Undo:
    """All but the forward pass, which needs the model."""

    def timing(phase: int) -> Observer:
        def time_phase(_: Call) -> Iterator[None]:
            mark_phase(clock, PHASE_BEGINS, phase)
            yield
            mark_phase(clock, PHASE_ENDS, phase)

        return time_phase

    def lasting(timer_of: Callable[[Call], int]) -> Observer:
        def time_call(call: Call) -> Iterator[None]:
            began = monotonic_ns()
            yield
            if call.has_returned and (write := clock.write):
                now = monotonic_ns()
                write(TIMER, timer_of(call), clock.step, get_ident(), now, now - began)

        return time_call

    undo = contextlib.ExitStack()
    undo.callback(EPOCH_START.observe("Timing the start of an epoch", lasting(_kind_of_epoch)))
    undo.callback(SAVING.observe("Timing torch.save", lasting(lambda _: journal.SAVE)))
    undo.callback(LOADER_FETCH.observe("Timing the DataLoader", timing(LOADER)))
    undo.callback(BACKWARD_PASS.observe("Timing the backward pass", timing(BACKWARD)))
    undo.callback(before_each_step("Timing the optimizer", lambda _: mark_phase(clock, PHASE_BEGINS, OPTIMIZER)))
    undo.callback(after_each_step("Timing the optimizer", lambda _: mark_phase(clock, PHASE_ENDS, OPTIMIZER)))
    undo.callback(watch_collections(lambda nanoseconds, _: clock.add_timing("gc", nanoseconds)))
    return undo.close


def _kind_of_epoch(call: Call) -> int:
    loader = call.args[0]
    starts_workers = getattr(loader, "num_workers", 0) and not getattr(loader, "persistent_workers", False)
    return journal.EPOCH_WITH_NEW_WORKERS if starts_workers else journal.EPOCH


def time_forward(model: Any, clock: StepClock) -> Undo:
    def time_call(_: Call) -> Iterator[None]:
        mark_phase(clock, PHASE_BEGINS, FORWARD)
        if not torch.is_grad_enabled():
            mark_phase(clock, TIMER, NO_GRAD)
        yield
        mark_phase(clock, PHASE_ENDS, FORWARD)

    # A rank that evaluates alone calls the model inside its DDP wrapper.
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = model.module
    return observe_model(model, "Timing the forward pass", time_call)


def require_model(model: Any, optimizer: Any) -> None:
    # Lightning and Accelerate wrap the optimizer.
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(model, torch.nn.Module) or not isinstance(optimizer, torch.optim.Optimizer | None):
        raise ProfilerError(
            "attach(model, optimizer) takes a torch.nn.Module and, if you have one, a torch.optim.Optimizer."
        )
