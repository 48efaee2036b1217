"""How an option is declared: its default, its check and its help, each written once.

Flags, TOML, Python and model files all go through `Options.parse`, so they accept the same things.
"""

import dataclasses
import difflib
import functools
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import date, timedelta
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, dataclass_transform

from ctrlr.errors import UsageError, quoted


class Kind(NamedTuple):
    """A type of value. `parse` takes text or a native value, and raises ValueError."""

    metavar: str
    parse: Callable[[Any], Any]
    repeats: bool = False

    def checked(self, name: str, value: Any) -> Any:
        try:
            return self.parse(value)
        except ValueError as error:
            raise UsageError(f"{flag_of(name)}: {error}") from None


class Option(NamedTuple):
    name: str
    default: Any
    kind: Kind
    help: str
    group: str
    adjustable: bool = False


@dataclass_transform(frozen_default=True)
@dataclasses.dataclass(frozen=True)
class Options:
    """A subclass is a frozen dataclass. Each field is made by `option`, or is further options."""

    GROUP: ClassVar[str] = "Options"  # their heading in --help
    given: frozenset[str] = dataclasses.field(
        default=frozenset(), kw_only=True, compare=False, repr=False
    )  # the names that the user set

    def __init_subclass__(cls, group: str = "") -> None:
        cls.GROUP = group or cls.GROUP
        dataclasses.dataclass(frozen=True)(cls)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Check the values that name options of this class. None stands for one not given."""
        parsed, groups = {}, {}
        for field in dataclasses.fields(cls):
            if isinstance(field.default, Options):
                groups[field.name] = field.default.parse(values)
            elif field.metadata and values.get(field.name) is not None:
                parsed[field.name] = field.metadata["kind"].checked(field.name, values[field.name])
        return cls(**parsed, **groups, given=frozenset(parsed))

    def as_dict(self) -> dict[str, Any]:
        fields = dataclasses.fields(self)
        return {field.name: getattr(self, field.name) for field in fields if field.metadata}

    def explicit(self) -> dict[str, Any]:
        """The values that the user set."""
        return {name: value for name, value in self.as_dict().items() if name in self.given}

    def changed(self) -> dict[str, Any]:
        """The values that differ from their defaults."""
        fields = self.__dataclass_fields__
        return {name: each for name, each in self.as_dict().items() if each != fields[name].default}

    def replace(self, **values: Any) -> Self:
        return dataclasses.replace(self, **values)


AnyOptions = TypeVar("AnyOptions", bound=Options)


def option(default: Any, kind: Kind, help: str, group: str = "", **more: bool) -> Any:
    """A dataclass field. `group` is its heading in --help, if not the class's."""
    declared = {"kind": kind, "help": help, "group": group, **more}
    return dataclasses.field(default=default, metadata=declared)


adjustable = functools.partial(option, adjustable=True)  # an option that --resume may change


def options_of(*classes: type[Options]) -> dict[str, Option]:
    found: dict[str, Option] = {}
    for cls in classes:
        for field in dataclasses.fields(cls):
            if isinstance(field.default, Options):
                found |= options_of(type(field.default))
            elif field.metadata:
                declared = Option(field.name, field.default, **field.metadata)
                found[field.name] = declared._replace(group=declared.group or cls.GROUP)
    return found


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def refuse_unknown(names: Iterable[str], *classes: type[Options]) -> None:
    known = options_of(*classes)
    for name in names:
        if name not in known:
            raise UsageError(f"Unknown option {quoted(name)}.{suggestion(name, known)}")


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

    def parse(value: Any) -> Any:
        if isinstance(value, str):
            value = [part.strip() for part in value.split(",")]
        return repeated(item).parse(value)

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


def seconds_in(duration: str) -> float:
    match = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]{1,3})?) ?(s|m|min|h|d|w)", duration.strip())
    if not (match and float(match[1])):
        raise ValueError(f"{quoted(duration)} is not a length of time such as 90s, 10m, 2h or 30d")
    return float(match[1]) * {"s": 1, "h": 3600, "d": 86_400, "w": 604_800}.get(match[2], 60)


def _duration(value: Any) -> str:
    """In its largest whole unit, so that equal ones are spelled alike."""
    seconds = seconds_in(
        f"{value.total_seconds():.3f}s" if isinstance(value, timedelta) else str(value)
    )
    unit = next((x for x in "dhm" if not seconds % seconds_in(f"1{x}")), "s")
    return f"{seconds / seconds_in(f'1{unit}'):.10g}{unit}"


def assignments(metavar: str) -> Kind:
    """NAME=VALUE for each use of the flag, or a dict of them."""

    def parse(value: Any) -> tuple[str, ...]:
        if isinstance(value, Mapping):
            value = [f"{name}={text(metavar).parse(each)}" for name, each in value.items()]
        for each in (parts := repeated(text(metavar)).parse(value)):
            if not all(part.strip() for part in each.partition("=")):
                raise ValueError(f"{quoted(each)} is not {metavar}")
        return tuple(parts)

    return Kind(metavar, parse, repeats=True)


def assigned(values: Iterable[str]) -> list[tuple[str, str]]:
    return [(name.strip(), own) for name, _, own in (each.partition("=") for each in values)]


TIME = Kind(
    "TIME", lambda value: text("TIME").parse(str(value) if isinstance(value, date) else value)
)
DURATION = Kind("DURATION", _duration)
SWITCH = Kind("", _switch)
SIZE = Kind("SIZE", _size)
SEED = integer()
