"""The job's models and optimizers, and the memory that they hold. No tensor is read, and none is kept alive."""

import contextlib
import resource
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from profiler.capture import devices
from profiler.capture.private.torch_state import gradient_of, is_sharded, plain_tensors
from profiler.capture.probes.torch_calls import buffers_of, parameters_of
from profiler.common import host
from profiler.common.accelerators import used_accelerators
from profiler.records.memory import HeldMemory, Tensors

_MAX_DEPTH = 4


class TrackedModels:
    def __init__(self) -> None:
        self._owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def add(self, *owners: object) -> None:
        for owner in owners:
            if isinstance(owner, torch.nn.Module | torch.optim.Optimizer):
                self._owners[id(owner)] = owner

    @property
    def models(self) -> list[Any]:
        return [owner for owner in list(self._owners.values()) if isinstance(owner, torch.nn.Module)]

    def measure(self, world_size: int, with_addresses: bool = False) -> list[HeldMemory]:
        """The host, and each device that the job has used."""
        tensors: dict[str, Tensors] = {}
        with contextlib.suppress(Exception):  # A tensor of the user's own class can refuse any question.
            tensors = self._tensors(with_addresses)
        held = [_host(world_size)]
        for name, module in used_accelerators(torch):
            with contextlib.suppress(RuntimeError, AttributeError):  # Its allocator keeps no statistics.
                held += [_device(f"{name}:{index}", module, index) for index in devices.contexts(module)]
        held += [HeldMemory(device=name) for name in sorted(tensors.keys() - {one.device for one in held})]
        for one in held:
            one.tensors = tensors.get(one.device)
        return held

    def _tensors(self, with_addresses: bool) -> dict[str, Tensors]:
        models = self.models
        optimizers = [owner for owner in list(self._owners.values()) if isinstance(owner, torch.optim.Optimizer)]
        updated = [one for optimizer in optimizers for group in optimizer.param_groups for one in group["params"]]
        weights = {
            id(one): one for one in (*updated, *(one for model in models for one in parameters_of(model)))
        }.values()
        parts = {
            "weights": [*weights, *(one for model in models for one in buffers_of(model))],
            "gradients": [gradient for one in weights if (gradient := gradient_of(one)) is not None],
            "optimizer": [one for optimizer in optimizers for one in _tensors_in(dict(optimizer.state), _MAX_DEPTH)],
        }
        found = defaultdict[str, Tensors](lambda: Tensors(optimizer=0 if optimizers else None))
        counted = set()
        for part, members in parts.items():
            for plain in (plain for member in members for plain in plain_tensors(member)):
                device, storage = str(plain.device), plain.untyped_storage()
                if (device, storage.data_ptr()) not in counted:
                    counted.add((device, storage.data_ptr()))
                    setattr(found[device], part, getattr(found[device], part) + storage.nbytes())
                    if with_addresses:
                        found[device].storages.setdefault(part, []).append((storage.data_ptr(), storage.nbytes()))
        # A teacher or a moving average gets no gradients, whatever its weights say.
        trained = set(map(id, updated or weights))
        for weight in weights:
            for plain in plain_tensors(weight):
                own = found[str(plain.device)]
                own.trainable += plain.nbytes * (weight.requires_grad and id(weight) in trained)
                own.in_fp32 += plain.nbytes * (plain.dtype == torch.float32)
                own.is_sharded |= is_sharded(weight)
                if with_addresses and (size := weight.numel() * plain.element_size()) not in own.whole_sizes:
                    own.whole_sizes.append(size)
        return dict(found)


def _tensors_in(state: object, depth: int) -> Iterator[torch.Tensor]:
    if isinstance(state, torch.Tensor):
        yield state
    elif depth and isinstance(state, dict | list | tuple):
        for item in state.values() if isinstance(state, dict) else state:
            yield from _tensors_in(item, depth - 1)


def _host(world_size: int) -> HeldMemory:
    resident = host.resident_bytes()
    spare = max(host.spare_bytes(host.ranks_on_host(world_size)), 0)
    peak = max(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, resident)
    return HeldMemory(device="cpu", limit=resident + spare, in_use=resident, peak=peak)


def _device(name: str, module: Any, index: int) -> HeldMemory:
    statistics, (free, total) = module.memory_stats(index), module.mem_get_info(index)
    outside = max(total - free - statistics.get("reserved_bytes.all.current", 0), 0)
    fraction = getattr(module, "get_per_process_memory_fraction", lambda _: 1.0)(index)
    return HeldMemory(
        device=name,
        limit=min(total, int(fraction * total) + outside),
        in_use=outside,
        peak=statistics.get("allocated_bytes.all.peak"),
        retries=statistics.get("num_alloc_retries", 0),
    )
