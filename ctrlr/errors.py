"""Mistakes that a user can mend. Each message says where, why and what to do."""

import importlib
from types import ModuleType


class CtrlrError(Exception):
    """Base of every error that ctrlr raises on purpose."""

    exit_status = 1


class UsageError(CtrlrError, ValueError):
    """Options that are wrong, or that make no sense together."""

    exit_status = 2


class DataError(CtrlrError, ValueError):
    """Input that cannot be read, or cannot be learned from."""

    def __init__(self, cause: str, file: str | None = None, line: int | None = None) -> None:
        super().__init__(cause, file, line)
        self.cause, self.file, self.line = cause, file, line

    def __str__(self) -> str:
        if self.file is None:
            return self.cause
        place = self.file if self.line is None else f"{self.file}, line {self.line}"
        return f"{place}: {self.cause}"


class NoRowsError(DataError):
    """Input that was read to its end and gave no row. One part of the data may be so."""


class ModelError(CtrlrError):
    """A model or encoder file that cannot be used, or a model that cannot do what was asked."""


class MissingExtraError(CtrlrError, ImportError):
    """An optional library that is not installed."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs the '{extra}' extra. In ctrlr's source folder, run: "
            f'pip install ".[{extra}]"'
        ) from error


def quoted(text: str | bytes, longest: int = 40) -> str:
    """A piece of the user's text, short and safe to show on a terminal."""
    if isinstance(text, bytes):
        text = text[: 4 * longest + 4].decode(errors="replace")
    return repr(text if len(text) <= longest else text[:longest] + "…")


def readable_size(size: float) -> str:
    """A number of bytes as people say it."""
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"
