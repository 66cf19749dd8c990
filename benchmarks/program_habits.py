"""Things that programs do with their model, their optimizer and their process. Each returns what it got.

The results must be the same with and without the profiler. The soak and the test of transparency share this list.
"""

import copy
import hashlib
import io
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import psutil
import torch
from torch import nn


def saved(thing, **options):
    torch.save(thing, file := io.BytesIO(), **options)
    assert b"profiler" not in file.getvalue().replace(b"autograd.profiler", b"")
    return file


def script(model, optimizer, batch):
    torch.jit.save(scripted := torch.jit.script(model), io.BytesIO())
    return scripted(batch).tolist(), str(scripted.graph)


def trace(model, optimizer, batch):
    traced = torch.jit.trace(model, batch)
    return traced(batch).tolist(), [node.kind() for node in traced.inlined_graph.nodes()]


def trace_with_fx(model, optimizer, batch):
    traced = torch.fx.symbolic_trace(nn.Sequential(model))
    return traced(batch).tolist(), traced.code


def export(model, optimizer, batch):
    programs = [torch.export.export(model, (batch,), strict=strict) for strict in (False, True)]
    return [(program.module()(batch).tolist(), str(program.graph)) for program in programs]


def compile_whole(model, optimizer, batch):
    return torch.compile(model, fullgraph=True, backend="eager")(batch).tolist()


def quantise(model, optimizer, batch):
    quantised = torch.ao.quantization.quantize_dynamic(copy.deepcopy(model).eval(), {nn.Linear}, inplace=True)
    saved(quantised)
    return quantised(batch).tolist()


def copy_and_save(model, optimizer, batch):
    twin, _ = copy.deepcopy((model, optimizer))
    return twin(batch).tolist(), hashlib.sha256(saved([model, optimizer]).getvalue()).hexdigest()


def pickle_with_classes(model, optimizer, batch):
    """As Ray, Dask and joblib do."""
    pickled = cloudpickle.dumps(model)
    return b"profiler.capture" in pickled or b"profiler/capture" in pickled


def look_for_hooks(model, optimizer, batch):
    modules, optimizers = sys.modules["torch.nn.modules.module"], sys.modules["torch.optim.optimizer"]
    owners = (*model.modules(), optimizer, modules, optimizers)
    tables = [table for owner in owners for name, table in vars(owner).items() if name.endswith("hooks")]
    return [len(table) for table in tables if isinstance(table, dict)], [sorted(vars(owner)) for owner in owners[:-2]]


def fail_in_forward(model, optimizer, batch):
    try:
        model(batch[:, :1])
    except RuntimeError as error:
        return [frame.name for frame in traceback.extract_tb(error.__traceback__)]


def call_from_threads(model, optimizer, batch):
    def answer(_):
        with torch.no_grad():
            return model(batch).sum().item()

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(answer, range(40)))


def join_all_threads(model, optimizer, batch):
    threading.Thread(target=time.sleep, args=(0.01,)).start()
    for thread in threading.enumerate():
        # Torch's compiler leaves a thread of tqdm's running for good.
        if thread is not threading.current_thread() and not type(thread).__module__.startswith("tqdm"):
            thread.join()
    return threading.active_count()


def wait_for_all_children(model, optimizer, batch):
    child = os.fork() or os._exit(5)
    reaped = []
    try:
        while True:
            process, status = os.wait()
            reaped.append((process == child, os.waitstatus_to_exitcode(status)))
    except ChildProcessError:
        return reaped, psutil.Process().children()


def catch_own_alarm(model, optimizer, batch):
    """Its handler's exception must come through, wherever in our code the signal finds the thread."""

    def time_is_up(*_):
        raise TimeoutError

    caught = 0
    previous = signal.signal(signal.SIGALRM, time_is_up)
    for _ in range(50):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.0005)
            for _ in range(5000):
                model(batch)
        except TimeoutError:
            caught += 1
    signal.signal(signal.SIGALRM, previous)
    return caught


HABITS = {
    habit.__name__: habit
    for habit in (
        script,
        trace,
        trace_with_fx,
        export,
        compile_whole,
        quantise,
        copy_and_save,
        pickle_with_classes,
        look_for_hooks,
        fail_in_forward,
        call_from_threads,
        join_all_threads,
        wait_for_all_children,
        catch_own_alarm,
    )
}


def outcome_of(name, model, optimizer, batch):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript and quantisation say that they are deprecated.
        return repr(HABITS[name](model, optimizer, batch))
