import json
from pathlib import Path

import pytest
from support.campaigns import launches, rlvram, rlvram_json, write_protocol

import rlvram as api
from rlvram.protocols.hashing import sha256_of_file
from rlvram.protocols.planning.load import SHIPPED
from rlvram.protocols.planning.pins import pin_problems
from rlvram.protocols.planning.seals import preregistered_predictions

PUBLISHED = Path(__file__).parents[1] / "data" / "published_protocol.json"


def frozen(protocol, *options):
    return Path(rlvram_json("freeze", protocol, *options)["path"])


def test_freezing_records_the_parent_and_keeps_the_plan(tmp_path):
    protocol = write_protocol(tmp_path, evaluation_seeds=[1, 2, 3])
    before = protocol.read_bytes()
    plan = api.plan(frozen(protocol))
    assert plan.protocol.parent_protocol_sha256 == sha256_of_file(protocol)
    assert plan.protocol.specified_at_utc.endswith("+00:00")
    assert {
        "train.py",
        "rlvram/results/run/outcome.py",
    } <= plan.protocol.implementation_sha256.keys()
    assert (plan.claims, protocol.read_bytes()) == (api.plan(protocol).claims, before)
    assert "never overwritten" in rlvram("freeze", protocol, exit_code=2).stderr


@pytest.mark.parametrize("changed", ["train.py", "rows.csv", "prompts.txt"])
def test_a_changed_file_is_named_and_nothing_runs(tmp_path, changed):
    protocol = write_protocol(tmp_path, configurations="rows.csv")
    (tmp_path / "rows.csv").write_text("configuration_id,gpu_count\na,1\n")
    (tmp_path / "prompts.txt").write_text("one\n")
    path = frozen(protocol, "--pin", tmp_path / "prompts.txt")
    with (tmp_path / changed).open("a") as file:
        file.write("b,1\n")
    found = rlvram_json("run", path, "--rehearse", "--out", tmp_path / "out", exit_code=2)
    assert [problem["place"] for problem in found["problems"]] == [changed]
    assert (launches(protocol), (tmp_path / "out").exists()) == ([], False)


def test_changed_data_in_a_folder_named_rlvram_is_not_taken_for_another_version(tmp_path):
    (tmp_path / "rlvram").mkdir()
    (tmp_path / "rlvram/rows.txt").write_text("changed")
    plan = api.plan(write_protocol(tmp_path, data_sha256={"rlvram/rows.txt": "a" * 64}))
    assert [problem.place for problem in pin_problems(plan, tmp_path)] == ["rlvram/rows.txt"]


def test_the_published_protocol_plans_but_runs_only_once_frozen_anew(tmp_path):
    assert "unavailable" in rlvram("plan", PUBLISHED).stderr
    assert "rlvram freeze" in rlvram("run", PUBLISHED, "--rehearse", exit_code=2).stderr
    out = tmp_path / "mine.json"
    assert "rlvram prepare" in rlvram("freeze", PUBLISHED, "--out", out, exit_code=2).stderr
    site = tmp_path / "site.yaml"
    site.write_text("data_root: root")
    for name in json.loads(PUBLISHED.read_text())["data_sha256"]:
        (tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "root" / name).write_text(name)
    plan = api.plan(frozen(PUBLISHED, "--out", out, "--site", site))
    assert len(plan.protocol.data_sha256) == 6
    assert rlvram_json("plan", out, "--site", site)["notes"] == []
    assert all(one.retrospective for one in plan.protocol.predictions["rlvram"].values())


@pytest.fixture
def original(tmp_path):
    rlvram("init", tmp_path / "first.yaml", "--utilization", "0.6,0.55")
    return frozen(tmp_path / "first.yaml", "--no-data")


def follow_up(original, **keys):
    protocol = json.loads((SHIPPED / "host_capacity.json").read_text())
    for key in ("planned_pairs", "planned_processes", "target_configurations", "model_revision"):
        del protocol[key]
    del protocol["resource_cap"]["initial_allocations"]
    protocol |= {
        "model": "Qwen/Qwen2.5-3B-Instruct",
        "original_protocol": original.name,
        "prediction_origins": {f"again-{n}": f"gpu{n}-util0.55" for n in (2, 4)},
        **keys,
    }
    path = original.with_name("second.json")
    path.write_text(json.dumps(protocol))
    return path


def test_only_settings_that_were_measured_are_retrospective(original):
    ours = api.plan(original).protocol.predictions["rlvram"]
    assert {name for name, one in ours.items() if one.retrospective} == {
        "gpu2-util0.6",
        "gpu4-util0.6",
    }


def test_origins_pass_their_predictions_on_unchanged(original, tmp_path):
    sealed, second = api.plan(original).protocol.predictions, follow_up(original)
    (tmp_path / "elsewhere").mkdir()
    child = api.plan(frozen(second, "--no-data", "--out", tmp_path / "elsewhere/child.json"))
    expected = {
        m: {f"again-{n}": by_id[f"gpu{n}-util0.55"] for n in (2, 4)} for m, by_id in sealed.items()
    }
    assert child.protocol.predictions == preregistered_predictions(api.plan(second)) == expected
    assert child.protocol.original_protocol_sha256 == sha256_of_file(original)


def test_an_edited_prediction_breaks_the_seal_also_for_heirs(original):
    document = json.loads(original.read_text())
    document["predictions"]["rlvram"]["gpu2-util0.55"]["peak_mib"] = 1
    original.write_text(json.dumps(document))
    for protocol in original, follow_up(original):
        assert "prediction_seal_sha256" in rlvram("run", protocol, "--rehearse", exit_code=2).stderr


def test_own_predictions_are_read_as_spreadsheets_save_them(tmp_path):
    protocol, table = write_protocol(tmp_path), tmp_path / "hunch.csv"
    table.write_text(
        "Configuration_ID;Predicted_State;peak_mib\r\nonly; WITHIN_MARGIN ;20000,5\r\n", "utf-16"
    )
    sealed = api.plan(frozen(protocol, "--predictions", table)).protocol.predictions
    assert (sealed["hunch"]["only"].predicted_state, sealed["hunch"]["only"].peak_mib) == (
        "within_margin",
        20000.5,
    )
    table.write_text(
        "configuration_id,predicted_state,peak_mib\nonyl,unresolved,38.502\nonly,,\nonly,fits,\n"
    )
    said = rlvram(
        "freeze", protocol, "--predictions", table, "--out", tmp_path / "b.json", exit_code=2
    ).stderr
    assert all(
        words in said for words in ("did you mean 'only'", "is missing", "'fits'", "thousands")
    )
