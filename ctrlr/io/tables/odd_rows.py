"""Records of delimited text that are rewritten before it is parsed. Each keeps its lines."""

import re
from collections.abc import Sequence

import numpy as np

from ctrlr.io.tables.records import RecordText, count_lines, find_records

_TOTAL_ENDINGS = (b"otal:", b"otal :", b"OTAL:", b"Gesamt:", b"Totale:", b"Totaal:")
_TOTAL = rb'[ "]*(?i:total ?|totale|totaal|gesamt):'
_IMPRESSIONS = re.compile(r"impr\.?|imps|impression(s|en|i)|impresiones", re.IGNORECASE)


def is_report(names: Sequence[str]) -> bool:
    """Only a report has totals: in a log of single impressions, "Total: War" is a title."""
    return any(map(_IMPRESSIONS.fullmatch, names))


def without_totals(text: RecordText, delimiter: str) -> tuple[RecordText, list[int]]:
    """Blank lines in place of records with a cell such as `Total: Account`, and the lines before
    each of those."""
    if b":" not in text or not any(ending in text for ending in _TOTAL_ENDINGS):
        return text, []
    records = find_records(text, delimiter)
    pattern = rb"(?<![^\r\n%s])%s" % (re.escape(delimiter.encode()), _TOTAL)
    found = [match.start() for match in re.finditer(pattern, text)]
    places = np.unique(np.searchsorted(records.ends, found, side="right"))
    pieces: list[RecordText] = []
    lines, line, done = [], 0, 0
    for start, end in zip(records.starts[places], records.ends[places], strict=True):
        pieces += [text[done:start], re.sub(rb"[^\r\n]", b"", text[start:end])]
        lines.append(line + count_lines(pieces[-2]))
        line, done = lines[-1] + count_lines(pieces[-1]), end
    return b"".join([*pieces, text[done:]]), lines


def with_blank_lines_as_cells(text: RecordText, delimiter: str) -> RecordText:
    """For a table of one column, in which a blank line is a row with an empty cell."""
    view, starts = np.frombuffer(text, np.uint8), find_records(text, delimiter).starts
    blank = starts[np.isin(view[starts], tuple(b"\r\n"))]
    return np.insert(view, np.repeat(blank, 2), ord('"')).tobytes()
