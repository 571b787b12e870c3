"""The answer comes first, details wait for --verbose, and no warning is hidden."""

import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import campaigns
from support.campaigns import write_protocol

from rlvram.cli.main import rlvram

CAMPAIGN = Path(__file__).parents[1] / "data/campaign-format-1"
QWEN = ("--model", "Qwen/Qwen2.5-7B-Instruct", "--gpus", 4)
DETAILS = [
    (("predict", *QWEN), "measure: only a run can tell", "MiB binds"),
    (("predict", "host_capacity"), "configuration", "These settings were measured"),
    (("suggest", *QWEN), "These fit", "offload-mb1-"),
    (("plan", "host_capacity"), "host_capacity: 9 pairs, 18 runs", "trainer.n_gpus_per_node"),
    (("run", "host_capacity", "--dry-run"), "host_capacity: 9 pairs", "protocol_sha256"),
    (("audit", "campaign"), "Audit passed", "GPU-seconds"),
    (("status", "campaign"), "claims: 4 finished", "GPU-seconds"),
    (("doctor", "protocol.json", "--executor", "local"), "No check failed", "matches the protocol"),
]


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command beside a finished campaign and a protocol, with no Slurm to ask."""
    shutil.copytree(CAMPAIGN, tmp_path / "campaign")
    limits = {"device_capacity_mib": 500, "memory_margin_limit_mib": 400}
    write_protocol(tmp_path, device="host", **limits).replace(tmp_path / "protocol.json")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "slurm.conf").touch()
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))

    def run(*arguments, exit_code=0):
        result = CliRunner().invoke(rlvram, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return run


@pytest.mark.parametrize(("arguments", "answer", "detail"), DETAILS, ids=[d[0][0] for d in DETAILS])
def test_the_answer_comes_first_and_details_on_request(cli, arguments, answer, detail):
    quiet, verbose = cli(*arguments), cli(*arguments, "--verbose")
    assert quiet.stdout.startswith(answer)
    assert verbose.stdout.startswith(answer)
    assert detail not in quiet.output
    assert detail in verbose.output
    assert quiet.stderr.splitlines()[-1].startswith("--verbose adds")
    assert quiet.output.count("--verbose") == 1
    assert "--verbose" not in verbose.output


@pytest.mark.parametrize("arguments", [("predict", *QWEN), ("audit", "campaign")])
def test_json_is_the_same_either_way(cli, arguments):
    quiet = cli(*arguments, "--json")
    assert quiet.stdout == cli(*arguments, "--json", "-v").stdout
    assert "--verbose" not in quiet.stderr


def test_older_flags_still_show_their_details(cli):
    assert "MiB binds" in cli("predict", *QWEN, "--stages").stdout
    assert cli("plan", "host_capacity", "--commands").stdout.count("n_gpus_per_node") == 18


def test_a_prediction_keeps_its_warnings(cli):
    for subject in (QWEN, ("host_capacity",)):
        notes = cli("predict", *subject, "--capacity-mib", 81920, "--accelerator", "H100").stderr
        assert notes.count("Outside what was measured") == 1
        assert "host memory" in notes


@pytest.mark.parametrize("command", ["audit", "status"])
def test_an_unresolved_slot_is_named_with_its_cause(cli, command):
    shown = cli(command, "campaign").stdout
    assert "unclean_exit (gpu2-mb16 seed 2): Every step was done, but the exit code was 3" in shown


def test_a_failed_audit_says_so_first(cli, tmp_path):
    next((tmp_path / "campaign").rglob("trace.csv")).unlink()
    failed = cli("audit", "campaign", exit_code=1)
    assert failed.stdout.startswith("Audit FAILED")
    assert "trace.csv" in failed.stderr


def test_a_rehearsal_is_marked_wherever_it_is_shown(cli, tmp_path):
    write_protocol(tmp_path).replace(tmp_path / "protocol.json")
    done = campaigns.rlvram("run", "protocol.json", "--rehearse", "--out", "rehearsal")
    assert "(simulated GPUs)" in done.stderr
    assert "the peak is a placeholder" in done.stderr
    assert done.stdout.startswith("Audit passed (rehearsal, simulated)")
    for command in ("status", "audit", "export"):
        assert cli(command, "rehearsal").stdout.count("REHEARSAL") == 1


def test_a_count_of_one_is_singular(tmp_path):
    shown = campaigns.rlvram("plan", write_protocol(tmp_path)).stdout
    assert "1 claim, 1 run, 1 configuration\n" in shown
    assert "1 × 1 GPU × 10 min" in shown
