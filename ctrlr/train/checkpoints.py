"""When to save a checkpoint: by rows, by the clock, and on a signal."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator

from ctrlr.config.train import Interval
from ctrlr.store.model import Model
from ctrlr.store.model_file import save_model

log = logging.getLogger(__name__)

SUFFIX = ".ckpt"


class Checkpoints:
    def __init__(self, model_path: str, every: Interval) -> None:
        self.path = model_path + SUFFIX
        self._every = every
        self._rows_since = 0
        self._saved_at = time.monotonic()
        self._signalled = False
        self._can_stop_now = False

    def rows_to_next(self, grain: int) -> int | None:
        """A multiple of `grain`, if checkpoints go by rows."""
        if self._every.rows is None:
            return None
        return -((self._rows_since - self._every.rows) // grain) * grain

    def after(self, rows: int, model: Model) -> None:
        """Call with `model.checkpoint` up to date."""
        self._rows_since += rows
        by_rows = self._every.rows is not None and self._rows_since >= self._every.rows
        seconds = self._every.seconds
        if by_rows or (seconds is not None and time.monotonic() - self._saved_at >= seconds):
            save_model(model, self.path)
            self._rows_since, self._saved_at = 0, time.monotonic()
        if self._signalled:
            raise _BetweenSteps

    @contextlib.contextmanager
    def saving_on_signal(self, model: Model) -> Iterator[None]:
        """A signal waits until the model is between steps. A second one does not wait."""

        def handle(number: int, frame: object) -> None:
            impatient, self._signalled = self._signalled, True
            if impatient or self._can_stop_now:
                raise KeyboardInterrupt

        # Only the main thread may set handlers, or ever runs them.
        numbers = (signal.SIGINT, signal.SIGTERM)
        main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, handle) for number in numbers if main}
        try:
            yield
        except _BetweenSteps:
            if model.parameters.steps:
                save_model(model, self.path)
                log.warning("stopped. To go on, run the same command with --resume %s", self.path)
            raise KeyboardInterrupt from None
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """Marks a time, such as a wait for input, in which the model can be saved as it is."""
        try:
            self._can_stop_now = True
            if self._signalled:
                raise KeyboardInterrupt
            yield
        except KeyboardInterrupt:
            raise _BetweenSteps from None
        finally:
            self._can_stop_now = False

    def discard(self) -> None:
        """Once the model is saved, an old checkpoint could only mislead."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)


class _BetweenSteps(BaseException):
    """An interruption that left the model whole."""
