"""The README's and the guide's commands work, and the pages' links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "data" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def shell_blocks(page):
    return re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def run_script(script):
    script = f'set -eo pipefail\nctrlr() {{ "{sys.executable}" -m ctrlr "$@"; }}\n{script}'
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_the_guide_runs_as_it_stands():
    done = run_script("".join(shell_blocks("docs/guide.md")))
    assert "deploy" in done.stdout.splitlines() and "Warning" not in done.stderr
    assert len(Path("scores.tsv").read_text().splitlines()) == 6000


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_the_readme_runs_once_installed():
    shutil.copytree(ROOT / "data", "data")
    main, tests, *others = shell_blocks("README.md")
    assert tests.strip() in (ROOT / ".ci" / "run").read_text()
    run_script(main.rpartition("&& .venv/bin/")[2] + "".join(others))
    assert {"model.ctrlr", "metrics.json", "report.html"} <= set(os.listdir("out"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
