"""Baselines: instruction sets that a whole family of processors can run."""

import os
import sys

import llvmlite.binding as llvm

_X86_64_V3 = (
    "cx16 sahf popcnt sse3 sse4.1 sse4.2 ssse3 avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"
)


def baselines(triple: str, features: str) -> list[str]:
    """LLVM's names for those that a processor with these features can run, the fastest first."""
    needed = {f"+{name}" for name in _X86_64_V3.split()}
    has_v3 = triple.startswith("x86_64") and needed <= set(features.split(","))
    return ["x86-64-v3", "generic"] if has_v3 else ["generic"]


def compile_for_baseline() -> None:
    """For this process and its helpers. Once numba is loaded, it is too late to choose."""
    if "numba" not in sys.modules:
        own = "" if os.environ.get("NUMBA_CPU_NAME") == "generic" else _host_features()
        name = baselines(llvm.get_process_triple(), os.environ.get("NUMBA_CPU_FEATURES", own))[0]
        os.environ.update(NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES="")


def _host_features() -> str:
    try:
        return str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot tell on some systems
        return ""
