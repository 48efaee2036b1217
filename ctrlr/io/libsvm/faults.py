"""What to tell the user about a LibSVM line that the parser refused."""

import re

from ctrlr import limits
from ctrlr.errors import quoted
from ctrlr.io.chunks import Chunk
from ctrlr.io.libsvm.parser import ParseFault, RowSyntax

_TABLE = (
    "it looks like a table, not LibSVM rows of `label index:value …`. Convert it with "
    "`ctrlr encode`, or name its label column with --label."
)
CAUSES = {
    ParseFault.LABEL: "the label {token} is not a finite number.",
    ParseFault.NOT_BINARY: "the label {token} is none of 1, 0 and -1. Say which label is a click "
    "with --positive-label, or train with --loss softmax or --loss squared.",
    ParseFault.NOT_A_CLASS: "the class label {token} is not a whole number below 2^53. For real "
    "labels use --loss squared.",
    ParseFault.PAIR_FIRST: "the row starts with {token}, which may be a weighted "
    "label or a feature. "
    "Pass --weighted if rows start with label:weight, or --no-labels if they have no label.",
    ParseFault.WEIGHT: "the row weight in {token} must be a finite number, and not negative.",
    ParseFault.GROUP: "{token} is not a group id: a row may have one qid, a whole "
    "number from 0 up.",
    ParseFault.NO_PRICE: "other rows have a price after the label, but this one has {token} there.",
    ParseFault.NO_COLON: "{token} is not of the form index:value.",
    ParseFault.INDEX: "the index in {token} must be a whole number from 0 to 2^64 - 1.",
    ParseFault.VALUE: "the value in {token} must be a finite number of at most 3.4e38.",
    ParseFault.FIELD: "{token} is not of the form field:index:value, with a field below "
    f"{limits.FIELDS:,}, as the file's first feature is.",
    ParseFault.SUM: "the values of a repeated index add up to more than 3.4e38.",
    ParseFault.TOO_MANY: "the row has more than the limit of "
    f"{limits.FEATURES_PER_ROW:,} features.",
    ParseFault.CONTROL: "it holds a control character, so it is not LibSVM text. If the file is "
    "UTF-16 or binary, save it as UTF-8.",
}


def explain(fault: ParseFault, chunk: Chunk, start: int, syntax: RowSyntax) -> str:
    """`start` is where the offending token begins."""
    before = chunk.text[max(0, start - 200) : start].tobytes().rpartition(b"\n")[2]
    after = chunk.text[start : min(start + 200, chunk.end)].tobytes().partition(b"\n")[0]
    token = (after.split() or [b""])[0]
    if fault is ParseFault.CONTROL and after.startswith(b"PAR1"):
        return _TABLE
    if re.search(rb"(^|\s)\|\S* [^|\s]", before + after):
        return "it looks like Vowpal Wabbit's text. If it is, pass --input-format vw."
    if fault in (ParseFault.LABEL, ParseFault.NO_COLON):
        if not syntax.labelled and not before.strip():
            return f"the row starts with {quoted(token)}, not a feature. Drop --no-labels."
        cells = re.split(rb"[\s,;|]+", (before + after).strip())
        if len(cells) > 1 and 2 * sum(b":" in cell for cell in cells[1:]) < len(cells) - 1:
            return _TABLE
    cause = CAUSES[fault].format(token=quoted(token))
    if fault is ParseFault.VALUE and not syntax.fielded and token.count(b":") == 2:
        return f"{quoted(token)} has a field, but the file's first feature has none."
    if re.fullmatch(rb"[-+0-9:]+,[0-9]+", token):
        return cause + " Write decimals with a point, not a comma."
    if not token.isascii():
        return cause + " It holds a character outside ASCII."
    return cause
