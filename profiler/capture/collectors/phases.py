"""Write in the journal when a fetch, a forward or backward pass or an optimizer's step begins and ends.

This serves the monitor. The observers run in every step of the job, so they do as little as they can.
"""

import contextlib
from collections.abc import Callable, Iterator
from itertools import islice
from threading import get_ident
from time import monotonic_ns

import torch

from profiler.capture.clock import StepClock
from profiler.capture.guard import Undo
from profiler.capture.probes.probe import Call, Observer
from profiler.capture.probes.torch_calls import (
    BACKWARD_PASS,
    EPOCH_START,
    LOADER_FETCH,
    TORCH_SAVE,
    after_each_optimizer_step,
    before_each_optimizer_step,
    observe_model,
    watch_garbage_collections,
)
from profiler.common.errors import ProfilerError
from profiler.records import journal
from profiler.records.journal import BACKWARD, FORWARD, LOADER, NO_GRAD, OPTIMIZER, PHASE_BEGINS, PHASE_ENDS, TIMER


def mark_phase(clock: StepClock, kind: int, phase: int) -> None:
    """Write an entry of this kind, such as PHASE_BEGINS, with the present time. Without a journal, do nothing."""
    if write := clock.write:
        write(kind, phase, clock.step, get_ident(), monotonic_ns(), 0)


# Of a dictionary that a model is given, this many values are searched for a tensor.
_MAX_INPUTS_SEARCHED = 8


def time_phases(clock: StepClock) -> Undo:
    """Time every phase but the forward pass, which needs the model. Also time epochs' starts, saves and collections."""
    undo = contextlib.ExitStack()
    undo.callback(EPOCH_START.observe("Timing the start of an epoch", _duration_observer(clock, _timer_of_epoch)))
    undo.callback(TORCH_SAVE.observe("Timing torch.save", _duration_observer(clock, lambda _: journal.SAVE)))
    undo.callback(LOADER_FETCH.observe("Timing the DataLoader", _phase_observer(clock, LOADER)))
    undo.callback(BACKWARD_PASS.observe("Timing the backward pass", _phase_observer(clock, BACKWARD)))
    undo.callback(
        before_each_optimizer_step("Timing the optimizer", lambda _: mark_phase(clock, PHASE_BEGINS, OPTIMIZER))
    )
    undo.callback(after_each_optimizer_step("Timing the optimizer", lambda _: mark_phase(clock, PHASE_ENDS, OPTIMIZER)))
    undo.callback(watch_garbage_collections(lambda nanoseconds, _: clock.add_timing("gc", nanoseconds)))
    return undo.close


def time_forward(
    model: torch.nn.Module, clock: StepClock, observe: Callable[[torch.nn.Module, str, Observer], Undo] = observe_model
) -> Undo:
    """Time the model's forward passes, mark those that run without gradients, and note when their input changes."""
    latest_input = None

    def time_call(call: Call) -> Iterator[None]:
        nonlocal latest_input
        model_input = _describe_input(call)
        flags, elements = model_input
        if on_model_input := clock.on_model_input:
            on_model_input(elements)
        if model_input != latest_input and (write := clock.write):
            latest_input = model_input
            write(journal.MODEL_INPUT, flags, clock.step, get_ident(), monotonic_ns(), elements)
        mark_phase(clock, PHASE_BEGINS, FORWARD)
        if not torch.is_grad_enabled():
            mark_phase(clock, TIMER, NO_GRAD)
        yield
        mark_phase(clock, PHASE_ENDS, FORWARD)

    # A rank that evaluates alone calls the model inside its DDP wrapper.
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = model.module
    return observe(model, "Timing the forward pass", time_call)


def require_model(model: object, optimizer: object) -> None:
    """Raise ProfilerError unless these are what `attach()` takes."""
    # Lightning and Accelerate wrap the optimizer.
    while isinstance(wrapped := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = wrapped
    if not isinstance(model, torch.nn.Module) or not isinstance(optimizer, torch.optim.Optimizer | None):
        raise ProfilerError(
            "attach(model, optimizer) takes a torch.nn.Module and, if you have one, a torch.optim.Optimizer."
        )


def _describe_input(call: Call) -> tuple[int, int]:
    """Return the flags and the size for a MODEL_INPUT entry. They tell a validation from a rollout."""
    flags = journal.WITH_GRADIENTS if torch.is_grad_enabled() else 0
    if vars(call.args[0]).get("training") is False:
        flags |= journal.IN_EVAL_MODE
    arguments = [*call.args[1:], *call.kwargs.values()]
    if arguments and type(arguments[0]) is dict:
        arguments = list(islice(arguments[0].values(), _MAX_INPUTS_SEARCHED))
    for argument in arguments:
        # A subclass, or a mode of torch's, would see that we ask.
        if type(argument) is torch.Tensor and not torch.overrides.has_torch_function_unary(argument):
            return flags, argument.numel()
    return flags, 0


def _phase_observer(clock: StepClock, phase: int) -> Observer:
    """Return an observer that marks the start and the end of each call as those of `phase`."""

    def time_phase(_: Call) -> Iterator[None]:
        mark_phase(clock, PHASE_BEGINS, phase)
        yield
        mark_phase(clock, PHASE_ENDS, phase)

    return time_phase


def _duration_observer(clock: StepClock, timer_of: Callable[[Call], int]) -> Observer:
    """Return an observer that writes the duration of each call that returns, under the timer that `timer_of` picks."""

    def time_call(call: Call) -> Iterator[None]:
        began_ns = monotonic_ns()
        yield
        write = clock.write
        if call.has_returned and write:
            now_ns = monotonic_ns()
            write(TIMER, timer_of(call), clock.step, get_ident(), now_ns, now_ns - began_ns)

    return time_call


def _timer_of_epoch(call: Call) -> int:
    loader = call.args[0]
    starts_workers = getattr(loader, "num_workers", 0) and not getattr(loader, "persistent_workers", False)
    return journal.EPOCH_WITH_NEW_WORKERS if starts_workers else journal.EPOCH
