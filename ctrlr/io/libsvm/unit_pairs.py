"""Eight tokens such as `1234:1` at once, in vector code. They are nearly all of a click log."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ctrlr.runtime.intrinsics import I32, I64, call_llvm, element_pointer, intrinsic, types

TOKENS = 8
_WORDS, _PLACES = ir.VectorType(I64, TOKENS), ir.VectorType(I32, TOKENS)
_EVERY_BYTE = 0x0101010101010101


@intrinsic
def read_unit_pairs(_: Any, text: Any, blanks: Any, token: Any, indices: Any, entry: Any) -> Any:
    """Write the indices of eight tokens, from `token` on, to indices[entry:].

    Returns two masks with a bit for each token: those that are 1 to 16 digits and `:1` before a
    space, and those that are so before a newline. The other tokens' indices mean nothing.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def pointer(array: int, position: Any, kind: Any, span: int) -> Any:
            place = element_pointer(
                context, builder, signature.args[array], values[array], position, span
            )
            return builder.bitcast(place, kind.as_pointer())

        def text_before(distance: int, count: int) -> list[Any]:
            """`count` vectors, of the words that start `distance` before each token's end."""
            run = ir.VectorType(I64, count)
            found = [_WORDS(ir.Undefined)] * count
            for lane, end in enumerate(ends):
                start = builder.sub(builder.zext(end, I64), I64(distance))
                loaded = builder.load(pointer(0, start, run, 8 * count), align=1)
                for word in range(count):
                    item = builder.extract_element(loaded, I32(word))
                    found[word] = builder.insert_element(found[word], item, I32(lane))
            return found

        def blank(offset: int, kind: Any) -> Any:
            place = builder.add(values[2], I64(offset))
            return builder.load(pointer(1, place, kind, getattr(kind, "count", 1)), align=4)

        ends = [blank(1 + lane, I32) for lane in range(TOKENS)]
        lengths = builder.sub(blank(1, _PLACES), blank(0, _PLACES))
        digits = builder.sub(lengths, _PLACES([3] * TOKENS))
        low, tail = text_before(10, 2)
        tail = builder.and_(tail, _all(0xFFFFFF))
        spaced, ended = (_bits(builder, "==", tail, _all(_word(end))) for end in (b":1 ", b":1\n"))
        index, valid = _last_digits(builder, low, digits)
        valid = builder.and_(valid, _bits(builder, ">", digits, _PLACES([0] * TOKENS)))
        index, valid = (cgutils.alloca_once_value(builder, each) for each in (index, valid))
        long = _bits(builder, ">", digits, _PLACES([8] * TOKENS))
        wanted = builder.and_(long, builder.or_(spaced, ended))
        with builder.if_then(builder.icmp_unsigned("!=", wanted, I64(0))):
            rest = builder.sub(digits, _PLACES([8] * TOKENS))
            high, high_valid = _last_digits(builder, text_before(18, 1)[0], rest)
            high_valid = builder.and_(high_valid, _bits(builder, "<", rest, _PLACES([9] * TOKENS)))
            builder.store(builder.add(builder.load(index), _times(builder, high, 10**8)), index)
            builder.store(builder.and_(builder.load(valid), high_valid), valid)
        builder.store(builder.load(index), pointer(3, values[4], _WORDS, TOKENS), align=8)
        masks = [builder.and_(mask, builder.load(valid)) for mask in (spaced, ended)]
        return context.make_tuple(builder, signature.return_type, masks)

    return types.UniTuple(types.uint64, 2)(text, blanks, types.int64, indices, types.int64), emit


def _word(text: bytes) -> int:
    return int.from_bytes(text, "little")


def _all(word: int) -> Any:
    return _WORDS([word] * TOKENS)


def _bits(builder: Any, comparison: str, left: Any, right: Any) -> Any:
    flags = builder.icmp_signed(comparison, left, right)
    return builder.zext(builder.bitcast(flags, ir.IntType(TOKENS)), I64)


def _times(builder: Any, words: Any, factor: int) -> Any:
    """Of each word's low half: processors have that product, and not the full one."""
    return builder.mul(builder.and_(words, _all(0xFFFFFFFF)), _all(factor))


def _last_digits(builder: Any, words: Any, counts: Any) -> tuple[Any, Any]:
    """The number in each word's last `counts` bytes, taken as 0 to 8, and which are all digits."""
    counts = call_llvm(builder, "llvm.smax.v8i32", _PLACES, counts, _PLACES([0] * TOKENS))
    counts = call_llvm(builder, "llvm.smin.v8i32", _PLACES, counts, _PLACES([8] * TOKENS))
    half_shift = builder.zext(builder.shl(counts, _PLACES([2] * TOKENS)), _WORDS)
    before = builder.lshr(builder.lshr(_all(-1), half_shift), half_shift)  # a shift of 64 is void
    words = builder.and_(builder.xor(words, _all(0x30 * _EVERY_BYTE)), builder.not_(before))
    above_nine = builder.or_(builder.add(words, _all(0x76 * _EVERY_BYTE)), words)
    valid = _bits(builder, "==", builder.and_(above_nine, _all(0x80 * _EVERY_BYTE)), _all(0))
    # Neighbouring digits join into pairs, then fours, then eights.
    for width, factor in ((16, 10), (32, 100)):
        kind = ir.VectorType(ir.IntType(width), TOKENS * 64 // width)
        joined = builder.mul(
            builder.bitcast(words, kind), kind([factor << width // 2 | 1] * kind.count)
        )
        words = builder.bitcast(builder.lshr(joined, kind([width // 2] * kind.count)), _WORDS)
    return builder.add(_times(builder, words, 10_000), builder.lshr(words, _all(32))), valid
