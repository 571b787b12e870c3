"""In a trial, a project's own code cannot destroy a file that the user had before the campaign."""

import os
import shutil
import subprocess
import sys

import pytest
from support.script_hook import run_entry, trial_orders, write_entry, write_light_copy

from rlvram.launch.environment import PAYLOAD

pytestmark = pytest.mark.verl
IMPORTS = "import os, pickle, shutil; from pathlib import Path"


def trial(folder, code, is_launch=True):
    write_light_copy(folder, "0.2")
    write_entry(folder, f"{code}; RayPPOTrainer(config).fit()", IMPORTS)
    (folder / "dumps").mkdir()
    (folder / "dumps/samples.txt").write_text("precious")
    (folder / "campaign.json").touch()
    started_at = (folder / "dumps/samples.txt").stat().st_ctime + 0.001
    os.utime(folder / "campaign.json", (started_at, started_at))
    variables = {"RLVRAM_SCRIPT_STALE": "{}"} if is_launch else {}
    return run_entry(folder, orders=trial_orders(folder), **variables)


def test_what_it_writes_over_one_goes_to_a_copy_that_it_can_read(tmp_path):
    steps = (
        "assert open('dumps/samples.txt').read() == 'precious'",
        "Path('dumps/samples.txt').write_text('first')",
        "print('second', file=open('dumps/samples.txt', 'w'), flush=True)",
        "shutil.copy2('dumps/samples.txt', 'draft.txt')",
        "os.symlink('dumps/samples.txt', 'latest'); os.remove('latest')",
        "assert pickle.loads(pickle.dumps(open)) is open",
        "os.replace('draft.txt', 'dumps/of a trial.txt')",
    )
    found = trial(tmp_path, "; ".join(steps))
    assert (found.code, found.trained) == (0, True), found.output
    assert (tmp_path / "dumps/samples.txt").read_text() == "precious"
    assert (tmp_path / "dumps/of a trial.txt").read_text() == "second\n"


@pytest.mark.parametrize(
    "code",
    [
        "shutil.rmtree('dumps', ignore_errors=True)",
        "Path('draft').touch(); os.replace('draft', 'dumps/samples.txt')",
    ],
)
def test_to_delete_or_replace_one_ends_the_trial(tmp_path, code):
    found = trial(tmp_path, code)
    assert (found.code, found.trained) == (2, False)
    assert f"or replace {tmp_path}/dumps/samples.txt" in found.record.fault
    assert (tmp_path / "dumps/samples.txt").read_text() == "precious"


def test_an_allowed_command_changes_what_it_likes(tmp_path):
    assert trial(tmp_path, "os.remove('dumps/samples.txt')", is_launch=False).code == 0
    assert not (tmp_path / "dumps/samples.txt").exists()


WRITES = """
import os, time
from pathlib import Path
from rlvram_verl.own_files import protect_own_files

protect_own_files(time.time(), exit)
Path("by_pathlib").write_text("new")
with open("appended", "a") as file:
    file.write(" and more")
assert Path("appended").read_text() == "precious and more"
open("appended", "w").close()
"""


# CI has only one Python.
OLDER = [pytest.param(python, marks=pytest.mark.slow) for python in ("python3.10", "python3.9")]


@pytest.mark.parametrize("python", [sys.executable, *OLDER])
def test_pathlib_and_appending_go_to_a_copy_on_each_python(tmp_path, python):
    if not shutil.which(python) or subprocess.call([python, "-c", ""]):
        pytest.skip(f"needs {python}")
    files = [tmp_path / name for name in ("by_pathlib", "appended")]
    for file in files:
        file.write_text("precious")
    (tmp_path / "project.py").write_text(WRITES)
    variables = {"PYTHONPATH": str(PAYLOAD), "RLVRAM_SCRATCH": str(tmp_path / "scratch")}
    subprocess.run(
        [python, "-B", "project.py"], cwd=tmp_path, env=os.environ | variables, check=True
    )
    assert [file.read_text() for file in files] == ["precious"] * 2
