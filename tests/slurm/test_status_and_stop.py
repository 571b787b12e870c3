"""Watch, stop and resume a campaign, on Slurm and on one machine."""

import signal

import pytest
from support.campaigns import pair, wait_for
from support.study import FITS, unresolved

ON_SLURM = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-3")]


@pytest.fixture(params=["local", pytest.param("slurm", marks=ON_SLURM)])
def executor(request):
    if request.param == "slurm":
        request.getfixturevalue("slurm")
    return f"--executor={request.param}"


def test_a_stop_lets_the_running_claim_finish_and_can_be_lifted(study, executor):
    study.write("pause()", launch=1, evaluation_seeds=[1, 2])
    running = study.start("run", executor)
    study.wait_for_pause()
    status = study.status()
    assert status["claims"] == {"finished": 0, "running": 1, "queued": 1, "unsubmitted": 0}
    assert [slot["reason"] for slot in status["slots"]] == ["running", "not_started"]
    assert "running: only seed" in study.rlvram("status", study.out).stdout

    study.rlvram("stop", study.out, "--reason", "maintenance")
    study.resume()
    assert running.wait(120) == 1
    audit = study.check(FITS, unresolved("stopped"))
    assert audit["slots"][1]["detail"] == "maintenance"
    assert len(audit["allocations"]) == 1
    assert not study.status()["at_work"]

    study.rlvram("stop", study.out, "--lift", "--reason", "it is over")
    assert "Submitted 1 of 2" in study.run(executor).stderr
    assert [stop["action"] for stop in study.check(FITS, FITS)["stops"]] == ["stop", "lift"]
    assert (
        "not stopped" in study.rlvram("stop", study.out, "--lift", "--reason=x", exit_code=2).stderr
    )


def test_stop_now_ends_the_run_and_keeps_the_finished_one(study, executor):
    study.write("pause()", launch=2, evaluation_seeds=[1, 2], **pair())
    running = study.start("run", executor)
    study.wait_for_pause()
    study.rlvram("stop", study.out, "--now", "--reason", "wrong data")
    assert running.wait(120) == 1
    assert study.check(FITS, *[unresolved("stopped")] * 3)["untaken_claims"] == [1]


def test_a_watcher_that_is_ended_leaves_the_campaign_running(study, executor):
    study.write("pause()")
    study.run(executor, "--no-wait")
    study.wait_for_pause()
    watcher = study.start("run", executor)
    wait_for(lambda: "1 running" in (study.folder / "run-0.log").read_text())
    watcher.send_signal(signal.SIGTERM)
    assert watcher.wait(60) == 0
    study.resume()
    study.check(FITS)


@pytest.mark.slurm
@pytest.mark.xdist_group("slurm-3")
def test_run_submits_only_the_claim_whose_job_is_gone_and_after_the_rest(study, slurm):
    study.write("pause()", evaluation_seeds=[1, 2, 3])
    study.submit("script")
    study.wait_for_pause()
    array = study.record("submissions/00001.json")["first_job_id"]
    slurm.run("scancel", f"{array}_1")
    study.submit("run")
    assert study.record("submissions/00002.json")["claims"] == [1]
    study.resume()
    slurm.wait_until_empty()
    assert [job["claims"] for job in study.check(FITS, FITS, FITS)["allocations"]] == [
        [0],
        [2],
        [1],
    ]


def test_ending_a_local_run_ends_its_claims(study):
    study.write("pause()", evaluation_seeds=[1, 2])
    running = study.start("run")
    study.wait_for_pause()
    running.send_signal(signal.SIGTERM)
    assert running.wait(60) == 1
    study.check(unresolved("interrupted"), unresolved("not_started"))
