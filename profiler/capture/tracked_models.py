"""The job's models and optimizers, and the memory that they hold. No tensor is read, and none is kept alive."""

import contextlib
import resource
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

import torch

from profiler.capture import devices
from profiler.capture.private.torch_state import gradient_of, is_sharded, plain_tensors
from profiler.capture.probes.torch_calls import buffers_of, parameters_of
from profiler.common import host
from profiler.common.accelerators import used_accelerators
from profiler.records.memory import HeldMemory, Tensors

# How many levels of dicts, lists and tuples in an optimizer's state are searched for tensors.
_MAX_STATE_DEPTH = 4

_Purpose = Literal["weights", "gradients", "optimizer"]
"""What a tensor is for. Each is a field of `Tensors`."""


class TrackedModels:
    """Weak references to the models and optimizers that the profiler knows of."""

    def __init__(self) -> None:
        self._by_id: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()

    def add(self, *candidates: object) -> None:
        """Track each module and optimizer among the arguments, and ignore anything else."""
        for candidate in candidates:
            if isinstance(candidate, torch.nn.Module | torch.optim.Optimizer):
                self._by_id[id(candidate)] = candidate

    @property
    def models(self) -> list[torch.nn.Module]:
        return [tracked for tracked in list(self._by_id.values()) if isinstance(tracked, torch.nn.Module)]

    @property
    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return [tracked for tracked in list(self._by_id.values()) if isinstance(tracked, torch.optim.Optimizer)]

    def measure(self, world_size: int, with_addresses: bool = False) -> list[HeldMemory]:
        """Return the memory of the host and of each device that the job has used, with our tensors' part of it.

        `with_addresses` adds what analysis needs to find these tensors among a trace's memory events.
        """
        tensors_by_device: dict[str, Tensors] = {}
        with contextlib.suppress(Exception):  # A tensor of the user's own class can refuse any question.
            tensors_by_device = self._count_tensors(with_addresses)

        memories = [_host_memory(world_size)]
        for kind, module in used_accelerators(torch):
            with contextlib.suppress(RuntimeError, AttributeError):  # Its allocator keeps no statistics.
                memories += [
                    _device_memory(f"{kind}:{index}", module, index) for index in devices.used_device_indexes(module)
                ]
        devices_without_statistics = tensors_by_device.keys() - {memory.device for memory in memories}
        memories += [HeldMemory(device=device) for device in sorted(devices_without_statistics)]

        for memory in memories:
            memory.tensors = tensors_by_device.get(memory.device)
        return memories

    def _count_tensors(self, with_addresses: bool) -> dict[str, Tensors]:
        """Return the sizes of the weights, gradients and optimizer states, by the name of their device."""
        models = self.models
        optimizers = self._optimizers

        optimized_weights = []
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                optimized_weights.extend(group["params"])
        weights_by_id = {id(weight): weight for weight in optimized_weights}
        for model in models:
            for weight in parameters_of(model):
                weights_by_id[id(weight)] = weight
        weights = list(weights_by_id.values())

        buffers = [buffer for model in models for buffer in buffers_of(model)]
        gradients = [gradient for gradient in map(gradient_of, weights) if gradient is not None]
        optimizer_states: list[torch.Tensor] = []
        for optimizer in optimizers:
            optimizer_states.extend(_tensors_in(dict(optimizer.state), _MAX_STATE_DEPTH))

        counter = _TensorCounter(has_optimizer=bool(optimizers), with_addresses=with_addresses)
        counter.add_storages("weights", weights + buffers)
        counter.add_storages("gradients", gradients)
        counter.add_storages("optimizer", optimizer_states)
        # A teacher or a moving average gets no gradients, whatever its weights say.
        trained_ids = set(map(id, optimized_weights or weights))
        for weight in weights:
            counter.describe_weight(weight, is_trained=id(weight) in trained_ids)
        return dict(counter.by_device)


class _TensorCounter:
    """Adds up tensors by device. Storage that several tensors share counts once, for the first of them."""

    def __init__(self, has_optimizer: bool, with_addresses: bool) -> None:
        self.by_device = defaultdict[str, Tensors](lambda: Tensors(optimizer=0 if has_optimizer else None))
        self._with_addresses = with_addresses
        self._counted_storages: set[tuple[str, int]] = set()

    def add_storages(self, purpose: _Purpose, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            for plain_tensor in plain_tensors(tensor):
                self._add_storage(purpose, plain_tensor)

    def describe_weight(self, weight: torch.Tensor, is_trained: bool) -> None:
        """Count whether a weight gets gradients, is in float32, and is sharded."""
        for plain_tensor in plain_tensors(weight):
            totals = self.by_device[str(plain_tensor.device)]
            size = plain_tensor.nbytes
            if weight.requires_grad and is_trained:
                totals.trainable += size
            if plain_tensor.dtype == torch.float32:
                totals.in_fp32 += size
            if is_sharded(weight):
                totals.is_sharded = True
            if self._with_addresses:
                whole_size = weight.numel() * plain_tensor.element_size()
                if whole_size not in totals.whole_sizes:
                    totals.whole_sizes.append(whole_size)

    def _add_storage(self, purpose: _Purpose, plain_tensor: torch.Tensor) -> None:
        device = str(plain_tensor.device)
        storage = plain_tensor.untyped_storage()
        address = storage.data_ptr()
        if (device, address) in self._counted_storages:
            return
        self._counted_storages.add((device, address))
        totals = self.by_device[device]
        size = storage.nbytes()
        setattr(totals, purpose, getattr(totals, purpose) + size)
        if self._with_addresses:
            totals.storages.setdefault(purpose, []).append((address, size))


def _tensors_in(state: object, depth: int) -> Iterator[torch.Tensor]:
    """Yield the tensors in nested dicts, lists and tuples, down to `depth` levels."""
    if isinstance(state, torch.Tensor):
        yield state
    elif depth and isinstance(state, dict | list | tuple):
        items = state.values() if isinstance(state, dict) else state
        for item in items:
            yield from _tensors_in(item, depth - 1)


def _host_memory(world_size: int) -> HeldMemory:
    resident_bytes = host.resident_bytes()
    spare_bytes = max(host.spare_bytes(host.ranks_on_host(world_size)), 0)
    peak_bytes = max(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, resident_bytes)
    return HeldMemory(device="cpu", limit=resident_bytes + spare_bytes, in_use=resident_bytes, peak=peak_bytes)


def _device_memory(name: str, module: devices.DeviceModule, index: int) -> HeldMemory:
    """Return a device's memory. Its `in_use` is only what lies outside torch's allocator."""
    statistics = module.memory_stats(index)
    free_bytes, total_bytes = module.mem_get_info(index)
    reserved_bytes = statistics.get("reserved_bytes.all.current", 0)
    bytes_outside_allocator = max(total_bytes - free_bytes - reserved_bytes, 0)
    allowed_fraction = 1.0
    if hasattr(module, "get_per_process_memory_fraction"):
        allowed_fraction = module.get_per_process_memory_fraction(index)
    return HeldMemory(
        device=name,
        limit=min(total_bytes, int(allowed_fraction * total_bytes) + bytes_outside_allocator),
        in_use=bytes_outside_allocator,
        peak=statistics.get("allocated_bytes.all.peak"),
        retries=statistics.get("num_alloc_retries", 0),
    )
