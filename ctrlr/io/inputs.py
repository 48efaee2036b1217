"""From what the user typed as DATA to streams of plain bytes."""

import codecs
import collections
import contextlib
import copy
import glob
import hashlib
import io
import itertools
import logging
import math
import os
import re
import shutil
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, BinaryIO, NamedTuple, TypeVar

from ctrlr.config.common import Resources
from ctrlr.errors import CtrlrError, DataError, UsageError
from ctrlr.io import folders
from ctrlr.io.compression import MAGIC_BYTES, compression_of, decompressed, piecewise, plain_name
from ctrlr.runtime import stores
from ctrlr.runtime.arrays import crc32
from ctrlr.runtime.files import temporary_file, writing_temporary

log = logging.getLogger(__name__)
_Data = TypeVar("_Data")

HEAD_BYTES = 1 << 18
_NOTE_NAME = re.compile(
    r"(.*[._-])?(manifest|meta(data)?|schema|config|encoder|info|metrics|stats|summary|notes|readme)"
)
_PIECE_BYTES = 1 << 16
_BYTES_PER_THREAD = 32 << 20
_MOST_THREADS = 8
_USUAL_GROWTH = 8  # few logs shrink more when they are compressed


@dataclass(frozen=True)
class Matrix:
    """Rows in memory, dense or sparse, whose labels and weights come apart from them."""

    values: Any
    labels: Any = None
    weights: Any = None
    name: str = "the matrix"


class Span(NamedTuple):
    """Some of a file's stored bytes, cut where its format said."""

    start: int
    end: int
    first_line: int | None = None  # if it is not known, lines count from 1


@dataclass
class Seen:
    """What reading has shown of an input, which its copies share. See `contents.Content`."""

    start: int = 0
    whole: tuple[str, int, int] | None = None


class Input:
    """One file or pipe. It yields its content decompressed, without a byte order mark, and as
    UTF-8 if it was marked as UTF-16 or UTF-32."""

    def __init__(self, path: str | None, listed_size: int | None = None) -> None:
        self.path = path
        self.name = "standard input" if path is None else path
        self.size: int | None = None  # unknown for a pipe, which can be opened only once
        self.bytes_read = 0
        self.compression: str | None = None  # known once `head` or `open` has been called
        self.fingerprint: str | None = None  # likewise
        self.seen = Seen()
        self.partition = folders.partition_of(path or "")  # cells that all its rows have
        # Those that count as its columns even where nobody asks for them.
        self.partition_columns: Sequence[str] = ()
        self._head: bytes | None = None
        self._held: Stream | None = None
        self.span: Span | None = None  # of a part
        self.remote: stores.RemoteObject | None = None
        self.is_excerpt = False  # cut out of a log, so it may lack some of that log's keys
        self.may_have_sidecar = True  # a listing can rule it out, which saves requests
        with opening(self.name):
            if path is not None and stores.is_remote(path):
                self.remote = stores.RemoteObject(path, listed_size)
                self.size = self.remote.size
            elif path is not None and stat.S_ISREG((status := os.stat(path)).st_mode):
                self.size = status.st_size

    def stored_bytes(self) -> BinaryIO:
        """As they lie, compressed or not. Unless it is a pipe, this can seek."""
        with opening(self.name):
            if self.remote is not None:
                return self.remote.open()
            place = sys.stdin.fileno() if self.path is None else self.path
            return io.FileIO(place, closefd=self.path is not None)

    def head(self) -> bytes:
        """The first HEAD_BYTES of content. `open` still starts from the beginning."""
        if self._head is None:
            stream = self.open()
            if self.size is not None:
                with stream:
                    head = stream.peek(HEAD_BYTES)
                self.bytes_read = 0
                return head  # not kept: there may be thousands of files
            self._head, self._held = stream.peek(HEAD_BYTES), stream
        return self._head

    def open(self) -> "Stream":
        if self._held is not None:
            stream, self._held = self._held, None
            return stream
        self.bytes_read = 0
        file = self.stored_bytes()
        stream = Stream(self.name, lambda buffer: self._read(file, buffer), file.close)
        self.compression = compression_of(stream.peek(MAGIC_BYTES), self.name)
        if self.compression:
            stream = Stream(self.name, decompressed(stream, self.compression), stream.close)
        stream = _unmarked(stream)
        if self.fingerprint is None:
            self.fingerprint = _fingerprint(head := stream.peek(HEAD_BYTES))
            lines = itertools.islice(re.finditer(rb"\S[^\r\n]*", head), 3)
            self.seen.start = crc32(b" ".join(word for line in lines for word in line[0].split()))
            self.seen.whole = words_extent(head.split()) if len(head) < HEAD_BYTES else None
        return stream if self.seen.whole else _summed(stream, self.seen)

    def _read(self, file: Any, buffer: memoryview) -> int:
        count: int = file.readinto(buffer) or 0
        self.bytes_read += count
        if not count and self.size is not None and self.bytes_read < self.size:
            raise DataError("it shrank while it was being read.", self.name)
        return count


