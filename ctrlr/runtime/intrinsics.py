"""Single machine operations that numba lacks, in LLVM IR that every processor can run.

Words are read as little-endian, as on every platform that numba supports.
"""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic as _intrinsic

types: Any = numba.types
I32, I64 = ir.IntType(32), ir.IntType(64)


def intrinsic(typer: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], _intrinsic(typer))


def packed(text: bytes) -> int:
    """Up to eight bytes as the word that `load_u64` reads."""
    return cast(int, np.uint64(int.from_bytes(text, "little")))


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def element_pointer(
    context: Any, builder: Any, array_type: Any, array: Any, position: Any, span: Any
) -> Any:
    """Where an element of a contiguous array lies. `span` elements from it must exist."""
    if array_type.layout != "C":
        raise TypeError("intrinsics need contiguous arrays")
    view = context.make_array(array_type)(context, builder, array)
    if numba.config.BOUNDSCHECK and span is not None:
        past = builder.add(position, I64(span) if isinstance(span, int) else span)
        outside = builder.or_(
            builder.icmp_signed("<", position, I64(0)), builder.icmp_signed(">", past, view.nitems)
        )
        with builder.if_then(outside, likely=False):
            context.call_conv.return_user_exc(builder, IndexError, ("index is out of bounds",))
    return builder.gep(view.data, [position])


def _word_pointer(context: Any, builder: Any, signature: Any, values: Any, word: Any) -> Any:
    span = word.width // signature.args[0].dtype.bitwidth
    pointer = element_pointer(context, builder, signature.args[0], values[0], values[1], span)
    return builder.bitcast(pointer, word.as_pointer())


def _loader(word: Any) -> Callable[..., Any]:
    def load(_: Any, array: Any, position: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pointer = _word_pointer(context, builder, signature, values, word)
            return builder.zext(builder.load(pointer, align=1), I64)

        return types.uint64(array, types.int64), emit

    return intrinsic(load)


# load_u64(text, position): the bytes from `position` on, aligned or not, as a uint64.
load_u64 = _loader(I64)
load_u32 = _loader(I32)


@intrinsic
def store_u64(_: Any, array: Any, position: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _word_pointer(context, builder, signature, values, I64), align=1)

    return types.none(array, types.int64, types.uint64), emit


@intrinsic
def prefetch(_: Any, array: Any, position: Any) -> Any:
    """Start to bring an element into the cache. Any position is safe."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = element_pointer(context, builder, array, values[0], values[1], None)
        pointer = builder.bitcast(pointer, cgutils.voidptr_t)
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))

    return types.none(array, types.int64), emit


def _atomic(operation: Callable[..., Any], result: Any, array: Any, *numbers: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return operation(
            builder, _word_pointer(context, builder, signature, values, I64), *values[2:]
        )

    return result(array, *(types.int64 for _ in numbers)), emit


# On an int64 that threads share. Whoever reads it also sees all that its writer wrote before.
@intrinsic
def atomic_load(_: Any, array: Any, position: Any) -> Any:
    return _atomic(lambda b, at: b.load_atomic(at, "acquire", 8), types.int64, array, position)


@intrinsic
def atomic_add(_: Any, array: Any, position: Any, amount: Any) -> Any:
    def add(builder: Any, pointer: Any, amount: Any) -> Any:
        return builder.atomic_rmw("add", pointer, amount, "acq_rel")

    return _atomic(add, types.int64, array, position, amount)


@intrinsic
def compare_and_swap(_: Any, array: Any, position: Any, old: Any, new: Any) -> Any:
    def swap(builder: Any, pointer: Any, old: Any, new: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(pointer, old, new, "acq_rel", "acquire"), 1)

    return _atomic(swap, types.boolean, array, position, old, new)


def _bit_counter(name: str, *flags: Any) -> Callable[..., Any]:
    def count(_: Any, word: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return call_llvm(builder, f"llvm.{name}.i64", I64, values[0], *flags)

        return types.int64(types.uint64), emit

    return intrinsic(count)


# Each gives 64 for a word of zeros, but count_ones.
trailing_zeros = _bit_counter("cttz", cgutils.false_bit)
leading_zeros = _bit_counter("ctlz", cgutils.false_bit)
count_ones = _bit_counter("ctpop")


def _matcher(comparison: str, kind: Any) -> Callable[..., Any]:
    def match(_: Any, text: Any, position: Any, byte: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            run = ir.VectorType(ir.IntType(kind.bitwidth), 64)
            pointer = element_pointer(context, builder, text, values[0], values[1], 64)
            loaded = builder.load(builder.bitcast(pointer, run.as_pointer()), align=1)
            matches = builder.icmp_unsigned(comparison, loaded, repeated(builder, values[2], 64))
            return builder.bitcast(matches, I64)

        return types.uint64(text, types.int64, kind), emit

    return intrinsic(match)


# bytes_equal(text, position, byte): a bit for each of the next 64 bytes, set where it matches.
bytes_equal = _matcher("==", types.uint8)
bytes_at_most = _matcher("<=", types.uint8)
words_equal = _matcher("==", types.uint32)


def repeated(builder: Any, scalar: Any, count: int) -> Any:
    undefined = ir.VectorType(scalar.type, count)(ir.Undefined)
    first = builder.insert_element(undefined, scalar, I32(0))
    return builder.shuffle_vector(first, undefined, ir.VectorType(I32, count)([0] * count))
