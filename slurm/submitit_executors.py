"""submitit's executors, set up so that nothing is requeued and signals reach our process."""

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
from .cli_calls import SlurmError
from .job_environment import KEEP_ENVIRONMENT
from .request import Options
from .site import Site
from .site_setup import prepare_setup, setup_script

_SUBMISSION_SECONDS = 300  # sbatch itself tries a busy controller for two minutes


def slurm_executor(
    logs: Path, site: Site, request: Options, job_name: str, at_once: int, chained: bool
) -> submitit.SlurmExecutor:
    # With exec and no srun, the batch process is ours, and so are its signals.
    # The user's folder may hold modules that shadow ours.
    python = f"cd / && exec {shlex.quote(sys.executable)}"
    executor = submitit.SlurmExecutor(logs, max_num_timeout=0, python=python)
    setup = [KEEP_ENVIRONMENT] if chained else []
    executor.update_parameters(
        job_name=job_name,
        array_parallelism=at_once,
        setup=[*setup, setup_script(site)] if site.setup else setup,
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
    """Limit the wait for sbatch. Then erase the set-up lines, which may be secret, from `logs`."""

    def give_up(*_: object) -> None:
        raise SlurmError(f"sbatch gave no answer in {_SUBMISSION_SECONDS} s")

    try:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                handler = signal.signal(signal.SIGALRM, give_up)
                stack.callback(signal.signal, signal.SIGALRM, handler)
                stack.callback(signal.alarm, 0)
                signal.alarm(_SUBMISSION_SECONDS)
            yield
    finally:
        for script in logs.glob("*submission*.sh") if site.setup else ():
            with suppress(OSError):
                if (lines := setup_script(site)) in (text := script.read_text()):
                    script.write_text(text.replace(lines, "# The site's set-up lines ran here."))


def local_executor(
    logs: Path, site: Site, cap: ResourceCap, gpus: Sequence[int]
) -> submitit.LocalExecutor:
    # submitit's own `setup` runs under sh and swallows signals.
    python = shlex.join([*prepare_setup(site), sys.executable])
    executor = submitit.LocalExecutor(logs, max_num_timeout=0, python=python)
    executor.update_parameters(
        timeout_min=cap.wall_minutes_per_allocation,
        signal_delay_s=timing.warning_seconds(cap),
        gpus_per_node=len(gpus),
        visible_gpus=tuple(gpus),
        stderr_to_stdout=True,
    )
    return executor
