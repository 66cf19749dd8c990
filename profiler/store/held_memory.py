"""What the job knows of its own memory at one moment: the model's tensors, and the limit."""

from typing import Annotated

from msgspec import Meta, Struct

Bytes = Annotated[int, Meta(ge=0, le=1 << 60)]
_Address = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]


class Tensors(Struct, kw_only=True):
    """On one device. Storage that several tensors share counts once, and of a sharded tensor only this rank's part."""

    weights: Bytes = 0
    gradients: Bytes = 0
    """Those that exist now."""
    trainable: Bytes = 0
    """The weights that get gradients."""
    optimizer: Bytes | None = None
    """None if no optimizer is known."""
    in_fp32: Bytes = 0
    """Of the weights."""
    is_sharded: bool = False
    whole_sizes: list[Bytes] = []
    """The sizes that the weights have before sharding."""
    storages: dict[str, list[tuple[_Address, Bytes]]] = {}
    """For `weights`, `gradients` and `optimizer`, each address and size. Only beside a trace with memory events."""


class HeldMemory(Struct, kw_only=True):
    device: str
    tensors: Tensors | None = None
    limit: Bytes | None = None
    """A device's memory, or this rank's part of what the host and its cgroups allow."""
    in_use: Bytes = 0
    """On the host, the resident size. On a device, what others and the driver take, outside torch's allocator."""
    peak: Bytes | None = None
    """Since the process began: its resident size, or what it had allocated on the device."""
    retries: Bytes = 0
    """How often the device's allocator had to give back its cache to serve a request."""
