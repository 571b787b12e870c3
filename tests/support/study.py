"""A small study on the stand-in GPUs: run it, reach its processes, and check what it leaves."""

import json
import os
import shutil
import subprocess
import textwrap
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from rlvram.orchestrator.campaign.audit import audit_with_scheduler

from .campaigns import RLVRAM, launches, outcomes, rlvram, wait_for, write_protocol
from .nvml import RESERVED_MIB

HELD_MIB = 20000
PEAK_MIB = HELD_MIB + RESERVED_MIB
FITS = ("within_margin", "completed")
OUT_OF_MEMORY = ("memory_failure", "gpu_memory")
MARK = "STUDY_UNDER_TEST"  # every process of a study inherits it
ROLES = {
    "trainer": "train.py",
    "sampler": "rlvram.monitors.sampling.main",
    "supervisor": "rlvram.launch.supervisor.main",
    "claim": "submitit.core._submit",
    "controller": "submitit.local._local",
    "dispatcher": "rlvram.orchestrator.campaign.local_scheduler",
    "submitter": "run",
}
TRAINER = """
from pathlib import Path
evidence = Path(os.environ["RLVRAM_EVENTS"]).parent

def until(condition):
    while not condition():
        time.sleep(0.05)

def use(mib):
    hold(mib)
    trace = evidence / "trace.csv"
    until(lambda: f",{{mib + {reserved_mib}}}," in trace.read_text())

def pause():
    Path(f"paused-{{os.getpid()}}").touch()
    until(Path("go").exists)

stage("rollout")
use({held_mib})
if {launch} in (None, len(Path("launches.txt").read_text().splitlines())):
{code}
step(1)
"""


def unresolved(reason):
    return "unresolved", reason


class Study:
    def __init__(self, folder):
        self.folder = folder
        self.out = folder / "campaign"
        self.variables = {MARK: str(folder)}
        self._started = []

    @property
    def env(self):
        return os.environ | self.variables

    def write(self, code="pass", launch=None, **keys):
        """The trainer runs `code` once its memory is in the trace: at that launch, or at each."""
        code = textwrap.indent(textwrap.dedent(code), "    ")
        trainer = TRAINER.format(
            code=code, launch=launch, held_mib=HELD_MIB, reserved_mib=RESERVED_MIB
        )
        self.protocol = write_protocol(self.folder, trainer, **keys)

    def write_site(self, **keys):
        path = self.folder / "site.yaml"
        path.write_text(json.dumps(keys))
        return path

    def wrap_program(self, name, script):
        """Put a shell script before the program on the PATH. It finds the real one as $real."""
        path = self.folder / "bin" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/bash\nreal={shutil.which(name)}\n{textwrap.dedent(script)}\n")
        path.chmod(0o755)
        self.variables["PATH"] = f"{path.parent}:{os.environ['PATH']}"
        return path

    def rlvram(self, *arguments, **options):
        return rlvram(*arguments, **{"env": self.env, "cwd": self.folder} | options)

    def run(self, *options, **more):
        return self.rlvram("run", self.protocol, "--out", self.out, *options, **more)

    def claim(self, index=0, **more):
        """Returns the allocation's end record."""
        done = self.rlvram("claim", self.protocol, index, "--out", self.out, "--json", **more)
        return json.loads(done.stdout)

    def status(self):
        return json.loads(self.rlvram("status", self.out, "--json").stdout)

    def start(self, command, *arguments, **streams):
        """`run` or `claim` in the background."""
        argv = [*RLVRAM, command, self.protocol, *map(str, arguments), "--out", self.out]
        with (self.folder / f"{command}-{len(self._started)}.log").open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | streams
            self._started.append(subprocess.Popen(argv, env=self.env, cwd=self.folder, **streams))
        return self._started[-1]

    def write_script(self, *options):
        script = self.folder / "study.slurm"
        script.write_text(self.rlvram("sbatch", self.protocol, "--out", self.out, *options).stdout)
        return script

    def sbatch(self, *arguments, cwd=None):
        argv = ["sbatch", "--parsable", *arguments]
        return subprocess.check_output(argv, env=self.env, cwd=cwd or self.folder).decode().strip()

    def submit(self, route, *options):
        """Submit to Slurm by `run` or by `script`, without waiting."""
        if route == "run":
            self.run("--executor", "slurm", "--no-wait", *options)
        else:
            self.sbatch(self.write_script(*options))

    def wait_for_pause(self, count=1):
        wait_for(lambda: len(list(self.folder.glob("paused-*"))) >= count)

    def resume(self):
        (self.folder / "go").touch()

    def processes(self, role=None):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                ours = process.environ().get(MARK) == self.variables[MARK]
                if ours and (role is None or ROLES[role] in process.cmdline()):
                    found.append(process)
        return found

    def process(self, role):
        [found] = self.processes(role)
        return found

    def record(self, name):
        return json.loads((self.out / name).read_text())

    def audit(self):
        return audit_with_scheduler(self.out).as_json()

    def check(self, *expected):
        """What must hold after any fault. `expected` has each planned slot's state and reason."""
        wait_for(lambda: not self.processes())
        for process in self._started:
            process.wait()
        for log in [*self.folder.glob("*.log"), *self.out.glob("logs/dispatcher-*")]:
            assert "Traceback" not in log.read_text()
        audit = self.audit()
        assert audit["problems"] == []
        slots = {(slot["configuration_id"], slot["seed"]): slot for slot in audit["slots"]}
        assert outcomes(audit) == list(expected), [slot["detail"] for slot in slots.values()]
        starts = Counter((name, seed) for name, seed, _ in launches(self.protocol))
        assert all(count == 1 and slots[key]["folder"] for key, count in starts.items()), starts
        for key, slot in slots.items():
            assert slot["peak_mib"] == (PEAK_MIB if slot["reason"] == "completed" else None)
            assert slot["state"] == "unresolved" or key in starts
        in_doubt = {name for (name, _), slot in slots.items() if slot["state"] == "unresolved"}
        for row in audit["configurations"]:
            assert (row["label"] == "unresolved") == (row["configuration_id"] in in_doubt)
        return audit

    def end_processes(self):
        while left := self.processes():
            for process in left:
                with suppress(psutil.Error):
                    process.kill()
        for process in self._started:
            process.wait()


@pytest.fixture
def study(tmp_path, nvml):
    study = Study(tmp_path)
    yield study
    study.end_processes()
