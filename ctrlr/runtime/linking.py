"""Compiling a function that only other compiled code calls.

numba would optimise it and make machine code of it, and then do both again inside each caller.
Here it stays plain LLVM IR until it is part of a kernel, which makes a first run much shorter.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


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
