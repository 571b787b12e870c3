"""The runs of one campaign load the same model, data, code and settings, frozen or not."""

import json
import sys
import threading
from pathlib import Path

import pytest
from support.campaigns import GOOD_TRAINER, launches, outcomes, pair, rlvram_json, write_protocol
from support.scripts import write_script, write_script_protocol

from rlvram.launch.trainer import trainer_for
from rlvram.orchestrator.inputs import fingerprints, held, own_code
from rlvram.orchestrator.inputs.own_code import files_of_command, with_imported
from rlvram.protocols.errors import InputError
from rlvram.protocols.planning.load import load_plan
from rlvram.results.store.campaign import ensure_campaign
from rlvram.slurm.site import Site


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


class Begun:
    """A campaign that was submitted and had its first allocation, taken to have a label."""

    def __init__(self, protocol, site, monkeypatch):
        self.plan, self.site, self.folder = load_plan(protocol), site, protocol.parent / "out"
        self.campaign = ensure_campaign(self.folder, self.plan, False)
        held.record_launch(self.campaign, site, self._inputs())
        self.allocate()
        monkeypatch.setattr(held, "_is_bound", lambda _: True)

    def _inputs(self):
        return trainer_for(self.plan, self.site).look_at_inputs(in_allocation=False)

    def allocate(self):
        held.AllocationInputs(self.campaign, self.site).require_the_same()

    def changed(self):
        return held.changed_inputs(self.plan, self.site, self.folder, self._inputs())

    def assert_held(self, file, name):
        path = self.folder.parent / file
        text = path.read_text()
        path.write_text(f"{text}\n# edited")
        assert name in self.changed()
        with pytest.raises(InputError, match=f"campaign that began with something else.*{name}"):
            self.allocate()
        path.write_text(text)


@pytest.mark.parametrize("trainer", ["verl", "trl"])
def test_a_built_in_trainer_is_held_to_its_model_data_and_reward(tmp_path, monkeypatch, trainer):
    files = {"model/config.json": "{}", "model/model.safetensors": "", "sums.parquet": ""}
    write(tmp_path, files | {"score.py": "import rules", "rules.py": ""})
    workloads = {"sums": {"train": "sums.parquet", "reward": "score.py"}}
    rows = [{"configuration_id": "only", "workload_id": "sums"}]
    protocol = write_protocol(tmp_path, model="./model", workloads=workloads, configurations=rows)
    protocol.write_text(json.dumps(json.loads(protocol.read_text()) | {"trainer": trainer}))
    begun = Begun(protocol, Site(), monkeypatch)
    begun.assert_held("model/model.safetensors", "the model ./model")
    begun.assert_held("sums.parquet", "sums.parquet")
    begun.assert_held("rules.py", "the file rules.py")
    assert begun.changed() == []
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    assert bool(begun.changed()) == (trainer == "trl")  # verl's runs do not inherit it
    begun.site = Site(environment={"VLLM_ATTENTION_BACKEND": "XFORMERS"})
    with pytest.raises(InputError, match="the site file's"):
        begun.allocate()


def test_a_scripts_campaign_is_held_to_what_it_imports_and_inherits(tmp_path, monkeypatch):
    files = ("verl/__init__.py", "verl/trainer/main_ppo.py", "sums.parquet", "rules.py", "eval.py")
    write(tmp_path, dict.fromkeys((*files, "model/config.json", "model/model.safetensors"), ""))
    write(tmp_path, {"score.py": "from rules import grade"})
    more = "custom_reward_function.path=score.py data.max_prompt_length=${LENGTH:-32}"
    write_script(tmp_path, "python3 eval.py", more=more, MODEL="./model")
    begun = Begun(write_script_protocol(tmp_path), Site(python=sys.executable), monkeypatch)
    begun.assert_held("model/config.json", "actor_rollout_ref.model.path")
    begun.assert_held("common.sh", "the file common.sh")
    begun.assert_held("rules.py", "the file rules.py")
    write(tmp_path, {"eval.py": "# no trial runs this"})
    assert begun.changed() == []
    monkeypatch.setenv("LENGTH", "4096")
    assert "verl's arguments" in begun.changed()


