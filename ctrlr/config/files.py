"""Config files: TOML with a table per command, whose keys are that command's flags."""

import codecs
import json
import os
import re
import tomllib
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ctrlr import limits
from ctrlr.config.options import suggestion
from ctrlr.errors import UsageError, quoted, readable_size

# Each command, and its module in cli/.
COMMANDS = {
    "run": "training", "join": "preparing", "init": "preparing", "split": "preparing",
    "encode": "preparing", "train": "training", "tune": "training", "eval": "judging",
    "predict": "shipping", "compare": "judging", "calibrate": "judging", "check": "judging",
    "backtest": "training", "inspect": "shipping", "update": "shipping", "export": "shipping",
    "serve": "shipping", "synth": "preparing", "compile": "shipping",
}  # fmt: skip


class Config(NamedTuple):
    name: str
    tables: Mapping[str, Mapping[str, Any]]

    def values(self, table: str, known: Collection[str]) -> dict[str, Any]:
        """A table's values by option name: `no-shuffle = true` gives `shuffle=False`."""
        found = {}
        for key, value in self.tables.get(table, {}).items():
            name = key.replace("-", "_")
            if name not in known and name.removeprefix("no_") in known and type(value) is bool:
                name, value = name.removeprefix("no_"), not value
            if name not in known:
                hint = suggestion(key, (option.replace("_", "-") for option in known))
                raise UsageError(f"{self.name}: [{table}] has no key {quoted(key)}.{hint}")
            if name in found:
                raise UsageError(f"{self.name}: [{table}] sets {quoted(key)} twice.")
            found[name] = value
        return found


def packaged_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel carries the folder inside the package; a checkout has it beside.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def load_config(name: str) -> Config:
    """Read a TOML file, or the packaged config of that name."""
    packaged = packaged_configs()
    is_file = os.path.exists(name) and not os.path.isdir(name)  # a pipe too
    if not is_file and name not in packaged:
        known = ", ".join(packaged)
        raise UsageError(f"{name}: no such config file. The packaged ones are {known}.")
    with open(name if is_file else packaged[name], "rb") as file:
        return parse_config(name, file.read(limits.CONFIG_BYTES + 1))


def looks_like_config(head: bytes) -> bool:
    """Whether its first line, comments aside, opens a table or sets a key."""
    line = next((each for each in head.splitlines() if each.strip()[:1] not in b"#"), None)
    if line is None:
        return bool(head.strip())
    return bool(re.fullmatch(rb'\s*(\[[\w "]+\]\s*(#.*)?|[\w.-]+\s*=[^,;\t]*)', line))


def signed(config: bytes, command: str) -> bytes:
    """With a last line by which the command can tell later that nobody has edited it."""
    return config + b"# Written by ctrlr %s: %08x\n" % (command.encode(), zlib.crc32(config))


def is_unedited(content: bytes, command: str) -> bool:
    return content == signed(content[: -len(signed(b"", command))], command)


def parse_config(name: str, content: bytes) -> Config:
    if len(content) > limits.CONFIG_BYTES:
        raise UsageError(f"{name}: a config may hold {readable_size(limits.CONFIG_BYTES)} at most.")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        tables = tomllib.loads(content.decode("utf-16" if wide else "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}, line {line}: not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name}: not valid TOML: {error}") from None
    for table, values in tables.items():
        if not isinstance(values, dict):
            raise UsageError(f"{name}: put {quoted(table)} under a table such as [train].")
        if table not in COMMANDS:
            raise UsageError(f"{name}: no command {quoted(table)}.{suggestion(table, COMMANDS)}")
    return Config(name, tables)


def format_config(tables: Mapping[str, Mapping[str, Any]]) -> str:
    """TOML that `load_config` reads back. JSON spells these values just as TOML does."""
    lines = []
    for table, values in tables.items():
        lines.append(f"[{table}]")
        for name, value in values.items():
            lines.append(f"{name.replace('_', '-')} = {json.dumps(value, ensure_ascii=False)}")
        lines.append("")
    return "\n".join(lines)
