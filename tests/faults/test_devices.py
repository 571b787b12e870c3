"""Wrong nodes, busy GPUs, a failing driver and a stalled sampler."""

import os
import time

import pytest
from support.campaigns import pair, wait_for
from support.study import FITS, HELD_MIB, OUT_OF_MEMORY, unresolved

IMPATIENT = {"idle_timeout_seconds": 1}
GAP_SECONDS = 2
NOT_STARTED = unresolved("not_started")


def observed(study, kind):
    return f'"{kind}"' in (study.out / "claims/00000/run-1/observations.jsonl").read_text()


@pytest.mark.slurm
@pytest.mark.xdist_group("slurm-3")
@pytest.mark.parametrize(
    ("gpu", "options", "cause"),
    [
        ({"name": "NVIDIA H100 PCIe"}, [], "has NVIDIA H100 PCIe"),
        ({"capacity_mib": 81920}, [], "has GPUs of 81,920 MiB"),
        ({"mig": 1}, [], "MIG"),
        ({}, ["--mem=1G"], "has 1,024 MiB of host memory"),
        ({"memory_error": 15}, [], "NVML cannot describe"),
    ],
)
def test_a_wrong_node_burns_no_claim(study, slurm, nvml, gpu, options, cause):
    study.write(accelerator="NVIDIA A100-SXM4-40GB", host_memory_mib=4096)
    nvml.set(**gpu)
    study.sbatch(*options, study.write_script())
    slurm.wait_until_empty()
    audit = study.check(NOT_STARTED)
    assert cause in audit["slots"][0]["detail"]
    assert (audit["untaken_claims"], audit["stopped"]) == ([0], False)


@pytest.mark.parametrize("busy", [{"base_mib": 600}, {"processes_delay_ms": 600_000}])
def test_a_gpu_that_never_goes_idle_burns_no_claim(study, nvml, busy):
    study.write(cap=IMPATIENT, **pair())
    nvml.set([1], **busy)
    assert study.claim(exit_code=1)["reason"] == "not_idle"
    assert study.check(*[unresolved("not_idle")] * 2)["untaken_claims"] == [0]


def test_a_busy_gpu_does_not_take_the_other_claims_with_it(study, nvml):
    study.write(evaluation_seeds=[1, 2, 3], cap=IMPATIENT | {"max_concurrent_allocations": 2})
    nvml.hold(os.getpid(), 0, gpus=[0])
    study.run(exit_code=1)
    study.check(unresolved("not_idle"), FITS, FITS)
    nvml.hold(os.getpid(), None)
    study.run()
    study.check(FITS, FITS, FITS)


def test_gpus_that_stay_busy_after_the_first_run_block_the_second(study, nvml):
    study.write("pause()", cap=IMPATIENT, **pair())
    study.start("claim", 0)
    study.wait_for_pause()
    trainer = study.process("trainer")
    own = [nvml.uuids.index(trainer.environ()["RLVRAM_GPU_UUIDS"])]
    nvml.hold(trainer.pid, HELD_MIB - 600, own)  # so that the peak stays as it is
    nvml.set(own, base_mib=600)
    study.resume()
    study.check(FITS, unresolved("not_idle"))


@pytest.mark.parametrize("processes_listed", [True, False])
def test_gpus_are_checked_after_the_last_run_too(study, nvml, processes_listed):
    study.write("pause()", cap=IMPATIENT)
    if not processes_listed:
        nvml.unsupport("processes")
    study.start("claim", 0)
    study.wait_for_pause()
    nvml.hold(study.process("trainer").pid, HELD_MIB - 600)  # so that the peak stays as it is
    nvml.set(base_mib=600)
    study.resume()
    [slot] = study.check(FITS if processes_listed else unresolved("contaminated"))["slots"]
    assert "not idle after the run" in slot["notes"][-1]


@pytest.mark.parametrize("ending", ["pass", "sys.exit(OUT_OF_MEMORY)"])
def test_a_foreign_process_takes_the_label_away(study, nvml, ending):
    study.write(f"pause()\n{ending}", launch=1, **pair())
    study.start("claim", 0)
    study.wait_for_pause()
    nvml.hold(os.getpid(), 100)
    wait_for(lambda: observed(study, "foreign"))
    nvml.hold(os.getpid(), None)
    study.resume()
    study.check(unresolved("contaminated"), FITS)


def test_a_foreign_process_on_another_jobs_gpu_is_no_matter(study, nvml):
    study.write()
    nvml.hold(os.getpid(), 30000, gpus=[1])
    study.claim()
    study.check(FITS)


def test_a_driver_with_nothing_but_memory_readings_is_enough(study, nvml):
    study.write()
    nvml.unsupport("power", "utilization", "processes")
    study.claim()
    assert "unseen" in study.check(FITS)["slots"][0]["notes"][0]


@pytest.mark.parametrize(
    ("fault", "ending", "expected"),
    [
        ("failing", "pass", unresolved("invalid_trace")),
        ("blocking", "pass", unresolved("invalid_trace")),
        ("stalled sampler", "pass", unresolved("invalid_trace")),
        ("blocking", "sys.exit(OUT_OF_MEMORY)", OUT_OF_MEMORY),
        ("blocking", "# above", ("above_margin", "completed")),
    ],
)
def test_a_hole_in_the_trace_takes_away_only_within_margin(study, nvml, fault, ending, expected):
    keys = {"max_trace_gap_ms": GAP_SECONDS * 1000}
    keys |= {"memory_margin_limit_mib": HELD_MIB} if ending == "# above" else {}
    study.write(f"pause()\n{ending}", **keys)
    study.start("claim", 0)
    study.wait_for_pause()
    sampler = study.process("sampler")
    start = {
        "failing": nvml.fail_memory,
        "blocking": lambda: nvml.block_memory(600),
        "stalled sampler": sampler.suspend,
    }
    start[fault]()
    time.sleep(GAP_SECONDS + 0.5)  # the length of the fault; longer does no harm
    nvml.heal()
    sampler.resume()
    study.resume()
    [slot] = study.check(expected)["slots"]
    assert "no sample for" in " ".join([slot["detail"], *slot["notes"]])
    assert slot["longest_gap_ms"] > GAP_SECONDS * 1000


def test_a_driver_that_never_answers_again_does_not_hold_the_allocation(study, nvml):
    study.write("pause()", max_trace_gap_ms=GAP_SECONDS * 1000, cap=IMPATIENT, **pair())
    claim = study.start("claim", 0)
    study.wait_for_pause()
    nvml.block_memory(3600)
    study.resume()
    assert claim.wait(120) == 1
    audit = study.check(unresolved("invalid_trace"), unresolved("not_idle"))
    assert "gave no answer" in audit["slots"][1]["detail"]
