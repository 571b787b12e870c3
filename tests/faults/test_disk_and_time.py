"""A full or stalled disk, a stepping clock, and the limits on time."""

import time

import pytest
from support.campaigns import pair, wait_for
from support.study import FITS, OUT_OF_MEMORY, unresolved


def test_a_full_disk_is_the_reason_and_spares_the_finished_run(study, faults):
    study.write("pause()", launch=2, **pair())
    study.start("claim", 0)
    study.wait_for_pause()
    faults.switch_on("full")
    study.resume()
    assert "No space left" in study.check(FITS, unresolved("disk"))["slots"][1]["detail"]


def test_on_a_full_disk_the_second_run_never_starts(study, faults):
    study.write("pause()", **pair())
    claim = study.start("claim", 0)
    study.wait_for_pause()
    faults.switch_on("full")
    study.resume()
    assert claim.wait(120) == 1
    assert study.check(*[unresolved("disk")] * 2)["slots"][1]["folder"] is None


def test_a_disk_that_is_full_beforehand_burns_no_claim(study, faults):
    study.write(evaluation_seeds=[1, 2])
    study.claim(0)
    faults.switch_on("full")
    assert "No space left" in study.claim(1, exit_code=2)["problems"][0]["cause"]
    faults.switch_off("full")
    study.claim(1)
    study.check(FITS, FITS)


def test_a_stalled_disk_delays_no_sample_and_loses_no_last_words(study, faults):
    last_words = "print('one'); time.sleep(0.2); print(OUT_OF_MEMORY); sys.exit(1)"
    study.write(f"pause(); {last_words}", max_trace_gap_ms=4000)
    study.start("claim", 0)
    study.wait_for_pause()
    faults.switch_on("stalled")
    time.sleep(5)  # the length of the fault; longer does no harm
    study.resume()
    wait_for(lambda: not study.processes("trainer"))
    time.sleep(7)  # longer than the supervisor waits for a last sample
    faults.switch_off("stalled")
    study.check(OUT_OF_MEMORY)


@pytest.mark.parametrize("step_seconds", [7200, -7200])
def test_a_step_of_the_clock_changes_no_result_and_no_cost(study, faults, step_seconds):
    study.write("pause(); stage('actor_update'); time.sleep(0.5)", launch=1, **pair())
    study.start("claim", 0)
    study.wait_for_pause()
    faults.switch_on("clock", step_seconds)
    study.resume()
    audit = study.check(FITS, FITS)
    ended = study.record("claims/00000/run-1/exit.json")
    assert ended["clock_step_seconds"] == pytest.approx(step_seconds, abs=5)
    assert "actor_update" in audit["slots"][0]["stages"]
    assert 0 < audit["costs"]["task_gpu_seconds"] < audit["costs"]["allocation_gpu_seconds"] < 600


def test_a_run_that_might_not_fit_before_the_wall_limit_never_starts(study):
    # 60 s of wall, less 10 of warning and 20 of cleanup: a run must start in the first 0.1 s.
    study.write(cap={"wall_minutes_per_allocation": 1, "payload_timeout_seconds": 29.9})
    assert study.claim(exit_code=1)["reason"] == "no_time_left"
    assert study.check(unresolved("no_time_left"))["untaken_claims"] == [0]


def test_a_first_run_that_uses_up_the_time_leaves_the_second_unstarted(study):
    spare_seconds = 25
    cap = {"wall_minutes_per_allocation": 10, "payload_timeout_seconds": 550 - spare_seconds}
    study.write("pause()", cap=cap, **pair())
    study.start("claim", 0)
    study.wait_for_pause()
    started = study.record("allocations/00001.json")["started_monotonic"]
    wait_for(lambda: time.monotonic() > started + spare_seconds)
    study.resume()
    study.check(FITS, unresolved("no_time_left"))


def test_allocations_that_took_nothing_count_against_the_gpu_hour_cap(study, nvml):
    # The cap is one wall time. An allocation that ends unseen is charged all of it.
    cap = {"wall_minutes_per_allocation": 60, "maximum_reserved_gpu_hours": 1}
    study.write(cap=cap)
    nvml.set(base_mib=5000)  # so it waits for idle GPUs
    running = study.start("run")
    wait_for((study.out / "allocations/00001.json").exists)
    study.process("claim").kill()
    assert running.wait(120) == 1
    nvml.set(base_mib=0)

    assert "maximum_reserved_gpu_hours: is spent" in study.run(exit_code=2).stderr
    assert study.claim(exit_code=1)["reason"] == "over_cap"
    assert study.check(unresolved("over_cap"))["untaken_claims"] == [0]
