"""Planted secrets reach the trainer, and no output, record, report or export."""

import hashlib
import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from support.campaigns import outcomes, rlvram, write_protocol
from support.release_campaigns import PLANTED
from support.scripts import write_script, write_stand_in
from support.trials import LAUNCH, Project

from rlvram.protocols.kept_secrets import FOLDER
from rlvram.protocols.noted_secrets import NOTED
from rlvram.slurm.site import Site
from rlvram.slurm.site_setup import adopt_setup, prepare_setup

AWKWARD = f"""{PLANTED} "a" 'b' \\ $c; {PLANTED}"""
# It prints each secret with no name beside it, as a library's error might.
JOB = f"""\
source "$(dirname "$0")/keys.env"
export WANDB_API_KEY={PLANTED}exported
export LAST_API_KEY="${{5:?give the key}}"
set -x
export JUDGE_TOKEN=$(printf %s%s Plan ted0computed)
set +x
echo "ValueError: $WANDB_API_KEY $DB_PASSWORD $JUDGE_TOKEN $HF_TOKEN $OWN_TOKEN $*"
echo "torch.OutOfMemoryError: CUDA out of memory. $WANDB_API_KEY $2"
exit 1
"""
SAVES_WHAT_IT_GOT = """
print(*sys.argv, os.environ["SITE_TOKEN"], os.environ["SETUP_TOKEN"])
json.dump([*sys.argv[1:], os.environ["SITE_TOKEN"], os.environ["SETUP_TOKEN"]], open("got", "w"))
hold(20000)
time.sleep(0.5)
until_sampled()
if config["configuration_id"] == "fails":
    raise ValueError(sys.argv[2])
step(1)
"""
SITE = {
    "environment": {"SITE_TOKEN": f"{PLANTED}site"},
    "setup": [f"export SETUP_TOKEN={PLANTED}setup"],
}


def quiet(*arguments, **options):
    """Run a command that must print no secret."""
    done = rlvram(*arguments, **options)
    assert PLANTED not in done.stdout + done.stderr
    return done.stdout


def files_with_secrets(folder):
    """Apart from the private folder that keeps them."""
    for kept in folder.rglob(FOLDER):
        assert not any(map(others_can_read, [kept, *kept.glob("rlvram-*")]))
    files = (p for p in folder.rglob("*") if p.is_file() and FOLDER not in p.parts)
    return {str(p.relative_to(folder)) for p in files if PLANTED.encode() in p.read_bytes()}


def others_can_read(path):
    return bool(path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO))


def show(folder, out):
    """Its status. The report and the tables go to `out`."""
    quiet("report", folder, "--out", out / "report.html")
    quiet("export", folder, "--out", out)
    quiet("status", folder)
    return json.loads(quiet("status", "--json", folder))


