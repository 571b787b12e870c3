"""The shipped protocol on real Slurm, with its true request."""

import json
import sys
from collections import Counter
from itertools import accumulate
from pathlib import Path

import pytest
from support.campaigns import rlvram, wait_for

from rlvram.slurm.squeue import parse_duration

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "slurm" / "run_host_capacity.slurm"


def test_the_shipped_script_is_the_generated_one():
    assert rlvram("sbatch", "host_capacity").stdout == SCRIPT.read_text()


@pytest.mark.parametrize(
    ("text", "seconds"), [("9:05\n", 545), ("1-02:00:03", 93603), ("UNLIMITED", None), ("", None)]
)
def test_time_left_is_read_in_each_of_squeues_forms(text, seconds):
    assert parse_duration(text) == seconds


def check_rehearsal(audit, slurm):
    assert audit["ok"]
    assert audit["rehearsal"]
    assert len(audit["slots"]) == 18
    labels = Counter(row["label"] for row in audit["configurations"])
    assert labels == {"memory_failure": 3, "above_margin": 2, "within_margin": 1}
    jobs = ",".join(job["job_id"] for job in audit["allocations"] if job["claims"])
    rows = slurm.accounts(jobs, "Start", "End", "Timelimit", "AllocTRES")
    assert len(rows) == 9
    for _, _, limit, resources in rows:
        assert limit == "00:55:00"
        assert {"cpu=64", "gres/gpu=4", "mem=384G", "node=1"} <= set(resources.split(","))
    changes = sorted([(row[0], 1) for row in rows] + [(row[1], -1) for row in rows])
    assert max(accumulate(change for _, change in changes)) == 3


def run_records(folder):
    return {path: path.read_bytes() for path in folder.glob("claims/**/*.json")}


@pytest.mark.slurm
@pytest.mark.xdist_group("slurm-1")
def test_the_script_from_its_folder_and_again_from_the_root(study, slurm):
    home = study.folder / "home"
    home.mkdir()
    study.variables |= {"HOME": str(home), "RLVRAM_PYTHON": sys.executable}
    output = f"--output={study.folder}/job-%A_%a.log"
    first = study.sbatch(output, SCRIPT.name, "--rehearse", cwd=SCRIPT.parent)
    request = slurm.run("scontrol", "show", "job", first)
    assert "ArrayTaskThrottle=3" in request
    assert "Requeue=0" in request
    slurm.wait_until_empty(400)
    [study.out] = home.glob("rlvram-campaigns/host_capacity-*-rehearsal")
    before = run_records(study.out)

    del study.variables["RLVRAM_PYTHON"]
    study.variables["PATH"] = f"{Path(sys.executable).parent}:{study.env['PATH']}"
    second = study.sbatch(output, SCRIPT.relative_to(ROOT), "--rehearse", cwd=ROOT)
    slurm.wait_until_empty(400)
    assert slurm.accounts(second, "State") == [["COMPLETED"]] * 9
    assert run_records(study.out) == before
    audit = json.loads(study.rlvram("audit", study.out, "--json").stdout)
    check_rehearsal(audit, slurm)
    assert len(audit["allocations"]) == 18  # those that found their claim taken are billed too


@pytest.mark.slurm
@pytest.mark.xdist_group("slurm-1")
def test_run_through_submitit_and_again(study, slurm):
    study.protocol = "host_capacity"
    running = study.start("run", "--executor", "slurm", "--rehearse")
    wait_for(slurm.jobs)
    request = slurm.run("scontrol", "show", "job")
    assert "ArrayTaskThrottle=3" in request
    assert "Requeue=0" in request
    assert running.wait(400) == 0
    assert "[18/18 runs] claims: 9 finished" in (study.folder / "run-0.log").read_text()
    before = run_records(study.out)

    again = study.run("--executor", "slurm", "--rehearse", "--json")
    assert "Submitted 0 of 9" in again.stderr
    assert run_records(study.out) == before
    audit = json.loads(again.stdout)
    check_rehearsal(audit, slurm)
    assert len(audit["allocations"]) == 9
