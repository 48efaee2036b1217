"""Windows kept for later passes, so that text is parsed only once."""

import threading
from collections.abc import Iterator
from typing import IO, NamedTuple, Self

import numpy as np

from ctrlr.config.common import Resources
from ctrlr.data.windows import Rows, Window
from ctrlr.runtime.files import temporary_file, writing_temporary
from ctrlr.runtime.threads import in_background


class _OnDisk(NamedTuple):
    position: int
    arrays: list[tuple[np.dtype[np.generic], int]]
    slot_count: int
    digest: int


class Spool:
    """In memory up to the budget, and past it in a file that has no name and dies with the run.

    Once filled, any number of threads may read it.
    """

    def __init__(self, resources: Resources) -> None:
        self.row_count = 0
        self._room, self._folder = resources.memory, resources.temp_dir
        self._windows: list[Window | _OnDisk] = []
        self._file: IO[bytes] | None = None
        self._seeking = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._windows.clear()
        if self._file is not None:
            with self._seeking, writing_temporary(self._folder):
                self._file.close()

    def append(self, window: Window) -> None:
        self.row_count += len(window)
        self._room -= sum(array.nbytes for array in window.rows)
        if self._room >= 0:
            # Copies, since the arrays are views of larger buffers.
            rows = Rows(*(array.copy() for array in window.rows))
            self._windows.append(Window(rows, window.slot_count, window.digest))
            return
        with self._seeking, writing_temporary(self._folder):
            self._file = self._file or temporary_file(self._folder)
            position = self._file.seek(0, 2)
            for array in window.rows:
                self._file.write(array.data)
            self._file.flush()
        arrays = [(array.dtype, len(array)) for array in window.rows]
        self._windows.append(_OnDisk(position, arrays, window.slot_count, window.digest))

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, place: int) -> Window:
        kept = self._windows[place]
        if isinstance(kept, Window):
            return kept
        assert self._file is not None
        rows = Rows(*(np.empty(length, dtype) for dtype, length in kept.arrays))
        with self._seeking:
            self._file.seek(kept.position)
            for array in rows:
                self._file.readinto(array.data)  # type: ignore[attr-defined]
        return Window(rows, kept.slot_count, kept.digest)

    def __iter__(self) -> Iterator[Window]:
        in_order = map(self.__getitem__, range(len(self)))
        return in_order if self._file is None else in_background(in_order)
