"""`measure` follows a user's own verl script, and only watches."""

import json
import os
import sys

import pytest
from support.campaigns import rlvram_json
from support.verl import NEWEST, search_path

TRAINING = """
import time
from verl.utils.profiler import marked_timer
from verl.utils.tracking import Tracking

logger = Tracking("project", "name", ["file"])
logger.log({"val-core/reward": 0.5}, step=100)
for step in (101, 102, 103):
    for name in ("gen", "update_actor"):
        with marked_timer(name, {}):
            time.sleep(0.25)
    seconds = 9.0 if step == 101 else 2.0
    data = {"timing_s/step": seconds, "perf/total_num_tokens": 500}
    logger.log(data=data | {"response/aborted_ratio": step % 2 / 4}, step=step)
"""
# Just enough of verl to be patched, with a logger that takes what the hook does not expect.
ODD_VERL = {
    "verl/__init__.py": "",
    "verl/utils/__init__.py": "",
    "verl/utils/tracking.py": "class Tracking:\n    def log(self, *values): return 'logged'",
    "codetiming.py": "class Timer:\n    def start(self): return 'timed'",
    "train.py": """
from verl.utils.tracking import Tracking
from codetiming import Timer
assert (Timer().start(), Tracking().log(None)) == ("timed", "logged")
Tracking().log({"loss": 1.0}, 1)
""",
}


def measure(folder, script):
    (folder / "run.sh").write_text(f"set -e\ncd {folder}\n{script}\n")
    return rlvram_json("measure", "--device", "host", "--", "bash", folder / "run.sh")


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.verl
def test_a_resumed_script_gives_stages_steps_and_speed_and_keeps_what_is_its_own(tmp_path):
    write_files(tmp_path, {"train.py": TRAINING, "theirs.py": "open('loaded', 'w').close()"})
    found = measure(
        tmp_path,
        f"export PYTHONPATH={search_path(tmp_path, NEWEST, ())}:$PYTHONPATH\n"
        "export VERL_USE_EXTERNAL_MODULES=theirs VERL_FILE_LOGGER_PATH=own.jsonl\n"
        f"{sys.executable} train.py | tee log",
    )
    assert list(found["stages"]) == ["initializing", "rollout", "actor_update"]
    assert (found["steps_done"], found["step_seconds"], found["tokens_per_second"]) == (3, 2, 250)
    assert found["notes"] == ["Rollouts failed in 2 of 3 steps, which lowers their peaks."]
    assert (tmp_path / "loaded").exists()
    own = (tmp_path / "own.jsonl").read_text()
    assert [json.loads(line)["step"] for line in own.splitlines()] == [100, 101, 102, 103]
    assert "rlvram" not in own


@pytest.mark.parametrize(("prologue", "steps"), [("", 1), ("export PYTHONPATH=/elsewhere", 0)])
def test_neither_a_fault_in_the_hook_nor_its_absence_fails_the_job(tmp_path, prologue, steps):
    write_files(tmp_path, ODD_VERL)
    found = measure(tmp_path, f"{prologue}\n{sys.executable} train.py")
    assert (found["exit_code"], found["steps_done"]) == (0, steps)
    assert found["notes"][0].startswith("No stages were reported.")


def test_a_disk_that_hangs_does_not_hold_the_job_up(tmp_path):
    write_files(tmp_path, ODD_VERL)
    os.mkfifo(tmp_path / "stuck")  # opening it never returns
    assert measure(tmp_path, f"RLVRAM_EVENTS=stuck {sys.executable} train.py")["exit_code"] == 0


@pytest.mark.parametrize(
    "line", ["export PYTHONPATH=${PYTHONPATH:-$PWD}", "export PYTHONPATH=$PYTHONPATH:/elsewhere"]
)
def test_a_script_that_counts_on_an_unset_pythonpath_finds_its_modules(tmp_path, monkeypatch, line):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    write_files(tmp_path, {"reward.py": "", "bin/train.py": "import reward"})
    assert measure(tmp_path, f"{line}\n{sys.executable} bin/train.py")["exit_code"] == 0


def test_the_users_own_sitecustomize_still_runs(tmp_path, monkeypatch):
    write_files(tmp_path, {"site/sitecustomize.py": "OWNER = 'user'"})
    folders = [str(tmp_path / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(folders))
    check = "import sys; assert sys.modules['sitecustomize'].OWNER == 'user'"
    assert measure(tmp_path, f'{sys.executable} -c "{check}"')["exit_code"] == 0
