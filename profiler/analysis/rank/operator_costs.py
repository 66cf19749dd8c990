"""Count an operator's floating-point operations and bytes from its inputs' shapes. A multiply-add counts as two."""

import functools
import itertools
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
    **dict.fromkeys(("byte", "char", "bool", "signed char", "unsigned char"), 1),
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"), 1),
}
_PRECISIONS = {"float": "fp32", "half": "16-bit", "bfloat16": "16-bit", "float8": "fp8"}
# What a damaged or unexpected list of inputs can raise.
_BAD_INPUT_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError, AttributeError)
# A size of this or more is damage.
_MAX_DIMENSION = 1 << 62
# The results are remembered for this many distinct calls.
_CACHED_CALLS = 8192
# A causal mask spares the upper half of a square matrix of scores.
_CAUSAL_SHARE = 0.5
_REAL_NUMBER = re.compile(r"\d+\.\d*")

# Positions among the arguments of `aten::convolution` and `aten::convolution_backward`.
_STRIDE_PADDING_DILATION = slice(3, 6)
_TRANSPOSED = 6
_BACKWARD_TRANSPOSED = 7
_BACKWARD_OUTPUT_MASK = 10


class Inputs(NamedTuple):
    """An operator's inputs as the trace has them. All but the shapes are kept only where its cost needs them."""

    shapes: list[Shape]
    types: list[str]
    values: list[str]
    strides: list[Shape]

    def element_bytes(self, index: int) -> int:
        """Return the size of one element of an input, or 0 if it is not known."""
        return element_bytes(self.types[index]) if index < len(self.types) else 0


class OperatorCost(NamedTuple):
    flops: float
    """Causal attention is counted in full, as torch's own counter does."""
    needed_flops: float
    """The FLOPs without the scores that a causal mask spares."""
    bytes: float | None
    """Each input is taken to be read once, and each output to be written once."""
    precision: str
    """The precision of its inputs. It is empty if that is not known, or if no rate is known for it."""


class _Counts(NamedTuple):
    """What the formula for one kind of operator returns."""

    flops: float
    written_elements: float
    typed_by: int = 0
    """The input whose type the output has."""
    needed_share: float = 1.0


def element_bytes(type_name: str) -> int:
    """Return the size of one element of a type, or 0 for a type that we do not know."""
    return _ELEMENT_BYTES.get(_plain_type(type_name), 0)


@functools.lru_cache(maxsize=_CACHED_CALLS)
def read_inputs(text: bytes) -> Inputs:
    """Decode one of `EventTable.texts`. An input that is no single tensor has an empty shape."""
    field_count = len(Inputs._fields)
    parts = text.split(ARGUMENTS_MARK) + [b""] * field_count
    try:
        shapes, types, values, strides = (json.loads(part or b"[]") for part in parts[:field_count])
        return Inputs(
            shapes=list(map(_checked_shape, shapes)),
            types=list(map(str, types)),
            values=list(map(str, values)),
            strides=list(map(_checked_shape, strides)),
        )
    except _BAD_INPUT_ERRORS:
        return Inputs([], [], [], [])


@functools.lru_cache(maxsize=_CACHED_CALLS)
def cost_of(name: str, text: bytes) -> OperatorCost | None:
    """Return the cost of one call, or None for an operator that we do not know or whose shapes say too little."""
    formula = _FORMULAS.get(operator_kind(name))
    inputs = read_inputs(text)
    if formula is None or not any(inputs.shapes):
        return None
    try:
        counts = formula(name, inputs)
        read_bytes = sum(
            _elements(shape) * inputs.element_bytes(index) for index, shape in enumerate(inputs.shapes) if shape
        )
        output_element_bytes = inputs.element_bytes(counts.typed_by)
        moved_bytes = read_bytes + counts.written_elements * output_element_bytes
        if not isfinite(counts.flops + moved_bytes):
            return None
    except _BAD_INPUT_ERRORS:
        return None
    needed_flops = counts.flops * counts.needed_share
    if not output_element_bytes:
        return OperatorCost(counts.flops, needed_flops, None, "")
    type_family = _plain_type(inputs.types[counts.typed_by]).partition("_")[0]
    return OperatorCost(counts.flops, needed_flops, moved_bytes, _PRECISIONS.get(type_family, ""))


def matmul_operands(name: str, inputs: Inputs) -> tuple[Shape, Shape]:
    """Return the shapes of a matmul's two matrices. One that the trace does not have is empty."""
    first = _first_matrix(name)
    shapes = [*inputs.shapes[first:], [], []]
    return shapes[0], shapes[1]


def _first_matrix(name: str) -> int:
    """Return the position of a matmul's left matrix. In `addmm` and the like, a bias comes before the matrices."""
    return 1 if "add" in name else 0


