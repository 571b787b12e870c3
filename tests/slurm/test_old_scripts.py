"""Scripts that `rlvram sbatch host_capacity` wrote in earlier releases, run as one array task."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rlvram.protocols.planning.load import load_plan
from rlvram.results.store.campaign import ensure_campaign
from rlvram.results.store.history import History, record_stop

RELEASES = ["d9ab4f6", "5871471"]
DATA = Path(__file__).parents[1] / "data"


def run_task(release, name, out, *arguments):
    """Task 1, as only task 0 of these scripts calls sbatch. No Slurm answers the others' calls."""
    (out.parent / "slurm.conf").touch()
    variables = {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "1", "SLURM_JOB_NAME": "job"}
    variables |= {"SLURM_CONF": str(out.parent / "slurm.conf"), "RLVRAM_PYTHON": sys.executable}
    argv = ["bash", DATA / f"release-{release}" / name, *arguments, "--out", out, "--rehearse"]
    env = os.environ | variables
    return subprocess.run(argv, env=env, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("release", "arguments"), [("d9ab4f6", []), ("5871471", []), ("5871471", ["--submission=2"])]
)
def test_a_chained_script_stops_before_its_claim_and_names_the_fix(tmp_path, release, arguments):
    done = run_task(release, "chained.slurm", tmp_path / "out", *arguments)
    assert done.returncode == 2
    assert "write it again with `rlvram sbatch`" in " ".join(done.stderr.split())
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("release", RELEASES)
def test_a_script_of_one_array_still_reaches_its_claim(tmp_path, release):
    campaign = ensure_campaign(tmp_path / "out", load_plan("host_capacity"), rehearsal=True)
    record_stop(campaign, "stop", "This spares the test a run.")
    done = run_task(release, "one-array.slurm", campaign.folder)
    assert done.returncode == 0, done.stderr
    history = History(campaign)
    assert (history.allocations[1]["claim"], history.ends[1]["reason"]) == (1, "stopped")
