import json

import pytest
from support.campaigns import launches, rlvram, rlvram_json, write_protocol

from rlvram.orchestrator.doctor.checks import check_site
from rlvram.slurm.site import Site


def statuses(report):
    return {check["name"]: check["status"] for check in report["checks"]}


def write_site(folder, **keys):
    path = folder / "site.yaml"
    path.write_text(json.dumps({"campaign_root": "campaigns", "data_root": "root", **keys}))
    return path


@pytest.mark.slurm
def test_four_mistakes_are_named_with_no_job_submitted(slurm, tmp_path):
    rlvram("init", tmp_path / "study.yaml")
    site, data = write_site(tmp_path, partition="nowhere"), tmp_path / "root/data/gsm8k"
    data.mkdir(parents=True)
    for split in "train", "test":
        (data / f"{split}.parquet").write_text(split)
    frozen = rlvram_json("freeze", tmp_path / "study.yaml", "--site", site, "--no-predictions")[
        "path"
    ]
    (data / "train.parquet").write_text("changed")
    (data / "test.parquet").unlink()
    jobs_before = slurm.run("squeue", "--states=all", "--noheader", "--format=%i").split()
    report = rlvram_json("doctor", frozen, "--site", site, "--smoke", exit_code=1)
    said = {check["name"]: json.dumps(check["problems"]) for check in report["checks"]}
    assert "nowhere" in said["sbatch"]
    assert "train.parquet no longer has its pinned hash" in said["hashes"]
    assert "test.parquet" in said["data"]
    assert "verl is not installed" in said["trainer"]
    assert all(problem["fix"] for problem in report["problems"])
    assert set(slurm.run("squeue", "--states=all", "--noheader", "--format=%i").split()) <= set(
        jobs_before
    )
    assert not (tmp_path / "campaigns").exists()


@pytest.mark.slurm
def test_a_smoke_test_runs_one_step_outside_the_campaign(slurm, nvml, tmp_path):
    rows = [{"configuration_id": "long", "total_training_steps": 50}]
    protocol = write_protocol(tmp_path, evaluation_seeds=[0, 1], configurations=rows)
    site = write_site(tmp_path, partition="gpu")
    report = rlvram_json("doctor", protocol, "--site", site, "--smoke")
    assert [statuses(report)[name] for name in ("sbatch", "sacct", "smoke")] == ["ok"] * 3
    assert [(name, seed) for name, seed, _ in launches(protocol)] == [("long", 2)]
    [folder] = (tmp_path / "campaigns").iterdir()
    assert folder.name.startswith("study_smoke-")


@pytest.mark.nvml
def test_a_failing_smoke_test_points_to_the_log(nvml, tmp_path):
    protocol = write_protocol(tmp_path, trainer="import no_such_module")
    options = "--site", write_site(tmp_path), "--executor", "local", "--smoke"
    [problem] = rlvram_json("doctor", protocol, *options, exit_code=1)["problems"]
    assert "no_such_module" in problem["cause"]
    assert problem["fix"].endswith("log.txt")


@pytest.mark.nvml
def test_the_trainer_is_looked_for_after_the_setup_lines(nvml, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/from-a-module").symlink_to("/bin/true")
    protocol = write_protocol(tmp_path)
    protocol.write_text(
        json.dumps(json.loads(protocol.read_text()) | {"trainer": {"command": ["from-a-module"]}})
    )

    def check(*lines, exit_code):
        site = write_site(tmp_path, setup=lines)
        return rlvram_json(
            "doctor", protocol, "--site", site, "--executor", "local", exit_code=exit_code
        )

    assert statuses(check(f"PATH={tmp_path}/bin:$PATH", exit_code=0))["trainer"] == "ok"
    broken = check("modul load x", "true", exit_code=1)
    assert statuses(broken)["trainer"] == "failed"
    assert "`modul load x`" in broken["problems"][0]["cause"]


def test_with_no_protocol_the_site_alone_is_checked(tmp_path):
    (tmp_path / "campaigns").write_text("a file is in the way")
    done = rlvram("doctor", "--site", write_site(tmp_path), "--executor", "local", exit_code=1)
    assert "cannot be written" in done.stderr
    assert "verl is not installed" in done.stderr
    assert max(map(len, done.stdout.splitlines())) <= 80


def test_sbatch_is_called_absent_only_where_it_is(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "no sbatch here" in next(check_site(Site(), "local")).detail
    (tmp_path / "sbatch").touch(mode=0o755)
    assert "--executor slurm" in next(check_site(Site(), "local")).detail


@pytest.mark.trl
def test_trl_must_import_and_not_only_be_installed(tmp_path):
    def trainer_check(**site):
        site = write_site(tmp_path, **site)
        report = rlvram_json("doctor", "quickstart", "--site", site, exit_code=None)
        return next(check for check in report["checks"] if check["name"] == "trainer")

    assert trainer_check()["status"] == "ok"
    (tmp_path / "torch.py").write_text("raise ImportError('libstdc++.so.6: cannot open')")
    broken = trainer_check(environment={"PYTHONPATH": str(tmp_path)})
    assert broken["status"] == "failed"
    assert "no answer: ImportError: libstdc++" in broken["detail"]