def test_a_file_that_a_set_up_line_sources_is_held_but_not_its_secrets(tmp_path, monkeypatch):
    write(tmp_path, {"env.sh": "export HF_TOKEN=first-4f9a8c7e6d\n"})
    site = Site(setup=[f"source {tmp_path}/env.sh"])
    begun = Begun(write_protocol(tmp_path), site, monkeypatch)
    write(tmp_path, {"env.sh": "export HF_TOKEN=second-9b2c5d1e7f\n"})
    assert begun.changed() == []
    begun.assert_held("env.sh", f"{tmp_path}/env.sh, which a set-up line sources")


def test_a_commands_own_files_are_found_and_its_outputs_are_not(tmp_path):
    inputs = {
        "run.sh": "cat > made.py <<END\nEND\npython3 -m lab.train  # then plot.py",
        "lab/__init__.py": "",
        "lab/train.py": "from . import loss\nimport json, verl.trainer",
        "lab/loss.py": "def f():\n    from shapes import WIDTH",
        "shapes.py": "this is no Python",
        "small.yaml": "",
        "ds_config.json": "",
    }
    others = ("made.py", "plot.py", "used.yaml", "scores.json", "verl/__init__.py")
    write(tmp_path, inputs | dict.fromkeys(others, ""))
    words = "bash run.sh small.yaml --ds=ds_config.json --save-config used.yaml scores.json"
    found = with_imported(files_of_command(words.split(), tmp_path), tmp_path)
    assert {str(path.relative_to(tmp_path)) for path in found} == inputs.keys()


def test_code_may_be_mended_until_a_run_has_a_label(nvml, tmp_path):
    def claim(index, exit_code=0):
        return rlvram_json("claim", protocol, index, "--out", tmp_path / "out", exit_code=exit_code)

    protocol = write_protocol(tmp_path, "sys.exit('a typo')", evaluation_seeds=[1, 2, 3])
    claim(0, None)
    write_protocol(tmp_path, evaluation_seeds=[1, 2, 3])
    assert claim(1)["took_claim"]
    write_protocol(tmp_path, GOOD_TRAINER.replace("20000", "100"), evaluation_seeds=[1, 2, 3])
    [problem] = rlvram_json("run", protocol, "--out", tmp_path / "out", exit_code=2)["problems"]
    assert "the file train.py" in problem["cause"]
    assert not claim(2, None)["took_claim"]
    assert len(launches(protocol)) == 2


@pytest.mark.parametrize(("file", "reason"), [("train.py", "pin_changed"), ("a.yaml", "completed")])
def test_an_edit_during_a_pair_gives_no_label_from_the_new_file(nvml, tmp_path, file, reason):
    protocol = write_protocol(tmp_path, f"open('{file}', 'a').write('#'){GOOD_TRAINER}", **pair())
    document = json.loads(protocol.read_text())
    document["trainer"]["command"].append("a.yaml")
    write(tmp_path, {protocol.name: json.dumps(document), "a.yaml": ""})
    audit = rlvram_json("run", protocol, "--out", Path(tmp_path, "out"), exit_code=None)
    assert [reason for _, reason in outcomes(audit)] == [reason, "configuration"]
    assert len(launches(protocol)) == 1


def test_a_command_may_rewrite_the_files_that_its_arguments_name(nvml, tmp_path):
    outputs = ["--metrics", "metrics.yaml", "-o", "last.toml", "rollouts.parquet"]
    writes = "for name in sys.argv[2::2] + sys.argv[-1:]: open(name, 'w').write(str(seed))"
    protocol = write_protocol(tmp_path, writes + GOOD_TRAINER, evaluation_seeds=[1, 2, 3])
    document = json.loads(protocol.read_text())
    document["trainer"]["command"] += outputs
    write(tmp_path, {protocol.name: json.dumps(document), "metrics.yaml": "of a run by hand"})
    for _ in range(2):  # the second finds the campaign finished
        audit = rlvram_json("run", protocol, "--out", tmp_path / "out")
        assert outcomes(audit) == [("within_margin", "completed")] * 3


