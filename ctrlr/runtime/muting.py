"""Reading data a second time without saying everything twice."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Drop the library's notes and warnings. Errors are raised as ever."""
    log = logging.getLogger("ctrlr")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
