"""`measure` in front of a real job: no fault of ours, and no mere warning, ends the command."""

import json
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from support.campaigns import RLVRAM, rlvram, rlvram_json

from rlvram.launch.supervisor.sampler_client import RestartedSampler
from rlvram.monitors.process_tree import is_running
from rlvram.monitors.trace.read import parse_trace

JOB = """
import json, os, pathlib, signal, sys, time

def note(number, _):
    if number in (signal.SIGTERM, signal.SIGINT):
        time.sleep(0.5)
    with open("signals", "a") as file:
        print(signal.Signals(number).name, file=file)
    if number in (signal.SIGTERM, signal.SIGINT):
        sys.exit(0)

for name in sys.argv[1:]:
    signal.signal(signal.Signals[name], note)
held = []
for step in range(1, 2000):
    held.append(b"x" * 2**20 * (step < 600))
    print("step", step, "." * 2000, flush=True)
    time.sleep(0.05)
    try:
        with open(os.environ["RLVRAM_EVENTS"], "a") as file:
            print(json.dumps({"stage": "rollout", "step": step}), file=file)
    except OSError:
        pass
    with open("steps", "a") as file:
        file.write(".")
    if os.path.exists("finish"):
        pathlib.Path("finished").touch()
        break
"""


def until(condition, seconds=40):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.03)
    return found


def undo_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


class Job:
    """A script under `measure`, which runs until it is told to finish."""

    def __init__(self, folder, handled=(), prologue="", options=(), **popen):
        self.folder, self.out = folder, folder / "m"
        (folder / "job.py").write_text(JOB)
        script = f"{prologue}\n{sys.executable} job.py {' '.join(handled)}\nexit $?\n"
        (folder / "run.sh").write_text(script)
        argv = [
            *RLVRAM,
            "measure",
            "--device",
            "host",
            "--out",
            "m",
            *options,
            "--",
            "bash",
            "run.sh",
        ]
        popen = {"stdout": subprocess.DEVNULL, "preexec_fn": undo_nohup} | popen
        self.front = subprocess.Popen(argv, cwd=folder, **popen)
        self.goes_on()
        self.processes = psutil.Process(self.front.pid).children(recursive=True)

    def ours(self, module):
        for process in psutil.Process(self.front.pid).children(recursive=True):
            with suppress(psutil.Error):
                if any(word.endswith(module) for word in process.cmdline()):
                    return process
        return None

    def text(self, name):
        return (self.folder / name).read_text() if (self.folder / name).exists() else ""

    def goes_on(self, steps=5):
        before = len(self.text("steps"))
        until(lambda: len(self.text("steps")) >= before + steps)

    def finish(self):
        self.goes_on()
        (self.folder / "finish").touch()
        until((self.folder / "finished").exists)
        until(lambda: not any(is_running(process.pid) for process in self.processes))
        return self.front.wait(30)

    def status(self):
        return rlvram_json("status", self.out)


@pytest.fixture
def start(tmp_path):
    jobs = []
    yield lambda *args, **options: jobs.append(Job(tmp_path, *args, **options)) or jobs[-1]
    for job in jobs:
        job.front.kill()
        job.front.wait()
        for process in job.processes:
            with suppress(psutil.Error):
                process.kill()


def test_status_and_report_work_while_it_runs_and_after(start, tmp_path):
    job = start(options=["--interval-ms", "10", "--limit-mib", "5000"])
    job.goes_on(30)
    found = job.status()
    assert (found["state"], found["reason"], found["stage"]) == ("unresolved", "running", "rollout")
    assert found["peak_mib"] > found["steps_done"] > 4
    assert found["growth"]["mib_per_step"] == pytest.approx(1, abs=0.1)
    assert found["growth"]["limit"]["step"] == pytest.approx(5000, rel=0.1)
    assert found["growth"]["limit"]["at"] > time.time() + 100
    assert "Latest stage: rollout" in rlvram("status", job.out).stdout
    rlvram("report", job.out, "--out", tmp_path / "page.html")
    assert job.finish() == 0
    assert job.status()["steps_done"] == len(job.text("steps"))


def test_a_lost_sampler_is_started_again_and_the_result_says_so(start):
    job = start()
    until(lambda: job.text("m/run/trace.csv").count("\n") > 3)
    first = job.ours("sampling.main")
    first.suspend()  # a new one can start so soon that there is no gap to see
    job.goes_on(5)
    first.kill()
    until(lambda: job.ours("sampling.main") not in (first, None))
    job.goes_on(20)
    assert job.finish() == 0
    found = job.status()
    assert found["longest_gap_ms"] > 150
    assert found["notes"] == [
        "The sampler was lost and started again once, and saw nothing meanwhile."
    ]
    assert job.text("m/run/trace.csv").count("seconds") == 1


