"""The manual's links lead somewhere, and its commands work.

`sh` and `python` blocks are run, in order for each page. `bash` blocks need a GPU, a network or
minutes, so only their rlvram options are checked.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

from rlvram.cli.main import rlvram

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    return [text for named, text in FENCE.findall(page.read_text()) if named == language]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def pages_with(*languages):
    return [
        pytest.param(page, id=page.name, marks=[pytest.mark.slurm] * (page.stem == "cluster"))
        for page in PAGES
        if any(blocks(page, language) for language in languages)
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", FENCE.sub("", page.read_text())):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), target


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_commands_that_cannot_run_here_have_real_options():
    text = "".join(block for page in PAGES for block in blocks(page, "bash"))
    calls = re.findall(
        r"^(?:rlvram|python3 bootstrap) (?!test|lint|lock|help)(.*)", text, re.MULTILINE
    )
    assert len(calls) > 5
    for call in calls:
        name, *arguments = shlex.split(call, comments=True)
        rlvram.get_command(click.Context(rlvram), name).make_context(name, arguments)


@pytest.mark.parametrize("page", pages_with("sh", "python"))
def test_examples_run(page, tmp_path, request):
    if page.stem == "cluster":
        request.getfixturevalue("slurm")
    shutil.copytree(ROOT / "tests/data", tmp_path / "tests/data")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path, "HOME": str(tmp_path)}}
    for language, program in ("sh", ["bash", "-eu", "-c"]), ("python", [sys.executable, "-c"]):
        script = "".join(blocks(page, language))
        done = subprocess.run([*program, script], capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
