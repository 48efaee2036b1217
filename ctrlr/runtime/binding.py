"""Calling a kernel again and again with the same arguments.

An ordinary call works out the type of every array in every tuple, and then unpacks each one, which
takes longer than scoring a row. Here they are unpacked once, and the kernel gets their address.
"""

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numba
import numpy as np
from numba.core import types
from numba.core.datamodel import default_manager, models
from numba.extending import NativeValue, register_model, unbox

from ctrlr.runtime.intrinsics import intrinsic
from ctrlr.runtime.jit import kernel

Arguments = TypeVar("Arguments")


class Bound(types.Type, Generic[Arguments]):
    """A kernel's first parameter: the address of the tuple that was given to `bind`."""

    def __init__(self, content: Any) -> None:
        super().__init__(f"Bound({content})")
        self.types = (content,)  # where the kernel cache looks for the modules of tuples


def bind(function: Any, fixed: tuple[Any, ...], *examples: Any) -> Callable[..., Any]:
    """The kernel with its `Bound` parameter fixed. The rest must have the types of `examples`,
    which nothing checks."""
    content = numba.typeof(fixed)
    memory = np.zeros(_words_in(default_manager[content].get_data_type()), np.uint64)
    address = memory.ctypes.data
    bound: Bound[Any] = Bound(content)
    _keep.compile((bound, content))(address, fixed)  # type: ignore[attr-defined]
    call = functools.partial(function.compile((bound, *map(numba.typeof, examples))), address)
    vars(call)["keeps_alive"] = fixed, memory
    return call


@intrinsic
def bound_arguments(_: Any, bound: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.bitcast(values[0], context.get_data_type(content).as_pointer())
        return context.unpack_value(builder, content, pointer)

    (content,) = bound.types
    return content(bound), emit


@intrinsic
def _store(_: Any, bound: Any, content: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.bitcast(values[0], context.get_data_type(content).as_pointer())
        context.pack_value(builder, content, values[1], pointer)

    return types.none(bound, content), emit


@kernel
def _keep(bound: Any, content: Any) -> None:
    _store(bound, content)


def _words_in(llvm_type: Any) -> int:
    """No number or pointer takes more than 8 bytes with its padding."""
    return sum(map(_words_in, llvm_type.elements)) if hasattr(llvm_type, "elements") else 1


def _from_address(bound: Any, number: Any, unboxer: Any) -> Any:
    return NativeValue(unboxer.pyapi.long_as_voidptr(number))


register_model(Bound)(models.OpaqueModel)
unbox(Bound)(_from_address)
