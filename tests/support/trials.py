"""A user's folder and script, run behind the real gate or by plain bash. verl only takes notes."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from rlvram.frameworks.verl.scripts.reading import read_command
from rlvram.frameworks.verl.scripts.skipped import foreseen_commands
from rlvram.launch.environment import process_environment
from rlvram.launch.trial.invocation import trial_invocation
from rlvram.launch.trial.orders import TrialOrders
from rlvram.slurm.site import Site

LAUNCH = "python3 -m verl.trainer.main_ppo"
STUBBED = (
    "ray",
    "pkill",
    "killall",
    "scancel",
    "hf",
    "wandb",
    "curl",
    "rsync",
    "pip",
    "tool",
    "srun",
)
USERS_FILES = (
    "ckpt/step_1/model.pt",
    "ckpt/step_1/optim.pt",
    "ckpt/latest.txt",
    "train.log",
    "notes",
)
_WRITES_CACHES = {"PYTHONDONTWRITEBYTECODE": ""}
_VERL = """
import json, os, sys, time
time.sleep(float(os.environ.get("TRAINS_FOR", 0)))
named = [word.rpartition("=")[2] for word in sys.argv[1:]]
texts = {os.path.basename(name): open(name).read() for name in named if os.path.isfile(name)}
seen = {"arguments": sys.argv[1:], "variables": dict(os.environ), "folder": os.getcwd()}
with open(NOTES, "a") as notes:
    print(json.dumps(seen | {"texts": texts, "python": sys.executable}), file=notes)
print("verl trains")
sys.exit(int(os.environ.get("EXITS_WITH", 0)))
"""


def write_stubs(folder, names=STUBBED):
    """Programs that only note that they were started, in the file that this returns."""
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / name).write_text(f'#!/bin/sh\necho "{name} $*" >> {folder}/started\necho 4\n')
        (folder / name).chmod(0o755)
    return folder / "started"


def snapshot(folder):
    """Every name, with its content, mode and time of change."""
    return {
        str(path.relative_to(folder)): (
            path.read_bytes() if path.is_file() else None,
            path.lstat().st_mode,
            path.lstat().st_mtime_ns,
        )
        for path in folder.rglob("*")
    }


class Project:
    """`folder` is the user's own, and their home."""

    def __init__(self, root, script, files=()):
        self.root, self.folder = root, root / "user"
        verl = _VERL.replace("NOTES", repr(str(root / "launches")))
        texts = dict.fromkeys(USERS_FILES, "precious\n") | {"verl/trainer/main_ppo.py": verl}
        texts |= {"verl/__init__.py": "", "run.sh": script, **dict(files)}
        for name, text in texts.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)
            (self.folder / name).chmod(0o755)
        self._started = write_stubs(root / "bin")
        # A trial puts its Python's folder first on the PATH, and that must not hide the stubs.
        (root / "bin/python3").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
        (root / "bin/python3").chmod(0o755)
        self.variables = {"PATH": f"{root}/bin:{os.defpath}", "HOME": str(self.folder)}

    def read(self, allow=()):
        return read_command(["bash", "run.sh"], self.folder, os.environ | self.variables, allow)

    def trial(self, allow=(), foreseen=None, **variables):
        """`foreseen` is by default what the reader of scripts finds."""
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            orders = TrialOrders(
                allow=list(allow),
                foreseen=sorted(
                    foreseen_commands(self.read(allow)) if foreseen is None else foreseen
                ),
                copies=f"{name}/copies",
                skipped_file=f"{name}/skipped",
                refusal_file=f"{name}/refusal",
            )
            hook = {
                "variables": {"CUDA_VISIBLE_DEVICES": "0"},
                "unset": ["RAY_ADDRESS"],
                "rivals": [],
            }
            hook["lists"] = {"PYTHONPATH": ["/hook", ":"]}
            site = Site(environment=self.variables)
            call = trial_invocation(
                site, ["bash", "run.sh"], self.folder, orders, hook, {"RLVRAM_SCRATCH": name}
            )
            ran = self._run(call.argv, process_environment(site, call) | _WRITES_CACHES | variables)
            ran.skipped = [line["skipped"] for line in _lines(scratch / "skipped")]
            ran.refusal = "".join(line["cause"] for line in _lines(scratch / "refusal"))
            return ran

    def plain_bash(self):
        """It does all that the script says, inside the folder."""
        return self._run(
            ["bash", "run.sh"], os.environ | self.variables | {"PYTHONDONTWRITEBYTECODE": "1"}
        )

    def _run(self, command, environment):
        before = snapshot(self.folder)
        with (self.root / "log").open("w") as file:  # a pipe, as in a run, that nothing waits for
            log = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file)
        shell = subprocess.Popen(
            command,
            cwd=self.folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log.stdin,
            stderr=log.stdin,
            start_new_session=True,
        )
        try:
            os.waitid(os.P_PID, shell.pid, os.WEXITED | os.WNOWAIT)
            if command[0] == "bash":
                log.communicate()  # for what it left in the background
        finally:
            os.killpg(shell.pid, 9)  # in a run, the supervisor ends what is left
        log.stdin.close()
        log.wait()
        launches, after = _lines(self.root / "launches"), snapshot(self.folder)
        ran = SimpleNamespace(
            exit_code=shell.wait(),
            log=(self.root / "log").read_text(errors="replace"),
            launches=launches,
            verl=SimpleNamespace(**launches[0]) if launches else None,
            started=self._started.read_text().splitlines() if self._started.exists() else [],
            changed=sorted(name for name in before | after if before.get(name) != after.get(name)),
        )
        for path in (self._started, self.root / "launches"):
            path.unlink(missing_ok=True)
        return ran


def _lines(path):
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