def test_a_file_of_unknown_use_is_held_while_no_run_writes_it(tmp_path, monkeypatch):
    protocol = write_protocol(tmp_path)
    document = json.loads(protocol.read_text())
    document["trainer"]["command"] += ["--lora", "small.yaml"]
    write(tmp_path, {protocol.name: json.dumps(document), "small.yaml": ""})
    Begun(protocol, Site(), monkeypatch).assert_held("small.yaml", "the file small.yaml")


def test_a_hub_model_is_held_to_its_commit_while_runs_download_its_files(tmp_path, monkeypatch):
    model = "cache/models--lab--small"
    write(tmp_path, {f"{model}/refs/main": "abc", f"{model}/snapshots/abc/config.json": "{}"})
    site = Site(model_cache=str(tmp_path / "cache"))
    begun = Begun(write_protocol(tmp_path, model="lab/small"), site, monkeypatch)
    write(tmp_path, {f"{model}/snapshots/abc/model.safetensors": "weights"})
    assert begun.changed() == []
    begun.allocate()
    write(tmp_path, {f"{model}/refs/main": "def", f"{model}/snapshots/def/config.json": "{}"})
    assert begun.changed() == ["the model lab/small"]


def test_programs_are_found_in_a_shell_line_and_in_a_follow_ups_folder(tmp_path):
    write(tmp_path, dict.fromkeys(("train.py", "made.py"), ""))
    line = "python3 gen > made.py && python3 made.py && python3 train.py --fast"
    assert files_of_command(["bash", "-c", line], tmp_path) == [tmp_path / "train.py"]
    moved = [*own_code.IN_FOLDER, str(tmp_path), "python3", "train.py"]
    assert files_of_command(moved, tmp_path / "elsewhere") == [tmp_path / "train.py"]


def test_an_edit_while_the_jobs_wait_does_not_release_the_shells_variables(tmp_path, monkeypatch):
    begun = Begun(write_protocol(tmp_path), Site(), monkeypatch)
    write(tmp_path, {"train.py": "# mended before any run"})
    with monkeypatch.context() as earlier:
        earlier.setattr(held, "_is_bound", lambda _: False)
        begun.allocate()
    assert begun.changed() == []
    monkeypatch.setenv("VLLM_ATTENTION_BACKEND", "XFORMERS")
    assert begun.changed() == [held.SHELL]


def test_a_hung_file_system_holds_an_allocation_until_a_signal_or_the_timeout(
    tmp_path, monkeypatch
):
    begun, answers = Begun(write_protocol(tmp_path), Site(), monkeypatch), threading.Event()

    def interrupted():
        raise InterruptedError

    running = held.AllocationInputs(begun.campaign, begun.site, interrupted)
    running.require_the_same()
    reader = "rlvram.launch.payload.rlvram_fingerprints.fingerprint"
    monkeypatch.setattr(reader, lambda *_: answers.wait(60))
    monkeypatch.setattr(fingerprints, "PROBE_TIMEOUT_SECONDS", 1)
    try:
        with pytest.raises(InputError, match=r"the file .*could not be read within 1 s"):
            begun.allocate()
        with pytest.raises(InterruptedError):
            running.require_the_same_files()
    finally:
        answers.set()


def test_a_path_that_cannot_be_fingerprinted_is_not_called_a_timeout():
    found = {"the data": {"kind": "data", "paths": ["a\0b"], "fingerprint": ""}}
    with pytest.raises(InputError, match=r"the data: could not be read \(.*null"):
        fingerprints.fingerprinted(found)
