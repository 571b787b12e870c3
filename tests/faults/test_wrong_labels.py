"""Runs that look like a result and are none, and results that look spoilt and are not."""

import hashlib
import json
import os
import shlex
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from support import fake_gpu
from support.campaigns import (
    RLVRAM,
    launches,
    outcomes,
    pair,
    rlvram_json,
    wait_for,
    write_protocol,
)
from support.nvml import TRAINER
from support.study import FITS, OUT_OF_MEMORY, unresolved

from rlvram.monitors.trace.read import parse_trace
from rlvram.results.store.campaign import open_campaign

pytestmark = pytest.mark.nvml
FIVE_STEPS = [{"configuration_id": "only", "total_training_steps": 5}]
FULL_DISK = "open('/dev/full', 'w', buffering=1).write('x\\n')"
SURVIVE = """
print("Traceback (most recent call last):\\n" + {error})
until(lambda: {error} in (evidence / "log.txt").read_text())
for number in 1, 2, 3:
    time.sleep(0.3)
    step(number)
time.sleep(0.3)
"""
TERMINATE = "import os; os.kill(os.getpid(), 15)"
RECOVER = "import fake_gpu; print(OUT_OF_MEMORY); time.sleep(0.3); fake_gpu.step(1)"
NCCL = "'[E ProcessGroupNCCL.cpp:563] [Rank 0] Watchdog caught collective operation timeout: x'"
ON_ONE_OF_TWO = {
    "allocation_gpus": 2,
    "configurations": [{"configuration_id": "a", "gpu_count": 1}],
}


def write_trainer(folder, code):
    """Returns the command."""
    imports = f"""
        import sys, time
        sys.path.append({str(Path(fake_gpu.__file__).parent)!r})
        from fake_gpu import OUT_OF_MEMORY, hold
    """
    (folder / "train.py").write_text(textwrap.dedent(imports) + textwrap.dedent(code))
    return f"{shlex.quote(sys.executable)} train.py"


def measure(line, folder):
    """Not through rlvram_json, which takes the command's traceback for one of ours."""
    argv = [*RLVRAM, "measure", "--json", "--", "sh", "-c", line]
    done = subprocess.run(argv, cwd=folder, capture_output=True, check=False)
    found = json.loads(done.stdout)
    assert done.returncode == int(found["state"] != "within_margin")
    return found


@pytest.mark.parametrize(
    ("survived", "ending", "expected"),
    [
        ("OUT_OF_MEMORY", FULL_DISK, unresolved("disk")),
        ("OUT_OF_MEMORY", f"sys.exit({NCCL})", unresolved("communication")),
        ("OUT_OF_MEMORY", "sys.exit(1)", unresolved("unknown")),
        ("'OSError: [Errno 28] No space left on device'", "sys.exit(OUT_OF_MEMORY)", OUT_OF_MEMORY),
        ("OUT_OF_MEMORY", "step(4); step(5)", FITS),
    ],
    ids=["disk", "communication", "silent", "memory", "none"],
)
def test_what_ended_the_run_decides_and_not_what_it_survived(study, survived, ending, expected):
    study.write(SURVIVE.format(error=survived) + ending, configurations=FIVE_STEPS)
    study.claim()
    [slot] = study.check(expected)["slots"]
    log = study.out / slot["folder"] / "log.txt"
    kind = rlvram_json("diagnose", log, "--exit-code", slot["exit_code"])["kind"]
    assert kind == ("none" if expected == FITS else slot["reason"])


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ([*TRAINER, "--oom"], OUT_OF_MEMORY),
        ([sys.executable, "-c", "[][0]"], unresolved("unknown")),
        (TRAINER, FITS),
    ],
    ids=["memory", "other", "none"],
)
def test_a_pipe_that_hides_the_exit_code_hides_no_failure(nvml, tmp_path, command, expected):
    found = measure(f"{shlex.join(command)} 2>&1 | tee log", tmp_path)
    assert (found["state"], found["reason"], found["exit_code"]) == (*expected, 0)


