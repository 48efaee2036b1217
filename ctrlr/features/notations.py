"""How a log writes the values that programs write in several ways, such as 3 and 3.0.

Categories are exact text, so a later log in another notation would lose them without a word.
"""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence

from ctrlr.config.encode import column_key
from ctrlr.errors import quoted
from ctrlr.features.column_kinds import CATEGORY, HOUR
from ctrlr.features.encoder import Encoder
from ctrlr.io.tables.batch import Batch

log = logging.getLogger(__name__)

WITH_OFFSET = "07:00+01:00"
# Each notation goes by an example. Those of one group mean the same things.
_WHOLE = {"3": r"^-?\d+$", "3.0": r"^-?\d+\.0+$"}
_TRUTH = {"true": "^(true|false)$", "True": "^(True|False)$", "TRUE": "^(TRUE|FALSE)$"}
_ZONE = {
    WITH_OFFSET: r":[\d.]+ ?[-+](?!00:?(00)?$)\d\d(:?\d\d)?$",
    "06:00Z": r":[\d.]+ ?(Z|UTC|[-+]00:?(00)?)$",
}
_ROWS, _CELLS = 200, 20_000


class NotationCheck:
    """Notes the notations of the first rows in a new encoder, and holds each file to them."""

    def __init__(self, encoder: Encoder, fitting: bool, quiet: bool) -> None:
        whole = set(map(column_key, encoder.options.whole))
        self._groups = {
            part.column: (_ZONE,) if part.kind == HOUR else (_WHOLE, _TRUTH)
            for field in encoder.fields
            for part in field.parts
            if part.kind in (CATEGORY, HOUR) and column_key(part.column) not in whole
        }
        self._rows = max(10, min(_ROWS, _CELLS // (len(self._groups) + 1)))
        new = fitting and encoder.notations is None and encoder.spelling > 1
        self._encoder, self._to_note, self._quiet = encoder, self._rows * new, quiet
        self._file = ""

    def see(self, batch: Batch) -> None:
        if not batch.rows:
            return
        known = self._encoder.notations or {}
        if batch.file != self._file and not self._quiet:
            columns = [name for name in known if name in self._groups]
            for name, found in self._found(batch, columns, self._rows).items():
                self._compare(batch.file, name, found, known[name])
        if self._to_note > 0:
            more = self._found(batch, self._groups, self._to_note)
            both = {name: sorted({*known.get(name, ()), *more[name]}) for name in more}
            self._encoder.notations = dict(sorted((dict(known) | both).items()))
        self._file, self._to_note = batch.file, self._to_note - batch.rows

    def _found(self, batch: Batch, names: Iterable[str], rows: int) -> dict[str, list[str]]:
        found = {}
        for name in names:
            text = "\n".join(set(batch.cells([name]).words(0, rows)))
            patterns = (each for group in self._groups[name] for each in group.items())
            found[name] = [shown for shown, pattern in patterns if re.search(pattern, text, re.M)]
        return {name: notations for name, notations in found.items() if notations}

    def _compare(self, file: str, name: str, found: Sequence[str], known: Sequence[str]) -> None:
        for group in self._groups[name]:
            now, before = ([each for each in side if each in group] for side in (found, known))
            if now and before and not set(now) & set(before):
                log.warning(
                    "%s: the column %s has values written like %s, which the model knows as %s. %s",
                    file,
                    quoted(name),
                    now[0],
                    before[0],
                    _remedy(name, group),
                )
                self._groups.pop(name, None)


def _remedy(name: str, group: Mapping[str, str]) -> str:
    if group is _ZONE:
        return "Hours follow the clock as written, so write both logs in the same time zone."
    return f"They are different categories. Write them alike, or train with --whole {quoted(name)}."