@contextlib.contextmanager
def opening(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"{error.strerror}.", name) from None


class Stream(io.RawIOBase):
    """Bytes that can be peeked at. A read falls short only at the end; a failure is a DataError."""

    def __init__(
        self, name: str, read: Callable[[memoryview], int], close: Callable[[], None]
    ) -> None:
        self.name = name
        self._read, self._close = read, close
        self._pending = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        filled = min(len(view), len(self._pending))
        view[:filled], self._pending = self._pending[:filled], self._pending[filled:]
        try:
            while filled < len(view) and (count := self._read(view[filled:])):
                filled += count
        except OSError as error:
            raise DataError(f"reading failed: {error.strerror or error}.", self.name) from error
        return filled

    def peek(self, count: int) -> bytes:
        head = self.read(count) or b""
        self._pending = memoryview(head + self._pending)
        return head

    def close(self) -> None:
        self._close()
        super().close()


def _fingerprint(head: bytes) -> str:
    """Knows an input again by its first words, however it is named, compressed or spaced."""
    words = 10_000
    return hashlib.sha256(b" ".join(head.split(None, words)[:words])).hexdigest()[:16]


def words_extent(words: Sequence[bytes]) -> tuple[str, int, int]:
    return "words", len(words), crc32(b" ".join(words))


def _summed(stream: Stream, seen: Seen) -> Stream:
    length = checksum = 0

    def read(buffer: memoryview) -> int:
        nonlocal length, checksum
        count = stream.readinto(buffer)
        length, checksum = length + count, crc32(buffer[:count], checksum)
        if count < len(buffer):
            seen.whole = "bytes", length, checksum
        return count

    return Stream(stream.name, read, stream.close)


def _unmarked(stream: Stream) -> Stream:
    start = stream.peek(4)
    if start == b"PK\x03\x04":
        raise DataError("this is a zip archive or a workbook. Unpack it, or save CSV.", stream.name)
    if start.startswith(codecs.BOM_UTF8):
        stream.read(len(codecs.BOM_UTF8))
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return transcoded(stream, "utf-32")
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return transcoded(stream, "utf-16")
    return stream


def transcoded(stream: Stream, encoding: str | None) -> Stream:
    """The same text as UTF-8, which it is already if no `encoding` is named."""
    if not encoding:
        return stream

    def pieces() -> Iterator[bytes]:
        decoder, lines, piece = codecs.getincrementaldecoder(encoding)(), 0, None
        while piece != b"":
            piece = stream.read(1 << 18) or b""
            try:
                text = decoder.decode(piece, final=not piece)
            except UnicodeError as error:
                good = piece[: getattr(error, "start", 0)].decode(encoding, "replace")
                line = lines + good.count("\n") + 1
                raise DataError(f"this is not valid {encoding} text.", stream.name, line) from None
            lines += text.count("\n")
            yield text.encode()

    return Stream(stream.name, piecewise(pieces()), stream.close)


