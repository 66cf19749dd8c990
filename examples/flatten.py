"""Three ways to flatten a list of tensors into one.

profiler compare examples/flatten.py:with_cat examples/flatten.py:with_copies examples/flatten.py:with_torch_utility
"""

import torch

from profiler.bench import compare

TENSORS = [torch.randn(size, 64) for size in range(1, 200)]


def with_cat():
    return torch.cat([tensor.reshape(-1) for tensor in TENSORS])


def with_copies():
    flat = torch.empty(sum(tensor.numel() for tensor in TENSORS))
    start = 0
    for tensor in TENSORS:
        flat[start : start + tensor.numel()] = tensor.reshape(-1)
        start += tensor.numel()
    return flat


def with_torch_utility():
    return torch.nn.utils.parameters_to_vector(TENSORS)


if __name__ == "__main__":
    print(compare({"cat": with_cat, "copies": with_copies, "utility": with_torch_utility}))
