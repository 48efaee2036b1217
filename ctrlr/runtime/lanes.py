"""Eight float32 numbers as one value in compiled code, with the usual operators.

LLVM does not vectorise a loop over a sparse row: it is short, and its weights lie scattered.
With this type an optimizer is written once, as a formula, and runs on eight features at a time. It
is plain LLVM IR, so it becomes AVX, NEON or SSE as the machine allows.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba.extending import lower_builtin, models, register_model, type_callable

from ctrlr.runtime.intrinsics import (
    I32,
    I64,
    call_llvm,
    element_pointer,
    intrinsic,
    repeated,
    types,
)
from ctrlr.runtime.jit import inline

LANES = 8
Lanes: TypeAlias = Any

_FLOAT = ir.FloatType()
_VECTOR, _QUAD = ir.VectorType(_FLOAT, LANES), ir.VectorType(_FLOAT, 4)
_INTEGERS, _FLAGS = ir.VectorType(I32, LANES), ir.VectorType(ir.IntType(1), LANES)
_PLACES = _INTEGERS(list(range(LANES)))
_FUSABLE = ("contract",)


class VectorType(types.Type):  # type: ignore[misc]
    pass


_lanes, _mask = VectorType("Lanes"), VectorType("LaneMask")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, _VECTOR if kind == _lanes else _FLAGS)


def _operands(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """A plain number stands for itself in every lane."""
    return [
        value
        if isinstance(kind, VectorType)
        else repeated(builder, context.cast(builder, value, kind, types.float32), LANES)
        for kind, value in zip(signature.args, values, strict=True)
    ]


def _define_operator(symbol: Any, result: VectorType, emit: Callable[..., Any]) -> None:
    def typer(left: Any, right: Any) -> Any:
        return result if _lanes in (left, right) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_operands(context, builder, signature, values))

    type_callable(symbol)(lambda _: typer)
    for pair in ((_lanes, _lanes), (_lanes, types.Number), (types.Number, _lanes)):
        lower_builtin(symbol, *pair)(lower)


for _symbol in (operator.add, operator.iadd):
    _define_operator(_symbol, _lanes, lambda builder, a, b: builder.fadd(a, b, flags=_FUSABLE))
for _symbol in (operator.sub, operator.isub):
    _define_operator(_symbol, _lanes, lambda builder, a, b: builder.fsub(a, b, flags=_FUSABLE))
for _symbol in (operator.mul, operator.imul):
    _define_operator(_symbol, _lanes, lambda builder, a, b: builder.fmul(a, b, flags=_FUSABLE))
_define_operator(operator.truediv, _lanes, lambda builder, a, b: builder.fdiv(a, b))
_define_operator(operator.gt, _mask, lambda builder, a, b: builder.fcmp_ordered(">", a, b))


def _lanewise(emit: Callable[..., Any], result: Any, *arguments: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_operands(context, builder, signature, values))

    return result(*map(types.unliteral, arguments)), lower


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)


def _smaller(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", b, a), b, a)


@intrinsic
def broadcast(_: Any, number: Any) -> Any:
    return _lanewise(lambda builder, a: a, _lanes, number)


@intrinsic
def where(_: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    return _lanewise(lambda builder, *all: builder.select(*all), _lanes, mask, chosen, otherwise)


@intrinsic
def maximum(_: Any, first: Any, second: Any) -> Any:
    """A NaN in `first` stays, so that divergence is never hidden."""
    return _lanewise(_larger, _lanes, first, second)


@intrinsic
def minimum(_: Any, first: Any, second: Any) -> Any:
    return _lanewise(_smaller, _lanes, first, second)


@intrinsic
def magnitude(_: Any, lanes: Any) -> Any:
    return _lanewise(lambda b, a: call_llvm(b, "llvm.fabs.v8f32", _VECTOR, a), _lanes, lanes)


@intrinsic
def sqrt(_: Any, lanes: Any) -> Any:
    return _lanewise(lambda b, a: call_llvm(b, "llvm.sqrt.v8f32", _VECTOR, a), _lanes, lanes)


@intrinsic
def _any_decay(_: Any, amount: Any) -> Any:
    def emit(builder: Any, amount: Any) -> Any:
        def constant(number: float) -> Any:
            return _VECTOR([number] * LANES)

        def add_product(a: Any, b: Any, c: Any) -> Any:
            return builder.fadd(builder.fmul(a, b, flags=_FUSABLE), c, flags=_FUSABLE)

        power = builder.fmul(_smaller(builder, amount, constant(60.0)), constant(-1 / math.log(2)))
        # Adding 1.5 · 2^23 rounds to a whole number and leaves it in the low bits.
        rounded = builder.fadd(power, constant(12582912.0))
        fraction = builder.fsub(power, builder.fsub(rounded, constant(12582912.0)))
        terms = [constant(math.log(2) ** order / math.factorial(order)) for order in range(8)]
        square = builder.fmul(fraction, fraction)
        pairs = [add_product(terms[odd], fraction, terms[odd - 1]) for odd in (1, 3, 5, 7)]
        low, high = add_product(pairs[1], square, pairs[0]), add_product(pairs[3], square, pairs[2])
        series = add_product(high, builder.fmul(square, square), low)
        exponent = builder.shl(builder.bitcast(rounded, _INTEGERS), _INTEGERS([23] * LANES))
        return builder.bitcast(builder.add(builder.bitcast(series, _INTEGERS), exponent), _VECTOR)

    return _lanewise(emit, _lanes, amount)


@intrinsic
def anywhere(_: Any, mask: Any) -> Any:
    def emit(builder: Any, flags: Any) -> Any:
        bits = builder.bitcast(flags, ir.IntType(LANES))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return _lanewise(emit, types.boolean, mask)


@inline
def decay(amount: Lanes) -> Lanes:
    """exp(−amount) to float32 precision, for an amount of 0 or more. It stops at e^−60."""
    # Nearly always it is small, and the series needs no reduction of its range.
    square = amount * amount
    tail = (1 / 24 - amount * (1 / 120)) + square * (1 / 720)
    series = 1.0 - (amount - square * ((0.5 - amount * (1 / 6)) + square * tail))
    if anywhere(amount > 0.25):  # no lane's result may depend on the others
        return where(amount > 0.25, _any_decay(amount), series)
    return series


# Fixed point: a sum is the same in any order. Lanes hold the bits of int32, in units of 2^−20.
@intrinsic
def to_fixed(_: Any, lanes: Any) -> Any:
    """For numbers within ±2,048."""

    def emit(builder: Any, numbers: Any) -> Any:
        scaled = builder.fmul(numbers, _VECTOR([2.0**20] * LANES))
        return builder.bitcast(builder.fptosi(scaled, _INTEGERS), _VECTOR)

    return _lanewise(emit, _lanes, lanes)


@intrinsic
def add_fixed(_: Any, first: Any, second: Any) -> Any:
    def emit(builder: Any, *both: Any) -> Any:
        return builder.bitcast(builder.add(*(builder.bitcast(x, _INTEGERS) for x in both)), _VECTOR)

    return _lanewise(emit, _lanes, first, second)


@intrinsic
def from_fixed(_: Any, lanes: Any) -> Any:
    def emit(builder: Any, bits: Any) -> Any:
        scaled = builder.sitofp(builder.bitcast(bits, _INTEGERS), _VECTOR)
        return builder.fmul(scaled, _VECTOR([2.0**-20] * LANES))

    return _lanewise(emit, _lanes, lanes)


def _shuffle(builder: Any, a: Any, b: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(places))(places))


@intrinsic
def reduce_sum(_: Any, lanes: Any) -> Any:
    def emit(builder: Any, sums: Any) -> Any:
        for half in (4, 2, 1):
            low, high = list(range(half)), list(range(half, 2 * half))
            sums = builder.fadd(*(_shuffle(builder, sums, sums, part) for part in (low, high)))
        return builder.extract_element(sums, I32(0))

    return _lanewise(emit, types.float32, lanes)


def _places_below(builder: Any, count: Any, comparison: str = "<") -> Any:
    count = repeated(builder, builder.trunc(count, I32), LANES)
    return builder.icmp_signed(comparison, _PLACES, count)


@intrinsic
def first_lanes(_: Any, count: Any) -> Any:
    """A mask of the first `count` lanes."""
    return _mask(types.int64), lambda _, builder, __, values: _places_below(builder, values[0])


def _pointer(context: Any, builder: Any, signature: Any, values: Any, kind: Any, span: Any) -> Any:
    pointer = element_pointer(context, builder, signature.args[0], values[0], values[1], span)
    return builder.bitcast(pointer, kind.as_pointer())


def _from_float16(builder: Any, halves: Any) -> Any:
    """For finite numbers. LLVM's own conversion calls a library that some processors lack."""

    def each(number: int) -> Any:
        return _INTEGERS([number] * LANES)

    bits = builder.zext(halves, _INTEGERS)
    size = builder.and_(bits, each(0x7FFF))
    normal = builder.add(builder.shl(size, each(13)), each(112 << 23))
    tiny = builder.fmul(builder.sitofp(size, _VECTOR), _VECTOR([2.0**-24] * LANES))
    is_tiny = builder.icmp_signed("<", size, each(0x400))
    unsigned = builder.select(is_tiny, builder.bitcast(tiny, _INTEGERS), normal)
    sign = builder.shl(builder.xor(bits, size), each(16))
    return builder.bitcast(builder.or_(unsigned, sign), _VECTOR)


