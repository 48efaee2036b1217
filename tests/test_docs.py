"""The README's and the guide's commands print what the pages show, and links lead somewhere.

A `console` block holds commands after `$ `, each followed by its output, in which a line of `...`
stands for any lines. CTRLR_UPDATE_DOCS=1 rewrites output that has changed.
"""

import itertools
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "data" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
UPDATE = os.environ.get("CTRLR_UPDATE_DOCS") == "1"
CONSOLE = re.compile(r"(?<=```console\n).*?(?=```)", re.DOTALL)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*\n)((?:(?!\$ ).*\n)*)", re.MULTILINE)
TIMING = re.compile(r"[\d,.]+ (rows/s|s\b)")
NUMBER = re.compile(r"[-+]?\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?")
GAP = "..."

needs_bash = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")


def output_of(command):
    script = f'set -eo pipefail\nctrlr() {{ "{sys.executable}" -m ctrlr "$@"; }}\n{command}'
    done = subprocess.run(
        ["bash", "-c", script],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0 and "Warning" not in done.stdout, done.stdout
    return [line for line in done.stdout.splitlines() if not line.startswith("Compiling")]


def words(line):
    return " ".join(NUMBER.sub("#", line).split())


def numbers(line):
    return [float(each.replace(",", "")) for each in NUMBER.findall(TIMING.sub("", line))]


def abridged_like(shown, printed):
    """The printed lines with the gaps of those shown, or None if their words differ."""
    pattern = (r"(?:.*\n)*" if line == GAP else f"({re.escape(words(line))}\n)" for line in shown)
    text = "".join(words(line) + "\n" for line in printed)
    if not (match := re.fullmatch("".join(pattern), text)):
        return None
    kept = (printed[text.count("\n", 0, start)] for start, _ in match.regs[1:])
    return [line if line == GAP else next(kept) for line in shown]


def abridged(printed):
    """A long run of like lines, such as epochs, is cut to its ends."""
    runs = (list(run) for _, run in itertools.groupby(printed, words))
    return [line for run in runs for line in (run if len(run) < 6 else [run[0], GAP, run[-1]])]


def agree(shown, printed):
    """Rounding differs a little from one processor to the next."""
    if (alike := abridged_like(shown, printed)) is None:
        return False
    pairs = zip(numbers("\n".join(shown)), numbers("\n".join(alike)), strict=True)
    return all(math.isclose(*pair, rel_tol=2e-3, abs_tol=2e-4) for pair in pairs)


def check_console_blocks(page):
    def check(match):
        command, shown = match[1], match[2].splitlines()
        printed = output_of(command)
        if not agree(shown, printed):
            true = abridged_like(shown, printed) or abridged(printed)
            assert UPDATE or shown == true, f"{command}CTRLR_UPDATE_DOCS=1 rewrites {page.name}"
            shown = true
        return f"$ {command}" + "".join(line + "\n" for line in shown)

    text = page.read_text(encoding="utf-8")
    assert CONSOLE.search(text)
    checked = CONSOLE.sub(lambda block: COMMAND.sub(check, block[0]), text)
    if checked != text:
        page.write_text(checked, encoding="utf-8")


@needs_bash
def test_the_guide_shows_what_its_commands_print():
    check_console_blocks(ROOT / "docs" / "guide.md")
    assert len(Path("scores.tsv").read_text().splitlines()) == 6000


@needs_bash
def test_the_readme_shows_what_its_commands_print():
    shutil.copytree(ROOT / "data", "data")
    readme = ROOT / "README.md"
    text = readme.read_text(encoding="utf-8")
    first, tests, *others = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    assert tests.strip() in (ROOT / ".ci" / "run").read_text()
    assert "$ " + first.rpartition("&& .venv/bin/")[2] in text
    check_console_blocks(readme)
    assert {"model.ctrlr", "metrics.json", "report.html"} <= set(os.listdir("out"))
    output_of("".join(others))


def test_only_timings_gaps_and_rounding_may_differ():
    shown = ["epoch 1  loss 0.5012  10 rows/s", GAP, "done"]
    assert agree(shown, ["epoch 1  loss 0.5013  2,000 rows/s", "more", "done"])
    assert not agree(shown, ["epoch 1  loss 0.5112  10 rows/s", "done"])
    assert not agree(shown, ["epoch 1  AUC 0.5012  10 rows/s", "done"])
    assert not agree(shown, ["epoch 1  loss 0.5012  10 rows/s", "done", "more"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
