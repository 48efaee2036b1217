"""Fast click-through-rate models on sparse data larger than memory."""

import importlib
from typing import TYPE_CHECKING

from ctrlr.errors import CtrlrError, DataError, MissingExtraError, ModelError, UsageError

__version__ = "0.2.0"
__all__ = [
    "CtrlrError",
    "DataError",
    "Live",
    "MissingExtraError",
    "Model",
    "ModelError",
    "UsageError",
    "compare",
    "evaluate",
    "fit",
    "load",
    "read_libsvm",
]

if TYPE_CHECKING:
    from ctrlr.api import Live, Model, compare, evaluate, fit, load, read_libsvm
else:

    def __getattr__(name: str) -> object:
        """The API is imported on first use, so that the command line starts without numpy."""
        if name not in __all__:
            raise AttributeError(f"module 'ctrlr' has no attribute {name!r}")
        return getattr(importlib.import_module("ctrlr.api"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
