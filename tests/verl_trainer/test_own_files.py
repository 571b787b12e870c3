"""In a trial, a project's own code cannot destroy a file that the user had before the campaign."""

import os

import pytest
from support.script_hook import run_entry, trial_orders, write_entry, write_light_copy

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
