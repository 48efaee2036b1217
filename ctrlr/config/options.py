"""How an option is declared: its default, its check and its help, each written once.

Flags, TOML, Python and model files all go through `build`, so they accept the same things.
"""

import dataclasses
import difflib
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeVar

from ctrlr.errors import UsageError, quoted


@dataclass(frozen=True)
class Kind:
    """A type of value. `parse` takes text or a native value, and raises ValueError."""

    metavar: str
    parse: Callable[[Any], Any]
    repeats: bool = False


@dataclass(frozen=True)
class Option:
    name: str
    default: Any
    kind: Kind
    help: str
    group: str


class Options(Protocol):
    """A frozen dataclass whose fields are all made by `option`."""

    __dataclass_fields__: ClassVar[dict[str, Any]]


AnyOptions = TypeVar("AnyOptions", bound=Options)


def option(default: Any, kind: Kind, help: str, group: str = "") -> Any:
    """A dataclass field. `group` is its heading in --help, if not the class's `GROUP`."""
    return dataclasses.field(default=default, metadata={"declared": (kind, help, group)})


def options_of(cls: type[Options]) -> dict[str, Option]:
    found = {}
    for field in dataclasses.fields(cls):
        kind, help, group = field.metadata["declared"]
        group = group or getattr(cls, "GROUP", "Options")
        found[field.name] = Option(field.name, field.default, kind, help, group)
    return found


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def parse_all(cls: type[Options], given: Mapping[str, Any]) -> dict[str, Any]:
    """Check each given value. None stands for an option that was not given."""
    known = options_of(cls)
    parsed = {}
    for name, value in given.items():
        if name not in known:
            raise UsageError(f"Unknown option {quoted(name)}.{suggestion(name, known)}")
        if value is not None:
            try:
                parsed[name] = known[name].kind.parse(value)
            except ValueError as error:
                raise UsageError(f"{flag_of(name)}: {error}") from None
    return parsed


def build(cls: type[AnyOptions], given: Mapping[str, Any]) -> AnyOptions:
    """Options from the values given, with defaults for the rest."""
    return cls(**parse_all(cls, given))


def select(cls: type[Options], given: Mapping[str, Any]) -> dict[str, Any]:
    """The values, among options of several classes, that were given for `cls`."""
    known = cls.__dataclass_fields__
    return {name: value for name, value in given.items() if name in known and value is not None}


def changed(options: Options) -> dict[str, Any]:
    """The options that differ from their defaults."""
    values = {field: getattr(options, field.name) for field in dataclasses.fields(options)}
    return {field.name: value for field, value in values.items() if value != field.default}


def as_flags(values: Mapping[str, Any]) -> str:
    """Values spelled as on the command line."""
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(flag_of(name if value else f"no_{name}"))
        elif isinstance(value, tuple) and value and isinstance(value[0], tuple):
            words += (as_flags({name: each}) for each in value)
        elif isinstance(value, tuple):
            words.append(f"{flag_of(name)} {','.join(map(str, value))}")
        else:
            words.append(f"{flag_of(name)} {value}")
    return " ".join(words)


def integer(least: int = 0, most: int = (1 << 63) - 1, metavar: str = "N") -> Kind:
    def parse(value: Any) -> int:
        number = _whole_number(value)
        if not least <= number <= most:
            bound = f"at least {least:,}" if number < least else f"at most {most:,}"
            raise ValueError(f"must be {bound}, not {quoted(str(value))}")
        return number

    return Kind(metavar, parse)


def _whole_number(value: Any) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, str) and re.fullmatch(r"\s*[+-]?\d+(_\d+)*\s*", value[:100]):
        return int(value)
    number = _finite_number(value)
    if not number.is_integer():
        raise ValueError(f"{quoted(str(value))} is not a whole number")
    return int(number)


def _finite_number(value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{quoted(str(value))} is not a finite number")
    return number


def number(
    *,
    least: float = -math.inf,
    above: float = -math.inf,
    most: float = math.inf,
    below: float = math.inf,
    metavar: str = "X",
) -> Kind:
    def parse(value: Any) -> float:
        parsed = _finite_number(value)
        for holds, bound in (
            (parsed >= least, f"at least {least:g}"),
            (parsed > above, f"above {above:g}"),
            (parsed <= most, f"at most {most:g}"),
            (parsed < below, f"below {below:g}"),
        ):
            if not holds:
                raise ValueError(f"must be {bound}, not {parsed:g}")
        return parsed

    return Kind(metavar, parse)


def choice(*words: str) -> Kind:
    def parse(value: Any) -> str:
        if not isinstance(value, str) or value not in words:
            raise ValueError(f"{quoted(str(value))} is not one of {', '.join(words)}")
        return str(value)

    return Kind("|".join(words), parse)


def text(metavar: str) -> Kind:
    def parse(value: Any) -> str:
        if isinstance(value, os.PathLike):
            return str(os.fspath(value))
        spelled = isinstance(value, str | numbers.Real) and not isinstance(value, bool)
        if not spelled or value == "" or "\0" in str(value):
            raise ValueError(f"{quoted(str(value))} is not a {metavar.lower()}")
        return str(value)

    return Kind(metavar, parse)


def listed(item: Kind, metavar: str, *, repeats: bool = False) -> Kind:
    """A tuple, from comma-separated text or a list. With `repeats` the flag adds to it."""

    def parse(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str):
            value = [part.strip() for part in value.split(",")]
        elif not isinstance(value, list | tuple):
            value = [value]
        return tuple(item.parse(part) for part in value)

    return Kind(metavar, parse, repeats)


def repeated(item: Kind) -> Kind:
    """A tuple with one item for each use of the flag."""

    def parse(value: Any) -> tuple[Any, ...]:
        parts = value if isinstance(value, list | tuple) else [value]
        return tuple(item.parse(part) for part in parts)

    return Kind(item.metavar, parse, repeats=True)


def _switch(value: Any) -> bool:
    if not isinstance(value, bool) and type(value).__name__ != "bool":  # numpy's has that name
        raise ValueError(f"{quoted(str(value))} is neither true nor false")
    return bool(value)


def _size(value: Any) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", str(value).strip().lower())
    if not match:
        raise ValueError(f"{quoted(str(value))} is not a size such as 512M or 4G")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


SWITCH = Kind("", _switch)
SIZE = Kind("SIZE", _size)
SEED = integer(0, (1 << 63) - 1)