def test_measure_shows_the_job_its_secrets_and_keeps_none(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/job.sh").write_text(JOB)
    (tmp_path / "bin/keys.env").write_text(f"DB_PASSWORD='{PLANTED}sourced'\n")
    command = ["env", f"HF_TOKEN={PLANTED}word", "bash", "bin/job.sh", "--api-key", AWKWARD]
    command += [f"+x.wandb_api_key={PLANTED}override", f"+x.url=s3://me:{PLANTED}url@host"]
    command += [f"{PLANTED}bare"]
    options = {"cwd": tmp_path, "env": os.environ | {"OWN_TOKEN": f"{PLANTED}own"}, "exit_code": 1}
    done = rlvram("measure", "--json", "--device=host", "--out=out", "--", *command, **options)

    endings = ("exported", "sourced", "computed", "word", "own")
    printed = " ".join([*(PLANTED + ending for ending in endings), *command[4:]])
    assert f"ValueError: {printed}\n" in done.stderr
    assert PLANTED not in done.stdout
    assert json.loads(done.stdout)["detail"].endswith("CUDA out of memory. *** ***")
    status = show(tmp_path / "out", tmp_path / "shown")
    assert (status["ok"], status["reason"]) == (True, "gpu_memory")
    assert files_with_secrets(tmp_path) == {"bin/job.sh", "bin/keys.env"}
    assert not others_can_read(tmp_path / "out/run/log.txt")
    assert "bin/job.sh --api-key" in (tmp_path / "shown/report.html").read_text()


def test_measure_learns_the_secrets_that_its_job_meets_only_as_it_runs(tmp_path):
    (tmp_path / "key").write_text(PLANTED)
    # Only the supervisor sees the first one, as no Python gets it. It waits until that is so.
    (tmp_path / "job.sh").write_text(f"""\
A_API_KEY=$(cat key)shell sh -c 'until grep -qs shell out/run/{NOTED}; do sleep 0.1; done'
export $(echo B_API_KEY)=$(cat key)exported
{sys.executable} job.py""")
    (tmp_path / "job.py").write_text(
        "import os; key = open('key').read(); os.environ['C_API' + '_KEY'] = key + 'python'\n"
        "exit(f'ValueError: 401: {key}shell {key}exported {key}python')"
    )
    measure = "measure", "--json", "--device=host", "--timeout=60", "--out=out"
    done = rlvram(*measure, "--", "bash", "job.sh", cwd=tmp_path, exit_code=1)
    assert "ValueError: 401: *** *** ***" in done.stdout
    assert files_with_secrets(tmp_path) == {"key"}


def test_a_killed_supervisor_leaves_no_secret_in_a_campaign(tmp_path, nvml):
    trainer = """
        print(os.environ["OWN_TOKEN"], flush=True)
        while not open("out/claims/00000/run-1/log.txt").read().endswith("\\n"):
            time.sleep(0.05)
        os.kill(os.getppid(), 9)
    """
    protocol, own = write_protocol(tmp_path, trainer), {"OWN_TOKEN": f"{PLANTED}own"}
    quiet("claim", protocol, 0, "--out=out", cwd=tmp_path, env=os.environ | own, exit_code=None)
    run = tmp_path / "out/claims/00000/run-1"
    assert ((run / "exit.json").exists(), (run / "log.txt").read_text()) == (False, "***\n")
    assert files_with_secrets(tmp_path) == set()


def test_set_up_lines_stand_in_no_process_s_arguments(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    lines = [f"export SETUP_TOKEN={PLANTED}setup", f"cat /proc/$$/cmdline >>{tmp_path}/seen"]
    words = [*prepare_setup(Site(setup=lines)), "printenv", "SETUP_TOKEN"]
    assert subprocess.check_output(words, env=os.environ, text=True) == f"{PLANTED}setup\n"
    assert adopt_setup(lines) == []
    seen = (tmp_path / "seen").read_text()
    assert (seen.count("bash\0"), PLANTED in seen) == (2, False)


def test_a_trials_gate_learns_what_the_script_exports(tmp_path):
    script = f"""export $(cat vars | xargs) JUDGE_API_KEY=$(cat key)
tool "$SERPER_API_KEY"; X=$(tool "$JUDGE_API_KEY"); {LAUNCH} x=$X"""
    files = {"vars": f"SERPER_API_KEY={PLANTED}serper", "key": f"{PLANTED}judge"}
    trial = Project(tmp_path, script, files).trial(foreseen=())
    assert trial.skipped[0] == "tool '***'"
    assert "uses the output of" in trial.refusal
    assert PLANTED not in trial.refusal + trial.log + str(trial.skipped)


def test_a_secret_that_spells_the_error_does_not_change_the_diagnosis():
    command = [
        "env",
        "A_TOKEN=out of memory",
        "sh",
        "-c",
        'echo "RuntimeError: CUDA $A_TOKEN."; exit 1',
    ]
    found = json.loads(quiet("measure", "--json", "--device=host", "--", *command, exit_code=1))
    assert found["reason"] == "gpu_memory"


@pytest.mark.nvml
@pytest.mark.slurm
def test_a_later_job_gets_the_secrets_that_no_written_protocol_holds(tmp_path, nvml, slurm):
    words = ["--password", AWKWARD, f"+a.token={PLANTED}override"]
    rows = [{"configuration_id": name} for name in ("fits", "fails")]
    trainer = {"command": [sys.executable, "train.py", *words]}
    protocol = write_protocol(tmp_path, SAVES_WHAT_IT_GOT, configurations=rows)
    protocol.write_text(json.dumps(json.loads(protocol.read_text()) | {"trainer": trainer}))
    (tmp_path / "site.json").write_text(json.dumps(SITE))
    site, here = "--site=site.json", {"cwd": tmp_path}

    assert "--password" in quiet("plan", protocol, "--verbose", "--commands", site, **here)
    quiet("plan", protocol, "--json", site, **here)
    (tmp_path / "study.slurm").write_text(quiet("sbatch", protocol, site, **here))
    assert not others_can_read(next(tmp_path.glob(f"{FOLDER}/rlvram-*")))
    quiet("run", protocol, "--executor=slurm", "--out=out", site, exit_code=None, **here)
    got = json.loads((tmp_path / "got").read_text())
    assert got == [*words, f"{PLANTED}site", f"{PLANTED}setup"]
    audit = json.loads(quiet("audit", "--json", "out", **here))
    assert sorted(outcomes(audit)) == [("unresolved", "unknown"), ("within_margin", "completed")]
    assert audit["protocol_sha256"] == hashlib.sha256(protocol.read_bytes()).hexdigest()
    quiet("freeze", protocol, "--out=frozen.json", **here)
    quiet("follow-up", "out", "--out=next.json", **here)
    show(tmp_path / "out", tmp_path / "shown")
    assert files_with_secrets(tmp_path) == {"study.json", "site.json", "got"}
    assert not others_can_read(tmp_path / "out/logs")

    shutil.rmtree(tmp_path / FOLDER)
    assert json.loads(quiet("audit", "--json", "out", **here))["slots"] == audit["slots"]
    refused = rlvram("run", "frozen.json", "--out=new", site, exit_code=2, **here)
    assert "has a placeholder for a secret" in refused.stderr


@pytest.mark.verl
@pytest.mark.nvml
def test_fit_gives_verl_its_secrets_and_goes_on_with_the_same_search(tmp_path, nvml):
    before = f"""\
export WANDB_API_KEY={PLANTED}exported
wandb login {PLANTED}login
huggingface-cli login --token {PLANTED}hub
upload $WANDB_API_KEY
export JUDGE_API_KEY=$(printf %s%s Plan ted0computed)
upload $JUDGE_API_KEY
set -x"""
    in_script = f"+ray_kwargs.ray_init.runtime_env.env_vars.X_TOKEN={PLANTED}ray"
    write_script(tmp_path, before, entry="entry", more=f'{in_script} "$@"')
    (tmp_path / "site.json").write_text(json.dumps(write_stand_in(tmp_path)))
    saves = "    print(config, os.environ['JUDGE_API_KEY'])\n"
    saves += f"    open({str(tmp_path / 'got')!r}, 'w').write(str(config))\n"
    entry = (tmp_path / "entry.py").read_text()
    (tmp_path / "entry.py").write_text(entry.replace("    fault, t", f"{saves}    fault, t"))
    fit = ["fit", "run.sh", f"+judge.api_key={PLANTED}argument", "--site=site.json", "--out=out"]
    fit += ["--seeds=1", "--max-runs=1", "--maximize=lora_rank", "--vary=lora_rank=8", "--json"]

    dry = json.loads(quiet(*fit, "--dry-run", cwd=tmp_path))
    assert {"wandb login ***", "huggingface-cli login --token ***"} <= set(dry["skipped"])
    assert not (tmp_path / FOLDER).exists()
    found = json.loads(quiet(*fit, cwd=tmp_path))
    ran = [outcome for outcome in outcomes(found) if outcome != ("unresolved", "not_needed")]
    assert (found["ok"], ran) == (True, [("within_margin", "completed")])
    got = (tmp_path / "got").read_text()
    assert (f"{PLANTED}argument" in got, f"{PLANTED}ray" in got) == (True, True)
    assert f"{PLANTED}exported" in (tmp_path / "environment.json").read_text()
    assert json.loads(quiet(*fit, cwd=tmp_path))["slots"] == found["slots"]
    show(tmp_path / "out", tmp_path / "shown")
    assert files_with_secrets(tmp_path) == {"run.sh", "got", "environment.json"}
    [run] = (tmp_path / "out" / slot["folder"] for slot in found["slots"] if slot["folder"])
    assert not any(others_can_read(run / name) for name in ("log.txt", "settings.jsonl"))


@pytest.mark.parametrize("name", ["measured", "campaign"])
def test_a_folder_that_holds_secrets_from_an_earlier_release_shows_none(name, tmp_path):
    folder = Path(__file__).parent / "data/release-5871471/secrets" / name
    assert len(files_with_secrets(folder)) >= 3
    show(shutil.copytree(folder, tmp_path / name), tmp_path / "shown")
    assert files_with_secrets(tmp_path / "shown") == set()
    assert "ValueError: *** is wrong" in (tmp_path / "shown/report.html").read_text()


def test_errors_and_a_diagnosis_quote_no_secret(tmp_path):
    quiet("status", tmp_path, f"HF_TOKEN={PLANTED}extra", exit_code=2)
    log = f"ValueError: {'x' * 250} https://me:{PLANTED}{'y' * 300}@host refused us\n"
    assert "https://me:***@host" in quiet("diagnose", "-", "--exit-code=1", input=log)
