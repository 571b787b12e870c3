"""Run a script behind the gate up to its launch, and inspect the environment there."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from ...frameworks.verl.scripts.reading import Script
from ...frameworks.verl.scripts.skipped import foreseen_commands
from ...protocols.errors import Problem
from ...protocols.noted_secrets import SecretNotes, remember_noted
from ...protocols.schema import Protocol
from ...protocols.secrets import hidden
from ...protocols.vocabulary import SCRIPT_LINE
from ...results.run.events import json_lines
from ...slurm.site import Site, scratch_root
from ..environment import PAYLOAD, PROBE_TIMEOUT_SECONDS, STARTUP, answer_in, process_environment
from .invocation import trial_invocation
from .orders import TrialOrders

_WITH_ALLOWED_SECONDS = 1800  # they may download a model
_HOOK_RECORD = "hook"


@dataclass(frozen=True)
class Walkthrough:
    """What the launch's own Python saw, or why the script did not get that far."""

    answer: dict[str, Any] | None
    problem: Problem | None
    skipped: list[str]
    passed_over_allowed: bool
    is_refused: bool = False  # the problem would be the same on any machine


def walkthrough_root(site: Site) -> Path:
    """Choose where a walkthrough works. A login node may lack the site's scratch folder."""
    root = scratch_root(site)
    return root if os.access(root, os.W_OK) else scratch_root(Site())


def walk_through(
    site: Site,
    protocol: Protocol,
    script: Script,
    variables: Mapping[str, str],
    binds: Iterable[Path] = (),
    run_allowed: bool = False,
) -> Walkthrough:
    """Run a walkthrough of the script, with `variables` set for it and for its launch."""
    with tempfile.TemporaryDirectory(prefix="rv-", dir=walkthrough_root(site)) as name:
        scratch, folder = Path(name), script.folder
        orders = TrialOrders(
            allow=list(script.allow),
            foreseen=sorted(foreseen_commands(script)),
            copies=str(scratch / "copies"),
            skipped_file=str(scratch / "record"),
            refusal_file=str(scratch / "refusal"),
            nodes=protocol.allocation_nodes,
            gpus=protocol.allocation_gpus,
            slurm_variables=script.launch.slurm_variables,
            inspector=str(PAYLOAD / "rlvram_verl" / "inputs.py"),
            runs_allowed=run_allowed,
        )
        words = protocol.script or []
        own = {**variables, "RLVRAM_SCRATCH": name, "TMPDIR": name}
        SecretNotes(scratch).create()
        hook_orders = {  # these make the hook stop an allowed command from starting verl
            "walkthrough": True,
            "record": str(scratch / _HOOK_RECORD),
            "variables": own,
            "lists": {"PYTHONPATH": [f"{STARTUP}{os.pathsep}{PAYLOAD}", os.pathsep]},
            "unset": [],
            "rivals": [],
        }
        invocation = trial_invocation(site, words, folder, orders, hook_orders, own, binds)
        seconds = _WITH_ALLOWED_SECONDS if run_allowed else PROBE_TIMEOUT_SECONDS
        try:
            with (scratch / "log").open("wb") as log:
                subprocess.run(
                    invocation.argv,
                    cwd=folder,
                    env=process_environment(site, invocation),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    timeout=seconds,
                    check=False,
                )
            fault = "did not reach its launch."
        except subprocess.TimeoutExpired:
            fault = f"did not reach its launch in {seconds} s."
        except OSError as error:
            fault = f"cannot be started: {error.filename}: {error.strerror}."
        finally:  # kill the remaining processes, found by the unique scratch folder
            for process in psutil.process_iter():
                with suppress(psutil.Error):
                    is_shell = any(f"{name}/gate/" in word for word in process.cmdline())
                    if is_shell or process.environ().get("RLVRAM_SCRATCH") == name:
                        process.kill()
        return _findings(scratch, fault)


def _findings(scratch: Path, fault: str) -> Walkthrough:
    remember_noted(scratch)
    records = [line for _, line in json_lines(scratch / "record")]
    output = (scratch / "log").read_bytes().replace(SCRIPT_LINE, b"").decode(errors="replace")
    answer, problem = answer_in(output), None
    refusals = [line for _, line in json_lines(scratch / "refusal")]
    lines = filter(str.strip, output.splitlines())
    said = [line for line in lines if not any(each["cause"] in line for each in refusals)]
    last_words = f" Its last output: {hidden(' | '.join(said[-3:]))[-400:]}" if said else ""
    for refusal in refusals:
        cause, fix = refusal["problem"]
        answer, problem = None, Problem("script", cause + last_words, fix)
    for _, refusal in json_lines(scratch / _HOOK_RECORD):
        if answer is None or answer["missing"]:  # the script may have gone on without that command
            cause, _, fix = refusal["cause"].partition(". ")
            answer, problem = None, Problem("script", f"{cause}.", fix[:1].lower() + fix[1:])
    if answer is None and problem is None:
        fix = "check python, container and wrapper in the site file, and the script's own Python."
        problem = Problem("script", fault + last_words, fix)
    skipped = [hidden(line["skipped"]) for line in records if "skipped" in line]
    passed_over = any("passed_over" in line for line in records)
    is_refused = any(refusal["is_sure"] for refusal in refusals) and not passed_over
    return Walkthrough(answer, problem, skipped, passed_over, is_refused)
