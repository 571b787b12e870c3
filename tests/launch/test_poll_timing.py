"""How a job ended does not depend on the moments at which `measure` happens to look at it."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from rlvram.launch.payload import startup
from rlvram.launch.supervisor.job import programs as programs_module
from rlvram.launch.supervisor.job.leftovers import Leftovers
from rlvram.launch.supervisor.job.program import seconds_since_boot
from rlvram.launch.supervisor.job.programs import Programs
from rlvram.launch.supervisor.job.trainers import trainers_ending
from rlvram.launch.supervisor.relayed_log import RelayedLog

PAUSE = "print(flush=True); input()\n"
SHELL_PAUSE = "echo; read -r"
FILES = {
    "train.py": PAUSE,
    "crash.py": "raise KeyError\n",
    # Python has reported the error when it collects this object, but not yet the exit code.
    "lingering.py": (
        "import os\nclass Pause:\n    def __del__(self, write=os.write, read=os.read):\n"
        "        write(1, b'\\n'); read(0, 1)\npause = Pause()\nraise KeyError\n"
    ),
}


class Job:
    """Commands that stand still at their pauses, so that a test chooses what each poll sees."""

    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.log = RelayedLog(folder / "log.txt", False, lambda: None)
        stack.callback(self.log.standby.wait)
        stack.callback(self.log.standby.kill)
        stack.callback(self.log.close)
        self.programs = Programs(self.log, on_host=False)
        self._strangers = {child.pid for child in psutil.Process().children(recursive=True)}

    def start(self, text):
        """Run a line of bash as far as its first pause, or its end."""
        variables = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": startup.__path__[0],
            "RLVRAM_ENDINGS": self.programs.reports.path,
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log.write_end}
        process = subprocess.Popen(["bash", "-c", text], cwd=self.folder, env=variables, **pipes)
        self._stack.enter_context(process).stdout.readline()
        return process

    def poll(self, on_gpu=(), unseen=()):
        self.programs.update({*self._strangers, *unseen}, set(on_gpu), {})

    def train(self):
        """Run a trainer that ends well, and return its program."""
        trainer = self.start("python train.py")
        self.poll(on_gpu=[trainer.pid])
        program = self.programs.owner_of(trainer.pid)
        trainer.communicate(b"\n")
        self.poll()
        return program

    def failure(self):
        self.poll()
        ending, _ = trainers_ending([*self.programs.ended, *self.programs.live])
        return ending["trainer_failure"]["detail"] if "trainer_failure" in ending else ""


@pytest.fixture
def job(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    with ExitStack() as stack:
        yield Job(tmp_path, stack)


def test_a_crash_counts_after_the_trainer_and_not_before(job):
    job.start("python crash.py").wait()
    job.train()
    assert not job.failure()
    job.start("python crash.py").wait()
    assert "crash.py" in job.failure()


def test_a_crash_counts_if_its_process_was_last_seen_as_a_shell(job):
    job.train()
    shell = job.start(f"{SHELL_PAUSE}; exec python crash.py")
    job.poll()
    shell.communicate(b"\n")
    assert "crash.py" in job.failure()


def test_a_crash_counts_if_a_poll_falls_between_its_error_and_its_exit(job):
    job.train()
    crashing = job.start("python lingering.py")
    job.poll(unseen=[crashing.pid])
    crashing.communicate(b"\n")
    assert "lingering.py" in job.failure()


def test_a_crash_below_a_launcher_counts_if_it_comes_during_a_poll(job, monkeypatch):
    job.train()
    launch = "import subprocess; subprocess.run(['python', 'lingering.py'])"
    launcher = job.start(f'python -c "{launch}"')
    read = job.programs.reports.new
    with monkeypatch.context() as patch:
        patch.setattr(job.programs.reports, "new", lambda: launcher.communicate(b"\n") and read())
        job.poll()
    assert "lingering.py" in job.failure()


def test_a_crash_counts_however_many_programs_follow(job, monkeypatch):
    monkeypatch.setattr(programs_module, "_MOST_ENDED_KEPT", 1)
    job.programs = Programs(job.log, on_host=False)
    job.train()
    job.start("python crash.py").wait()
    later = job.start(SHELL_PAUSE)
    job.poll()
    later.communicate(b"\n")
    assert "crash.py" in job.failure()


def start_in_the_trainers_last_tick(job, text):
    """The kernel rounds a start down to a tick, so it can seem to precede the trainer's end."""
    trainer, process = job.train(), job.start(text)
    job.poll()
    trainer.last_seen = job.programs.owner_of(process.pid).started + 0.001
    return process


def test_a_crash_counts_if_it_began_in_the_trainers_last_tick(job):
    start_in_the_trainers_last_tick(job, "python lingering.py").communicate(b"\n")
    assert "lingering.py" in job.failure()


def test_a_killed_trainer_that_began_in_that_tick_is_no_server(job):
    second = start_in_the_trainers_last_tick(job, "python train.py")
    job.poll(on_gpu=[second.pid])
    second.kill()
    second.wait()
    assert "a signal ended it" in job.failure()


def test_a_leftover_that_began_in_that_tick_may_be_the_job(job):
    second = start_in_the_trainers_last_tick(job, "python train.py")
    leftovers = Leftovers(job.programs, job.folder, job.log)
    assert [program.pid for program in leftovers.cut_short()] == [second.pid]


def test_a_timeout_counts_if_it_comes_during_a_poll(job, monkeypatch):
    limited = job.start("timeout 600 python -E train.py")
    (trainer,) = psutil.Process(limited.pid).children()
    job.poll(on_gpu=[trainer.pid])
    status_of = programs_module.process_status

    def stall_until_it_is_due(pid):
        limited.terminate()
        limited.wait()
        monkeypatch.setattr(programs_module, "seconds_since_boot", lambda: due)
        return status_of(pid)

    due = seconds_since_boot() + 600
    monkeypatch.setattr(programs_module, "process_status", stall_until_it_is_due)
    assert "`timeout`" in job.failure()