def with_doubled_quotes(stream: Stream) -> Stream:
    """Text in which a backslash escapes quotes, as standard CSV."""

    def pieces() -> Iterator[bytes]:
        while piece := stream.read(1 << 18):
            if (len(piece) - len(piece.rstrip(b"\\"))) % 2:
                piece += stream.read(1) or b""
            yield doubled_quotes(piece)

    return Stream(stream.name, piecewise(pieces()), stream.close)


def doubled_quotes(text: bytes) -> bytes:
    return b"\\".join(part.replace(b'\\"', b'""') for part in text.split(b"\\\\"))


def find_inputs(patterns: Iterable[str | os.PathLike[str]]) -> list[Input]:
    """Files, folders, globs and `-`, in the order given; what one expands to, in natural order."""
    typed = [os.fspath(each) for each in patterns]
    if not typed:
        raise UsageError("No data was named.")
    if typed.count("-") > 1:
        raise UsageError("Standard input (-) can be read only once.")
    typed = [each for each in typed if not folders.is_job_file(each)] or typed
    inputs = []
    for pattern in typed:
        if pattern == "-":
            inputs.append(Input(None))
        elif stores.is_remote(pattern):
            inputs += _objects(pattern)
        else:
            inputs += map(Input, folders.data_files(pattern))
    if [each.path for each in inputs] != typed[:1]:  # one file by its name is what it is
        local = [each.path for each in inputs if each.path and not each.remote]
        withdrawn = set(local).difference(folders.current_files(local))
        stems = {plain_name(each.name) for each in inputs}
        inputs = [each for each in inputs if each.path not in withdrawn]
        inputs = [each for each in inputs if not _is_note(each, stems)] or inputs
    stores.prefetch([each.remote for each in inputs if each.remote])
    above = folders.keys_above(typed)
    for each in inputs:
        each.partition_columns = [key for key in each.partition if key not in above]
    return inputs


def _is_note(source: Input, stems: set[str]) -> bool:
    """Whether it is a .json that describes data, as an encoder does. Spark names logs .json too."""
    stem, suffix = os.path.splitext(source.name)
    if suffix != ".json" or source.size is None:
        return False
    is_sidecar = plain_name(stem) in stems
    if not is_sidecar and not _NOTE_NAME.fullmatch(os.path.basename(stem).lower()):
        return False
    head = source.head()
    if head.lstrip().startswith(b"[") or re.search(rb"\}[ \t]*[\r\n]\s*\{", head):
        return False
    if not is_sidecar:
        log.warning("%s: leaving it out, as it is one object and is named as a note.", source.name)
    return True


def _objects(pattern: str) -> list[Input]:
    with opening(pattern):
        is_object = not pattern.endswith("/") and stores.is_file(pattern)
        if is_object or not (glob.has_magic(pattern) or stores.is_folder(pattern)):
            return [Input(pattern)]  # the store says if it is missing or denied
        sizes, any_json = folders.data_objects(pattern)
    inputs = [Input(path, size) for path, size in sizes.items()]
    for each in inputs:
        each.may_have_sidecar = any_json
    return inputs


def paths_of(inputs: Sequence[Input]) -> list[str]:
    """With the .json beside each, which may be the only record of its encoder."""
    return [(each.path or "/dev/stdin") + suffix for each in inputs for suffix in ("", ".json")]


def name_of(inputs: Sequence[Input]) -> str:
    return inputs[0].name + (f" and {len(inputs) - 1} more" if len(inputs) > 1 else "")


