"""The counters of live features, in a file that all workers map and that outlasts them."""

import fcntl
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from ctrlr.config.encode import column_key
from ctrlr.errors import CtrlrError
from ctrlr.features.encoder import Encoder
from ctrlr.features.live import counters
from ctrlr.features.live.counters import KIND, QUEUED, TIME, Counters
from ctrlr.inference.feed import Feed
from ctrlr.runtime.arrays import crc32

_NAME = "counters-1"  # another layout takes another name


class SharedState:
    """Entering it locks the counters. The system frees the lock of a process that is killed."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._file = os.open(folder / _NAME, os.O_RDWR | os.O_CREAT, 0o600)
        size = 8 * sum(Counters.words())
        weakref.finalize(self, os.close, self._file)
        with self:
            if not os.fstat(self._file).st_size:
                # A page that a full disk cannot take would kill the worker that writes to it.
                os.pwrite(self._file, bytes(size), 0)
            if is_sound := os.fstat(self._file).st_size == size:
                self.counters = Counters.within(
                    np.frombuffer(mmap.mmap(self._file, size), np.uint8)
                )
                is_sound = 0 <= self.counters.header[QUEUED] <= len(self.counters.queue)
        if not (is_sound and np.isfinite(self.counters.cells).all()):
            raise CtrlrError(f"{folder / _NAME}: it is damaged, or the disk is full. Remove it.")

    def __enter__(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)

    def adopt(self, encoder: Encoder) -> None:
        """Make it fit a model that is about to be served. The newer of the two counts stays."""
        how, state = encoder.derivation, self.counters
        assert how is not None
        stored = (Feed(encoder).snapshot(), *encoder.history.snapshots)[-1]
        kind = 1 + crc32(column_key(encoder.options.label or "").encode())
        with self:
            counters.advance_to(state, stored.clock - how.live.delay)
            if state.header[KIND] != kind:
                state.restore(stored)
                state.seen[:], state.header[KIND] = 0, kind
            elif state.counted_until / 1e6 >= stored.cells[-1, counters.LAST] - 1e-3:
                state.merge(stored)
            else:
                waiting = state.queue[: state.header[QUEUED]]
                later = waiting[waiting[:, TIME] > stored.clock]
                state.restore(stored._replace(queue=np.concatenate([stored.queue, later])))
