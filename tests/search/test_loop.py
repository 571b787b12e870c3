"""A whole search inside one allocation, with real processes on the stand-in GPU."""

import json
import textwrap

import pytest
from support.campaigns import RLVRAM, launches, rlvram_json, wait_for, write_protocol
from support.probing_searches import probes_done, write_probing_search

from rlvram.orchestrator.job_arrays import new_submission
from rlvram.results.audit.recompute import audit_campaign
from rlvram.results.store.campaign import open_campaign

pytestmark = pytest.mark.nvml

PAUSES_AND_SAVES = """
from pathlib import Path
run = Path(os.environ["RLVRAM_CONFIG"]).parent

def pause_once(name):
    if not os.path.exists(f"paused-{name}"):
        Path(f"paused-{name}").touch()
        time.sleep(600)

if json.loads((run / "launch.json").read_text())["purpose"] == "proof":
    (run.parents[2] / f"work/{run.parent.name}-1/save").mkdir(parents=True)
    pause_once("proof")
train(config, lambda count: count == 3 and pause_once("probe"))
"""
SIZED = """
hold(20000 * config["size"])
until_sampled()
if config.get("slow") and not os.path.exists("quick"):
    time.sleep(600)
step(1)
"""


def write_sizes(folder, trainer=SIZED, cap=(), row=(), max_runs=4, **keys):
    """Size 1 fits, and size 2 does not."""
    rows = [{"configuration_id": f"s{size}", "size": size, **dict(row)} for size in (1, 2)]
    search = {"maximize": "size", "max_runs": max_runs, "one_allocation": True}
    keys |= {"design": "search", "search": search, "configurations": rows}
    return write_protocol(folder, trainer, cap, **keys)


def test_a_search_killed_in_its_probing_and_its_proof_loses_nothing(study):
    study.protocol = write_probing_search(study.folder, PAUSES_AND_SAVES)
    for pauses in 1, 2:
        study.start("claim", 0)
        study.wait_for_pause(pauses)
        for role in "supervisor", "trainer":  # so that no exit record is written
            study.process(role).suspend()
        study.end_processes()
        assert not audit_campaign(study.out).answer.finished
    assert list(study.out.glob("work/*/save"))
    assert study.claim()["reason"] == "completed"

    audit = audit_campaign(study.out)
    answer = audit.answer
    assert (audit.problems, audit.stopped, answer.finished) == ([], False, True)
    assert (answer.used_probes, answer.allocations) == (True, 3)
    lost = [(run["purpose"], run["reason"]) for run in answer.unresolved_runs]
    assert lost == [("probe", "interrupted"), ("proof", "interrupted")]
    first = answer.choices[0]["claim"]
    assert not (study.out / audit.slots[first].folder / "exit.json").exists()
    assert len(answer.choices[1]["previous"]["probes"]["results"]) == 3
    assert len(answer.probes) == probes_done(study.protocol).total()
    assert len(launches(study.protocol)) == answer.startups == len(answer.choices)
    labels = {row.configuration_id: row.label for row in audit.configurations}
    assert labels[answer.configuration_id] == "within_margin"
    assert not list(study.out.glob("work/*"))


def test_refused_probing_and_faults_that_spares_cover_stop_nothing(study):
    trainer = """
    if config["configuration_id"].startswith("probe"):
        sys.exit("hydra.errors.ConfigCompositionException: Could not override 'data.batch'.")
    if sum(not line.startswith("probe") for line in open("launches.txt")) <= 2:
        sys.exit("torch.distributed.DistNetworkError: Connection reset by peer")
    train(config)
    """
    study.protocol = write_probing_search(study.folder, trainer, max_runs=5)
    assert study.claim()["reason"] == "completed"
    audit = audit_campaign(study.out)
    assert audit.search.runs[0].result.reason == "configuration"
    assert (audit.problems, audit.stopped) == ([], False)
    reasons = [run["reason"] for run in audit.answer.unresolved_runs]
    assert reasons == ["configuration", "communication", "communication"]
    assert audit.answer.configuration_id in ("own", "lean")


