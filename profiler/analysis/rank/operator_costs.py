"""An operator's floating-point operations and bytes, from its inputs' shapes. A multiply-add counts as two."""

import functools
import json
import re
from collections.abc import Callable
from math import isfinite, prod
from typing import NamedTuple

from profiler.trace.classify import operator_kind
from profiler.trace.table import ARGUMENTS_MARK

Shape = list[int]
_ELEMENT_BYTES = {
    **dict.fromkeys(("double", "long", "long int", "int64"), 8),
    **dict.fromkeys(("float", "int", "int32"), 4),
    **dict.fromkeys(("half", "bfloat16", "short", "short int"), 2),
    **dict.fromkeys(("byte", "char", "bool", "signed char", "unsigned char", "float8_e4m3fn", "float8_e5m2"), 1),
    **dict.fromkeys(("float8_e4m3fnuz", "float8_e5m2fnuz"), 1),
}
_PRECISIONS = {"float": "fp32", "half": "16-bit", "bfloat16": "16-bit", "float8": "fp8"}
_DAMAGE = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError, AttributeError)


class Inputs(NamedTuple):
    """As the trace has them. All but the shapes are kept only for operators whose cost needs them."""

    shapes: list[Shape]
    types: list[str]
    values: list[str]
    strides: list[Shape]

    def element_bytes(self, index: int) -> int:
        return element_bytes(self.types[index]) if index < len(self.types) else 0


class OperatorCost(NamedTuple):
    flops: float
    """Causal attention is counted in full, as torch's own counter does."""
    needed_flops: float
    """Without the scores that a causal mask spares."""
    bytes: float | None
    """Each input read once, and each output written once."""
    precision: str
    """Of its inputs. Empty if that is not known, or has no rate."""


class _Work(NamedTuple):
    flops: float
    written_elements: float
    typed_by: int = 0
    """The input whose type the output has."""
    needed_share: float = 1.0


def element_bytes(type_name: str) -> int:
    """0 for a type that we do not know."""
    return _ELEMENT_BYTES.get(_plain(type_name), 0)


@functools.lru_cache(maxsize=8192)
def read_inputs(text: bytes) -> Inputs:
    """`text` is one of `EventTable.texts`. An input that is no single tensor has an empty shape."""
    try:
        shapes, types, values, strides = (
            json.loads(part or b"[]") for part in [*text.split(ARGUMENTS_MARK), *[b""] * 3][:4]
        )
        return Inputs(
            list(map(_shape, shapes)), list(map(str, types)), list(map(str, values)), list(map(_shape, strides))
        )
    except _DAMAGE:
        return Inputs([], [], [], [])


@functools.lru_cache(maxsize=8192)
def cost_of(name: str, text: bytes) -> OperatorCost | None:
    """None for an operator that we do not know, or whose shapes say too little."""
    formula, inputs = _FORMULAS.get(operator_kind(name)), read_inputs(text)
    if formula is None or not any(inputs.shapes):
        return None
    try:
        work = formula(name, inputs)
        read = sum(_size(shape) * inputs.element_bytes(at) for at, shape in enumerate(inputs.shapes) if shape)
        size = inputs.element_bytes(work.typed_by)
        moved = read + work.written_elements * size
        if not isfinite(work.flops + moved):
            return None
    except _DAMAGE:
        return None
    precision = _PRECISIONS.get(_plain(inputs.types[work.typed_by]).partition("_")[0], "") if size else ""
    return OperatorCost(work.flops, work.flops * work.needed_share, moved if size else None, precision)


def product_operands(name: str, inputs: Inputs) -> tuple[Shape, Shape]:
    first = _first_operand(name)
    left, right = [*inputs.shapes[first : first + 2], [], []][:2]
    return left, right


def _first_operand(name: str) -> int:
    """A bias comes before the matrices."""
    return int("add" in name)


def _plain(type_name: str) -> str:
    return type_name.removeprefix("c10::").lower()


def _shape(sizes: object) -> Shape:
    return sizes if isinstance(sizes, list) and all(type(size) is int and 0 <= size < 1 << 62 for size in sizes) else []


def _size(shape: Shape) -> float:
    return prod(map(float, shape))


def _product(name: str, inputs: Inputs) -> _Work:
    left, right = product_operands(name, inputs)
    if "grouped" in name and len(right) == 2:
        left = left[-2:]  # With offsets, the groups share out one dimension of a two-dimensional input.
    outputs = _size(left[:-1]) * (right[-1] if right[1:] else 1)
    return _Work(2 * outputs * left[-1], outputs, _first_operand(name))


def _attention(name: str, inputs: Inputs) -> _Work:
    is_backward = "backward" in name
    query, key, value = inputs.shapes[is_backward : is_backward + 3]
    if len(query) != 4:
        raise ValueError("Sequences of several lengths are packed together, and the trace does not have the lengths.")
    length = 2 if "scaled_dot_product" in name else 1
    scores = _size(query[:-1]) * key[length]
    # Each of these operators takes `is_causal` right after the probability of dropout.
    after_dropout = [
        later for one, later in zip(inputs.values, inputs.values[1:], strict=False) if _is_real_number(one)
    ]
    needed = 0.5 if after_dropout[:1] == ["True"] and query[length] == key[length] else 1
    if is_backward:  # The scores are computed again, then four gradients.
        return _Work(2 * scores * (3 * query[-1] + 2 * value[-1]), sum(map(_size, (query, key, value))), 0, needed)
    return _Work(2 * scores * (query[-1] + value[-1]), _size(query[:-1]) * value[-1], 0, needed)


_is_real_number = re.compile(r"\d+\.\d*").fullmatch


def _convolution(name: str, inputs: Inputs) -> _Work:
    values = inputs.values
    if name.endswith("backward"):
        gradient, image, weight = inputs.shapes[:3]
        points = image if values[7] == "True" else gradient
        wanted = [shape for shape, flag in zip((image, weight), values[10].split(","), strict=False) if "True" in flag]
        return _Work(2 * _size(points[:1] + points[2:]) * _size(weight) * len(wanted), sum(map(_size, wanted)))
    image, weight = inputs.shapes[:2]
    stride, padding, dilation = ((json.loads(text) * len(image))[: len(image) - 2] for text in values[3:6])
    if values[6] == "True":  # Transposed: each input point meets the whole filter.
        inner = _size(image[:1] + image[2:])
        return _Work(2 * inner * _size(weight), inner * _size(stride) * weight[1])
    sides = zip(image[2:], weight[2:], stride, padding, dilation, strict=True)
    output = [(size + 2 * pad - spread * (kernel - 1) - 1) // step + 1 for size, kernel, step, pad, spread in sides]
    outer = _size([image[0], *output])
    return _Work(2 * outer * _size(weight), outer * weight[0])


def _as_large_as_its_input(name: str, inputs: Inputs) -> _Work:
    return _Work(0, 0 if name in ("aten::fill_", "aten::zero_") else max(map(_size, inputs.shapes)))


def _no_more_than_its_inputs(_name: str, _inputs: Inputs) -> _Work:
    """Its output is small, or is one of its inputs."""
    return _Work(0, 0)


_FORMULAS: dict[str, Callable[[str, Inputs], _Work]] = {
    "matmul": _product,
    "attention": _attention,
    "convolution": _convolution,
    **dict.fromkeys(("elementwise", "softmax", "log_softmax", "normalisation"), _as_large_as_its_input),
    **dict.fromkeys(("reduction", "pooling", "copy"), _no_more_than_its_inputs),
}
