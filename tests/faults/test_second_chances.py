"""Ways in which a user, or a recovered error, could get a slot a second or a wrong result."""

import shutil

import pytest
from support.campaigns import launches, outcomes, rlvram, rlvram_json, write_protocol

pytestmark = pytest.mark.nvml


def test_removing_a_claims_folder_buys_no_retry(nvml, tmp_path):
    protocol, out = write_protocol(tmp_path), tmp_path / "out"
    rlvram("claim", protocol, 0, "--out", out)
    shutil.rmtree(out / "claims/00000")
    assert rlvram_json("claim", protocol, 0, "--out", out)["reason"] == "already_taken"
    assert "Submitted 0" in rlvram("run", protocol, "--out", out, exit_code=1).stderr
    assert len(launches(protocol)) == 1


def test_a_moved_project_burns_no_claim(nvml, tmp_path):
    protocol, out = write_protocol(tmp_path / "a", evaluation_seeds=[1, 2]), tmp_path / "out"
    rlvram("claim", protocol, 0, "--out", out)
    moved = protocol.parent.rename(tmp_path / "b") / protocol.name
    assert str(protocol) in rlvram("run", moved, "--out", out, exit_code=2).stderr
    assert rlvram_json("audit", out)["untaken_claims"] == [1]


def test_an_error_that_training_outlived_is_no_memory_failure(nvml, tmp_path):
    trainer = "print(OUT_OF_MEMORY); time.sleep(3); step(1); sys.exit(1)"
    rows = [{"configuration_id": "only", "total_training_steps": 2}]
    protocol = write_protocol(tmp_path, trainer, configurations=rows)
    audit = rlvram_json("run", protocol, "--out", tmp_path / "out")
    assert outcomes(audit) == [("unresolved", "unknown")]


def test_set_up_lines_do_not_hide_missing_data_until_after_the_queue(nvml, tmp_path):
    (tmp_path / "site.yaml").write_text("setup: [module load x]\nscratch_root: $SLURM_TMPDIR")
    said = rlvram("run", "host_capacity", "--site", tmp_path / "site.yaml", exit_code=2).stderr
    assert "gsm8k/train.parquet" in said
    assert "scratch_root" not in said


@pytest.mark.parametrize("command", [["run"], ["claim", 0], ["sbatch"]])
def test_a_folder_that_hydra_would_expand_burns_no_claim(nvml, tmp_path, command):
    out, (name, *arguments) = tmp_path / "${oc.env:HOME}", command
    done = rlvram(name, "host_capacity", *arguments, "--out", out, exit_code=2)
    assert "Hydra does not take" in done.stderr
    assert not out.exists()