def test_one_candidate_that_the_trainer_refuses_does_not_cost_the_answer(study):
    refusal = """
    if config["size"] == 2:
        sys.exit("hydra.errors.ConfigCompositionException: Could not override 'data.batch'.")
    """
    trainer = textwrap.dedent(refusal) + SIZED
    study.protocol = write_sizes(study.folder, trainer, max_runs=5, evaluation_seeds=[1, 2])
    assert study.claim()["reason"] == "completed"
    audit = audit_campaign(study.out)
    assert [run["reason"] for run in audit.answer.unresolved_runs] == ["configuration"]
    assert (audit.stopped, audit.answer.configuration_id) == (False, "s1")


def test_a_search_without_time_says_which_limit_to_raise(study):
    study.protocol = write_sizes(study.folder, cap={"maximum_reserved_gpu_hours": 30 / 3600})
    end = study.claim(exit_code=1)
    assert (end["reason"], end["claims"]) == ("over_cap", [])
    answer = audit_campaign(study.out).answer
    assert (answer.finished, answer.choices) == (False, [])
    assert "Raise --max-gpu-hours" in answer.time_note


@pytest.mark.slow
def test_a_run_is_cut_off_at_the_deadline_and_the_next_allocation_goes_on(study):
    cap = {"wall_minutes_per_allocation": 1}
    study.protocol = write_sizes(study.folder, cap=cap, row={"slow": True})
    end = study.claim(exit_code=1)
    assert (end["reason"], len(end["claims"])) == ("no_time_left", 1)
    assert end["seconds"] < 60
    answer = audit_campaign(study.out).answer
    assert (answer.unresolved_runs[0]["reason"], answer.finished) == ("no_time_left", False)
    assert "needs more than" in answer.time_note
    assert "--within" in answer.time_note
    (study.folder / "quick").touch()
    assert study.claim(exit_code=1)["claims"] == []  # as short again, so it spends no spare
    campaign = open_campaign(study.out)
    longer = new_submission(campaign, 1, "local", [0]) | {"wall_minutes": 10, "submitter": None}
    campaign.store.create("submissions/00001.json", longer)
    study.claim(env=study.env | {"RLVRAM_SUBMISSION": "1"})
    audit = audit_campaign(study.out)
    assert (audit.problems, audit.answer.configuration_id, audit.answer.time_note) == ([], "s1", "")


@pytest.mark.slurm
@pytest.mark.xdist_group("slurm-4")
def test_on_slurm_a_whole_search_is_one_job(tmp_path, slurm, nvml):
    protocol, out = write_sizes(tmp_path), tmp_path / "out"
    audit = rlvram_json("run", protocol, "--out", out, "--executor", "slurm")
    answer, [job] = audit["answer"], audit["allocations"]
    assert (answer["configuration_id"], answer["startups"], answer["allocations"]) == ("s1", 2, 1)
    assert job["job_id"]
    assert job["claims"] == [choice["claim"] for choice in answer["choices"]]
    assert json.loads((out / "submissions/00001.json").read_text())["claims"] == [0]
    first, second = (choice["seconds_left"] for choice in answer["choices"])
    assert 0 < second < first < 600


@pytest.mark.slurm
@pytest.mark.xdist_group("two-nodes")
def test_on_two_nodes_both_run_each_slot_and_an_open_one_too(tmp_path, two_nodes, node_gpus):
    trainer = """
    second = os.environ["RLVRAM_NODE_RANK"] == "1"
    hold(20000 * config["size"] if second else 9000)
    until_sampled()
    if second and not os.path.exists("flaked"):
        open("flaked", "w")
        sys.exit("torch.distributed.DistNetworkError: Connection reset by peer")
    step(1)
    """
    protocol = write_sizes(tmp_path, trainer, max_runs=2, allocation_nodes=2, allocation_gpus=2)
    out = tmp_path / "out"
    two_nodes.run(*RLVRAM, "run", protocol, "--out", out, "--executor", "slurm", "--no-wait")
    wait_for((out / "allocations/00001.end.json").exists, 200)
    two_nodes.wait_until_empty(200)
    audit = audit_campaign(out)
    assert (audit.problems, audit.answer.allocations) == ([], 1)
    assert [run["replaced_by"] for run in audit.answer.unresolved_runs] == [2]
    assert (audit.slots[-1].peak_mib, audit.configurations[0].label) == (20490, "within_margin")
    assert len(launches(protocol)) == 2 * audit.answer.startups == 4
