"""The same `fit` finds its search again, unless something that the runs load has changed."""

import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import click
import pytest
from support.campaigns import rlvram, rlvram_json
from support.scripts import write_script

from rlvram.cli import fit
from rlvram.launch.trainer import trainer_for
from rlvram.orchestrator.authoring.fit import search_protocol
from rlvram.orchestrator.authoring.fit.candidates import FitRequest
from rlvram.orchestrator.authoring.fit.search_protocol import (
    checked_search,
    draft_search,
    frozen_search,
)
from rlvram.orchestrator.authoring.script_protocol import Resources
from rlvram.orchestrator.inputs import held
from rlvram.orchestrator.inputs.held import AllocationInputs, record_launch
from rlvram.orchestrator.job import run_job
from rlvram.protocols.errors import InputError
from rlvram.results.store.campaign import HEADER, campaign_folder, ensure_campaign
from rlvram.results.store.files import Store
from rlvram.slurm.site import Site

BEFORE = 'export PATH=$PATH:/more RUN="$(date +%N)" SIZE=${SIZE:-1} HF_TOKEN=${HF_TOKEN:-}'
MORE = (
    "trainer.experiment_name=$(date +%N)-${SLURM_JOB_ID:-} --config-path $PWD --config-name own "
    "custom_reward_function.path=score.py"
)
WEIGHTS_BYTES = 64 * 2**20


class Project:
    """A user's folder with its own verl. Its searches begin as in an allocation, with no run."""

    def __init__(self, folder):
        self.folder, self.site, self.allow = folder, Site(python=sys.executable), ()
        for name in (
            *("verl/__init__.py", "verl/trainer/main_ppo.py", "score.py", "sums.parquet"),
            *("small/config.json", "large/config.json", "large/model.safetensors"),
        ):
            self.write(name, f"# {name}")
        self.write("own.yaml", "defaults: [ppo_trainer, _self_]")
        with (folder / "small/model.safetensors").open("wb") as weights:
            weights.truncate(WEIGHTS_BYTES)
        self.link("small")
        write_script(folder, BEFORE, more=MORE, MODEL="./model")

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def link(self, name):
        (self.folder / "model").unlink(missing_ok=True)
        (self.folder / "model").symlink_to(name)

    def search(self):
        request = FitRequest(Path("run.sh"), varied={"actor_micro_batch": [1]}, allow=self.allow)
        return checked_search(draft_search(request, self.site), self.site, None)

    def begin(self):
        plan = frozen_search(self.search(), self.site)
        self.submit(plan)
        return plan, self.allocate()

    def submit(self, plan):
        self.campaign = ensure_campaign(
            campaign_folder(plan, self.site.campaigns_folder, None, False), plan, False
        )
        inputs = trainer_for(plan, self.site).look_at_inputs(in_allocation=False)
        record_launch(self.campaign, self.site, inputs)

    def allocate(self):
        allocation = AllocationInputs(self.campaign, self.site)
        allocation.require_the_same()
        return allocation


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"HOME": tmp_path, "HF_HOME": tmp_path / "hf", "HF_HUB_OFFLINE": 0}.items():
        monkeypatch.setenv(name, str(value))
    return Project(tmp_path)


