"""Results as Markdown and as a chart, and the machine that gave them."""

import importlib.metadata
import os
import platform
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ctrlr import __version__
from ctrlr.config.common import usable_cores

_PACKAGES = (
    "numpy", "numba", "pyarrow", "vowpalwabbit", "scikit-learn", "liblinear-official", "xlearn",
    "snapml", "torch",
)  # fmt: skip

Result = Mapping[str, Any]


def environment() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    installed = {
        each.name.replace("_", "-"): each.version for each in importlib.metadata.distributions()
    }
    versions = ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    return (
        f"{named[1] if named else platform.machine()}, {usable_cores()} cores, {memory:.0f} GiB, "
        f"{platform.system()}; Python {platform.python_version()}, ctrlr {__version__}, {versions}"
    )


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> str:
    rule = ["---" if place < left else "---:" for place in range(len(header))]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"


def speed_ups(result: Result) -> Iterator[tuple[Result, list[float]]]:
    """For each rival, its time over ctrlr's in each round. Paired, since machines drift."""
    ours, *others = result["contestants"]
    for other in others if result["is_race"] else ():
        pairs = zip(other["seconds"], ours["seconds"], strict=True)
        yield other, [theirs / own for theirs, own in pairs]


def as_markdown(results: Mapping[str, Result]) -> str:
    rows = []
    for result in results.values():
        ratios = {other["name"]: found for other, found in speed_ups(result)}
        floor = (
            f"; reading the file: {result['read_seconds']:.2f} s" if result["read_seconds"] else ""
        )
        rounds = len(result["contestants"][0]["seconds"])
        work = f"{result['title']} ({result['rows']:,} rows; rounds: {rounds}{floor})"
        for each in result["contestants"]:
            loss = f"{each['log_loss']:.4f}" if "log_loss" in each else ""
            loss += f" (objective {each['objective']:.6f})" if "objective" in each else ""
            seconds, cpu = (statistics.median(each[key]) for key in ("seconds", "cpu_seconds"))
            peak = megabytes(statistics.median(each["peak_bytes"]))
            ratio = _ratio(ratios.get(each["name"], []))
            rows.append([work, each["name"], f"{seconds:.2f} s", ratio, f"{cpu:.1f} s", peak, loss])
            work = ""
    header = ["work", "tool", "time", "over ctrlr's", "process CPU", "peak memory", "log loss"]
    machines = dict.fromkeys(result["environment"] for result in results.values())
    notes = "".join(f"\nMeasured on {machine}.\n" for machine in machines)
    return f"{markdown_table(header, rows, left=2)}\nMedians, on synthetic rows.\n{notes}"


def _ratio(ratios: Sequence[float]) -> str:
    spread = f" ({min(ratios):.1f}–{max(ratios):.1f})" if len(ratios) > 1 else ""
    return f"{statistics.median(ratios):.1f}×{spread}" if ratios else ""


def draw_chart(results: Mapping[str, Result], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullLocator

    bars = {
        f"{result['title'].partition(';')[0]}\nagainst {other['name']}": statistics.median(ratios)
        for result in results.values()
        for other, ratios in speed_ups(result)
        if not other["name"].startswith("ctrlr")
    }
    if not bars:
        return
    figure = Figure((8.5, 0.9 + 0.45 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2563eb" if ratio >= 1 else "#d97706" for ratio in bars.values()]
    drawn = axes.barh(list(bars), [ratio - 1 for ratio in bars.values()], 0.6, 1, color=colours)
    axes.bar_label(drawn, [f"{ratio:.1f}×" for ratio in bars.values()], padding=4)
    axes.set_xscale("log")
    ticks = [0.5, 1, 2, 5, 10, 20, 50, 100]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(min(1, 0.5 * min(bars.values())), max(2, 1.4 * max(bars.values())))
    axes.axvline(1, color="#444444", linewidth=1)
    axes.invert_yaxis()
    axes.tick_params(axis="y", length=0, labelsize=8.5)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_xlabel("How many times faster ctrlr is (synthetic rows)")
    figure.savefig(path, dpi=130)
