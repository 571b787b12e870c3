"""SIGKILL for each of our processes, in the middle of a run and at every record."""

import os
import signal

import pytest
from support.campaigns import launches, pair, wait_for
from support.study import FITS, unresolved

LOST = unresolved("interrupted")


@pytest.mark.parametrize(
    ("role", "expected"),
    [
        ("trainer", [unresolved("unknown"), FITS]),
        ("sampler", [unresolved("invalid_trace"), FITS]),
        ("supervisor", [LOST, FITS]),
        ("claim", [LOST, LOST]),
        ("controller", [LOST, LOST]),
    ],
)
def test_a_kill_during_a_run_ends_it_and_the_campaign_goes_on(study, role, expected):
    code = 'subprocess.Popen(["sleep", "600"], start_new_session=True); pause()'
    study.write(code, launch=1, evaluation_seeds=[1, 2], **pair())
    running = study.start("run")
    study.wait_for_pause()
    study.process(role).kill()
    assert running.wait(120) == 0
    study.check(*expected, FITS, FITS)


def test_a_trainer_killed_after_a_memory_error_is_no_memory_failure(study):
    study.write("print(OUT_OF_MEMORY); os.kill(os.getpid(), signal.SIGKILL)")
    study.claim()
    study.check(unresolved("unknown"))


def test_the_campaign_outlives_its_submitter(study):
    study.write("pause()", evaluation_seeds=[1, 2])
    running = study.start("run")
    study.wait_for_pause()
    running.kill()
    study.resume()
    study.check(FITS, FITS)


def test_a_claim_outlives_its_dispatcher_and_the_next_one_waits_for_it(study):
    study.write("pause()", evaluation_seeds=[1, 2], cap={"idle_timeout_seconds": 0.1})
    study.run("--no-wait")
    study.wait_for_pause()
    dispatcher = study.process("dispatcher")
    dispatcher.kill()
    wait_for(lambda: not study.processes("dispatcher"))
    assert "Submitted 1 of 2" in study.run("--no-wait").stderr
    assert study.status()["claims"]["queued"] == 1
    study.resume()
    study.check(FITS, FITS)


def test_a_claim_on_its_own_is_cleaned_up_after_by_the_supervisor(study):
    study.write('subprocess.Popen(["sleep", "600"], start_new_session=True); pause()')
    claim = study.start("claim", 0)
    study.wait_for_pause()
    claim.kill()
    assert study.check(LOST)["slots"][0]["partial_peak_mib"]


@pytest.mark.parametrize(
    ("switch", "record", "expected"),
    [
        ("kill-before", "allocations/00001.json", [FITS, FITS]),
        ("kill-after", "allocations/00001.json", [FITS, FITS]),
        ("kill-before", "claim.json", [FITS, FITS]),
        ("kill-after", "claim.json", [LOST, LOST]),
        ("kill-after", "run-1/launch.json", [LOST, LOST]),
        ("kill-before", "run-1/exit.json", [LOST, FITS]),  # the supervisor writes this one
        ("kill-after", "run-1/exit.json", [FITS, FITS]),
        ("kill-before", "run-1/idle-after.json", [FITS, LOST]),
        ("kill-after", "run-2/config.json", [FITS, LOST]),
        ("kill-before", "run-2/result.json", [FITS, FITS]),
        ("kill-before", "run-2/idle-after.json", [FITS, FITS]),
        ("kill-before", "00001.end.json", [FITS, FITS]),
    ],
)
def test_a_kill_at_each_step_of_a_claim_then_another_try(study, faults, switch, record, expected):
    study.write(**pair())
    faults.switch_on(switch, record)
    study.start("claim", 0).wait(120)
    assert not faults.is_on(switch)
    was_taken, before = (study.out / "claims/00000/claim.json").exists(), launches(study.protocol)

    assert study.claim()["reason"] == ("already_taken" if was_taken else "completed")
    assert not was_taken or launches(study.protocol) == before
    study.check(*expected)


@pytest.mark.parametrize(
    ("switch", "record"),
    [
        ("kill-before", "campaign.json"),
        ("kill-before", "plan.json"),
        ("kill-after", "submissions/00001.json"),
        ("kill-before", "00001.jobs.json"),
        ("kill-after", "00001.jobs.json"),
    ],
)
def test_a_kill_at_each_step_of_submitting_then_another_try(study, faults, switch, record):
    study.write()
    faults.switch_on(switch, record)
    assert study.start("run").wait(120) == -signal.SIGKILL
    study.run()
    assert len(study.check(FITS)["allocations"]) == 1


def test_32_processes_race_for_one_claim_and_its_folder(study):
    study.write(cap={"max_concurrent_allocations": 32})
    racers = [study.start("claim", 0) for _ in range(32)]
    assert [racer.wait(400) for racer in racers] == [0] * 32
    study.check(FITS)
    ends = [study.record(f"allocations/{n:05d}.end.json")["reason"] for n in range(1, 33)]
    assert sorted(ends) == ["already_taken"] * 31 + ["completed"]
    assert not list(study.out.rglob("*.pending"))


def test_racing_submitters_submit_each_claim_once(study):
    study.write(evaluation_seeds=[1, 2])
    assert [racer.wait(200) for racer in [study.start("run") for _ in range(4)]] == [0] * 4
    assert len(study.check(FITS, FITS)["allocations"]) == 2


def test_claims_started_by_hand_keep_to_the_concurrency_cap(study):
    study.write("pause()", evaluation_seeds=[1, 2])
    study.start("claim", 0)
    study.wait_for_pause()
    study.variables["CUDA_VISIBLE_DEVICES"] = "1"
    study.start("claim", 1)
    wait_for((study.out / "allocations/00002.json").exists)
    study.resume()
    study.check(FITS, FITS)
    first, second = (study.record(f"allocations/0000{n}.json") for n in (1, 2))
    freed = first["started_monotonic"] + study.record("allocations/00001.end.json")["seconds"]
    taken = second["started_monotonic"] + study.record("claims/00001/claim.json")["after_seconds"]
    assert taken >= freed


def test_a_closed_terminal_costs_no_run(study):
    study.write(**pair())
    reader, writer = os.pipe()
    os.close(reader)
    study.start("claim", 0, stderr=writer).wait(120)
    os.close(writer)
    study.check(FITS, FITS)
