"""Calling a kernel again and again with the same arguments."""

import functools
from collections.abc import Callable
from typing import Any

import numba


def bind(kernel: Any, fixed: tuple[Any, ...], *examples: Any) -> Callable[..., Any]:
    """The kernel with its first arguments fixed. The rest must have the types of `examples`.

    An ordinary call works out the type of every array in every tuple, which takes longer than
    scoring a row. This one does not, and so it cannot notice a wrong type either.
    """
    signature = tuple(map(numba.typeof, (*fixed, *examples)))
    return functools.partial(kernel.compile(signature), *fixed)
