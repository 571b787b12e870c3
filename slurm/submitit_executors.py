"""submitit's executors, set up so that nothing is requeued and signals reach our process."""

import os
import shlex
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import submitit

from ..protocols import timing
from ..protocols.schema import ResourceCap
from ..protocols.vendors import VENDORS
from .cli_calls import SlurmError, slurm
from .request import Options, header_lines
from .site import Site
from .site_setup import after_setup, setup_script

_SUBMISSION_SECONDS = 300  # sbatch itself tries a busy controller for two minutes
_CONNECTION_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_USER_DEFAULTS = ("account", "partition", "qos", "constraint", "reservation", "wckey")


def slurm_executor(
    logs: Path, site: Site, request: Options, job_name: str, at_once: int
) -> submitit.SlurmExecutor:
    # With exec and no srun, the batch process is ours, and so are its signals.
    # The user's folder may hold modules that shadow ours.
    python = f"cd / && exec {shlex.quote(sys.executable)}"
    executor = submitit.SlurmExecutor(logs, max_num_timeout=0, python=python)
    executor.update_parameters(
        job_name=job_name,
        array_parallelism=at_once,
        setup=[setup_script(site)] if site.setup else None,
        use_srun=False,
        stderr_to_stdout=True,
        wckey=None,  # a site that enforces wckeys would refuse submitit's own
        # submitit quotes for a shell, but sbatch reads a backslash even inside quotes.
        additional_parameters={
            name: value.replace("\\", "\\\\") if isinstance(value, str) else value
            for name, value in request.items()
        },
    )
    return executor


@contextmanager
def guarded_submission(logs: Path, site: Site) -> Iterator[None]:
    """Limit the wait for sbatch, and take the set-up lines (maybe secret) out of kept scripts."""

    def give_up(*_: object) -> None:
        raise SlurmError(f"sbatch gave no answer in {_SUBMISSION_SECONDS} s")

    with ExitStack() as stack:
        if site.setup:
            stack.callback(_forget_setup, logs, site)
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, give_up))
            stack.callback(signal.alarm, 0)
            signal.alarm(_SUBMISSION_SECONDS)
        yield


def _forget_setup(logs: Path, site: Site) -> None:
    lines = setup_script(site)
    for script in logs.glob("*submission*.sh"):
        with suppress(OSError):
            if lines in (text := script.read_text()):
                script.write_text(text.replace(lines, "# The site's set-up lines ran here."))


def local_executor(
    logs: Path, site: Site, cap: ResourceCap, gpus: Sequence[int]
) -> submitit.LocalExecutor:
    # submitit's own `setup` runs under sh and swallows signals.
    python = shlex.join([*after_setup(site), sys.executable])
    executor = submitit.LocalExecutor(logs, max_num_timeout=0, python=python)
    executor.update_parameters(
        timeout_min=cap.wall_minutes_per_allocation,
        signal_delay_s=timing.warning_seconds(cap),
        gpus_per_node=len(gpus),
        visible_gpus=tuple(gpus),
        stderr_to_stdout=True,
    )
    return executor


@contextmanager
def submission_environment(request: Options) -> Iterator[None]:
    """Hide what an enclosing job left behind, and SBATCH_ variables that would beat the request."""
    defaults = [f"SBATCH_{name.upper()}" for name in _USER_DEFAULTS if name not in request]
    kept = {k: os.environ[k] for k in (*_CONNECTION_VARIABLES, *defaults) if k in os.environ}
    visibility = {vendor.visibility_variable for vendor in VENDORS.values()}
    with submitit.helpers.clean_env(extra_names=sorted(visibility)):
        os.environ.update(kept)
        yield


def refusal(request: Options) -> str:
    """Why sbatch would refuse the request; empty if it would not. Submits nothing."""
    script = "\n".join(["#!/bin/bash", *header_lines(request), "true", ""])
    try:
        with submission_environment(request):
            slurm("sbatch", "--test-only", script=script)
    except SlurmError as error:
        return str(error)
    return ""
