"""Tell the monitor when a fetch, a backward pass or an optimizer's step begins and ends, in any script.

No release has a hook for the first two, so we wrap the loader's private base class and autograd's private entry.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

from profiler.capture.torch_compat.compiling import dynamo_callback, is_compiling
from profiler.capture.torch_compat.eager_hook import EagerHook
from profiler.capture.torch_compat.patch import Undo, patch


def watch_phases(note: Callable[[str, bool], None]) -> Undo:
    """`note` is given the phase, and whether it begins."""

    def wrap(owner: Any, name: str, phase: str) -> Undo:
        function = getattr(owner, name)

        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return function(*args, **kwargs)
            mark = note if dynamo_callback() is None else EagerHook(note)
            mark(phase, True)
            try:
                return function(*args, **kwargs)
            finally:
                mark(phase, False)

        return patch(owner, name, timed)

    undo = contextlib.ExitStack()
    undo.callback(wrap(_BaseDataLoaderIter, "__next__", "loader"))
    undo.callback(wrap(torch.autograd, "_engine_run_backward", "backward"))
    undo.callback(register_optimizer_step_pre_hook(EagerHook(lambda *_: note("optimizer", True))).remove)
    undo.callback(register_optimizer_step_post_hook(EagerHook(lambda *_: note("optimizer", False))).remove)
    return undo.close
