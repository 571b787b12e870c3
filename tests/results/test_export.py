import csv
import json
import shutil
import sys
from pathlib import Path

import pytest
from support.campaigns import rlvram, rlvram_json, write_protocol
from support.composed import ORIGIN_AT, Script, compose_campaign, compose_records
from support.fake_gpu import OUT_OF_MEMORY

from rlvram.estimate.calibration.measurements import DATA
from rlvram.estimate.metadata.model_metadata import known_models
from rlvram.estimate.observations import own_observations
from rlvram.orchestrator.authoring.follow_up import write_follow_up
from rlvram.protocols.errors import InputError
from rlvram.protocols.planning.load import load_plan
from rlvram.results.audit.audited_folder import open_audited
from rlvram.results.export.tables import cell, export_tables

FORMAT_1 = Path(__file__).parents[1] / "data" / "campaign-format-1"
MODEL = "Qwen/Qwen2.5-3B-Instruct"
TABLES = ("configurations", "attempts", "allocations", "steps")


def read(folder, name):
    with (folder / f"{name}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def exported(campaign, out):
    export_tables(campaign, out)
    return {name: read(out, name) for name in TABLES}


def column(rows, name):
    return [row[name] for row in rows]


def calibration(table):
    return own_observations([table], lambda model_id, _: known_models()[model_id])


def test_configurations_start_with_the_published_columns_and_count_as_they_do(tmp_path):
    rows = exported(FORMAT_1, tmp_path)["configurations"]
    published = list(read(DATA, "transfer_configurations")[0])
    assert list(rows[0])[: len(published)] == published
    names = ("observed_state", "eligible_processes", "memory_failure_processes")
    names += ("excluded_attempts", "max_completed_run_peak_mib", "partial_peak_mib")
    assert {row["configuration_id"]: [row[name] for name in names] for row in rows} == {
        "gpu1-mb8": ["above_margin", "2", "0", "0", "39992.0", ""],
        "gpu1-mb16": ["memory_failure", "2", "2", "0", "", ""],
        "gpu2-mb8": ["within_margin", "2", "0", "0", "30492.0", ""],
        "gpu2-mb16": ["unresolved", "1", "0", "1", "", "33491.0"],
    }
    assert set(column(rows, "accelerator")) == {"NVIDIA A100-SXM4-40GB"}


def test_predict_reads_the_export_and_calibrates_on_it(tmp_path):
    grid = {"gpu_count": 2, "actor_micro_batch": [4, 8], "lora_rank": 16}
    campaign = compose_campaign(
        tmp_path, lambda *_: Script(33000), model=MODEL, allocation_gpus=2, configurations=grid
    )
    answer = rlvram_json("export", campaign, "--out", tmp_path / "tables")
    assert [table["rows"] for table in answer["tables"]] == [2, 2, 2, 2]
    table = tmp_path / "tables" / "configurations.csv"
    assert column(rlvram_json("predict", table), "configuration_id") == ["mb4", "mb8"]
    learnt = [(each.case.row.lora_rank, each.peak_mib) for each in calibration(table)]
    assert learnt == [(16, 33000)] * 2


def test_speed_is_exported_for_completed_runs_and_the_table_still_calibrates(tmp_path):
    def script(_, seed):
        return Script(steps=3, metrics={"tokens": 1200 * seed})

    rows = [{"configuration_id": "a", "total_training_steps": 3, "step_seconds": 7}]
    keys = {"model": MODEL, "configurations": rows, "evaluation_seeds": [1, 2]}
    tables = exported(compose_campaign(tmp_path, script, **keys), tmp_path / "out")
    names = ("seed", "tokens_per_second", "step_seconds", "longest_gap_ms")
    assert sorted([row[name] for name in names] for row in tables["attempts"]) == [
        ["1", "1000.0", "1.2", "100"],
        ["2", "2000.0", "1.2", "100"],
    ]
    names = ("tokens_per_second", "step_seconds", "given_step_seconds")
    assert [tables["configurations"][0][name] for name in names] == ["1500.0", "1.2", "7"]
    assert len(calibration(tmp_path / "out" / "configurations.csv")) == 1


def test_a_script_campaign_shows_and_follows_up_only_the_columns_that_it_gave(tmp_path):
    keys = {"script": ["bash", "train.sh"], "configurations": {"actor_micro_batch": 4}}
    protocol = write_protocol(tmp_path, **keys)
    protocol.write_text(json.dumps(json.loads(protocol.read_text()) | {"trainer": "verl"}))
    campaign = compose_records(protocol, tmp_path / "campaign", None, taken=0)
    (row,) = exported(campaign, tmp_path / "out")["configurations"]
    names = ("actor_micro_batch", "rollout_n", "algorithm", "adaptation", "use_kl_loss", "script")
    assert [row[name] for name in names] == ["4", "", "", "", "", '["bash", "train.sh"]']
    again = write_follow_up(campaign, tmp_path / "next.json").plan
    assert again.configurations == load_plan(protocol).configurations
    with pytest.raises(InputError, match="where the script runs"):
        write_follow_up(campaign, tmp_path / "elsewhere" / "next.json")


def test_a_rehearsal_says_so_on_every_row_and_calibrates_nothing(tmp_path):
    tables = exported(compose_campaign(tmp_path, rehearsal=True, model=MODEL), tmp_path / "out")
    assert [column(rows, "simulated") for rows in tables.values()] == [["True"]] * 4
    assert tables["configurations"][0]["label_scope"] == "simulated_rehearsal"
    with pytest.raises(InputError, match="rehearsal"):
        calibration(tmp_path / "out" / "configurations.csv")


def test_what_is_not_known_is_blank(tmp_path):
    failing = Script(40000, exit_code=1, log=OUT_OF_MEMORY)
    campaign = compose_campaign(tmp_path, lambda *_: failing, taken=1, evaluation_seeds=[1, 2])
    tables = exported(campaign, tmp_path / "out")
    names = ("reason", "peak_mib", "partial_peak_mib", "steps_done", "exit_code")
    assert [[row[name] for name in names] for row in tables["attempts"]] == [
        ["gpu_memory", "", "40000.0", "0", "1"],
        ["not_started", "", "", "", ""],
    ]
    assert column(tables["allocations"], "queue_wait_seconds") == [""]
    assert tables["steps"] == []


def test_verl_steps_come_in_trackio_units(tmp_path):
    metrics = {"actor/pg_loss": -0.25, "actor/lr": 3e-6, "perf/total_num_tokens": 1000}
    lines = [
        {"step": n, "data": metrics | {"rlvram/logged_at": ORIGIN_AT + 1.2 * n + 0.05}}
        for n in (1, 2)
    ]
    script = Script(20480, 2, 10240, step_events=False, files={"metrics.jsonl": lines})
    campaign = compose_campaign(tmp_path, lambda *_: script, allocation_gpus=2)
    steps = exported(campaign, tmp_path / "out")["steps"]
    expected = {
        "id": ["1", "2"],
        "timestamp": [f"2027-01-15T08:00:0{s}0000+00:00" for s in ("1.25", "2.45")],
        "run_name": ["only-seed1"] * 2,
        "train/loss": ["-0.25"] * 2,
        "train/grad_norm": ["", ""],
        "train/learning_rate": ["3e-06"] * 2,
        "train/num_tokens": ["1000", "2000"],
        "train/global_step": ["1", "2"],
        "gpu/0/allocated_memory": ["20.0", "30.0"],
        "gpu/0/memory_usage": ["0.5", "0.75"],
        "gpu/1/allocated_memory": [str(20 - 500 / 1024), str(30 - 500 / 1024)],
        "gpu/1/power": ["250.0"] * 2,
    }
    assert {name: column(steps, name) for name in expected} == expected


def test_host_memory_is_never_in_a_gpu_column(tmp_path):
    script = Script(2048, metrics={"loss": 0.5, "num_tokens": 800, "epoch": 1})
    campaign = compose_campaign(tmp_path, lambda *_: script, device="host", model=MODEL)
    (step,) = exported(campaign, tmp_path / "out")["steps"]
    assert not [name for name in step if name.startswith("gpu/")]
    names = ("host/allocated_memory", "train/loss", "train/num_tokens", "device")
    assert [step[name] for name in names] == ["2.0", "0.5", "800", "host"]
    with pytest.raises(InputError, match="host memory"):
        calibration(tmp_path / "out" / "configurations.csv")


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1", " =1", "\r=1"])
def test_text_is_no_formula(text):
    assert cell(text).startswith("'")


def test_users_text_is_guarded_and_their_numbers_are_not(tmp_path):
    row = {"configuration_id": "a", "condition": "=2+2", "=key": 'x,"y"\nz', "shift": -2.5}
    campaign = compose_campaign(tmp_path, configurations=[row])
    (found,) = exported(campaign, tmp_path / "out")["configurations"]
    names = ("condition", "'=key", "shift", "save_freq")
    assert [found[name] for name in names] == ["'=2+2", 'x,"y" z', "-2.5", "-1"]


def test_a_failed_audit_is_on_every_row_and_in_the_exit_code(tmp_path):
    campaign = compose_campaign(tmp_path, evaluation_seeds=[1, 2], model=MODEL)
    (campaign / "claims/00000/run-1/log.txt").write_text("edited")
    answer = rlvram_json("export", campaign, "--out", tmp_path / "out", exit_code=1)
    assert column(answer["problems"], "place") == ["claims/00000/run-1/log.txt"]
    assert column(read(tmp_path / "out", "attempts"), "audit_ok") == ["False"] * 2
    assert len(read(tmp_path / "out", "steps")) == 1
    with pytest.raises(InputError, match="audit"):
        calibration(tmp_path / "out" / "configurations.csv")


def test_only_an_earlier_export_is_replaced(tmp_path):
    campaign = shutil.copytree(FORMAT_1, tmp_path / "campaign")
    assert exported(campaign, campaign) == exported(campaign, campaign)
    own = tmp_path / "configurations.csv"
    own.write_text("configuration_id\nmine\n")
    for out in (tmp_path, own, campaign / "claims" / "tables"):
        with pytest.raises(InputError):
            exported(campaign, out)
    assert own.read_text() == "configuration_id\nmine\n"
    assert not (tmp_path / "attempts.csv").exists()
    assert open_audited(campaign).problems == []


def test_a_measure_exports_its_attempt_and_steps(tmp_path):
    event = json.dumps({"step": 1, "train/loss": 2})
    program = f"import os; open(os.environ['RLVRAM_EVENTS'], 'a').write({event!r} + '\\n')"
    folder = tmp_path / "trial"
    rlvram("measure", "--device", "host", "--out", folder, "--", sys.executable, "-c", program)
    tables = exported(folder, tmp_path / "out")
    assert [len(rows) for rows in tables.values()] == [0, 1, 0, 1]
    assert (tables["attempts"][0]["seed"], tables["steps"][0]["train/loss"]) == ("", "2.0")
