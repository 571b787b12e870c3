"""How a job ended does not depend on the moments at which `measure` happens to look at it."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from rlvram.launch.payload import startup
from rlvram.launch.supervisor.job import follower as follower_module
from rlvram.launch.supervisor.job import programs as programs_module
from rlvram.launch.supervisor.job import trainers as trainers_module
from rlvram.launch.supervisor.job.leftovers import Leftovers
from rlvram.launch.supervisor.job.programs import Programs
from rlvram.launch.supervisor.job.trainers import trainers_ending
from rlvram.launch.supervisor.relayed_log import RelayedLog
from rlvram.monitors.process_tree import seconds_since_boot

PAUSE = "print(flush=True); input()\n"
SHELL_PAUSE = "echo; read -r"
FILES = {
    "train.py": PAUSE,
    "crash.py": "raise KeyError\n",
    "fail.py": f"{PAUSE}raise KeyError\n",
    "launch.py": "import subprocess, sys; subprocess.run(['python', *sys.argv[1:]])\n",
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
        # A supervisor leaves these to its exit. Here they would pile up past select's limit.
        for end in (
            "write_end",
            "_from_command",
            "_to_log",
            "_read_end",
            "_closed",
            "_relay_closed",
        ):
            stack.callback(os.close, getattr(self.log, end))
        stack.enter_context(self.log.standby)
        stack.callback(self.log.standby.kill)
        stack.callback(self.log.close)
        self.programs = Programs(self.log, on_host=False)
        stack.callback(os.close, self.programs.reports._descriptor)
        self.strangers = {child.pid for child in psutil.Process().children(recursive=True)}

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
        self.programs.update({*self.strangers, *unseen}, set(on_gpu), {})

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


def test_a_python_that_lacks_the_name_of_the_boot_clock_still_reports(job):
    """conda-forge's Python 3.10.12 is one."""
    job.train()
    payload = Path(startup.__path__[0]).parent
    (job.folder / "old.py").write_text(
        f"import os, sys, time\ndel time.CLOCK_BOOTTIME\nsys.path.append({str(payload)!r})\n"
        "import rlvram_endings\nrlvram_endings.install(os.environ['RLVRAM_ENDINGS'])\n"
        "raise KeyError\n"
    )
    job.start("python -E old.py").wait()
    assert "old.py" in job.failure()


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

    def read_after_its_end():
        monkeypatch.undo()
        launcher.communicate(b"\n")
        return job.programs.reports.new()

    monkeypatch.setattr(job.programs.reports, "new", read_after_its_end)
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


def test_a_crash_inside_the_trainer_does_not_count_if_it_follows_the_last_poll(job):
    trainer = job.start(f'python -c "{PAUSE}import launch" crash.py')
    job.poll(on_gpu=[trainer.pid])
    trainer.communicate(b"\n")
    assert not job.failure()


def test_a_server_that_crashes_between_two_polls_is_still_a_server(job):
    job.train()
    (job.folder / "sglang").mkdir()
    (job.folder / "sglang/__init__.py").touch()
    (job.folder / "sglang/launch_server.py").write_text(FILES["crash.py"])
    job.start("python -m sglang.launch_server").wait()
    assert not job.failure()


def test_verl_that_fails_between_two_polls_is_still_a_trainer(job):
    job.start("python crash.py actor_rollout_ref.model.path=x").wait()
    job.train()
    assert "The trainer crash.py" in job.failure()


@pytest.mark.parametrize("polls", ["during", "during and after", "none"])
@pytest.mark.parametrize("text", ["python fail.py", "python launch.py fail.py"])
def test_a_trainer_counts_if_it_ends_before_its_gpu_is_heard_of(job, text, polls):
    first = job.start(text)
    (trainer,) = psutil.Process(first.pid).children() or [first]
    if "during" in polls:
        job.poll()
    first.communicate(b"\n")
    if "after" in polls:
        job.poll()
    job.poll(on_gpu=[trainer.pid])
    job.train()
    assert "The trainer fail.py" in job.failure()


def test_a_killed_trainer_is_no_server_of_its_own_helper_that_no_poll_saw(job):
    (job.folder / "helped.py").write_text(f"{PAUSE}import launch\n{PAUSE}")
    trainer = job.start("python helped.py train.py")
    job.poll(on_gpu=[trainer.pid])
    go_to_the_next_pause(trainer)
    (helper,) = psutil.Process(trainer.pid).children()
    go_to_the_next_pause(trainer)
    job.poll(on_gpu=[helper.pid])
    trainer.kill()
    trainer.wait()
    assert "a signal ended it" in job.failure()


def test_errors_are_looked_for_again_after_an_exec(job):
    wrapper = job.start(f"exec -a env bash -c '{SHELL_PAUSE}; exec python -E fail.py 2> /dev/null'")
    job.poll()
    go_to_the_next_pause(wrapper)
    job.poll(on_gpu=[wrapper.pid])
    wrapper.communicate(b"\n")
    assert "is not known" in job.failure()


def go_to_the_next_pause(process):
    os.write(process.stdin.fileno(), b"\n")
    process.stdout.readline()


