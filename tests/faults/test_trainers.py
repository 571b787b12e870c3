"""Trainers that hang, linger, flood or lie."""

import json

import pytest
from support.campaigns import pair, write_protocol
from support.study import FITS, OUT_OF_MEMORY, unresolved

from rlvram.launch.supervisor.log_capture import HEAD_BYTES, TAIL_BYTES

DAEMON = """
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        hold(5000)
        time.sleep(600)
    os._exit(0)
until(lambda: ",25490," in (evidence / "trace.csv").read_text())
"""
HOSTILE_EVENTS = r"""
with open(os.environ["RLVRAM_EVENTS"], "ab") as events:
    events.write(b'\xff\x00\n[]\n' + b"[" * 200_000 + b"\n" + b"x" * 3_000_000 + b"\n")
    events.write(b'{"step": true}\n{"step": "1"}\n{"step": 1e999}\n{"step": -1}\n{"step": 2}\n')
    events.write(b'{"stage": "\\ud800\\u001b[2J../../x", "time": NaN}\n{"stage": {}}\n')
    events.write(b'{"state": "within_margin", "peak_mib": 1}\n')
"""


def test_a_trainer_that_hangs_and_ignores_term_is_killed(study):
    code = "signal.signal(signal.SIGTERM, signal.SIG_IGN); pause()"
    study.write(code, cap={"payload_timeout_seconds": 10})
    study.claim()
    assert study.check(unresolved("timeout"))["slots"][0]["exit_code"] == -9


def test_a_daemon_that_holds_a_gpu_is_ended_before_the_next_run(study):
    study.write(DAEMON, launch=1, **pair())
    study.claim()
    assert not study.processes()
    first, second = study.audit()["slots"]
    assert (first["reason"], first["peak_mib"]) == ("completed", 25490)
    assert (second["reason"], second["peak_mib"]) == ("completed", 20490)


def test_a_memory_failure_does_not_block_the_second_run(study):
    study.write("sys.exit(OUT_OF_MEMORY)", launch=1, **pair())
    study.claim()
    study.check(OUT_OF_MEMORY, FITS)


def test_a_hang_after_a_fatal_error_is_ended_and_labelled(study):
    # The stage is part of the error's unwinding only if it follows within a tenth of the timeout.
    # The supervisor is held still meanwhile, so that it cannot find the two further apart.
    code = """
        os.kill(os.getppid(), signal.SIGSTOP)
        print(OUT_OF_MEMORY)
        stage("weight_sync")
        os.kill(os.getppid(), signal.SIGCONT)
        pause()
    """
    study.write(code, hang_timeout_seconds=1)
    study.claim()
    study.check(OUT_OF_MEMORY)
    assert study.record("claims/00000/run-1/exit.json")["ended_by"] == "hang"


def test_an_error_that_the_trainer_recovers_from_ends_nothing(study):
    code = "print(OUT_OF_MEMORY)\nfor _ in range(30): stage('rollout'); time.sleep(0.2)"
    study.write(code, hang_timeout_seconds=4)
    study.claim()
    study.check(FITS)


def test_a_long_step_after_a_caught_error_ends_nothing(study):
    code = "print(OUT_OF_MEMORY)\nwhile time.process_time() < 3: pass"
    study.write(code, hang_timeout_seconds=1.5)
    study.claim()
    study.check(FITS)


@pytest.mark.slow
def test_a_hang_that_spins_is_labelled_after_ten_times_the_timeout(study):
    code = "print(OUT_OF_MEMORY)\nwhile True: pass"
    study.write(code, hang_timeout_seconds=1)
    study.claim()
    assert study.check(OUT_OF_MEMORY)["slots"][0]["seconds"] > 9


def test_a_flood_of_output_is_cut_around_its_deciding_line(study):
    flood = "for _ in range(40): print(('x' * 1023 + '\\n') * 1024, end='')"
    study.write(f"{flood}\nprint(OUT_OF_MEMORY)\n{flood.replace('40', '6')}\nsys.exit(1)")
    study.claim()
    study.check(OUT_OF_MEMORY)
    assert (
        study.out / "claims/00000/run-1/log.txt"
    ).stat().st_size < HEAD_BYTES + TAIL_BYTES + 9999


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (HOSTILE_EVENTS, FITS),
        (f"{HOSTILE_EVENTS}print('step:1 - done'); sys.exit()", unresolved("no_step_evidence")),
        (
            """open(os.environ["RLVRAM_EVENTS"], "a").write('{"step": 1'); sys.exit()""",
            unresolved("no_step_evidence"),
        ),
        (
            'path = evidence / "events.jsonl"; path.unlink(); os.mkfifo(path); sys.exit()',
            unresolved("no_step_evidence"),
        ),
        ("step(1); sys.exit(OUT_OF_MEMORY)", unresolved("unclean_exit")),
        ("os.killpg(0, signal.SIGTERM)", unresolved("unknown")),
    ],
    ids=["hostile", "hostile-no-step", "torn", "fifo", "bad-shutdown", "signals-its-group"],
)
def test_only_a_whole_step_in_a_file_and_a_clean_exit_complete_a_run(study, code, expected):
    study.write(code)
    study.claim()
    study.check(expected)
    assert "\x1b" not in study.rlvram("audit", study.out).stdout


def test_a_run_in_host_memory_is_ended_at_its_capacity(study):
    trainer = 'held = b"x" * (config["mib"] * 2**20)\ntime.sleep(600 if config["mib"] > 200 else 1)'
    study.protocol = write_protocol(
        study.folder,
        f"{trainer}\nstep(1)",
        device="host",
        device_capacity_mib=200,
        memory_margin_limit_mib=150,
        configurations=[{"configuration_id": f"holds-{mib}", "mib": mib} for mib in (20, 300)],
    )
    slots = json.loads(study.run("--json").stdout)["slots"]
    assert {slot["configuration_id"]: (slot["state"], slot["reason"]) for slot in slots} == {
        "holds-20": FITS,
        "holds-300": ("memory_failure", "over_capacity"),
    }
    assert not study.processes()
