"""How long work reports to those who watch it. The command line loads this, so it has no numpy."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol


class Progress(Protocol):
    def __call__(self, stage: str, rows: int, fraction: float | None, detail: str = "") -> None:
        """`rows` are done, which is `fraction` of this stage, if that is known."""


def silent(stage: str, rows: int, fraction: float | None, detail: str = "") -> None:
    """Progress that nobody watches."""


class Observer:
    """Hooks into reading and training. The first three may run on the thread that reads."""

    wants_origins = False  # in the blocks that it sees: see `RowSpec`

    def on_batch(self, batch: Any, checked: Any, featurizer: Any, block: Any, /) -> None:
        """Some rows of a raw log, and what `Featurizer.check` made of them."""

    def on_block(self, block: Any, /) -> None:
        """Training rows, before any are sampled out."""

    def on_window(self, window: Any, ids: Any, /) -> None:
        """Training rows as they will be learned. `ids` has each slot's index."""

    def on_read(self, data: Any, /) -> None:
        """All of this `TrainingData` has been read, for the first time."""

    def on_survey(self, survey: Any, /) -> None:
        """The `LogSurvey` of all training rows, before it is judged."""

    def on_restart(self) -> None:
        """The rows so far were read in vain, and all will come again."""

    def on_rows(self, rows: int, /) -> None:
        """That many more were learned, and the model's checkpoint is up to date."""

    def on_pass(self, metrics: dict[str, Any], /) -> None:
        """An epoch is learned but not yet judged. This may change the model and its metrics."""

    def on_epoch(self, metrics: Mapping[str, Any], /) -> None:
        """The epoch's entry in the history, with its `seconds`."""

    def on_search(self, result: Mapping[str, Any], /) -> None:
        """A search's `leaderboard`, and the winner's `options` as flags."""

    def rows_to_next(self, grain: int) -> int | None:
        """After how many rows it wants `on_rows` at the latest: a multiple of `grain`."""
        return None

    def needs_model(self, rows: int) -> bool:
        """Whether `on_rows` would use the model now. A cluster calls it seldom otherwise."""
        return False

    def between_steps(self) -> contextlib.AbstractContextManager[None]:
        """Spans a wait, as for input, in which the model could be saved as it is."""
        return contextlib.nullcontext()


class Observers(Observer):
    """Several as one, with the progress bar."""

    def __init__(self, members: Sequence[Observer] = (), progress: Progress = silent) -> None:
        self.progress, self._members = progress, members
        self.wants_origins = any(each.wants_origins for each in members)
        for name in vars(Observer):
            if name.startswith("on_"):
                setattr(self, name, self._to_each(name))

    def _to_each(self, name: str) -> Callable[..., None]:
        hooks = [getattr(each, name) for each in self._members]

        def call(*arguments: Any) -> None:
            for hook in hooks:
                hook(*arguments)

        return call

    def plus(self, *more: Observer) -> "Observers":
        return Observers([*self._members, *more], self.progress)

    def rows_to_next(self, grain: int) -> int | None:
        return min(filter(None, (each.rows_to_next(grain) for each in self._members)), default=None)

    def needs_model(self, rows: int) -> bool:
        return any(each.needs_model(rows) for each in self._members)

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for each in self._members:
                stack.enter_context(each.between_steps())
            yield


UNOBSERVED = Observers()
