"""`measure` judges a script by its trainer: wherever that runs, and whatever hides its end."""

import json
import math
import os
import pickle
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import fake_gpu
from support.campaigns import RLVRAM, rlvram_json

from rlvram.launch.supervisor.job import leftovers
from rlvram.launch.supervisor.job.kinds import Kind, kind_of, time_limit_seconds
from rlvram.monitors.process_tree import is_running
from rlvram.results.store.records import LOG

pytestmark = pytest.mark.nvml

# It ends as its first argument says, after as many steps as its second.
TRAINER = """
import os, signal, sys, time, traceback
import fake_gpu

ending, steps = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 2
for step in range(1, steps + 1):
    fake_gpu.hold(1000 * step, os.environ.get("ON", "").split() or None)
    time.sleep(0.25)
    fake_gpu.step(step)
OutOfMemoryError = type("OutOfMemoryError", (Exception,), {"__module__": "torch"})
shortage = OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
time.sleep(0.25)
if ending == "oom":
    raise shortage
if ending == "hydra":
    try:
        raise shortage
    except Exception:
        traceback.print_exc()
        sys.exit(1)
if ending == "bug":
    raise KeyError("reward")
if ending == "silent":
    raise SystemExit(3)
if ending == "killed":
    os.kill(os.getpid(), signal.SIGTERM)
if ending == "hasty":
    os._exit(0)
"""
# It holds the supervisor still, so that no poll falls between its error and its last step.
RECOVERING_TRAINER = """
import sys, time
from pathlib import Path
import fake_gpu, psutil

fake_gpu.hold(1000)
print("begun", file=sys.stderr)
while "begun" not in Path(sys.argv[2]).read_text():
    time.sleep(0.05)
supervisor = psutil.Process(int(sys.argv[1]))
supervisor.suspend()
while supervisor.status() != psutil.STATUS_STOPPED:
    time.sleep(0.01)
print(fake_gpu.OUT_OF_MEMORY, file=sys.stderr)
time.sleep(0.25)
fake_gpu.step(1)
supervisor.resume()
"""
SERVER = """
import os, sys, time
import fake_gpu
if sys.argv[1:]:
    fake_gpu.hold(int(sys.argv[1]))
open("server.pid", "w").write(str(os.getpid()))
time.sleep(600)
"""
LAUNCHER = """
import subprocess, sys
subprocess.run([sys.executable, sys.argv[1], *sys.argv[2:]], stderr=subprocess.DEVNULL)
"""
# As Ray's actor does, it runs the job's command in a shell and then stays.
RAY_JOB = "(exec -a ray::JobSupervisor perl -e 'system qw(bash -c), @ARGV; sleep 600' --"
UNWATCHED = "export PYTHONPATH=/elsewhere\n"
WAIT_FOR_SERVER = "until [ -s server.pid ]; do sleep 0.05; done"


