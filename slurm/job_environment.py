"""Control the variables that sbatch sees, and read those of the job that this is."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from ..protocols.vendors import VENDORS
from .request import Options

_HIDDEN_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SBATCH_", "SUBMITIT_")
_OF_AN_ENCLOSING_JOB = (
    *("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    *("ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
)
_CONNECTION_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_USER_DEFAULTS = ("account", "partition", "qos", "constraint", "reservation", "wckey")
_GPU_OPTIONS = ("gpus", "gpus-per-node", "gres")
_MEMORY_OPTIONS = ("mem", "mem-per-cpu")
# For each SBATCH_ variable that can change the protocol's request: the option that it sets, and
# the options of the request that it conflicts with.
_OVERRIDES = {
    "ARRAY_INX": ("array", ("array",)),
    "TIMELIMIT": ("time", ("time",)),
    "SIGNAL": ("signal", ("signal",)),
    "REQUEUE": ("requeue", ("no-requeue",)),
    "EXCLUSIVE": ("exclusive", ("cpus-per-task",)),
    "OVERCOMMIT": ("overcommit", ("cpus-per-task",)),
    "CORE_SPEC": ("core-spec", ("cpus-per-task",)),
    "THREAD_SPEC": ("thread-spec", ("cpus-per-task",)),
    "CPUS_PER_GPU": ("cpus-per-gpu", ("cpus-per-task",)),
    "GRES": ("gres", _GPU_OPTIONS),
    "GPUS": ("gpus", _GPU_OPTIONS),
    "GPUS_PER_NODE": ("gpus-per-node", _GPU_OPTIONS),
    "GPUS_PER_SOCKET": ("gpus-per-socket", _GPU_OPTIONS),
    "GPUS_PER_TASK": ("gpus-per-task", _GPU_OPTIONS),
    "MEM_PER_NODE": ("mem", _MEMORY_OPTIONS),
    "MEM_PER_CPU": ("mem-per-cpu", _MEMORY_OPTIONS),
    "MEM_PER_GPU": ("mem-per-gpu", _MEMORY_OPTIONS),
}

# A job's script runs these two pieces of bash before the site's set-up lines.
NOTE_SBATCH_VARIABLES = """\
# These variables beat the header, so `claim` checks them.
export RLVRAM_SBATCH_VARIABLES="${!SBATCH_*}\""""
KEEP_ENVIRONMENT = """\
# The next array gets the environment as it is now. It may hold secrets, so the file has no name.
rlvram_file=$(mktemp) && exec {rlvram_fd}<>"$rlvram_file" && rm "$rlvram_file" &&
    env -0 >&"$rlvram_fd" && export RLVRAM_ENVIRONMENT_FD=$rlvram_fd"""


@contextmanager
def submission_environment(request: Options, keep: Sequence[str] = ()) -> Iterator[None]:
    """Hide what an enclosing job left behind, and SBATCH_ variables that would beat the request."""
    defaults = [f"SBATCH_{name.upper()}" for name in _USER_DEFAULTS if name not in request]
    hidden = {*_OF_AN_ENCLOSING_JOB, *(vendor.visibility_variable for vendor in VENDORS.values())}
    variables = {
        name: value
        for name, value in os.environ.items()
        if name in (*_CONNECTION_VARIABLES, *defaults, *keep)
        or not (name.startswith(_HIDDEN_PREFIXES) or name in hidden)
    }
    if "oom-kill-step" not in request:
        variables["SLURM_OOM_KILL_STEP"] = "0"  # unlike the option, an older Slurm ignores it
    with _environment(variables):
        yield


@contextmanager
def environment_before_setup() -> Iterator[None]:
    """Restore the job's first environment, so that set-up lines do not pile up along a chain."""
    variables = dict(os.environ)
    with suppress(KeyError, ValueError, OSError):
        descriptor = int(variables.pop("RLVRAM_ENVIRONMENT_FD"))
        kept = os.fsdecode(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
        pairs = [pair.partition("=") for pair in kept.split("\0")]
        if ("SLURM_JOB_ID", "=", variables.get("SLURM_JOB_ID")) in pairs:  # else it is another file
            variables = {name: value for name, _, value in pairs if name}
            if not shutil.which("sbatch", path=variables.get("PATH", os.defpath)):
                variables["PATH"] = os.environ["PATH"]  # the set-up lines load Slurm itself
    with _environment(variables):
        yield


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.clear()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def variables_of_script() -> list[str]:
    """The names of the SBATCH_ variables that were set when this job's script was submitted."""
    return os.environ.get("RLVRAM_SBATCH_VARIABLES", "").split()


def overriding_variables(request: Options) -> list[str]:
    """The SBATCH_ variables that changed this request when the user submitted its script."""
    noted = variables_of_script()
    found = []
    for ending, (option, rivals) in _OVERRIDES.items():
        name = f"SBATCH_{ending}"
        value = os.environ.get(name, "")
        agrees = request.get(option) is True or request.get(option) == value
        other_resource = option == "gres" and "gres" not in request and "gpu" not in value
        interferes = option == "array" or any(rival in request for rival in rivals)
        if name in noted and interferes and not agrees and not other_resource:
            found.append(name)
    return found


def own_cluster() -> str | None:
    return os.environ.get("SLURM_CLUSTER_NAME") or None


def own_script() -> list[str]:
    """The script that started this process, and the arguments that it passed on."""
    count = number_in("RLVRAM_SCRIPT_ARGUMENTS")
    return [os.environ.get("RLVRAM_JOB_SCRIPT", ""), *sys.argv[len(sys.argv) - count :]]


def granted_memory_mib() -> int:
    """The host memory that Slurm gave this job, however it was asked for. 0 if it set no limit."""
    return (
        number_in("SLURM_MEM_PER_NODE")
        or number_in("SLURM_MEM_PER_GPU") * number_in("SLURM_GPUS_ON_NODE")
        or number_in("SLURM_MEM_PER_CPU") * number_in("SLURM_CPUS_ON_NODE")
    )


def number_in(variable: str) -> int:
    """The whole number in an environment variable. 0 if it is unset, or holds anything else."""
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0
