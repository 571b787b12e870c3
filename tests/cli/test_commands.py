import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml
from click.testing import CliRunner
from support.campaigns import rlvram, rlvram_json

import rlvram as api
from rlvram.cli import main
from rlvram.protocols.planning.load import shipped_protocols
from rlvram.protocols.trainers import FRAMEWORKS
from rlvram.slurm import site

DATA = Path(__file__).parents[1] / "data"
SITES = sorted(Path(site.__file__).with_name("sites").iterdir())


@pytest.mark.parametrize("name", main.COMMANDS)
def test_each_help_has_an_example(name):
    shown = CliRunner().invoke(main.rlvram, [name, "--help"]).output
    assert f"rlvram {name}" in shown.partition("Example")[2]


@pytest.mark.parametrize(
    ("start", "heavy"),
    [
        ("from rlvram.cli.main import rlvram; rlvram(['--help'], standalone_mode=False)", ""),
        ("import rlvram.monitors.sampling.main, rlvram.monitors.devices.nvidia", "click psutil"),
        ("import rlvram.launch.supervisor.main", "click psutil"),
    ],
    ids=["help", "sampler", "supervisor"],
)
def test_what_must_start_quickly_imports_nothing_heavy(start, heavy):
    program = f"import sys; {start}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert not loaded & {"numpy", "pydantic", "rich", "submitit", "torch", "yaml", *heavy.split()}


def test_plan_gives_the_published_figures_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    plan = rlvram_json("plan", DATA / "published_protocol.json", cwd=tmp_path)
    assert [plan[key] for key in ("pairs", "runs", "max_reserved_gpu_hours")] == [9, 18, 33]
    for run in (run for claim in plan["claims"] for run in claim["runs"]):
        assert f"trainer.n_gpus_per_node={len(run['ordinals'])}" in run["command"]
    assert rlvram_json("run", DATA / "published_protocol.json", "--dry-run") == plan
    assert list(tmp_path.iterdir()) == []


def test_the_schemas_accept_what_we_ship_and_refuse_mistakes(tmp_path):
    schema = json.loads(rlvram("schema").stdout)
    rlvram("init", tmp_path / "study.yaml")
    paths = (
        *shipped_protocols().values(),
        tmp_path / "study.yaml",
        DATA / "campaign-format-1/protocol.json",
    )
    for path in paths:
        jsonschema.validate(protocol := yaml.safe_load(path.read_text()), schema)
    for mistake in {"alocation_gpus": 1}, {"configurations": {"gpu_count": ["two"]}}:
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(protocol | mistake, schema)
    site_schema = json.loads(rlvram("schema", "site").stdout)
    for path in SITES:
        jsonschema.validate(yaml.safe_load(path.read_text()), site_schema)
        assert site.load_site(path).gpu_request.startswith(("gpus", "gres"))


def test_bash_completes_commands_and_options():
    script = rlvram("completion", "bash").stdout + (
        'COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _rlvram_completion "$1"; echo "${COMPREPLY[@]}"'
    )
    program = Path(sys.executable).with_name("rlvram")
    for words, completed in (["au"], "audit"), (["run", "--reh"], "--rehearse"):
        assert (
            subprocess.check_output(["bash", "-c", script, "-", program, *words], text=True).strip()
            == completed
        )


def test_init_writes_a_grid_that_plans_and_overwrites_nothing(tmp_path):
    (tmp_path / "site.yaml").write_text("partition: mine")
    name = 'a "GPU": #1'
    options = (
        "--gpus",
        "1,2,4",
        "--micro-batch",
        "4, 8",
        "--accelerator",
        name,
        "--capacity-mib",
        81920,
    )
    rlvram("init", *options, cwd=tmp_path)
    plan = api.plan(tmp_path / "study.yaml")
    assert (plan.run_count, plan.protocol.design, plan.protocol.accelerator) == (18, "single", name)
    assert "exists" in rlvram("init", cwd=tmp_path, exit_code=2).stderr
    assert (tmp_path / "site.yaml").read_text() == "partition: mine"


def test_init_offers_the_registered_trainers(tmp_path):
    assert f"[{'|'.join(FRAMEWORKS)}]" in rlvram("init", "--help").stdout
    assert "'trl'" in rlvram("init", "--trainer", "other", cwd=tmp_path, exit_code=2).stderr
    rlvram("init", "--trainer", "trl", cwd=tmp_path)
    assert api.plan(tmp_path / "study.yaml").protocol.trainer == "trl"


def test_init_refuses_a_grid_that_verl_would(tmp_path):
    assert "does not divide" in rlvram("init", "--micro-batch", 7, cwd=tmp_path, exit_code=2).stderr
    assert list(tmp_path.iterdir()) == []