@pytest.mark.parametrize("pipe", ["| tee log", "| tail -n 5", "| grep step | tee log"])
@pytest.mark.parametrize("line", ["step:{} - loss:1", "step {}/9"])
def test_steps_that_a_pipe_held_back_show_no_recovery(nvml, tmp_path, pipe, line):
    trainer = f"""
        hold(20000)
        for number in 1, 2, 3:
            time.sleep(0.2)
            print({line!r}.format(number))
        sys.exit(OUT_OF_MEMORY)
    """
    found = measure(f"{write_trainer(tmp_path, trainer)} {pipe}", tmp_path)
    assert "out of memory" in found["diagnosis"]["evidence"][0]
    assert (found["state"], found["reason"]) in (OUT_OF_MEMORY, unresolved("unknown"))


def test_later_output_does_not_hide_that_an_unwatched_trainer_was_killed(nvml, tmp_path):
    trainer = write_trainer(tmp_path, f"hold(20000); time.sleep(1); {TERMINATE}")
    found = measure(f"{trainer.replace(' train.py', ' -I train.py')}; seq 5000", tmp_path)
    assert (found["state"], found["reason"]) == unresolved("unknown")
    assert "may have been killed" in found["detail"]


@pytest.mark.parametrize(
    ("options", "ending", "pipe", "expected"),
    [
        ("", "sys.exit(OUT_OF_MEMORY)", "| grep step | tee log", OUT_OF_MEMORY),
        ("-I", TERMINATE, "; true", unresolved("unknown")),
        ("", RECOVER, "", unresolved("unknown")),
    ],
    ids=["held_back_steps", "killed_unwatched", "recovered"],
)
def test_a_terminal_that_falls_behind_gives_no_wrong_label(
    nvml, tmp_path, options, ending, pipe, expected
):
    trainer = f"""
        hold(20000)
        print("more than the terminal's pipe holds\\n" * 2200, file=sys.stderr, flush=True)
        for number in 1, 2, 3:
            time.sleep(0.3)
            print(f"step:{{number}} - loss:1")
        {ending}
    """
    command = write_trainer(tmp_path, trainer).replace(" train.py", f" {options} train.py")
    argv = [*RLVRAM, "measure", "--json", "--", "sh", "-c", f"{command} {pipe}; : > ended"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(argv, cwd=tmp_path, **pipes) as process:
        wait_for((tmp_path / "ended").exists)
        time.sleep(3)  # nothing reads the terminal while rlvram finds how the job ended
        found = json.loads(process.communicate()[0])
    assert (found["state"], found["reason"]) == expected


@pytest.mark.parametrize(
    ("steps", "exit_code", "expected"),
    [
        (4, 0, FITS),
        (4, 1, unresolved("unknown")),
        (1, 0, unresolved("unknown")),
        (0, 0, OUT_OF_MEMORY),
    ],
)
def test_steps_that_are_printed_as_time_passes_show_one(nvml, tmp_path, steps, exit_code, expected):
    trainer = f"""
        hold(20000)
        time.sleep(0.3)
        print(OUT_OF_MEMORY, flush=True)
        for number in range({steps}):
            time.sleep(0.5)
            print(f"[rank0] Step {{number}}/9 loss=0.5", flush=True)
        sys.exit({exit_code})
    """
    found = measure(write_trainer(tmp_path, trainer), tmp_path)
    assert found["exit_code"] == exit_code
    assert (found["state"], found["reason"]) == expected


@pytest.mark.parametrize("event", ["{'step': 1, 'time': time.time()}", "{'stage': 'step'}"])
def test_an_event_that_is_flushed_after_the_error_is_no_progress(study, event):
    trainer = f"""
        events = open(os.environ["RLVRAM_EVENTS"], "a")
        events.write(json.dumps({event}) + "\\n")
        time.sleep(0.3)
        print(OUT_OF_MEMORY, flush=True)
        time.sleep(0.5)
        events.close()
        sys.exit(1)
    """
    study.write(trainer, configurations=FIVE_STEPS)
    study.claim()
    study.check(OUT_OF_MEMORY)


def test_an_error_after_the_last_step_counts_although_the_exit_code_is_0(study):
    study.write("step(1); print(OUT_OF_MEMORY); sys.exit(0)")
    study.claim()
    assert "out of memory" in study.check(unresolved("unclean_exit"))["slots"][0]["detail"]


@pytest.mark.parametrize(
    ("own", "other", "listed", "expected"),
    [
        (False, False, True, unresolved("gpu_unused")),
        (False, True, True, unresolved("wrong_gpu")),
        (True, True, True, unresolved("wrong_gpu")),
        (True, True, False, unresolved("wrong_gpu")),
        (True, False, True, FITS),
    ],
)
def test_a_run_must_use_its_own_gpus_and_no_other(nvml, tmp_path, own, other, listed, expected):
    if not listed:
        nvml.unsupport("processes")
    trainer = f"""
        given = os.environ["RLVRAM_GPU_UUIDS"]
        for uuid in {nvml.uuids[:2]}:
            if {own} if uuid == given else {other}:
                hold(20000, [uuid])
        time.sleep(0.8)
        until_sampled()
        step(1)
    """
    protocol = write_protocol(tmp_path, trainer, **ON_ONE_OF_TWO)
    audit = rlvram_json("run", protocol, "--out", tmp_path / "out")
    assert (audit["ok"], outcomes(audit)) == (True, [expected])


def test_a_run_on_two_gpus_that_uses_one_has_no_label_for_two(nvml, tmp_path):
    trainer = f"hold(20000, {nvml.uuids[:1]}); time.sleep(0.8); until_sampled(); step(1)"
    rows = [{"configuration_id": "a", "gpu_count": 2}]
    protocol = write_protocol(tmp_path, trainer, allocation_gpus=2, configurations=rows)
    audit = rlvram_json("run", protocol, "--out", tmp_path / "out")
    assert outcomes(audit) == [unresolved("gpu_unused")]
    assert nvml.uuids[1] in audit["slots"][0]["detail"]


@pytest.mark.parametrize(("mib", "listed_as"), [(30000, "compute"), (250, "graphics")])
def test_others_on_the_allocations_other_gpu_are_not_the_runs_doing(study, nvml, mib, listed_as):
    study.write("pause()", cap={"idle_timeout_seconds": 0.1}, **ON_ONE_OF_TWO)
    study.start("claim", 0)
    study.wait_for_pause()
    given = study.record("claims/00000/run-1/launch.json")["devices"][0]["index"]
    nvml.hold(os.getpid(), mib, gpus=[1 - given], listed_as=listed_as)
    time.sleep(0.3)
    study.resume()
    study.check(FITS)


def test_a_measured_command_that_shows_no_use_proves_nothing(nvml):
    found = rlvram_json("measure", "--", "sleep", "0.3", exit_code=1)
    assert (found["state"], found["reason"]) == unresolved("gpu_unused")


def test_a_display_that_grows_is_not_the_runs_use(nvml, tmp_path):
    nvml.hold(os.getpid(), 100, listed_as="graphics")
    with ThreadPoolExecutor() as pool:
        found = pool.submit(
            measure, "touch began; until sleep 1; [ -e grown ]; do :; done", tmp_path
        )
        wait_for((tmp_path / "began").exists)
        nvml.hold(os.getpid(), 200, listed_as="graphics")
        (tmp_path / "grown").touch()
    assert (found.result()["reason"], found.result()["devices"][0]["peak_mib"]) == (
        "gpu_unused",
        690,
    )


def test_memory_that_no_listed_process_owns_is_not_a_measured_commands(nvml):
    nvml.set(base_mib=20000)
    assert rlvram_json("measure", "--", *TRAINER, exit_code=1)["reason"] == "contaminated"


def test_slow_power_and_process_queries_delay_no_sample(nvml, tmp_path):
    nvml.set_gpu_count(8)
    nvml.set(power_delay_ms=100, processes_delay_ms=100)
    found = rlvram_json("measure", "--out", tmp_path / "m", "--", *TRAINER, "--seconds", 0.6)
    assert (found["state"], found["peak_mib"]) == ("within_margin", 20490)
    assert 55 in parse_trace((tmp_path / "m/run/trace.csv").read_bytes(), 8).power_watts


def test_memory_queries_that_are_slow_throughout_give_no_valid_trace(nvml):
    nvml.set_gpu_count(8)
    nvml.set(memory_delay_ms=100)
    found = rlvram_json("measure", "--", *TRAINER, "--seconds", 1.5, exit_code=1)
    assert found["reason"] == "invalid_trace"
    assert "Most samples" in found["detail"]


def test_a_driver_that_is_blocked_for_seconds_costs_no_result_by_default(study, nvml):
    study.write("time.sleep(1); pause(); time.sleep(5.5)")
    study.start("claim", 0)
    study.wait_for_pause()
    nvml.block_memory(5)
    study.resume()
    assert study.check(FITS)["slots"][0]["longest_gap_ms"] > 4000


@pytest.mark.slow
def test_an_update_that_a_blocked_driver_hid_is_not_within_the_margin(study, nvml):
    update = "stage('actor_update'); hold(40000); time.sleep(1); hold(20000); stage('weight_sync')"
    study.write(f"pause(); {update}; time.sleep(8)")
    study.start("claim", 0)
    study.wait_for_pause()
    nvml.block_memory(3)
    study.resume()
    assert "actor_update" in study.check(unresolved("invalid_trace"))["slots"][0]["detail"]


def test_memory_that_is_read_after_a_block_counts_for_the_later_stage(study, nvml):
    study.write("pause(); time.sleep(1); stage('actor_update'); use(35000)")
    claim = study.start("claim", 0)
    study.wait_for_pause()
    nvml.block_memory(3)
    study.resume()
    assert claim.wait(120) == 0
    stages = study.audit()["slots"][0]["stages"]
    assert stages["rollout"] < 35000 < stages["actor_update"]


def test_a_campaign_keeps_the_default_gap_that_it_began_with(study):
    study.write()
    study.claim()
    campaign = open_campaign(study.out)
    assert campaign.max_gap_ms == 10_000
    del campaign.header["default_max_gap_ms"]
    assert campaign.max_gap_ms == 1000


@pytest.mark.parametrize(
    ("disturb", "detail"),
    [
        (lambda nvml: nvml.hold(os.getpid(), 20000, [0], "graphics"), "not part of the run"),
        (lambda nvml: nvml.set(processes_delay_ms=600_000), "No list"),
        (lambda nvml: nvml.set(processes_error=999), "No list"),
    ],
    ids=["graphics", "no answer", "failing"],
)
def test_a_graphics_process_or_a_missing_list_takes_the_label_away(study, nvml, disturb, detail):
    study.write("pause()", cap={"idle_timeout_seconds": 0.1})
    claim = study.start("claim", 0)
    study.wait_for_pause()
    disturb(nvml)
    study.resume()
    wait_for((study.out / "claims/00000/run-1/exit.json").exists)
    nvml.heal()
    claim.wait(120)
    assert detail in study.check(unresolved("contaminated"))["slots"][0]["detail"]


def test_measure_with_no_list_of_processes_needs_gpus_that_were_idle(nvml):
    nvml.unsupport("processes")
    assert rlvram_json("measure", "--", *TRAINER)["state"] == "within_margin"
    nvml.set(base_mib=20000)
    assert rlvram_json("measure", "--", *TRAINER, exit_code=1)["reason"] == "contaminated"


def test_a_display_on_a_gpu_with_stale_utilization_costs_no_claim(nvml, tmp_path):
    nvml.set(utilization_percent=100, reserved_mib=726)
    nvml.hold(os.getpid(), 400, listed_as="graphics")
    [slot] = rlvram_json("run", write_protocol(tmp_path), "--out", tmp_path / "out")["slots"]
    assert (slot["state"], slot["peak_mib"]) == ("within_margin", 20000 + 726 + 400)
    assert "The peak includes its memory" in slot["notes"][0]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("data.write_text('edited'); data.write_text('pinned')", unresolved("pin_changed")),
        ("data.chmod(0o444)", FITS),
    ],
)
def test_a_pinned_file_must_not_be_written_to_during_a_run(study, change, expected):
    (study.folder / "rows.txt").write_text("pinned")
    pins = {"rows.txt": hashlib.sha256(b"pinned").hexdigest()}
    study.write(f"data = Path('rows.txt'); {change}", data_sha256=pins)
    study.claim()
    study.check(expected)