@pytest.fixture
def script(nvml, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fake_gpu.py").write_text(Path(fake_gpu.__file__).read_text())
    (tmp_path / "train.py").write_text(TRAINER)
    (tmp_path / "launch.py").write_text(LAUNCHER)
    (tmp_path / "server.py").write_text(SERVER)

    def write(text):
        (tmp_path / "run.sh").write_text(f"{text}\n")
        return ["--out", "m", "--", "bash", "run.sh"]

    return write


def measure(arguments, exit_code=None):
    done = subprocess.run([*RLVRAM, "measure", "--json", *arguments], capture_output=True)
    assert b"rlvram/" not in done.stderr  # the trainer's tracebacks pass through, but none of ours
    assert exit_code in (None, done.returncode), done.stdout
    return json.loads(done.stdout)


def outcome(found):
    return found["state"], found["reason"]


@pytest.mark.parametrize(
    "text",
    [
        "python train.py well 6 > log 2>&1 &",
        "python train.py well 1; (sleep 1; setsid nohup python train.py well 6) >/dev/null 2>&1 &",
        "python train.py well 6 > log 2>&1 &\npython train.py well 1",
        "python -c \"import subprocess; subprocess.Popen('python train.py well 6'.split())\"",
        "python train.py well 1 & (while kill -0 $!; do sleep 1; done; python train.py well 6) &",
        f"{RAY_JOB} 'touch begun; python train.py well 1; sleep 2; python train.py well 6') &\n"
        "until [ -e begun ]; do sleep 0.05; done",
    ],
    ids=[
        "background",
        "later daemon",
        "beside a shorter one",
        "left by a launcher",
        "queued",
        "Ray job",
    ],
)
def test_a_trainer_that_outlives_its_script_is_measured_to_its_end(script, text):
    found = measure(script(text), exit_code=0)
    assert (found["state"], found["steps_done"], found["peak_mib"]) == ("within_margin", 6, 6490)
    assert not [note for note in found["notes"] if "train.py" in note]


def test_servers_and_loops_are_ended_and_named_after_a_background_trainer(script):
    text = "python server.py &\nwhile true; do date; sleep 1; done > gpu.log &\nsleep 999 &\n"
    found = measure(script(f"{text}{WAIT_FOR_SERVER}\npython train.py well > log 2>&1 &"), 0)
    pid = int(Path("server.pid").read_text())
    assert (found["state"], found["steps_done"]) == ("within_margin", 2)
    assert not is_running(pid)
    (note,) = [note for note in found["notes"] if "were ended" in note]
    assert all(name in note for name in (f"server.py (pid {pid})", "sleep (pid", "bash (pid"))


def test_a_program_that_may_be_the_job_is_never_cut_short_into_a_result(script, tmp_path):
    impatient = tmp_path / "patch/sitecustomize.py"
    impatient.parent.mkdir()
    impatient.write_text(
        "import sys\nif 'rlvram.launch.supervisor.watcher' in sys.orig_argv:\n"
        f"    import {leftovers.__name__} as rule\n    rule.UNKNOWN_SECONDS = 1\n"
    )
    search_path = os.pathsep.join(filter(None, [str(impatient.parent), os.getenv("PYTHONPATH")]))
    command = [*RLVRAM, "measure", *script("python train.py well 1\npython server.py 500 &")]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": search_path}, check=False)
    found = rlvram_json("status", "m")
    assert (done.returncode, *outcome(found)) == (1, "unresolved", "interrupted")
    assert found["detail"].startswith("server.py")


@pytest.mark.parametrize("then", ["TERM", "kill the supervisor"])
def test_a_background_trainer_gets_signals_and_outlives_our_faults(script, then):
    command = [*RLVRAM, "measure", *script("setsid python server.py 500 > log 2>&1 &")]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as front:
        assert "waiting for" in front.stderr.readline()
        while not (Path("server.pid").exists() and Path("server.pid").read_text()):
            time.sleep(0.05)
        trainer = psutil.Process(int(Path("server.pid").read_text()))
        if then == "TERM":
            front.send_signal(signal.SIGTERM)
            assert (front.wait(30), is_running(trainer.pid)) == (1, False)
        else:
            trainer.parent().kill()
            assert (front.wait(30), is_running(trainer.pid)) == (2, True)
            trainer.kill()
    assert rlvram_json("status", "m")["reason"] == "interrupted"


@pytest.mark.parametrize(
    ("text", "reason", "detail"),
    [
        ("python train.py oom > log 2>&1", "gpu_memory", "CUDA out of memory"),
        ("python train.py hydra > /dev/null 2>&1", "gpu_memory", "CUDA out of memory"),
        ("python train.py oom >> log 2>&1 &", "gpu_memory", "CUDA out of memory"),
        (UNWATCHED + "python train.py oom > log 2>&1", "gpu_memory", "CUDA out of memory"),
        ("python launch.py train.py bug", "unknown", "train.py (pid"),
        ("python launch.py train.py killed", "unknown", "a signal ended it"),
        ("for e in oom well; do python train.py $e &> log; done", "gpu_memory", "CUDA out"),
        ("python train.py well; python launch.py 2> /dev/null", "unknown", "launch.py (pid"),
        ("timeout 3 python train.py well 99 & python train.py well; wait", "unknown", "`timeout`"),
        (UNWATCHED + "timeout 3 python train.py well 99 2>&1 | tee log", "unknown", "`timeout`"),
        (UNWATCHED + "python train.py well 99 & sleep 3; kill $!; wait", "unknown", "been killed"),
        (UNWATCHED + "python train.py killed", "unknown", "been killed"),
        ("python train.py silent | cat", "unknown", "exit code 3"),
        ("exec 2> /dev/null; python train.py killed", "unknown", "a signal ended it"),
        (UNWATCHED + "python train.py bug 2>&1 | tee log", "unknown", ""),
        (UNWATCHED + "python train.py oom 2>&1 | grep step", "unknown", "is not known"),
    ],
)
def test_a_failure_that_the_script_hides_is_never_complete(script, text, reason, detail):
    found = measure(script(f"{text}\necho done"), exit_code=1)
    assert (found["reason"], found["exit_code"]) == (reason, 0)
    assert detail in found["detail"]
    assert rlvram_json("status", "m")["state"] == found["state"]


@pytest.mark.parametrize(
    "text",
    [
        f"echo '{fake_gpu.OUT_OF_MEMORY}' > log; {UNWATCHED} python train.py well >> log 2>&1",
        UNWATCHED + "sleep 0.3; python train.py well 2>&1 | tee log & wait",
        "python -c 'import no' 2> /dev/null; python train.py hasty &> /dev/null; python -c 1/0",
        f"python server.py 500 &\n{WAIT_FOR_SERVER}; python train.py well; kill -9 $!; wait",
    ],
    ids=["old log", "tee", "helpers fail", "server killed"],
)
def test_a_trainer_that_ended_well_keeps_its_label(script, text):
    assert outcome(measure(script(f"{text}\necho done"))) == ("within_margin", "completed")


def test_an_error_that_a_poll_logs_after_the_step_that_survived_it_gives_no_label(script):
    Path("recover.py").write_text(RECOVERING_TRAINER)
    found = measure(script(f"python recover.py $PPID m/run/{LOG} 2> log"), exit_code=1)
    assert outcome(found) == ("unresolved", "unknown")


@pytest.mark.parametrize("unsupported", [(), ["processes"]], ids=["listed", "with no pids"])
def test_a_gpu_that_the_script_shows_again_takes_the_label_away(script, nvml, unsupported):
    nvml.unsupport(*unsupported)
    both = f"ON='{nvml.uuids[0]} {nvml.uuids[1]}'"
    found = measure(script(f"CUDA_VISIBLE_DEVICES=0,1 {both} python train.py well"), exit_code=1)
    assert outcome(found) == ("unresolved", "wrong_gpu")
    assert nvml.uuids[1] in found["detail"]
    assert "CUDA_VISIBLE_DEVICES" in found["detail"]


def test_with_no_pids_growth_on_a_gpu_that_the_script_shows_is_the_jobs(script, nvml):
    nvml.unsupport("processes")
    grow = f"import fake_gpu; fake_gpu.set_hold({str(nvml.state_file)!r}, {os.getpid()}, [1], 9000)"
    text = f'python -c "{grow}"; CUDA_VISIBLE_DEVICES=0,1 python train.py well 6'
    assert outcome(measure(script(text))) == ("unresolved", "wrong_gpu")


@pytest.mark.parametrize("unsupported", [(), ["processes"]], ids=["listed", "with no pids"])
def test_someone_elses_job_on_a_hidden_gpu_does_not(script, nvml, unsupported):
    nvml.unsupport(*unsupported)
    grow = f"import fake_gpu; fake_gpu.set_hold({str(nvml.state_file)!r}, {os.getpid()}, [1], 9000)"
    found = measure(script(f'python -c "{grow}"; python train.py well'))
    assert outcome(found) == ("within_margin", "completed")


@pytest.mark.slurm
@pytest.mark.xdist_group("slurm-3")
def test_in_a_slurm_job_the_allocation_lasts_as_long_as_the_trainer(script, slurm, nvml):
    jobs = {
        "background": "python train.py well 6 > a.log 2>&1 &",
        "hidden": "python train.py hydra > b.log 2>&1; echo done",
        "step": "srun python train.py well 6 &",
        "failed step": "srun --output=c.log python train.py bug 6; echo done",
        "shown": f"ON=$RLVRAM_GPU_UUIDS\\ {nvml.uuids[-1]} python train.py well",
    }
    for name, text in jobs.items():
        words = [*RLVRAM, "measure", "--out", name, "--", "bash", "-c", text]
        slurm.run("sbatch", "--gpus=1", f"--wrap={shlex.join(words)}", cwd=Path.cwd())
    slurm.wait_until_empty()
    found = {name: rlvram_json("status", name) for name in jobs}
    reasons = [each["reason"] for each in found.values()]
    assert reasons == ["completed", "gpu_memory", "completed", "unknown", "wrong_gpu"]
    assert found["background"]["steps_done"] == found["step"]["steps_done"] == 6


def test_it_runs_on_a_python_that_was_built_with_old_headers(script, tmp_path, monkeypatch):
    """conda-forge's Python 3.10.12 lacks these names."""
    old = tmp_path / "patch/sitecustomize.py"
    old.parent.mkdir()
    old.write_text(
        "import fcntl, time\ndel time.CLOCK_BOOTTIME, fcntl.F_GETPIPE_SZ, fcntl.F_SETPIPE_SZ\n"
    )
    search_path = os.pathsep.join(filter(None, [str(old.parent), os.getenv("PYTHONPATH")]))
    monkeypatch.setenv("PYTHONPATH", search_path)
    assert outcome(measure(script("python train.py well"))) == ("within_margin", "completed")


def test_the_watch_changes_nothing_that_a_program_can_tell(script):
    Path("exits.py").write_text(
        "import os, pickle, sys\nprint(pickle.dumps((sys.exit, os._exit)).hex())\n"
        "if os.fork() == 0:\n    os._exit(9)\n"
        "assert os.waitstatus_to_exitcode(os.wait()[1]) == 9\nsys.exit(7)"
    )
    found = measure(["--device", "host", *script("python exits.py > pickled")])
    assert found["exit_code"] == 7
    assert pickle.loads(bytes.fromhex(Path("pickled").read_text())) == (sys.exit, os._exit)
    assert json.loads(Path("m/run/exit.json").read_text())["leftovers"] == []


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("/bin/bash ./run.sh", Kind.SHELL),
        ("timeout 1h python3 -m verl.trainer.main_ppo", Kind.SHELL),
        ("python3 -u -m verl.trainer.main_ppo", Kind.KNOWN_TRAINER),
        ("python3 -m recipe.dapo.main_dapo +actor_rollout_ref.model.path=x", Kind.KNOWN_TRAINER),
        ("python3 /bin/ray job submit -- python3 -m verl.trainer.main_ppo", Kind.KNOWN_TRAINER),
        ("python3 plot.py --log verl.trainer.main_ppo.log", Kind.OTHER),
        ("tail -f verl.trainer.main_ppo", Kind.TOOL),
        ("/env/bin/python3.11 /env/bin/vllm serve Qwen/Qwen3-4B", Kind.SERVER),
        ("python -m sglang.launch_server --port 3000", Kind.SERVER),
        ("python /env/bin/uvicorn app:api", Kind.SERVER),
        ("srun -N1 ray start --head --block", Kind.RAY),
        ("python -u /env/site-packages/ray/dashboard/agent.py", Kind.RAY),
        ("srun python train.py", Kind.REMOTE),
        ("srun bash -c ray start --head; python train.py", Kind.REMOTE),
        ("pgrep -f verl.trainer.main_ppo", Kind.TOOL),
        ("python /bin/jupyter nbconvert --execute train.ipynb", Kind.OTHER),
        ("python /bin/jupyter-lab", Kind.SERVER),
        ("python train.py --judge vllm serve", Kind.OTHER),
        ("python -c from multiprocessing.resource_tracker import main;main(5)", Kind.SERVER),
        ("python /env/bin/torchrun train.py --server http://localhost", Kind.OTHER),
    ],
)
def test_a_command_line_tells_the_part_of_its_process(line, kind):
    assert kind_of(line.split()) is kind


@pytest.mark.parametrize(
    ("line", "seconds"),
    [
        ("timeout 90 sleep 5", 90),
        ("timeout -k 10 -s INT 1.5h python 7", 5400),
        ("time 5", math.inf),
    ],
)
def test_the_limit_of_a_scripts_timeout_is_read(line, seconds):
    assert time_limit_seconds(line.split()) == seconds
