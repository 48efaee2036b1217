"""The ways to compile code: `kernel`, `inline`, `subroutine` and `compiled`.

numba would optimise it and make machine code of it, and then do both again inside each caller.
Here it stays plain LLVM IR until it is part of a kernel, which makes a first run much shorter.

Compiled code never allocates: callers pass in every array, scratch space included. That frees
the hot loops of reference counting, and start-up of numba's allocator. Nothing is bounds-checked
unless NUMBA_BOUNDSCHECK=1, so sizes are checked once, before the call.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import overload_method, register_jitable

from ctrlr.runtime.cache import KernelCache

Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)

# Casts for compiled code, where numpy's scalar types are plain machine numbers. An unsigned
# position also spares numba's test for a negative index.
u64: Callable[[Any], int] = cast(Any, np.uint64)
u32: Callable[[Any], int] = cast(Any, np.uint32)
i64: Callable[[Any], int] = cast(Any, np.int64)
f32: Callable[[Any], float] = cast(Any, np.float32)
f64: Callable[[Any], float] = cast(Any, np.float64)

_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_TUPLES = cast(Any, numba.types).BaseNamedTuple
_methods: set[str] = set()
_defaults: dict[str, Callable[..., Any]] = {}


class _Unloaded:
    """Stands in for the engine, which never sees such a function."""

    def set_env(self, name: str, environment: Any) -> None:
        pass


class _IrLibrary(JITCodeLibrary):  # type: ignore[misc]
    codegen = _Unloaded()

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class CalleeCompiler(Compiler):  # type: ignore[misc]
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state.library = _IrLibrary(self.state.targetctx.codegen(), "callee")


_CALLED = {**_OPTIONS, "pipeline_class": CalleeCompiler}
_INLINED = {**_CALLED, "forceinline": True}


def kernel(function: Function) -> Function:
    """A function that Python calls. It releases the GIL and is cached on disk."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    dispatcher._cache, compile_alone = KernelCache(function), dispatcher.compile

    def compile_in_turn(signature: tuple[Any, ...]) -> Any:
        if loaded := dispatcher.overloads.get(signature):
            return loaded.entry_point
        # A lock on a file does not keep threads apart.
        with global_compiler_lock, dispatcher._cache.turn(signature, dispatcher.targetctx):
            return compile_alone(signature)

    dispatcher.compile = compile_in_turn
    return cast(Function, dispatcher)


def inline(function: Function) -> Function:
    """A function that only compiled code calls. It is inlined there."""
    return cast(Function, register_jitable(**_INLINED)(function))


def subroutine(function: Function) -> Function:
    """Like `inline`, for long or rarely run code that would only bloat its callers."""
    return cast(Function, register_jitable(**_CALLED)(function))


def compiled(cls: Class) -> Class:
    """Let compiled code call the methods of a NamedTuple.

    The call is resolved by the tuple's class when the caller is compiled, so it costs nothing
    and the caller can still be cached. numba tells tuples apart by name and fields, not by
    module. Methods of one name take the same arguments, and no tuple has a field of that name.
    The tuple needs at least one field.
    """
    for name, method in vars(cls).items():
        if inspect.isfunction(method) and not name.startswith("_") and name not in _methods:
            _methods.add(name)
            _register_method(name, inspect.signature(method))
    return cls


def default_methods(cls: Class) -> Class:
    """These methods serve each `compiled` tuple that has none of their name."""
    _defaults.update(inspect.getmembers(cls, inspect.isfunction))
    return compiled(cls)


def _register_method(name: str, signature: inspect.Signature) -> None:
    def find(self: Any, *arguments: Any) -> Any:
        return getattr(self.instance_class, name, _defaults.get(name))

    find.__signature__ = signature  # type: ignore[attr-defined]
    overload_method(_TUPLES, name, jit_options=_INLINED, strict=False)(find)