@pytest.mark.parametrize("moment", ["during the first", "between"])
def test_pins_hold_for_each_run_of_a_pair(study, nvml, moment):
    data = study.folder / "rows.txt"
    data.write_bytes(b"pinned")
    study.write("pause()", data_sha256={data.name: hashlib.sha256(b"pinned").hexdigest()}, **pair())
    claim = study.start("claim", 0)
    study.wait_for_pause()
    if moment == "between":
        claim.send_signal(signal.SIGSTOP)
        study.resume()
        wait_for((study.out / "claims/00000/run-1/exit.json").exists)
    data.write_bytes(b"edited")
    study.resume()
    claim.send_signal(signal.SIGCONT)
    first = FITS if moment == "between" else unresolved("pin_changed")
    audit = study.check(first, unresolved("configuration"))
    assert "rows.txt" in audit["slots"][1]["detail"]
    assert (len(launches(study.protocol)), audit["stopped"]) == (1, True)


@pytest.mark.parametrize(
    ("ending", "expected"), [("pass", FITS), ("sys.exit()", unresolved("interrupted"))]
)
def test_a_run_that_exited_with_0_just_before_a_signal_is_complete(study, ending, expected):
    study.write(f"pause(); {ending}")
    study.start("claim", 0)
    study.wait_for_pause()
    supervisor, trainer = study.process("supervisor"), study.process("trainer")
    supervisor.suspend()
    study.resume()
    wait_for(lambda: trainer.status() == psutil.STATUS_ZOMBIE)
    supervisor.terminate()
    supervisor.resume()
    study.check(expected)


