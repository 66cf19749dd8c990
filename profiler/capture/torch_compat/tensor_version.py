"""How often a tensor has been changed in place. Autograd counts that, under a private name."""

import torch


def version_of(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else int(tensor._version)
