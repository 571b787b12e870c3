"""What Slurm does to jobs, and its commands failing, by `run` and by the script."""

import json
import signal
import subprocess
import time

import pytest
from support.campaigns import pair, wait_for
from support.study import FITS, unresolved

from rlvram.orchestrator.campaign.submit import start_campaign
from rlvram.orchestrator.placement import Placement
from rlvram.protocols.errors import InputError
from rlvram.protocols.planning.load import load_plan

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-4")]
both_routes = pytest.mark.parametrize("route", ["run", "script"])
ON_SLURM = "--executor=slurm"
ACCEPT = '[[ $1 == --test-only ]] && exec $real "$@"\n$real "$@"\n'


def paused_in_second_run(study, slurm, route):
    study.write('subprocess.Popen(["sleep", "600"], start_new_session=True); pause()', 2, **pair())
    study.submit(route)
    study.wait_for_pause()
    [job] = slurm.jobs()
    return job


@both_routes
def test_scancel(study, slurm, route):
    job = paused_in_second_run(study, slurm, route)
    slurm.run("scancel", job)
    slurm.wait_until_empty()
    assert "SIGTERM" in study.check(FITS, unresolved("interrupted"))["slots"][1]["detail"]


@both_routes
def test_the_warning_signal_ends_the_run_and_requeues_nothing(study, slurm, route):
    job = paused_in_second_run(study, slurm, route)
    slurm.run("scancel", "--batch", "--signal=USR2", job)
    slurm.wait_until_empty()
    assert "SIGUSR2" in study.check(FITS, unresolved("interrupted"))["slots"][1]["detail"]
    assert slurm.accounts(job, "State") == [["FAILED"]]


def test_the_time_limit(study, slurm):
    job = paused_in_second_run(study, slurm, "run")
    # Were the end still ahead at Slurm's next look, its warning signal alone would end the job.
    # Slurm refuses `now` if that second is over when the request arrives.
    end_now = ["scontrol", "update", f"JobId={job}", "EndTime=now"]
    wait_for(lambda: subprocess.call(end_now) == 0)
    slurm.wait_until_empty()
    assert slurm.accounts(job, "State") == [["TIMEOUT"]]
    study.check(FITS, unresolved("timeout"))


def test_a_job_with_less_time_than_the_protocol_asks_burns_no_claim(study, slurm):
    study.write()
    study.sbatch("--time=3", study.write_script())
    slurm.wait_until_empty()
    assert study.check(unresolved("no_time_left"))["untaken_claims"] == [0]


def test_the_claims_process_killed_in_its_job(study, slurm):
    paused_in_second_run(study, slurm, "run")
    study.process("claim").kill()
    slurm.wait_until_empty()
    study.check(FITS, unresolved("interrupted"))


def test_a_requeue_is_refused_and_a_forced_one_launches_nothing(study, slurm):
    job = paused_in_second_run(study, slurm, "run")
    with pytest.raises(RuntimeError, match="disabled"):
        slurm.run("scontrol", "requeue", job)
    slurm.run("scontrol", "update", f"JobId={job}", "Requeue=1")
    slurm.run("scontrol", "requeue", job)
    wait_for(lambda: slurm.jobs() == {job: "PENDING"})
    time.sleep(1.1)  # slurmd refuses a start in the same second as the kill
    slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now")
    slurm.wait_until_empty()

    wait_for(lambda: len(slurm.accounts(job, "State")) == 2)
    audit = study.check(FITS, unresolved("interrupted"))
    assert study.record("allocations/00002.end.json")["reason"] == "already_taken"
    billed = sum(int(seconds) for [seconds] in slurm.accounts(job, "ElapsedRaw"))
    assert audit["costs"]["allocation_gpu_seconds"] == 2 * billed


def test_run_and_sbatch_at_once(study, slurm):
    study.write(evaluation_seeds=[1, 2, 3], cap={"max_concurrent_allocations": 2})
    script = study.write_script()
    running = study.start("run", ON_SLURM, "--no-wait")
    study.sbatch(script)
    assert running.wait(120) == 0
    slurm.wait_until_empty()
    study.check(FITS, FITS, FITS)