@pytest.mark.parametrize(
    ("trainer", "runs"),
    [
        ("def broken(:", 2),
        ("sys.exit(f'cannot reach port {seed} in {os.getcwd()}/{os.getpid()}')", 2),
        ("sys.exit(['', 'one cause', 'another', 'a third', 'the last'][seed])", 4),
        ("raise KeyError(['', 'fp8', 'qwen3', 'a/b1', 'sm90'][seed])", 4),
        ("print(OUT_OF_MEMORY, flush=True); time.sleep(0.5); print('step 1')", 4),
        ("hold(100); time.sleep(0.3); step(1); sys.exit('late')", 4),
        ("sys.exit(OUT_OF_MEMORY)", 4),
        ("os.kill(os.getpid(), signal.SIGKILL)", 4),
    ],
    ids=[
        "syntax",
        "alike",
        "different",
        "different names",
        "perhaps memory",
        "after a step",
        "memory",
        "killed",
    ],
)
def test_two_runs_that_fail_alike_before_a_step_stop_the_campaign(nvml, tmp_path, trainer, runs):
    protocol = write_protocol(tmp_path, trainer, evaluation_seeds=[1, 2, 3, 4])
    audit = rlvram_json("run", protocol, "--out", tmp_path / "out", exit_code=None)
    assert 1 <= 4 - len(audit["untaken_claims"]) <= runs
    assert (audit["ok"], audit["stopped"], bool(audit["untaken_claims"])) == (True, *[runs < 4] * 2)


def test_failures_from_before_a_lifted_stop_no_longer_count(study):
    study.write("sys.exit('no licence')", evaluation_seeds=[1, 2, 3, 4])
    study.claim(0), study.claim(1)
    assert "no licence" in study.claim(2)["detail"]
    study.rlvram("stop", study.out, "--lift", "--reason", "mended")
    study.claim(2)
    assert not json.loads(study.rlvram("audit", study.out, "--json").stdout)["stopped"]
