"""Options that most commands share."""

import codecs
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from ctrlr.config.options import (
    SIZE,
    SWITCH,
    TIME,
    Kind,
    Options,
    assignments,
    choice,
    integer,
    listed,
    option,
    text,
)
from ctrlr.errors import UsageError, quoted
from ctrlr.io.formats import FORMATS

DEFAULT_SEED = 0
COLUMN = text("COLUMN")
COLUMNS = listed(COLUMN, "A,B", repeats=True)
DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}


def memory_limits(root: Path = Path("/")) -> list[int]:
    """In bytes."""
    names = ["memory.max"], ["memory.limit_in_bytes"]
    return [limit for (limit,) in _settings(root, "memory", *names)]


def core_limits(root: Path = Path("/")) -> list[int]:
    """Each quota in cores, rounded up."""
    names = ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    return [-(-quota // period) for quota, period in _settings(root, "cpu", *names)]


def _settings(root: Path, controller: str, v2: list[str], v1: list[str]) -> Iterator[list[int]]:
    """The numbers in those files, for each group that sets a limit: others have `max` or -1.

    A control group is bound by all groups above it, so a limit may stand at any level.
    """
    groups = []
    with contextlib.suppress(OSError):
        groups = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in groups):
        if controllers and controller not in controllers.split(","):
            continue
        mount, group = root / "sys/fs/cgroup" / (controllers and controller), PurePosixPath(path)
        # A container sees its own group at the top, whatever the path is on its host.
        for level in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):
                files = (
                    mount / level.relative_to("/") / name for name in (v1 if controllers else v2)
                )
                numbers = [int(word) for file in files for word in file.read_text().split()]
                if min(numbers) > 0:
                    yield numbers


def _delimiter(value: Any) -> str:
    delimiter = DELIMITER_NAMES.get(str(value).lower(), str(value))
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0':
        raise ValueError(f"{quoted(str(value))} is not one ASCII character, or 'tab'")
    return delimiter


def _encoding(value: Any) -> str:
    try:
        "".encode(str(value))  # also refuses codecs that are not for text, such as zip
        return codecs.lookup(str(value)).name
    except (LookupError, ValueError):
        raise ValueError(f"{quoted(str(value))} is not an encoding such as cp1252") from None


class ReadOptions(Options, group="Reading"):
    """What cannot be detected from the content of DATA."""

    input_format: str | None = option(
        None, choice(*FORMATS), "The format, where the content does not tell."
    )
    weighted: bool = option(False, SWITCH, "LibSVM rows start with label:weight.")
    no_labels: bool = option(False, SWITCH, "Rows have no label.")
    positive_label: str | None = option(
        None, text("LABEL"), "The label that is a click; every other is then a non-click."
    )
    skip_bad_rows: int = option(0, integer(), "Tolerate, and report, up to N bad rows.")
    columns: tuple[str, ...] = option((), COLUMNS, "Column names, for a log without a header.")
    delimiter: str | None = option(
        None, Kind("CHAR", _delimiter), "What separates cells, such as ';' or tab."
    )
    encoding: str | None = option(
        None, Kind("NAME", _encoding), "The text encoding, such as cp1252, if it is not UTF-8."
    )
    backslash_quotes: bool = option(
        False, SWITCH, 'A quote inside a cell is written \\", as by Spark, and not "".'
    )
    decimal: str | None = option(
        None, choice("point", "comma"), "The decimal mark, where numbers such as 1,234 leave doubt."
    )
    lookup: tuple[str, ...] = option(
        (),
        assignments("COLUMN=TABLE"),
        "Add the columns of that table's row with the same key. The model keeps it. Repeatable.",
    )
    as_of: str | None = option(
        None, TIME, "Use only what was known then. Default: the latest time in the data."
    )

    def __post_init__(self) -> None:
        if self.weighted and self.no_labels:
            raise UsageError("--weighted rows start with label:weight, so drop --no-labels.")


class Resources(Options, group="Resources"):
    """What a run may use of the machine. None of it is stored in a model."""

    threads: int | None = option(None, integer(1, 1024), "Threads to use. Default: all cores.")
    memory: int = option(
        256 << 20, SIZE, "Rows kept in memory before the rest go to disk, as in 512M or 4G."
    )
    temp_dir: str | None = option(
        None, text("FOLDER"), "Where temporary files go. Default: the system's folder."
    )

    @property
    def thread_count(self) -> int:
        return self.threads or usable_cores()


def usable_cores() -> int:
    """The cores this process may use, by its affinity and its container's quota."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    return min([cores, *core_limits()])


class ClusterOptions(Options, group="Many machines"):
    """A model stores none of this."""

    workers: int | None = option(
        None, integer(1, 256), "Use N Dask worker processes, started on this machine."
    )
    scheduler: str | None = option(
        None, text("ADDRESS"), "Use the Dask cluster there, as in tcp://10.0.0.5:8786."
    )
    shards: int | None = option(
        None, integer(1, 4096), "Cut the data into N parts. Default: one for each worker."
    )

    def __post_init__(self) -> None:
        if self.workers is not None and self.scheduler is not None:
            raise UsageError("--workers starts a cluster and --scheduler joins one. Give just one.")
        if self.shards is not None and not self.wanted:
            raise UsageError("--shards needs --workers or --scheduler.")

    @property
    def wanted(self) -> bool:
        return self.workers is not None or self.scheduler is not None

    @property
    def flag(self) -> str:
        return "--workers" if self.scheduler is None else "--scheduler"