def test_a_shell_may_report_a_kill_after_the_poll_that_saw_it(job):
    trainer = job.start("python -E train.py")
    job.poll(on_gpu=[trainer.pid])
    trainer.terminate()
    trainer.wait()
    job.poll()
    os.write(job.log.write_end, b"Terminated\n")
    assert "may have been killed" in job.failure()


def test_another_trainers_steps_do_not_hide_an_error(job):
    failing, other = job.start("python -E fail.py"), job.start("python train.py")
    job.poll(on_gpu=[failing.pid, other.pid])
    failing.communicate(b"\n")
    os.write(job.log.write_end, b"step:5 - actor/lr:0.1\nstep:6 - actor/lr:0.1\n")
    assert "right after an error" in job.failure()


def test_an_error_that_python_ignores_at_exit_fails_no_trainer_beside_another(job):
    untidy = "class Untidy:\n    def __del__(self): raise KeyError\nleft = Untidy()\n"
    (job.folder / "untidy.py").write_text(untidy + PAUSE)
    trainer, other = job.start("python -E untidy.py"), job.start("python train.py")
    job.poll(on_gpu=[trainer.pid, other.pid])
    trainer.communicate(b"\n")
    assert not job.failure()
    assert b"Exception ignored" in job.log.lines_since(0)


def test_a_sleep_that_ended_in_the_trainers_first_tick_did_not_kill_it(job):
    sleep = job.start(f"exec -a sleep bash -c '{SHELL_PAUSE}'")
    job.poll()
    slept = job.programs.owner_of(sleep.pid)
    sleep.communicate(b"\n")
    trainer = job.start("python -E train.py")
    job.poll(on_gpu=[trainer.pid])
    slept.last_seen = job.programs.owner_of(trainer.pid).started + 0.001
    trainer.communicate(b"\n")
    assert not job.failure()


def test_the_poll_that_sees_a_trainer_end_takes_no_helper_for_it(job):
    job.programs = Programs(job.log, on_host=True)
    trainer = job.start(f"python -c \"held = b'x' * 10**8; {PAUSE}\"")
    helper = job.start("python train.py")
    job.poll()
    trainer.communicate(b"\n")
    job.poll()
    helper.kill()
    helper.wait()
    job.poll()
    assert [program.pid for program in job.programs.ended if program.is_trainer] == [trainer.pid]


def test_srun_is_a_trainer_however_soon_its_step_reaches_a_gpu(job, monkeypatch):
    srun = job.start(f"exec -a srun bash -c '{SHELL_PAUSE}'")
    job.poll(on_gpu=[os.getppid()])
    monkeypatch.setattr(trainers_module, "_DRIVER_SECONDS", 0)
    job.poll()
    assert job.programs.owner_of(srun.pid).is_trainer


def test_a_server_is_excused_if_both_end_in_the_middle_of_a_poll(job, monkeypatch):
    server = job.start("python train.py")
    time.sleep(0.01)  # one tick
    client = job.start("python train.py")
    job.poll(on_gpu=[server.pid, client.pid])
    status_of, running = programs_module.process_status, programs_module.process_status(client.pid)

    def read_the_client_first(pid):
        if client.returncode is None:
            client.communicate(b"\n")
            server.kill()
            server.wait()
        return running if pid == client.pid else status_of(pid)

    with monkeypatch.context() as patch:
        patch.setattr(programs_module, "process_status", read_the_client_first)
        job.poll()
    assert not job.failure()


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def follower(job):
    follower = follower_module.JobFollower(
        job.folder, job.log, False, lambda: job.strangers, lambda: None
    )
    job.programs = follower._programs
    yield follower
    follower.close(0)


def test_a_trainers_end_does_not_wait_for_the_next_poll(job, follower, monkeypatch):
    first, second = job.start("python train.py"), job.start("python train.py")
    follower.note_gpu_pids([first.pid, second.pid])
    until(lambda: sum(program.is_trainer for program in job.programs.live) == 2)
    monkeypatch.setattr(follower_module, "_PAUSE_GROWTH", 10**6)
    monkeypatch.setattr(follower_module, "_CALM_PAUSE_SECONDS", 600)
    sleep, pauses = follower._sleep, []
    monkeypatch.setattr(
        follower, "_sleep", lambda seconds: pauses.append(seconds) or sleep(seconds)
    )
    follower.note_gpu_pids([])
    until(lambda: 600 in pauses)
    first.kill()
    until(lambda: any(program.ended for program in job.programs.ended))
    second.communicate(b"\n")
    assert "a signal ended it" in follower.close(0)[0]["trainer_failure"]["detail"]


def test_a_loop_that_changes_at_every_poll_does_not_hold_the_end_back(job, follower, monkeypatch):
    job.start(f"exec -a tail bash -c '{SHELL_PAUSE}'")
    update = job.programs.update
    monkeypatch.setattr(job.programs, "update", lambda *news: update(*news) or True)
    follower.note_exits({}, includes_script=True)
    until(lambda: follower.awaited == [])
