"""What a release wrote still opens, and a program written against it still works."""

import csv
import json
import re
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from support import releases
from support.campaigns import rlvram, rlvram_json
from support.changed_copy import changed_copy
from support.verl import write_model

import rlvram as api
from rlvram.cli.main import rlvram as command_line

DATA = Path(__file__).with_name("data")
RELEASES = sorted(DATA.glob("release-*"))
AUDITS = sorted(DATA.glob("release-*/*/audit.json"))  # each as its own release gave it
LABELS = {"small": "within_margin", "large": "above_margin", "huge": "memory_failure"}
NEW_COLUMN = (
    "protocols/configuration.py",
    "\n    configuration_id: Name\n",
    "\n    configuration_id: Name\n    toy_setting: Count = 7\n",
)


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "release")


only_the_first_release = pytest.mark.parametrize(
    "release", [DATA / "release-d9ab4f6"], indirect=True, ids=["d9ab4f6"]
)


def answer(*arguments):
    """In this process, which saves each command its imports."""
    done = CliRunner().invoke(
        command_line, [*map(str, arguments), "--json"], catch_exceptions=False
    )
    return json.loads(done.stdout)


def cut_to(old, new):
    """`new` without the keys that were added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: cut_to(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(cut_to, old, new))
    return new


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def labels(audit):
    return {row["configuration_id"]: row["label"] for row in audit["configurations"]}


@pytest.mark.parametrize("edits", [[], [NEW_COLUMN]], ids=["today", "with a new column"])
def test_a_releases_folders_open_whole(release, tmp_path, edits):
    env = changed_copy(tmp_path, edits)
    audit = rlvram_json("audit", release / "campaign", env=env)
    # A correction here means that the rule has changed, and RULE_VERSION must be raised.
    assert (audit["ok"], audit["notes"], labels(audit)) == (True, [], LABELS)
    assert audit["predictions"]["rlvram"]["scored"] == 3
    assert labels(rlvram_json("status", release / "campaign", env=env)) == LABELS
    planned = rlvram("plan", release / "study.frozen.json", env=env)
    assert "another version" in " ".join((planned.stdout + planned.stderr).split())
    assert "seal" not in planned.stderr
    for name in ("campaign", "measured"):
        assert rlvram_json("export", release / name, "--out", tmp_path / name, env=env)["ok"]
    header = (tmp_path / "campaign/configurations.csv").read_text().splitlines()[0]
    assert "gpu_count" in header
    assert rlvram_json("report", release / "measured", "--out", tmp_path / "r.html", env=env)["ok"]


@pytest.mark.parametrize("kept", AUDITS, ids=lambda path: "/".join(path.parts[-3:-1]))
def test_each_kind_of_campaign_keeps_its_labels_and_answer(kept, tmp_path):
    then = json.loads(kept.read_text())
    campaign = shutil.copytree(kept.with_name("campaign"), tmp_path / "campaign")
    audit = answer("audit", campaign)
    assert (audit["ok"], audit["problems"], audit["notes"]) == (True, [], [])
    for key in ("protocol_sha256", "configurations", "answer", "untaken_claims", "predictions"):
        assert cut_to(then[key], audit[key]) == then[key], key
    facts = ("configuration_id", "seed", "state", "reason", "peak_mib", "devices", "stages")
    for old, new in zip(then["slots"], audit["slots"], strict=True):
        assert [new[key] for key in facts] == [old[key] for key in facts]
        assert new["stored_state"] is None
    assert labels(answer("status", campaign)) == labels(then)
    assert answer("export", campaign, "--out", tmp_path / "tables")["ok"]
    states = [row["state"] for row in table(tmp_path / "tables/attempts.csv")]
    assert states == [slot["state"] for slot in then["slots"]]
    assert answer("report", campaign, "--out", tmp_path / "report.html")["ok"]
    assert then["protocol_sha256"] in (tmp_path / "report.html").read_text()


def test_a_measured_job_keeps_its_steps_and_growth(tmp_path):
    kept = shutil.copytree(DATA / "release-5871471/steps", tmp_path / "kept")
    then = json.loads((kept / "status.json").read_text())
    assert cut_to(then, answer("status", kept / "measured")) == then
    assert answer("export", kept / "measured", "--out", tmp_path / "tables")["ok"]
    steps = [int(row["step"]) for row in table(tmp_path / "tables/steps.csv")]
    assert steps == list(range(1, 13))
    assert answer("report", kept / "measured", "--out", tmp_path / "report.html")["ok"]
    assert "32,890" in (tmp_path / "report.html").read_text()


def test_an_earlier_fits_protocol_still_loads(tmp_path):
    kept = shutil.copytree(DATA / "release-5871471/fit", tmp_path / "fit")
    (protocol,) = kept.glob("fit-*.json")
    then = json.loads((kept / "fit.json").read_text())
    assert answer("plan", protocol)["protocol_sha256"] == then["protocol_sha256"]


@only_the_first_release
def test_a_new_column_is_sealed_where_it_is_given(release, tmp_path):
    env, study = changed_copy(tmp_path, [NEW_COLUMN]), release / "study.yaml"
    study.write_text(study.read_text().replace("mib: 20000", "mib: 20000, toy_setting: 8"))
    frozen = release / "new.json"
    rlvram("freeze", study, "--out", frozen, env=env)
    assert rlvram_json("run", frozen, "--rehearse", "--out", tmp_path / "out", env=env)["ok"]
    frozen.write_text(frozen.read_text().replace('"toy_setting": 8', '"toy_setting": 9'))
    refused = rlvram_json("run", frozen, "--rehearse", env=env, exit_code=2)
    assert "prediction_seal_sha256" in [problem["place"] for problem in refused["problems"]]


@only_the_first_release
def test_run_says_what_to_do_with_an_earlier_versions_pins(release, tmp_path):
    frozen = release / "study.frozen.json"
    (problem,) = rlvram_json("run", frozen, "--rehearse", exit_code=2)["problems"]
    assert "was frozen with another version of rlvram" in problem["cause"]
    assert f"rlvram freeze {frozen}" in problem["fix"]
    again = rlvram_json("freeze", frozen)
    sealed = json.loads(frozen.read_text())["prediction_seal_sha256"]
    assert again["prediction_seal_sha256"] == sealed
    assert rlvram_json("run", again["path"], "--rehearse", "--out", tmp_path / "new")["ok"]


@only_the_first_release
@pytest.mark.parametrize("raised", [True, False])
def test_a_corrected_rule_gives_its_label_and_says_what_was_stored(release, tmp_path, raised):
    rule = "results/run/outcome.py"
    edits = [(rule, "<= run.limit_mib", "<= run.limit_mib / 2")]
    stored = json.loads(next(release.glob("campaign/claims/*/run-1/result.json")).read_text())
    version = stored.get("rule_version", 1) + 100 * raised
    edits += [(rule, "\nRULE_VERSION = ", f"\nRULE_VERSION = {version} or ")]
    env = changed_copy(tmp_path, edits)
    audit = rlvram_json("audit", release / "campaign", env=env, exit_code=int(not raised))
    assert labels(audit) == LABELS | {"small": "above_margin"}
    if raised:
        corrected = {s["configuration_id"]: s["stored_state"] for s in audit["slots"]}
        assert corrected == {"small": "within_margin", "large": None, "huge": None}
        assert {slot["rule_version"] > 100 for slot in audit["slots"]} == {True}
        assert "says within_margin" in audit["notes"][0]
        assert labels(rlvram_json("status", release / "campaign", env=env)) == labels(audit)


@pytest.mark.nvml
def test_commands_keep_their_flags_exit_codes_and_json_keys(tmp_path, nvml):
    flags, answers = releases.options(), releases.answers(tmp_path, nvml.env, write_model)
    for release in RELEASES:
        then = json.loads((release / "commands.json").read_text())
        for command, old_flags in then["options"].items():
            assert set(old_flags) <= set(flags[command]), command
        for line, old in then["answers"].items():
            assert answers[line]["exit_code"] == old["exit_code"], line
            now = answers[line]["keys"]
            lost = [key for key in old["keys"] if not any(holds(key, new) for new in now)]
            assert lost == [], line


def holds(old, new):
    """Which values are null, and which stages got a sample, differs from run to run."""
    old, new = (re.sub(r"(?<!^\[\])\.stages\.\w+", ".stages.NAME", key) for key in (old, new))
    return new in (old, old.partition(":")[0]) or new.startswith((f"{old}:", f"{old}.", f"{old}["))


@only_the_first_release
def test_the_public_functions_return_plain_values(release):
    (prediction,) = api.predict(model=releases.MODEL, gpus=2)
    measured = api.measure([sys.executable, "-c", "raise MemoryError"], device="host")
    shutil.rmtree(release / "campaign/claims/00000")
    for value in (
        asdict(prediction),
        measured.as_json(),
        api.audit(release / "campaign").as_json(),
    ):
        assert yaml.safe_load(yaml.safe_dump(value)) == value  # it refuses an enum
