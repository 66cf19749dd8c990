"""Find the user's names for the modules that a trace with stacks calls `Linear_7` and the like.

Torch's private tree of events has each module's address. Hooks on modules would make compiled code recompile.
"""

import gc
import time
from typing import Any

import torch

from profiler.store.places import printable
from profiler.trace.classify import MODULE_PREFIX

_MOST_SECONDS = 1.0
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def name_modules(profile: Any, attached: list[Any]) -> dict[str, str]:
    """For `Linear_7`, a name such as `layers.3.mlp`. The outermost module of a model has an empty one."""
    labels = _labels_by_address(profile.profiler.kineto_results.experimental_event_tree())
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


def _labels_by_address(roots: list[Any]) -> dict[int, str]:
    labels, until, left = {}, time.monotonic() + _MOST_SECONDS, roots[::-1]
    while left and time.monotonic() < until:
        event = left.pop()
        name = event.name
        if name.startswith(MODULE_PREFIX):
            labels[event.extra_fields.module.self_ptr] = name.removeprefix(MODULE_PREFIX)
        if not name.startswith("aten::"):
            left += event.children[::-1]
    return labels