def fraction_read(inputs: Sequence[Input]) -> float | None:
    """Of many files a sample tells, as this is asked for after each batch."""
    inputs = inputs[:: len(inputs) // 100 + 1]
    if any(each.size is None for each in inputs):
        return None
    total = sum(each.size or 0 for each in inputs)
    return min(1.0, sum(each.bytes_read for each in inputs) / total) if total else 1.0


class Part(Input):
    """Its head stays the file's, so all parts agree on the format and the dialect."""

    def __init__(self, whole: Input, span: Span) -> None:
        whole.head()
        vars(self).update(vars(whole))
        self._whole, self.span = whole, span

    def head(self) -> bytes:
        return self._whole.head()

    def open(self) -> Stream:
        assert self.span is not None
        file, end = self.stored_bytes(), self.span.end
        self.bytes_read = file.seek(self.span.start)

        def read(buffer: memoryview) -> int:
            left = end - self.bytes_read
            return self._read(file, buffer[:left]) if left > 0 else 0

        return Stream(self.name, read, file.close)


def text_start(source: Input) -> int | None:
    """Past any byte order mark. None unless the stored bytes are the text itself, in lines."""
    head = source.head()
    with source.stored_bytes() as file, opening(source.name):
        stored = file.read(len(codecs.BOM_UTF8) + len(head))
    start = len(codecs.BOM_UTF8) * stored.startswith(codecs.BOM_UTF8)
    return start if b"\n" in head and stored.startswith(head, start) else None


def line_start(source: Input, position: int, first: int) -> int:
    """Where the first line begins that does so at `position` or later, and not before `first`."""
    if position <= first:
        return first
    with io.BufferedReader(source.stored_bytes()) as file, opening(source.name):  # type: ignore[type-var]
        file.seek(position - 1)
        while (piece := file.readline(_PIECE_BYTES)) and not piece.endswith(b"\n"):
            pass
        return file.tell()


def lines_before(source: Input, position: int) -> int:
    with Part(source, Span(0, position)).open() as stream:
        return sum(piece.count(b"\n") for piece in iter(lambda: stream.read(1 << 20), b""))


def copied(source: Input, folder: str | None) -> IO[bytes]:
    """The input's plain content in a temporary file."""
    file = temporary_file(folder)
    with source.open() as stream, writing_temporary(folder):
        shutil.copyfileobj(stream, file, 1 << 20)
        file.flush()
    return file


class Replay(Input):
    """A pipe's content, which can be opened again and again."""

    def __init__(self, source: Input, folder: str | None, file: IO[bytes] | None = None) -> None:
        """`file` has the content already."""
        super().__init__(None)
        self._file = file or copied(source, folder)
        self.name, self.size, self.fingerprint = source.name, self._file.tell(), source.fingerprint
        self.seen = source.seen

    def open(self) -> Stream:
        self.bytes_read = self._file.seek(0)
        return Stream(self.name, lambda buffer: self._read(self._file, buffer), lambda: None)


def replayable(data: _Data, resources: Resources) -> _Data | list[Input]:
    """The same data, with a `Replay` of each pipe."""
    if not isinstance(data, Sequence) or all(each.size is not None for each in data):
        return data
    return [Replay(each, resources.temp_dir) if each.size is None else each for each in data]


class Recording(Input):
    """A pipe whose content goes to a temporary file as it is read, in case it is needed again.
    Past --memory, or if that file fails, it is let go."""

    def __init__(self, source: Input, resources: Resources) -> None:
        vars(self).update(vars(source))
        self._source, self._folder = source, resources.temp_dir
        self._room: float = resources.memory
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    @property
    def is_whole(self) -> bool:
        with self._lock:
            return self._room >= 0

    def keep_all(self) -> bool:
        """Unless it is too late."""
        with self._lock:
            self._room = math.inf if self._room >= 0 else -1
        return self.is_whole

    def head(self) -> bytes:
        head = self._source.head()
        self.compression, self.fingerprint = self._source.compression, self._source.fingerprint
        return head

    def open(self) -> Stream:
        self.head()
        stream = self._source.open()

        def read(buffer: memoryview) -> int:
            self._record(buffer[: (count := stream.readinto(buffer))])
            return count

        return Stream(self.name, read, stream.close)

    def _record(self, piece: memoryview) -> None:
        with self._lock:
            room, self._room = self._room - len(piece), -1
            with contextlib.suppress(CtrlrError, OSError):
                if room >= 0:
                    self._file = self._file or temporary_file(self._folder)
                    self._file.write(piece)
                    self._file.flush()
                    self._room = room
                elif self._file:
                    self._file.close()

    def replay(self) -> Replay:
        return Replay(self, self._folder, self._file)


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
