"""Decompressing the next files while this one is read, since one file takes only one core."""

import collections
import contextlib
import copy
import threading
from collections.abc import Iterator, Sequence

from ctrlr.errors import DataError
from ctrlr.io.compression import piecewise, plain_name
from ctrlr.io.inputs import HEAD_BYTES, Input, Stream

_BYTES_PER_THREAD = 32 << 20
_MOST_THREADS = 8
_USUAL_GROWTH = 8  # few logs shrink more when they are compressed


def reading_ahead(inputs: Sequence[Input], threads: int) -> Iterator[Input]:
    """Inputs with the same content. Each is to be read before the next is drawn."""
    helpers = min(threads - 1, _MOST_THREADS)
    room = helpers * _BYTES_PER_THREAD
    started: dict[int, _Started] = {}
    following = 0
    try:
        for place, source in enumerate(inputs):
            ready = started.pop(place, None)
            following = max(following, place + 1)
            while len(started) < helpers and following < len(inputs):
                wanted = min(_content_bytes(inputs[following]), room)
                if not wanted or wanted + sum(each.most for each in started.values()) > room:
                    break
                started[following] = _Started(inputs[following], wanted)
                following += 1
            yield ready or source
    finally:
        for each in started.values():
            each.stopping = True


def _content_bytes(source: Input) -> int:
    """An estimate for a compressed file, and 0 for any other input."""
    compressed = source.compression or plain_name(source.name) != source.name
    return _USUAL_GROWTH * source.size if compressed and source.path and source.size else 0


class _Started(Input):
    """A file whose first bytes another thread reads, until it has `most` or they are needed."""

    def __init__(self, source: Input, most: int) -> None:
        vars(self).update(vars(source))
        self.most, self._source = most, source
        self._twin = copy.copy(source)  # so that an abandoned pass cannot disturb the next
        self._pieces: collections.deque[bytes] = collections.deque()
        self._stream: Stream | None = None
        self.stopping = False
        self._thread = threading.Thread(target=self._start, daemon=True)
        self._thread.start()

    def head(self) -> bytes:
        self._stop()
        return self._pieces[0] if self._stream else self._source.head()

    def open(self) -> Stream:
        self._stop()
        if (stream := self._stream) is None:
            return self._source.open()
        self._stream = None
        early = piecewise(self._pieces.popleft() for _ in range(len(self._pieces)))

        def read(buffer: memoryview) -> int:
            count = early(buffer) or stream.readinto(buffer)
            self._source.bytes_read = self._twin.bytes_read
            return count

        return Stream(self.name, read, stream.close)

    def _stop(self) -> None:
        self.stopping = True
        self._thread.join()

    def _start(self) -> None:
        """After a fault the file is read afresh, so that the fault is met in its turn."""
        with contextlib.suppress(DataError, MemoryError), contextlib.ExitStack() as unless_kept:
            stream = unless_kept.enter_context(self._twin.open())
            self.compression = self._twin.compression
            while True:
                self._pieces.append(piece := stream.read(HEAD_BYTES) or b"")
                if not piece or self.stopping or len(self._pieces) * HEAD_BYTES >= self.most:
                    break
            self._stream = stream
            unless_kept.pop_all()