def _accessors(kind: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def load(_: Any, array: Any, position: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            stored = ir.VectorType(ir.IntType(16), kind.count) if half else kind
            pointer = _pointer(context, builder, signature, values, stored, kind.count)
            places = [min(place, kind.count) for place in range(LANES)]
            lanes = _shuffle(builder, builder.load(pointer, align=4 >> half), stored(None), places)
            return _from_float16(builder, lanes) if half else lanes

        half = array.dtype == types.uint16  # the bits of float16, which numba lacks
        return (_lanes(array, types.int64), emit) if half or array.dtype == types.float32 else None

    def store(_: Any, array: Any, position: Any, lanes: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            pointer = _pointer(context, builder, signature, values, kind, kind.count)
            kept = _shuffle(builder, values[2], values[2], list(range(kind.count)))
            builder.store(kept, pointer, align=4)

        signature = types.none(array, types.int64, _lanes)
        return (signature, emit) if array.dtype == types.float32 else None

    return intrinsic(load), intrinsic(store)


# load(array, position) and store(array, position, lanes) move eight neighbours. The halves move
# the first four lanes, and load zeros into the rest.
load, store = _accessors(_VECTOR)
load_half, store_half = _accessors(_QUAD)


def _masked_load(context: Any, builder: Any, signature: Any, values: Any, otherwise: Any) -> Any:
    kind, count = otherwise.type, values[2]
    span = builder.select(builder.icmp_signed("<", count, I64(LANES)), count, I64(LANES))
    pointer = _pointer(context, builder, signature, values, kind, span)
    name = f"llvm.masked.load.v8{'f32' if kind == _VECTOR else 'i32'}.p0"
    return call_llvm(builder, name, kind, pointer, I32(4), _places_below(builder, count), otherwise)


@intrinsic
def load_first(_: Any, array: Any, position: Any, count: Any, otherwise: Any) -> Any:
    """Up to `count` neighbours, and `otherwise` in the other lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _masked_load(context, builder, signature, values, values[3])

    return _lanes(array, types.int64, types.int64, _lanes), emit


@intrinsic
def copy_slots(_: Any, source: Any, position: Any, count: Any, target: Any, place: Any) -> Any:
    """Write eight uint32: up to `count` from the source, then a 1, then zeros."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        filling = builder.zext(_places_below(builder, values[2], "=="), _INTEGERS)
        slots = _masked_load(context, builder, signature, values, filling)
        pointer = element_pointer(context, builder, target, values[3], values[4], LANES)
        builder.store(slots, builder.bitcast(pointer, _INTEGERS.as_pointer()), align=4)

    return types.none(source, types.int64, types.int64, target, types.int64), emit


@intrinsic
def where_above(_: Any, slots: Any, position: Any, least: Any) -> Any:
    """For eight uint32: 1 where it is above `least`, and else 0."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        own = builder.load(_pointer(context, builder, signature, values, _INTEGERS, LANES), align=4)
        least = repeated(builder, builder.trunc(values[2], I32), LANES)
        return builder.uitofp(builder.icmp_unsigned(">", own, least), _VECTOR)

    return _lanes(slots, types.int64, types.int64), emit


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose the 4 × 4 matrix in each half of four vectors."""
    low, high = [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]
    even, odd = [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]
    pairs = [
        [_shuffle(builder, a, b, part) for a, b in (rows[:2], rows[2:])] for part in (low, high)
    ]
    return [_shuffle(builder, a, b, part) for a, b in pairs for part in (even, odd)]


def _quad_pointers(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    table, width, column, slots, position = values[:5]
    first = element_pointer(context, builder, signature.args[3], slots, position, LANES)
    pointers = []
    for lane in range(LANES):
        slot = builder.zext(builder.load(builder.gep(first, [I64(lane)])), I64)
        place = builder.add(builder.mul(slot, width), column)
        pointers.append(_pointer(context, builder, signature, (table, place), _QUAD, 4))
    return pointers


@intrinsic
def gather(_: Any, table: Any, width: Any, column: Any, slots: Any, position: Any) -> Any:
    """For eight slots, the four floats at table[slot · width + column], as four vectors."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointers = _quad_pointers(context, builder, signature, values)
        quads = [builder.load(pointer, align=4) for pointer in pointers]
        rows = [_shuffle(builder, quads[i], quads[i + 4], list(range(LANES))) for i in range(4)]
        return context.make_tuple(builder, signature.return_type, _transposed(builder, rows))

    return types.UniTuple(_lanes, 4)(table, types.int64, types.int64, slots, types.int64), emit


@intrinsic
def scatter(
    _: Any, table: Any, width: Any, column: Any, slots: Any, position: Any, four: Any
) -> Any:
    """The reverse of `gather`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        rows = _transposed(builder, [builder.extract_value(values[5], i) for i in range(4)])
        for lane, pointer in enumerate(_quad_pointers(context, builder, signature, values)):
            half = list(range(lane // 4 * 4, lane // 4 * 4 + 4))
            builder.store(_shuffle(builder, rows[lane % 4], rows[lane % 4], half), pointer, align=4)

    return types.none(table, types.int64, types.int64, slots, types.int64, four), emit
