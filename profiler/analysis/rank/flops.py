"""Floating-point operations from input shapes. A multiply-add counts as two."""

import json
from collections.abc import Callable
from math import prod
from typing import Any

from profiler.trace.table import ARGUMENTS_MARK

Dims = list[list[int]]


def count_flops(name: str, shapes: bytes) -> float | None:
    """Only the operator that does the work counts, so that `aten::linear` and its `aten::addmm` are not added up."""
    formula = formula_for(name)
    if formula is None or not shapes:
        return None
    dims, _, concrete = shapes.partition(ARGUMENTS_MARK)
    try:
        return float(formula(json.loads(dims), json.loads(concrete or b"[]")))
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError):
        return None


def formula_for(name: str) -> Callable[[Dims, list[str]], float] | None:
    if name.startswith("aten::_scaled_dot_product") and "math" not in name:
        return _attention_backward if name.endswith("backward") else _attention
    return _FORMULAS.get(name)


def _size(dims: list[Any]) -> float:
    return prod(map(float, dims))


def _product(first: int) -> Callable[[Dims, list[str]], float]:
    return lambda dims, _: 2 * _size(dims[first]) * (float(dims[first + 1][-1]) if len(dims[first + 1]) > 1 else 1)


def _grouped_product(dims: Dims, _: list[str]) -> float:
    # With offsets, the groups share out one dimension of a two-dimensional input.
    left, right = dims[:2]
    return 2 * _size(left if len(right) == 3 else left[-2:]) * float(right[-1])


def _attention(dims: Dims, _: list[str]) -> float:
    query, key, value = dims[:3]
    return 2 * _size(query[:-1]) * float(key[-2]) * (float(query[-1]) + float(value[-1]))


def _attention_backward(dims: Dims, _: list[str]) -> float:
    # The scores are computed again, then four gradients.
    query, key, value = dims[1:4]
    return 2 * _size(query[:-1]) * float(key[-2]) * (3 * float(query[-1]) + 2 * float(value[-1]))


def _convolution(dims: Dims, concrete: list[str]) -> float:
    image, weight = dims[:2]
    if concrete[6] == "True":  # Transposed: each input point meets the whole filter.
        return 2 * _size(image[:1] + image[2:]) * _size(weight)
    stride, padding, dilation = ((json.loads(text) * len(image))[: len(image) - 2] for text in concrete[3:6])
    sides = zip(image[2:], weight[2:], stride, padding, dilation, strict=True)
    output = [(size + 2 * pad - spread * (kernel - 1) - 1) // step + 1 for size, kernel, step, pad, spread in sides]
    return 2 * _size([image[0], *output]) * _size(weight)


def _convolution_backward(dims: Dims, concrete: list[str]) -> float:
    gradient, image, weight = dims[:3]
    points = image if concrete[7] == "True" else gradient
    wanted = str(concrete[10]).split(",")[:2]
    return 2 * _size(points[:1] + points[2:]) * _size(weight) * sum("True" in flag for flag in wanted)


_FORMULAS = {
    **dict.fromkeys(("aten::mm", "aten::bmm", "aten::_scaled_mm", "aten::_int_mm", "aten::dot"), _product(0)),
    **dict.fromkeys(
        ("aten::addmm", "aten::baddbmm", "aten::addbmm", "aten::_addmm_activation", "aten::addmv", "aten::addmv_"),
        _product(1),
    ),
    **dict.fromkeys(("aten::_grouped_mm", "aten::_scaled_grouped_mm"), _grouped_product),
    "aten::convolution": _convolution,
    "aten::convolution_backward": _convolution_backward,
}
