"""LibSVM: `label index:value …`. Its reader also reads libffm."""

import re
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from ctrlr import limits
from ctrlr.config.common import ReadOptions
from ctrlr.data.block import NO_GROUP, BadRows, Block, Labels, Needs
from ctrlr.data.duplicates import merge_scratch_size
from ctrlr.io.chunks import CHUNK_BYTES, Chunk
from ctrlr.io.formats.base import Match, SparseFormat
from ctrlr.io.inputs import HEAD_BYTES, Input, fraction_read, name_of
from ctrlr.io.labels import positive_number, require_labels
from ctrlr.io.libsvm.faults import explain
from ctrlr.io.libsvm.parser import Parsed, ParseFault, RowSyntax, parse_chunk
from ctrlr.io.lines import LineCounts, parse_lines
from ctrlr.io.tables.columns import looks_delimited
from ctrlr.runtime import memory

_ROW_START = re.compile(rb"(?:(?:qid|[-+.0-9]+):[^\s,;]*|[-+.0-9eE]+(?:\s+[0-9.]+(?=\s+\S+:))?)")
_PAIRS = re.compile(rb"(?:\s+(?:qid|[-+.0-9]+):[^\s,;]*)*")
_PRICED_ROW = re.compile(rb"\s*[^\s:]+\s+[0-9.]+(\s+\S+:|\s*$)")
_FEATURE = re.compile(rb"(?:^|\s)[0-9]+:[^\s:]+(:?)")


class Libsvm(SparseFormat):
    title = "LibSVM"
    extension = ".svm"
    fielded = False

    @staticmethod
    def match(head: bytes) -> Match:
        """By whether most of the first rows hold nothing but a label and `index:value` pairs."""
        rows = _first_rows(head, 20)[:100]
        starts = filter(None, map(_ROW_START.match, rows))
        matching = sum(bool(_PAIRS.fullmatch(start.string, start.end())) for start in starts)
        if 2 * matching < len(rows):
            return Match.NO
        # Without a single pair, numbers alone may as well be a log of one column.
        return Match.LIKELY if b":" in head and not looks_delimited(head) else Match.MAYBE

    @classmethod
    def open_blocks(
        cls, inputs: Sequence[Input], options: ReadOptions, needs: Needs, threads: int
    ) -> "LibsvmSource":
        fielded = cls.fielded if options.input_format else None
        return LibsvmSource(inputs, options, needs, threads, fielded=fielded)


class LibsvmSource:
    entry_bytes = 4  # the fewest that a feature takes

    def __init__(
        self,
        inputs: Sequence[Input],
        options: ReadOptions,
        needs: Needs,
        threads: int = 1,
        chunk_bytes: int = CHUNK_BYTES,
        fielded: bool | None = None,  # by default, as each file's first feature
    ) -> None:
        require_labels(options, needs)
        self.name = name_of(inputs)
        self.inputs = inputs
        self.bad_rows = BadRows(options.skip_bad_rows, needs.quiet)
        self._options, self._needs, self._fielded = options, needs, fielded
        self._threads, self._chunk_bytes = threads, chunk_bytes
        binary = needs.labels is Labels.BINARY
        self._positive_label = positive_number(options.positive_label if binary else None)
        self._scratch = threading.local()

    def fraction_read(self) -> float | None:
        return fraction_read(self.inputs)

    def blocks(self) -> Iterator[Block]:
        for block in parse_lines(
            self.inputs, self, self.bad_rows, self._threads, self._chunk_bytes
        ):
            if block.rows or len(block.skipped):
                yield block

    def form_of(self, head: bytes) -> RowSyntax:
        options = self._options
        rows = _first_rows(head)
        priced = [_PRICED_ROW.match(row) for row in rows]
        if (fielded := self._fielded) is None:
            bodies = rows if options.no_labels else [row.split(None, 1)[-1] for row in rows]
            features = filter(None, (_FEATURE.search(body) for body in bodies if b" " in body))
            first = next(features, None) or _FEATURE.search(b" ".join(bodies))
            fielded = bool(first and first[1])
        return RowSyntax(
            labelled=not options.no_labels,
            weighted=options.weighted,
            priced=not options.no_labels
            and 2 * sum(map(bool, priced)) > len(rows)
            and any(match and match[1].strip() for match in priced),
            fielded=fielded,
            label_kind=int(self._needs.labels),
            positive_label=self._positive_label,
        )

    def parse(self, chunk: Chunk, form: RowSyntax) -> tuple[Block, LineCounts]:
        out = self._workspace(chunk.end, self._needs.fields and form.fielded)
        rows, lines, faults, valued = parse_chunk(*chunk, form, out)
        causes = (
            (line, explain(ParseFault(fault), chunk, start, form))
            for fault, line, _, start in out.faults[:faults].tolist()
        )
        return self._block(out, rows, faults, valued, form.weighted), LineCounts(
            rows, lines, causes
        )

    @staticmethod
    def _block(out: Parsed, rows: int, faults: int, valued: bool, weighted: bool) -> Block:
        entries, groups = out.offsets[rows], out.groups[:rows]
        return Block(
            offsets=out.offsets[: rows + 1].copy(),
            indices=out.indices[:entries],
            labels=out.labels[:rows].copy(),
            values=out.values[:entries].copy() if valued else None,
            weights=out.weights[:rows].copy() if weighted else None,
            fields=out.fields[:entries].copy() if len(out.fields) else None,
            groups=groups.copy() if rows and groups.min() != NO_GROUP else None,
            skipped=out.faults[:faults, 2].copy(),
        )

    def _workspace(self, size: int, with_fields: bool) -> Parsed:
        """Room for the most that `size` bytes can hold. Only the pages written cost memory."""
        rows, entries = size // 2 + 2, size // self.entry_bytes + 2
        kept: Parsed | None = getattr(self._scratch, "parsed", None)
        if kept is None or len(kept.offsets) < rows:
            rows, entries = rows + rows // 8, entries + entries // 4
            kept = self._scratch.parsed = Parsed(
                offsets=memory.reserved(rows, np.int64),
                labels=memory.reserved(rows, np.float64),
                weights=memory.reserved(rows, np.float32),
                groups=memory.reserved(rows, np.uint64),
                indices=np.empty(0, np.uint64),
                values=memory.reserved(entries, np.float32),
                fields=memory.reserved(entries, np.uint16),
                faults=np.empty((min(rows, self.bad_rows.allowed + 1), 4), np.int64),
                blanks=memory.reserved(2 * rows + 32, np.int32),
                twins=memory.reserved(
                    merge_scratch_size(min(entries, limits.FEATURES_PER_ROW)), np.int32
                ),
            )
        return kept._replace(
            indices=np.empty(size // self.entry_bytes + 2, np.uint64),
            fields=kept.fields if with_fields else kept.fields[:0],
        )


def _first_rows(head: bytes, count: int = 100) -> list[bytes]:
    """Rows from the start of a file, without comments, and without a token that may be cut."""
    if len(head) == HEAD_BYTES:
        head = head[: max(head.rfind(b" "), head.rfind(b"\t"), head.rfind(b"\n")) + 1]
    rows = []
    for line in re.finditer(rb"[^\r\n]+", head):
        if row := line[0].partition(b"#")[0].strip():
            rows.append(row)
            if len(rows) >= count and b":" in row:
                break
    return rows


FORMAT = Libsvm
