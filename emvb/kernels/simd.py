"""Eight doubles as one Numba value, so that a kernel can keep its sums in registers.

LLVM lowers a `Lanes` value to whatever the processor has (AVX-512, AVX2, NEON). Arithmetic is
written with the usual operators, and a plain number stands for itself in every lane.

Numba's cache does not see edits to this file: delete `kernels/__pycache__` after making one.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from emvb.arrays import Array

LANES = 8

#: exp returns 0 below this. The margin over underflow keeps denormals, which are slow, out of
#: the products that follow.
EXP_FLOOR = -500.0

kernel = njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})
helper = njit(forceinline=True, error_model="numpy", fastmath={"contract"})

_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)
_BITS = ir.VectorType(ir.IntType(64), LANES)


class Lanes(types.Type):
    """The Numba type of `LANES` doubles."""


lanes = Lanes("Lanes")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _DOUBLES)


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), LANES)(order))


def _broadcast(builder: Any, number: Any) -> Any:
    first = builder.insert_element(_DOUBLES(None), number, ir.IntType(32)(0))
    return _shuffle(builder, first, [0] * LANES)


def _vectors(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """An intrinsic's arguments, with each plain number copied into every lane."""
    return [
        value
        if kind == lanes
        else _broadcast(builder, context.cast(builder, value, kind, types.float64))
        for value, kind in zip(values, signature.args, strict=True)
    ]


def _lanewise(emit: Callable[..., Any], *kinds: Any) -> Any:
    """What an intrinsic returns if `emit(builder, *vectors)` generates its code."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_vectors(context, builder, signature, values))

    return lanes(*kinds), generate


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, values[0])
    parts = zip(cgutils.unpack_tuple(builder, values[1]), index_type, strict=True)
    index = [context.cast(builder, part, kind, types.intp) for part, kind in parts]
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
    return builder.bitcast(pointer, _DOUBLES.as_pointer())


def _is_contiguous(array: Any) -> bool:
    return bool(array.layout == "C" and array.dtype == types.float64)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """`array[index]` and the seven doubles after it."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=8)

    return (lanes(array, index), generate) if _is_contiguous(array) else None


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write to `array[index]` and the seven doubles after it."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values), align=8)

    return (types.void(array, index, lanes), generate) if _is_contiguous(array) else None


@intrinsic
def spread(_: Any, array: Any, index: Any) -> Any:
    """`array[index]` in every lane, without the cost of allowing for a negative index."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _address(context, builder, signature, values)
        return _broadcast(
            builder, builder.load(builder.bitcast(pointer, ir.DoubleType().as_pointer()))
        )

    return (lanes(array, index), generate) if _is_contiguous(array) else None


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """One number in every lane."""
    return _lanewise(lambda builder, vector: vector, number)


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes, added in a fixed order."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        partial = values[0]
        for half in (4, 2, 1):
            swapped = _shuffle(builder, partial, [lane ^ half for lane in range(LANES)])
            partial = builder.fadd(partial, swapped)
        return builder.extract_element(partial, ir.IntType(32)(0))

    return types.float64(lanes), generate


@intrinsic
def if_greater(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where left > right, and `otherwise` in the rest (NaN included)."""

    def emit(builder: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", left, right), then, otherwise)

    return _lanewise(emit, left, right, then, otherwise)


@intrinsic
def _shift_bits(_: Any, vector: Any, left: Any) -> Any:
    """Shift each double's bit pattern by 52 places: between its last digits and its exponent."""
    if not isinstance(left, types.BooleanLiteral):
        return None

    def emit(builder: Any, vector: Any, _: Any) -> Any:
        shift = builder.shl if left.literal_value else builder.lshr
        bits = builder.bitcast(vector, _BITS)
        return builder.bitcast(shift(bits, _BITS([52] * LANES)), _DOUBLES)

    return _lanewise(emit, vector, left)


@intrinsic
def _combine_bits(_: Any, vector: Any, other: Any) -> Any:
    """The bitwise or of two doubles."""

    def emit(builder: Any, vector: Any, other: Any) -> Any:
        bits = builder.or_(builder.bitcast(vector, _BITS), builder.bitcast(other, _BITS))
        return builder.bitcast(bits, _DOUBLES)

    return _lanewise(emit, vector, other)


def _define_operator(instruction: str, *spellings: Any) -> None:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        return getattr(builder, instruction)(left, right, flags=["contract"])

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        return _lanewise(emit, left, right)

    def resolve(left, right):  # type: ignore[no-untyped-def]  # Numba compares annotations.
        return (lambda left, right: apply(left, right)) if lanes in (left, right) else None

    for spelling in spellings:
        overload(spelling)(resolve)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub, operator.isub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv)


def _polynomial(coefficients: list[float]) -> Any:
    """An intrinsic for c0 + c1 x + ..., by Estrin's scheme, whose steps can run side by side."""

    def emit(builder: Any, x: Any) -> Any:
        terms = [_DOUBLES([coefficient] * LANES) for coefficient in coefficients]
        while len(terms) > 1:
            for i in range(len(terms) // 2):
                product = builder.fmul(terms.pop(i + 1), x, flags=["contract"])
                terms[i] = builder.fadd(terms[i], product, flags=["contract"])
            x = builder.fmul(x, x)
        return terms[0]

    return intrinsic(lambda _, x: _lanewise(emit, x))


# A whole number added to 2^52 lands in the last digits of the double.
_WHOLE = 2.0**52
_BIAS = 1023.0
_LN2_HIGH = 0.693145751953125
_LN2_LOW = 1.4286068203094173e-06
_exp_series = _polynomial([1 / math.factorial(power) for power in range(13)])
_artanh_series = _polynomial([1 / power for power in range(1, 20, 2)])


@helper
def exp(x: Any) -> Any:
    """e^x = 2^n e^r with |r| ≤ ln 2 / 2, for x ≤ 700; to rounding error above `EXP_FLOOR`."""
    shifted = x * (1 / math.log(2)) + (_WHOLE + _BIAS)
    n = shifted - (_WHOLE + _BIAS)
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    return if_greater(EXP_FLOOR, x, 0.0, _exp_series(r) * _shift_bits(shifted, True))


@helper
def log(x: Any) -> Any:
    """ln x = n ln 2 + 2 artanh((m − 1) / (m + 1)), where x = 2^n m, for normal positive x."""
    exponent = _shift_bits(x * math.sqrt(2), False)
    n = _combine_bits(exponent, _WHOLE) - (_WHOLE + _BIAS)
    power = _shift_bits(exponent, True)
    s = (x - power) / (x + power)
    return n * math.log(2) + 2 * s * _artanh_series(s * s)


def padded(array: Array, fill: float | None = None) -> Array:
    """The array with its last axis lengthened to whole lanes, by `fill` or by its last entry."""
    if not (extra := -array.shape[-1] % LANES):
        return array if array.flags.c_contiguous and array.flags.writeable else array.copy()
    last = array[..., -1:] if fill is None else np.full_like(array[..., -1:], fill)
    return np.ascontiguousarray(np.concatenate([array, last.repeat(extra, axis=-1)], axis=-1))
