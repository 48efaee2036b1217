"""The limits of this process's control groups, under cgroup v1 and v2.

A group is bound by all groups above it, so a limit may stand at any level.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def memory_limits(root: Path = Path("/")) -> list[int]:
    """In bytes."""
    names = ["memory.max"], ["memory.limit_in_bytes"]
    return [limit for (limit,) in _settings(root, "memory", *names)]


def core_limits(root: Path = Path("/")) -> list[int]:
    """Each quota in cores, rounded up."""
    names = ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    return [-(-quota // period) for quota, period in _settings(root, "cpu", *names)]


def _settings(root: Path, controller: str, v2: list[str], v1: list[str]) -> Iterator[list[int]]:
    """The numbers in those files, for each group that sets a limit: others have `max` or -1."""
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
