"""Single lines as Python reads them: for the names of the columns, and to word errors."""

import json
from collections.abc import Iterator
from typing import Any

from ctrlr.config.encode import column_key
from ctrlr.errors import quoted
from ctrlr.limits import JSON_DEPTH

_ONE_A_LINE = "Each line must hold one whole object: `jq -c '.[]'` makes such lines of a list."


def loaded(line: str | bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(line, parse_int=bool)  # only the keys matter, and int() has a limit
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def keys_in(row: Any, asked: set[str], above: str = "") -> Iterator[tuple[str, bool]]:
    """Each column's name, and whether it has a value. An object gives way to its own keys, as in
    geo.city, unless it is asked for."""
    for key, value in (row or {}).items():
        name = above + key.encode(errors="replace").decode()
        opens = isinstance(value, dict) and value and name.count(".") < JSON_DEPTH
        if opens and column_key(name) not in asked:
            yield from keys_in(value, asked, name + ".")
        else:
            yield name, value is not None and value != {}


def explain_line(line: str | bytes) -> str:
    too_deep = f"it is nested deeper than the limit of {JSON_DEPTH} levels."
    try:
        value = json.loads(line if isinstance(line, str) else line.decode(), parse_int=bool)
    except UnicodeError:
        return "this is not UTF-8 text. Name its encoding with --encoding, as in cp1252."
    except json.JSONDecodeError as error:
        cause = error.msg.lower().removesuffix(" at")
        return f"this is not JSON: {cause} at letter {error.pos + 1}. {_ONE_A_LINE}"
    except RecursionError:
        return too_deep
    if not isinstance(value, dict):
        return f"this is not a JSON object. {_ONE_A_LINE}"
    return too_deep if value else "its first rows have no keys."


def explain_list(name: str) -> str:
    return (
        f"the column {quoted(name)} holds a list of real numbers, lists or objects, and those are "
        "not read by position. Give each position a key of its own, or leave it out of training "
        "with --drop."
    )