def test_a_hung_sampler_is_replaced_and_its_torn_line_gives_no_figure(tmp_path):
    job = {"source": {"kind": "host"}, "uuids": ["host"], "spare_uuids": [], "interval_ms": 20}
    job |= {"resident_limit_mib": 0, "enforced_capacity_mib": None, "origin": time.monotonic()}
    job |= {"root_pid": os.getpid(), "folder": str(tmp_path), "events_path": str(tmp_path / "e")}
    job |= {"job_id": None, "gpu_lists": None}
    sampler, path = RestartedSampler(job, max_gap_ms=300), tmp_path / "trace.csv"
    first = sampler.pid
    until(lambda: sampler.keep_alive() or (path.exists() and path.read_text().count("\n") > 3))
    os.kill(first, signal.SIGSTOP)
    with path.open("a") as file:
        file.write("1.5,0,99999")
    until(lambda: sampler.keep_alive() or sampler.pid != first)
    assert sampler.wait_until_ready()
    assert "started again once" in sampler.stop(5)
    trace = parse_trace(path.read_bytes(), 1)
    assert trace.used_mib.max() < 99999
    assert "has no sample for" in trace.coverage(*trace.seconds[[0, -1]]).flaw(20, 1000)


def test_a_killed_supervisor_costs_only_the_measurement(start, tmp_path):
    with (tmp_path / "output").open("w") as output:
        job = start(["SIGUSR1"], stdout=output)
    job.ours("watcher").kill()
    job.goes_on(50)  # more output than a pipe holds
    job.front.send_signal(signal.SIGUSR1)
    until(lambda: job.text("signals") == "SIGUSR1\n")
    assert job.finish() == 2
    assert f"step {len(job.text('steps'))} " in job.text("output")
    found = job.status()
    assert (found["reason"], found["running"]) == ("interrupted", False)
    assert found["peak_mib"] > 0


@pytest.mark.parametrize(
    ("supervisor_too", "reason"), [(False, "completed"), (True, "interrupted")]
)
def test_the_command_outlives_a_kill_of_measure(start, supervisor_too, reason):
    job = start()
    if supervisor_too:
        job.ours("watcher").kill()
    job.front.kill()
    job.finish()
    assert job.status()["reason"] == reason


def test_a_broken_pipe_and_a_vanished_folder_do_not_end_it(start):
    job = start(stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    job.front.stdout.close()
    # The job may write its events file anew during a removal, which then fails.
    until(lambda: shutil.rmtree(job.out, ignore_errors=True) or not job.out.exists())
    assert job.finish() == 2
    with job.front.stderr as errors:
        assert b"left no record" in errors.read()


def test_a_disk_that_takes_no_more_does_not_end_it(start):
    job = start()
    for module in ("sampling.main", "watcher"):
        job.ours(module).rlimit(resource.RLIMIT_FSIZE, (40, 40))
    job.goes_on(25)
    assert job.finish() == 2
    assert job.status()["state"] == "unresolved"


def test_a_closed_terminal_does_not_end_it(start):
    terminal, theirs = pty.openpty()
    name = os.ttyname(theirs)
    job = start(
        prologue="trap : EXIT; exec >/dev/null",  # with this trap, bash catches HUP and exits
        stdout=theirs,
        start_new_session=True,
        preexec_fn=lambda: os.close(os.open(name, os.O_RDWR)),
    )
    os.close(theirs)
    os.close(terminal)
    job.finish()
    assert job.status()["reason"] == "completed"


def test_warnings_reach_whoever_handles_them_and_end_nothing(start):
    job = start(
        ["SIGUSR1", "SIGHUP"], prologue="echo 'torch.OutOfMemoryError: CUDA out of memory.'"
    )
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGUSR1, signal.SIGHUP):
        job.front.send_signal(number)
        job.goes_on(3)
    assert job.finish() == 0
    assert job.text("signals").split() == ["SIGUSR1", "SIGUSR1", "SIGHUP"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_request_to_stop_comes_once_and_leaves_time_to_save(start, number):
    job = start([number.name])
    job.front.send_signal(number)
    assert job.front.wait(30) == 1
    assert job.text("signals") == f"{number.name}\n"
    assert json.loads(job.text("m/run/result.json"))["reason"] == "interrupted"


def test_a_second_ctrl_c_ends_a_command_that_ignored_the_first(start):
    job = start(prologue="trap '' INT")
    job.front.send_signal(signal.SIGINT)
    job.goes_on(25)
    job.front.send_signal(signal.SIGINT)
    assert job.front.wait(30) == 1
    assert not any(is_running(process.pid) for process in job.processes)