def test_tasks_of_a_second_submission_leave_while_the_first_is_at_work(study, slurm):
    study.write("pause()", evaluation_seeds=[1, 2])
    study.submit("run")
    study.wait_for_pause()
    study.submit("script")
    wait_for((study.out / "allocations/00003.end.json").exists)
    ends = {study.record(f"allocations/0000{n}.end.json")["reason"] for n in (2, 3)}
    assert ends == {"already_taken", "other_submission"}
    study.resume()
    slurm.wait_until_empty()
    study.check(FITS, FITS)


def test_sbatch_that_fails_after_the_job_was_accepted(study, slurm):
    study.write(evaluation_seeds=[1, 2])
    failing = study.wrap_program("sbatch", f"{ACCEPT}echo 'Socket timed out' >&2; exit 1")
    assert "Socket timed out" in study.run(ON_SLURM, exit_code=2).stderr
    assert slurm.jobs() == {}
    failing.unlink()
    study.run(ON_SLURM)
    assert len(study.check(FITS, FITS)["allocations"]) == 2


def test_sbatch_that_never_answers_after_the_job_was_accepted(study, slurm, monkeypatch):
    study.write()
    study.wrap_program(
        "sbatch", f"{ACCEPT}kill -ALRM $PPID; exec sleep 600"
    )  # our time limit is up
    monkeypatch.setenv("PATH", study.variables["PATH"])
    with pytest.raises(InputError, match="sbatch gave no answer"):
        start_campaign(
            load_plan(study.protocol), study.out, Placement("slurm"), None, rehearse=False
        )
    assert slurm.jobs() == {}
    study.check(unresolved("not_started"))


@pytest.mark.parametrize(
    ("program", "script"),
    [
        ("sbatch", f"{ACCEPT}kill -KILL $PPID"),
        ("scontrol", '$real "$@"; [[ $1 != release ]] || kill -KILL $PPID'),
    ],
    ids=["while the job is held", "once it is released"],
)
def test_the_submitter_killed_before_it_recorded_its_job(study, slurm, program, script):
    study.write(evaluation_seeds=[1, 2])
    killing = study.wrap_program(program, script)
    assert study.start("run", ON_SLURM).wait(120) == -signal.SIGKILL
    killing.unlink()
    study.run(ON_SLURM)
    assert slurm.jobs() == {}
    assert len(study.check(FITS, FITS)["allocations"]) == 2


def test_nothing_is_submitted_again_while_squeue_is_down(study, slurm):
    study.write()
    study.submit("run", "--site", study.write_site(sbatch_options={"begin": "now+1hour"}))
    study.wrap_program("squeue", "echo 'Unable to contact slurm controller' >&2; exit 1")
    assert "Unable to contact" in study.run(ON_SLURM, exit_code=2).stderr
    assert len(slurm.jobs()) == 1
    assert "Unable to contact" in study.status()["scheduler_error"]


def test_sacct_absent_then_late(study, slurm):
    study.write()
    study.wrap_program("sacct", "echo 'Slurm accounting storage is disabled' >&2; exit 1")
    costs = json.loads(study.run(ON_SLURM, "--json").stdout)["costs"]
    assert (costs["allocation_gpu_seconds"], costs["queue_wait_seconds"]) == (None, None)
    assert costs["at_least"]["allocation_gpu_seconds"] > costs["task_gpu_seconds"] > 0

    [job] = study.record("submissions/00001.jobs.json")["job_ids"]
    [[elapsed]] = slurm.accounts(job, "ElapsedRaw")
    for lag in ("true", '$real "$@" | sed s/COMPLETED/RUNNING/'):
        late = study.wrap_program("sacct", lag)
        assert study.status()["costs"]["allocation_gpu_seconds"] is None
    late.unlink()
    assert study.status()["costs"]["allocation_gpu_seconds"] == int(elapsed)
    study.check(FITS)
