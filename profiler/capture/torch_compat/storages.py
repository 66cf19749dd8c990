"""The memory behind a tensor. A DTensor, a quantized weight and a sparse tensor each wrap other tensors."""

from collections.abc import Iterator
from typing import Any

import torch


def plain_tensors(tensor: Any) -> Iterator[torch.Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from plain_tensors(inner)
    elif tensor.is_sparse:
        yield from (tensor._indices(), tensor._values())
    elif tensor.layout == torch.strided and not tensor.is_meta and not torch.nn.parameter.is_lazy(tensor):
        yield tensor


def is_sharded(parameter: Any) -> bool:
    """By FSDP in either version, or by tensor parallelism."""
    placements = getattr(parameter, "placements", ())
    return (
        any(one.is_shard() for one in placements)
        or hasattr(parameter, "_fsdp_flattened")
        or hasattr(parameter, "_local_shard")
    )


def gradient_of(parameter: torch.Tensor) -> torch.Tensor | None:
    """Torch warns if a view of a flat parameter is asked for its gradient."""
    return parameter.grad if parameter.is_leaf else None
