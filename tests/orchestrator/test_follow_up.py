import json
import shutil
from pathlib import Path

import pytest
from support.campaigns import launches, pair, rlvram, rlvram_json, write_protocol
from support.composed import Script, compose_campaign, compose_records

from rlvram.orchestrator.authoring.follow_up import write_follow_up
from rlvram.protocols.errors import InputError
from rlvram.protocols.planning.load import load_plan
from rlvram.protocols.planning.pins import pin_problems
from rlvram.protocols.planning.seals import preregistered_predictions

DATA = Path(__file__).parents[1] / "data"
CRASH = Script(exit_code=3)
ROWS = [{"configuration_id": name, "size": size} for size, name in enumerate("abc")]


def crashing(*slots):
    return lambda row, seed: CRASH if (row["configuration_id"], seed) in slots else Script()


def planned(path):
    claims = load_plan(path).claims
    return sorted((run.configuration_id, claim.seed) for claim in claims for run in claim.runs)


def test_exactly_the_unresolved_slots_are_planned_frozen_and_run(study):
    folder, unresolved = study.folder, [("a", 2), ("c", 1)]
    keys = {"configurations": ROWS, "evaluation_seeds": [1, 2, 3], "planned_processes": 9}
    protocol = write_protocol(folder, cpus_per_task=2, **keys)
    study.rlvram("freeze", protocol, "--out", "first.json")
    parent = load_plan(folder / "first.json")
    compose_records(parent.path, study.out, crashing(*unresolved))
    answer = json.loads(
        study.rlvram("follow-up", study.out, "--out", "next/a.yaml", "--json").stdout
    )
    assert (
        sorted((slot["configuration_id"], slot["seed"]) for slot in answer["slots"]) == unresolved
    )
    plan = load_plan(folder / "next/a.yaml")
    assert plan.protocol.parent_protocol_sha256 == parent.protocol_sha256
    assert plan.protocol.resource_cap.maximum_reserved_gpu_hours == 0.34
    assert plan.protocol.cpus_per_task == 2
    assert plan.configurations == {name: parent.configurations[name] for name in "ac"}
    assert "../train.py" in plan.protocol.implementation_sha256
    assert list(pin_problems(plan, folder)) == []
    study.rlvram("freeze", plan.path)
    frozen = load_plan(folder / "next/a.frozen.json")
    assert frozen.protocol.follows_protocol_sha256 == parent.protocol_sha256
    study.rlvram("run", frozen.path, "--out", "again", "--executor", "local")
    assert sorted((name, seed) for name, seed, _ in launches(protocol)) == unresolved
    done = study.rlvram("follow-up", "again", "--out", "third.json")
    assert "Nothing is unresolved" in done.stdout
    assert not (folder / "third.json").exists()


@pytest.mark.parametrize(
    ("unresolved", "design", "hours"),
    [
        ([("on-1", 2), ("on-2", 2)], "paired", 0.34),
        ([("on-1", 1), ("on-1", 2), ("on-2", 2)], "single", 1),
    ],
)
def test_a_pair_stays_one_only_if_no_resolved_run_is_repeated(tmp_path, unresolved, design, hours):
    campaign = compose_campaign(tmp_path, crashing(*unresolved), evaluation_seeds=[1, 2], **pair())
    protocol = write_follow_up(campaign, tmp_path / "next.json").plan.protocol
    assert (protocol.design, protocol.resource_cap.maximum_reserved_gpu_hours) == (design, hours)
    assert planned(tmp_path / "next.json") == unresolved
    assert protocol.trainer == load_plan(tmp_path / "study.json").protocol.trainer


def test_a_released_campaign_keeps_its_predictions_and_the_pins_that_hold(tmp_path):
    campaign = shutil.copytree(DATA / "campaign-format-1", tmp_path / "campaign")
    answer = rlvram_json("follow-up", campaign, "--out", tmp_path / "next.json")
    plan = load_plan(tmp_path / "next.json")
    assert [name for name, _ in planned(plan.path)] == ["gpu2-mb16"]
    assert plan.protocol.prediction_seal_sha256
    assert preregistered_predictions(plan)["guess"]["gpu2-mb16"].peak_mib == 33000
    assert plan.protocol.implementation_sha256 == {}
    assert "train.py has changed or is missing, so it is no longer pinned." in answer["notes"]
    released = DATA / "release-d9ab4f6" / "campaign"
    assert rlvram_json("follow-up", released, "--out", tmp_path / "none.json")["path"] is None


def test_relative_paths_lead_to_the_same_files_from_another_folder(tmp_path):
    for name in ("model/config.json", "sums.parquet", "reward.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    workloads = {"sums": {"train": "sums.parquet", "reward": "reward.py"}}
    rows = {"workload_id": "sums", "use_dynamic_bsz": True}
    path = write_protocol(tmp_path, model="model", workloads=workloads, configurations=rows)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"trainer": "verl"}))
    campaign = compose_records(path, tmp_path / "campaign", lambda *_: CRASH)
    plan = write_follow_up(campaign, tmp_path / "next" / "again.json").plan
    [row], own = plan.configurations.values(), plan.protocol.workloads["sums"]
    assert (row.model_id, own.train, own.reward) == ("../model", "../sums.parquet", "../reward.py")
    assert row.use_dynamic_bsz


def test_a_cause_that_would_repeat_is_named(tmp_path):
    killed = Script(exit_code=1, log="MemoryError\n")
    campaign = compose_campaign(tmp_path, lambda *_: killed, taken=1, evaluation_seeds=[1, 2])
    repeats, never_began = write_follow_up(campaign, tmp_path / "next.json").plan.warnings
    assert "1 of the slots ended as host_memory" in repeats
    assert "raise host_memory_mib" in repeats
    assert "1 of the slots never began" in never_began


@pytest.mark.parametrize("name", ["study.json", "campaign/claims/next.json"])
def test_no_file_is_overwritten_and_no_record_added(tmp_path, name):
    campaign = compose_campaign(tmp_path, lambda *_: CRASH)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert name in rlvram("follow-up", campaign, "--out", tmp_path / name, exit_code=2).stderr
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_campaign_at_work_is_refused(study):
    study.write("pause()")
    study.start("claim", 0)
    study.wait_for_pause()
    with pytest.raises(InputError, match="still at work"):
        write_follow_up(study.out, study.folder / "next.json")


@pytest.mark.parametrize(
    ("skipped", "cause"),
    [
        ({"on-3": [1]}, "is not a configuration"),
        ({"on-1": [1]}, "differs between the two"),
        ({"on-1": [1, 2], "on-2": [1, 2]}, "leaves no seed"),
    ],
)
def test_skipped_seeds_are_checked(tmp_path, skipped, cause):
    with pytest.raises(InputError, match=cause):
        load_plan(
            write_protocol(tmp_path, evaluation_seeds=[1, 2], skipped_seeds=skipped, **pair())
        )
