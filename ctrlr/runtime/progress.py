"""How long work tells its caller how far it has come."""

from typing import Protocol


class Progress(Protocol):
    def __call__(self, stage: str, rows: int, fraction: float | None, detail: str = "") -> None:
        """`rows` are done, which is `fraction` of this stage, if that is known."""


def silent(stage: str, rows: int, fraction: float | None, detail: str = "") -> None:
    """Progress that nobody watches."""
