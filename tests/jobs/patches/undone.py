"""Prints what differs in torch and in the process from before start(): inside a window, and after stop()."""

import atexit
import builtins
import gc
import json
import multiprocessing.spawn
import signal
import sys

import torch
import torch.distributed as dist
from torch.autograd import profiler as autograd_profiler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from profiler import Profiler, load_config
from profiler.capture.private.imports import after_import
from profiler.capture.private.threads import all_threads
from profiler.cli.compare import tolerating_profile_decorator
from profiler.integrations.run_orders import RunOrders
from profiler.integrations.stepper import Stepper

CLASSES = {
    "profile": autograd_profiler.profile,
    "emit_nvtx": autograd_profiler.emit_nvtx,
    "emit_itt": autograd_profiler.emit_itt,
    "record_function": autograd_profiler.record_function,
    "ProcessGroup": dist.ProcessGroup,
    "Work": dist.Work,
    "Optimizer": torch.optim.Optimizer,
    "loader": _BaseDataLoaderIter,
    "Module": torch.nn.Module,
    "the model's class": torch.nn.Linear,
}
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)


def state():
    wakeup = signal.set_wakeup_fd(-1)
    signal.set_wakeup_fd(wakeup)
    modules = torch.nn.modules.module
    return {
        **{name: dict(vars(kind)) for name, kind in CLASSES.items()},
        "signals": [id(signal._signal.getsignal(number)) for number in (signal.SIGUSR1, signal.SIGINT)],
        "sigterm": type(signal._signal.getsignal(signal.SIGTERM)),
        "wakeup": wakeup,
        "backward": torch.autograd._engine_run_backward,
        "children": multiprocessing.spawn.get_preparation_data,
        "gc": list(gc.callbacks),
        "hooks": [
            dict(model._forward_hooks),
            dict(model._forward_pre_hooks),
            dict(sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks),
        ],
        "global hooks": [dict(modules._global_forward_hooks), dict(modules._global_forward_pre_hooks)],
        "meta_path": [finder for finder in sys.meta_path if type(finder).__module__.startswith("profiler")],
        "builtins": set(vars(builtins)),
        "threads": {thread.name for thread in all_threads()} - {"profiler-sigterm", "profiler-budget"},
    }


def changed():
    return sorted(name for name, value in state().items() if value != before[name])


def one_job(look):
    window = {"save_path": "out", "start_step": 0, "end_step": 1, "analyse_flag": False}
    with Profiler(
        {"monitor": {"enable": True}, "dynamic_param": {"signal": "SIGUSR1"}, "static_param": window}
    ) as prof:
        prof.attach(model, optimizer)
        model(torch.ones(2))
        look()
        prof.step()
    return prof


def report(name):
    print(json.dumps([name, changed()]))


before = state()
stopped = one_job(lambda: report("in a window"))
report("after stop")
stopped._session.stop = lambda *_, **__: print(json.dumps(["an exit handler ran", []]))

stepper = Stepper(RunOrders(b"", "forward", "Nothing", False, ".", False), load_config({"enable": False}))
adam = torch.optim.Adam(model.parameters())
model(torch.ones(2))
report("under the launcher")
stepper.close()
report("after the launcher")
assert vars(torch.optim.Adam)["step"] is torch.optim.Adam.step
adam.step()

with tolerating_profile_decorator():
    after_import("tabnanny", lambda: None)
    report("before an import")
    import tabnanny  # noqa: F401
report("after it")
atexit._run_exitfuncs()