def _plain_type(type_name: str) -> str:
    return type_name.removeprefix("c10::").lower()


def _checked_shape(sizes: object) -> Shape:
    if isinstance(sizes, list) and all(type(size) is int and 0 <= size < _MAX_DIMENSION for size in sizes):
        return sizes
    return []


def _elements(shape: Shape) -> float:
    return prod(map(float, shape))


def _matmul(name: str, inputs: Inputs) -> _Counts:
    left, right = matmul_operands(name, inputs)
    if "grouped" in name and len(right) == 2:
        left = left[-2:]  # With offsets, the groups share out one dimension of a two-dimensional input.
    columns = right[-1] if len(right) > 1 else 1
    outputs = _elements(left[:-1]) * columns
    return _Counts(2 * outputs * left[-1], outputs, typed_by=_first_matrix(name))


def _attention(name: str, inputs: Inputs) -> _Counts:
    is_backward = "backward" in name
    first = 1 if is_backward else 0  # The output's gradient comes first.
    query, key, value = inputs.shapes[first : first + 3]
    if len(query) != 4:
        raise ValueError("Sequences of several lengths are packed together, and the trace does not have the lengths.")
    length_axis = 2 if "scaled_dot_product" in name else 1
    scores = _elements(query[:-1]) * key[length_axis]
    needed_share = _CAUSAL_SHARE if _is_causal(inputs) and query[length_axis] == key[length_axis] else 1
    if is_backward:
        # The scores are computed again, and then four gradients: two as wide as the query and two as the value.
        flops = 2 * scores * (3 * query[-1] + 2 * value[-1])
        written = sum(map(_elements, (query, key, value)))
    else:
        flops = 2 * scores * (query[-1] + value[-1])
        written = _elements(query[:-1]) * value[-1]
    return _Counts(flops, written, needed_share=needed_share)


def _is_causal(inputs: Inputs) -> bool:
    """Read `is_causal`, which each attention operator takes right after the probability of dropout."""
    for value, following in itertools.pairwise(inputs.values):
        if _REAL_NUMBER.fullmatch(value):
            return following == "True"
    return False


def _convolution(name: str, inputs: Inputs) -> _Counts:
    if name.endswith("backward"):
        return _convolution_backward(inputs)
    image, weight = inputs.shapes[:2]
    stride, padding, dilation = (_for_each_side(text, image) for text in inputs.values[_STRIDE_PADDING_DILATION])
    if inputs.values[_TRANSPOSED] == "True":
        # Each input point meets the whole filter.
        input_points = _points(image)
        return _Counts(2 * input_points * _elements(weight), input_points * _elements(stride) * weight[1])
    output_shape = [image[0]]
    for size, kernel, step, pad, spread in zip(image[2:], weight[2:], stride, padding, dilation, strict=True):
        output_shape.append((size + 2 * pad - spread * (kernel - 1) - 1) // step + 1)
    output_points = _elements(output_shape)
    return _Counts(2 * output_points * _elements(weight), output_points * weight[0])


def _convolution_backward(inputs: Inputs) -> _Counts:
    gradient, image, weight = inputs.shapes[:3]
    points = _points(image if inputs.values[_BACKWARD_TRANSPOSED] == "True" else gradient)
    output_mask = inputs.values[_BACKWARD_OUTPUT_MASK].split(",")
    wanted = [shape for shape, flag in zip((image, weight), output_mask, strict=False) if "True" in flag]
    return _Counts(2 * points * _elements(weight) * len(wanted), sum(map(_elements, wanted)))


def _for_each_side(text: str, image: Shape) -> list[int]:
    """Decode an argument such as the stride, in which one value may stand for all spatial dimensions."""
    return (json.loads(text) * len(image))[: len(image) - 2]


def _points(image: Shape) -> float:
    """Return the number of positions in a batch of images, whatever their channels."""
    return _elements(image[:1] + image[2:])


def _writes_as_much_as_it_reads(name: str, inputs: Inputs) -> _Counts:
    if name in ("aten::fill_", "aten::zero_"):
        return _Counts(0, 0)
    return _Counts(0, max(map(_elements, inputs.shapes)))


def _moves_only_its_inputs(_name: str, _inputs: Inputs) -> _Counts:
    """Count no output, for an operator whose output is small or is one of its inputs."""
    return _Counts(0, 0)


# The formula for each kind of operator. This stands last because it names the functions above.
_FORMULAS: dict[str, Callable[[str, Inputs], _Counts]] = {
    "matmul": _matmul,
    "attention": _attention,
    "convolution": _convolution,
    **dict.fromkeys(("elementwise", "softmax", "log_softmax", "normalisation"), _writes_as_much_as_it_reads),
    **dict.fromkeys(("reduction", "pooling", "copy"), _moves_only_its_inputs),
}