def test_each_change_starts_a_new_search_and_undoing_it_finds_the_old(project, monkeypatch):
    first, _ = project.begin()

    def assert_new(changed):
        search = project.search()
        assert not search.path.exists()
        assert changed in search.warnings[0]

    project.link("large")
    assert_new("model.path")
    with pytest.raises(InputError, match=r"something else for actor_rollout_ref\.model\.path"):
        project.allocate()
    project.link("small")
    for name, changed in {
        "sums.parquet": "sums.parquet",
        "own.yaml": "own.yaml",
        "score.py": "score.py",
        "verl/__init__.py": "verl",
    }.items():
        text = Path(name).read_text()
        project.write(name, f"{text}\n# edited")
        assert_new(changed)
        project.write(name, text)
    for name in ("SIZE", "VLLM_ATTENTION_BACKEND"):
        with monkeypatch.context() as shell:
            shell.setenv(name, "2")
            assert_new("variables")
    site, project.site = project.site, Site(python=sys.executable, wrapper=["env"])
    assert_new("site file")
    project.site = site

    # Another shell, and copies with new times.
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:/usr/bin:/bin:/other")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("HF_TOKEN", "hf_" + "a1" * 17)
    shutil.copytree("small", "copy")
    project.link("copy")
    assert project.search().path == first.path
    with Path("copy/model.safetensors").open("r+b") as weights:
        weights.seek(WEIGHTS_BYTES // 2)
        weights.write(b"trained" * 2**19)
    assert_new("model.path")


def question_of_fit(monkeypatch, capsys):
    """What `fit` says on a terminal before it asks or submits. It then ends."""

    def end(*_, **__):
        raise click.Abort

    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(click, "confirm", end)
    monkeypatch.setattr(fit, "run_plan", end)
    Path("site.json").write_text(json.dumps({"python": sys.executable}))
    options = ["run.sh", "--vary", "actor_micro_batch=1", "--site", "site.json"]
    with pytest.raises(click.Abort):
        fit.fit_command([*options, "--executor", "slurm"], standalone_mode=False)
    return " ".join(capsys.readouterr().err.split())


def test_it_says_why_it_pays_for_a_new_search(project, monkeypatch, capsys):
    first, _ = project.begin()
    assert "new search" not in question_of_fit(monkeypatch, capsys)
    project.write("score.py", "# edited")
    said = question_of_fit(monkeypatch, capsys)
    assert re.search(rf"new search\. Since {first.path.name}, these changed: .*score\.py", said)


def test_a_resumed_search_shows_its_own_candidates(project, monkeypatch, capsys):
    with monkeypatch.context() as earlier:
        other = {"configuration_id": "suggested", "actor_micro_batch": 2}
        earlier.setattr(search_protocol, "suggested_rows", lambda _, rows, *__: [rows[0] | other])
        first, _ = project.begin()
    said = question_of_fit(monkeypatch, capsys).partition(f"goes on with {first.path.name}")[2]
    assert f"among {len(first.configurations)} candidates" in said


@pytest.mark.parametrize("name", ["own.yaml", "run.sh", "common.sh"])
def test_candidates_from_a_file_that_has_since_changed_are_not_frozen(project, name):
    search = project.search()
    project.write(name, f"{Path(name).read_text()}\n# edited")
    with pytest.raises(InputError, match=rf"{name}: changed after it was read"):
        frozen_search(search, project.site)
    assert not search.path.exists()


@pytest.mark.verl
def test_another_gpu_of_the_same_size_gets_a_search_of_its_own(project):
    def draft(gpu):
        request = FitRequest(Path("run.sh"), resources=Resources(accelerator=gpu))
        return draft_search(request, project.site)

    first, respelled, other = map(draft, ("A40", "a40", "L40S"))
    assert first.protocol.device_capacity_mib == other.protocol.device_capacity_mib
    assert first.path == respelled.path != other.path


def test_settings_that_only_running_the_script_shows_are_compared(project, monkeypatch):
    main = "import hydra\n@hydra.main(config_name='own')\ndef main(config): pass"
    project.write("verl/trainer/main_ppo.py", main)
    project.write("own.yaml", "gc: ${oc.decode:${oc.env:GC,true}}\nout: out/${now:%f}")
    project.write("params", "length 4")
    project.write(".env", "VLLM_USE_V1=0")
    script = write_script(
        project.folder,
        "export $(grep -v '^#' .env | xargs)",
        more="--config-path=$PWD length=$(awk '{print $2}' params) run_name=$RANDOM$(hostname) "
        "share=${SLURM_CPUS_ON_NODE:-1}",
        MODEL="./model",
    )
    start, launch = script.read_text().split("python3")  # this config has none of verl's keys
    script.write_text(start + "python3" + re.sub(r" ([\w.]+=)", r" ++\1", launch))
    first, _ = project.begin()
    with monkeypatch.context() as job:
        job.setenv("SLURM_CPUS_ON_NODE", "64")
        project.allocate()
    assert project.search().path == first.path
    with monkeypatch.context() as shell:
        shell.setenv("GC", "false")
        assert "changed: verl's config." in project.search().warnings[0]
    project.write("params", "length 32768")
    project.write(".env", "VLLM_USE_V1=1")
    assert "verl's arguments, verl's config, verl's variables" in project.search().warnings[0]
    with pytest.raises(InputError, match="verl's arguments on a node"):
        project.allocate()


def test_a_finished_search_is_not_reused_if_its_config_was_never_seen(project, monkeypatch):
    project.write("train.py", "import hydra\nhydra.main(config_path=choose())")
    write_script(project.folder, entry="train", MODEL="./model")
    first, _ = project.begin()
    search = project.search()
    assert (search.path, "is not checked" in search.warnings[-1]) == (first.path, True)
    monkeypatch.setattr(held, "search_state", lambda _: SimpleNamespace(is_over=True))
    with pytest.raises(InputError, match="only a run shows this launch's config"):
        project.search()


def test_behind_set_up_lines_it_compares_what_each_place_saw(project, monkeypatch):
    project.site = Site(python=sys.executable, setup=["export DATA=$PWD/score.py"])
    write_script(project.folder, "MODEL=$(ls -d ./step* | sort | tail -1)")
    Path("step1").symlink_to("small")
    plan = frozen_search(project.search(), project.site)
    with monkeypatch.context() as job:
        project.submit(plan)
        job.setenv("DATA", str(project.folder / "score.py"))
        project.allocate()
    assert project.search().path == plan.path
    Path("step2").symlink_to("large")
    project.write("verl/__init__.py", "# upgraded")
    assert "model.path before the set-up lines, verl." in project.search().warnings[0]


def test_a_model_that_a_run_downloads_is_held_to_its_revision(project):
    write_script(project.folder, MODEL="lab/model")
    first, allocation = project.begin()
    project.write("hf/hub/models--lab--model/refs/main", "1" * 40)
    allocation.note_what_the_run_wrote()
    assert project.search().path == first.path
    project.write("hf/hub/models--lab--model/refs/main", "2" * 40)
    assert not project.search().path.exists()


def test_data_that_an_allowed_command_rewrites_is_not_held_but_the_model_is(project):
    project.write("prepare.py", "# Shuffles the data for the model")
    write_script(project.folder, "python3 prepare.py", MODEL="./model")
    project.allow = ["python3 prepare.py"]
    first, allocation = project.begin()
    assert first.protocol.data_sha256 == {}
    assert "prepare.py" in first.protocol.implementation_sha256
    project.write("sums.parquet", "shuffled by the run")
    allocation.note_what_the_run_wrote()
    assert project.search().path == first.path
    allocation = project.allocate()
    project.link("large")
    allocation.note_what_the_run_wrote()
    assert not project.search().path.exists()


def test_fit_does_not_replace_an_earlier_releases_unfinished_search_unasked(project):
    first, _ = project.begin()
    header, folder = dict(project.campaign.header), project.campaign.folder
    del header["skips_commands"]
    (folder / HEADER).unlink()
    Store(folder).create(HEADER, header)
    with pytest.raises(InputError, match=f"--allow.*remove {first.path.name}"):
        project.search()


def test_a_half_finished_campaign_of_an_earlier_release_cannot_go_on(tmp_path):
    folder = tmp_path / "study"
    shutil.copytree(Path(__file__).parents[1] / "data/release-5871471/half-finished", folder)
    files = sorted((folder / "campaign").rglob("*"))
    assert rlvram_json("audit", "campaign", cwd=folder)["ok"]
    for command in ("run protocol.json", "sbatch protocol.json", "claim protocol.json 1"):
        done = rlvram(*command.split(), "--out", "campaign", "--json", cwd=folder, exit_code=2)
        [problem] = json.loads(done.stdout)["problems"]
        assert all(words in problem["fix"] for words in ("script_allow", "CHANGELOG.md"))
    refused = rlvram("fit", "run.sh", "--out", "campaign", cwd=folder, exit_code=2)
    assert "--allow" in refused.stderr
    with pytest.raises(SystemExit, match="script_allow"):  # a job that was still in the queue
        run_job(1, str(folder / "campaign"), None, 1, on_slurm=False)
    assert sorted((folder / "campaign").rglob("*")) == files
