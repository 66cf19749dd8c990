"""What torch knows of a trace's Python calls and does not export: each module's address, and each call's line.

Both are in its private tree of events. Hooks on modules would give the first, but make compiled code recompile.
"""

import gc
import time
from typing import Any

import torch

from profiler.store.places import printable
from profiler.trace.classify import MODULE_PREFIX
from profiler.user_code import is_user_code

_MOST_SECONDS, _MOST_LINES = 1.0, 10_000
_PYTHON_CALLS = (torch._C._profiler._EventType.PyCall, torch._C._profiler._EventType.PyCCall)
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def describe_calls(profile: Any, attached: list[Any]) -> tuple[dict[str, str], list[tuple[int, int]]]:
    """The modules' names, and for each call that the user's code makes, its start in Unix nanoseconds and its line."""
    labels, lines, until = {}, list[tuple[int, int]](), time.monotonic() + _MOST_SECONDS
    left = [(root, False) for root in profile.profiler.kineto_results.experimental_event_tree()[::-1]]
    while left and time.monotonic() < until:
        event, is_in_user_code = left.pop()
        try:
            name = event.name
        except UnicodeDecodeError:  # Torch mangles the name of code that has been freed since.
            name = ""
        if name.startswith("aten::"):
            continue
        if name.startswith(MODULE_PREFIX):
            labels[event.extra_fields.module.self_ptr] = name.removeprefix(MODULE_PREFIX)
        if event.tag in _PYTHON_CALLS:
            if is_in_user_code and len(lines) < _MOST_LINES:
                lines.append((event.start_time_ns, event.extra_fields.caller.line_number))
            is_in_user_code = "): " in name and is_user_code(name.rpartition("(")[0])
        left += [(child, is_in_user_code) for child in event.children[::-1]]
    return _name_modules(labels, attached), lines


def _name_modules(labels: dict[int, str], attached: list[Any]) -> dict[str, str]:
    """For `Linear_7`, a name such as `layers.3.mlp`. The outermost module of a model has an empty one."""
    if not labels:
        return {}
    # The collector does not list what gc.freeze() has set aside, so attached models count too.
    called = [thing for thing in gc.get_objects() if id(thing) in labels and isinstance(thing, torch.nn.Module)]
    models = sorted((list(model.named_modules()) for model in [*attached, *called]), key=len, reverse=True)
    names: dict[int, str] = {}
    roots = []
    for members in models:
        if id(members[0][1]) not in names:
            roots.append(members)
            for path, module in members:
                names.setdefault(id(module), _without_wrappers(path, members[0][1]))
    # With several models, such as a teacher and a student, each name begins with its model's.
    if len(several := [members for members in roots if len(members) > 1]) > 1:
        for members in several:
            model = labels.get(id(members[0][1]), type(members[0][1]).__name__)
            names |= {id(module): f"{model}.{names[id(module)]}" for _, module in members[1:] if names[id(module)]}
    return {label: printable(names[address]) for address, label in labels.items() if address in names}


def _without_wrappers(path: str, model: Any) -> str:
    parts = [part for part in path.split(".") if part not in _WRAPPERS]
    is_wrapped = isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel)
    return ".".join(parts[is_wrapped:])
