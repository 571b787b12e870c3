"""A trial's first process: it runs the script behind the gate, and exits as verl does."""

from __future__ import annotations

import json
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from ...protocols.vocabulary import SCRIPT_LINE
from ...shell.trial.effects import always_succeeds, only_deletes
from ...shell.trial.rule import is_script
from ...shell.trial.words import is_python
from ...shell.trial.wrappers import innermost
from .files import Files, fix_for, quoted
from .gate import Gate
from .orders import HOOK_ORDERS, TRIAL_ORDERS, RefusalError, TrialOrders
from .progress import Progress, write_to_log
from .shells import HOLD_DESCRIPTOR, LOG_DESCRIPTOR, serve, stop_serving

_POLL_SECONDS = 0.02
_AFTER_VERL_SECONDS = 10  # for the rest of the script, which may wait for a server to end
_MAX_LINE_BYTES = 2000  # one write holds such a line, so verl's output cannot split it


class ScriptOutput:
    """Logs the script's own output with a prefix, since `tail old.log` may print an old error."""

    def __init__(self, folder: Path, files: Files) -> None:
        os.mkfifo(folder / "output")
        self._pipe = os.open(folder / "output", os.O_RDWR | os.O_NONBLOCK)
        self.write_end = os.open(folder / "output", os.O_WRONLY)
        self._files, self._unfinished = files, b""

    def pass_on(self, is_last: bool = False) -> None:
        printed = self._unfinished
        with suppress(BlockingIOError):
            printed += os.read(self._pipe, 2**20)
        lines = printed.splitlines(keepends=True)
        is_unfinished = not (is_last or printed.endswith((b"\n", b"\r")))
        self._unfinished = lines.pop()[:_MAX_LINE_BYTES] if lines and is_unfinished else b""
        with self._files.lock:
            written = list(self._files.copies.new_output())
        for path, content in written:
            if b"\0" not in content:
                lines += os.fsencode(f"In place of {path}:").splitlines() + content.splitlines()
        for line in lines:
            write_to_log(SCRIPT_LINE + line.rstrip(b"\r\n")[:_MAX_LINE_BYTES] + b"\n")


def main(command: list[str]) -> int:
    orders = TrialOrders(**json.loads(os.environ.pop(TRIAL_ORDERS)))
    folder = Path(os.environ["RLVRAM_SCRATCH"], "gate")
    folder.mkdir(mode=0o700)
    gate = Gate(orders, json.loads(os.environ.pop(HOOK_ORDERS)), folder)
    if "RLVRAM_RAY_NODES" in os.environ:  # the other nodes need the script's changes to these
        (folder / "variables.json").write_text(json.dumps(dict(os.environ)))
    _provide_python(orders, folder / "bin")
    # A script with #SBATCH lines expects Slurm's variables, even on a workstation.
    if orders.slurm_variables and "SLURM_JOB_ID" not in os.environ:
        host = os.uname().nodename
        os.environ.update(dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), host))
        os.environ.update(dict.fromkeys(("SLURM_JOB_ID", "SLURM_PROCID", "SLURM_NODEID"), "0"))
    os.environ.update(orders.slurm_variables, SLURM_SUBMIT_DIR=str(Path.cwd()))
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    output = ScriptOutput(folder, gate.files)
    serve(folder, gate.answer)
    try:
        return _follow(gate.progress, output, *_start(gate, output, command))
    finally:
        stop_serving(folder)
        output.pass_on(is_last=True)
        shutil.rmtree(orders.copies, ignore_errors=True)


def _provide_python(orders: TrialOrders, folder: Path) -> None:
    """Make `python` and `python3` mean the site's Python, until the script activates another."""
    python = shutil.which(orders.python) if orders.python else sys.executable
    if not python:
        return
    folder.mkdir()
    for name in ("python", "python3"):
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.quote(python)} "$@"\n')
        (folder / name).chmod(0o700)
    search_path = [str(folder), str(Path(python).parent), *os.get_exec_path()]
    os.environ["PATH"] = os.pathsep.join(search_path)


def _start(
    gate: Gate, output: ScriptOutput, command: list[str]
) -> tuple[subprocess.Popen[bytes], int]:
    """Start the script's shell. The returned pipe closes once it and its subshells have ended."""
    all_ended, hold = os.pipe()
    os.dup2(1, LOG_DESCRIPTOR)
    os.dup2(hold, HOLD_DESCRIPTOR)
    is_shell = is_script(command)
    shell = subprocess.Popen(
        gate.shells.script(command, 0) if is_shell else gate.shells.program(command, 0),
        stdin=subprocess.DEVNULL,
        stdout=output.write_end,
        stderr=output.write_end if is_shell else LOG_DESCRIPTOR,
        pass_fds=(LOG_DESCRIPTOR, HOLD_DESCRIPTOR),
    )
    os.close(hold)
    os.close(HOLD_DESCRIPTOR)
    return shell, all_ended


def _follow(
    progress: Progress, output: ScriptOutput, shell: subprocess.Popen[bytes], all_ended: int
) -> int:
    while not progress.refusal:
        output.pass_on()
        has_ended = shell.poll() is not None
        if progress.launch_ended.is_set():
            is_late = time.monotonic() > progress.last_end_seconds + _AFTER_VERL_SECONDS
            if is_late or (has_ended and (progress.allowed_running or _is_at_end(all_ended))):
                return progress.launch_status
        elif has_ended and not progress.launch and _is_at_end(all_ended):
            status = shell.returncode if shell.returncode >= 0 else 128 - shell.returncode
            # The hook leaves a record if an allowed command has started verl.
            if os.path.lexists(progress.orders.refusal_file):
                return status
            cause = f"The script ended with exit code {status}, and had not started verl."
            fix = "see its output for the cause."
            useful = [x for x in progress.skipped if not (only_deletes(x) or always_succeeds(x))]
            if useful:
                last = ([words for words in useful if is_python(innermost(words)[0])] or useful)[-1]
                fix = f"if it needs the skipped {quoted(last)}, {fix_for(last)}"
            progress.refuse(RefusalError(cause, fix, is_sure=False))
        time.sleep(_POLL_SECONDS if has_ended or not progress.launch else 10 * _POLL_SECONDS)
    return 2


def _is_at_end(pipe: int) -> bool:
    return bool(select.select([pipe], [], [], 0)[0])
