"""Hooks into a run of training. Nothing here imports numpy, so the command line can subclass it."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ctrlr.runtime.progress import Progress, silent


class Callback:
    def rows_to_next(self, grain: int) -> int | None:
        """After how many rows it wants `on_rows` at the latest: a multiple of `grain`."""
        return None

    def needs_model(self, rows: int) -> bool:
        """Whether `on_rows` would use the model now. A cluster calls it seldom otherwise."""
        return False

    def on_rows(self, rows: int) -> None:
        """That many more were learned, and the model's checkpoint is up to date."""

    def on_epoch(self, metrics: Mapping[str, Any], /) -> None:
        """The epoch's entry in the history, with its `seconds`."""

    def on_search(self, findings: Mapping[str, Any], /) -> None:
        """A search's `leaderboard`, and the winner's `options` as flags."""

    def between_steps(self) -> contextlib.AbstractContextManager[None]:
        """Spans a wait, as for input, in which the model could be saved as it is."""
        return contextlib.nullcontext()


class Callbacks(Callback):
    """Several as one, with the progress bar."""

    def __init__(self, callbacks: Sequence[Callback] = (), progress: Progress = silent) -> None:
        self.progress, self._callbacks = progress, callbacks

    def rows_to_next(self, grain: int) -> int | None:
        wishes = (each.rows_to_next(grain) for each in self._callbacks)
        return min(filter(None, wishes), default=None)

    def needs_model(self, rows: int) -> bool:
        return any(each.needs_model(rows) for each in self._callbacks)

    def on_rows(self, rows: int) -> None:
        for each in self._callbacks:
            each.on_rows(rows)

    def on_epoch(self, metrics: Mapping[str, Any], /) -> None:
        for each in self._callbacks:
            each.on_epoch(metrics)

    def on_search(self, findings: Mapping[str, Any], /) -> None:
        for each in self._callbacks:
            each.on_search(findings)

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for each in self._callbacks:
                stack.enter_context(each.between_steps())
            yield


NO_CALLBACKS = Callbacks()
