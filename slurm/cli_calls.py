"""Call Slurm's programs, which may be absent, slow or failing."""

import os
import re
import subprocess

TIMEOUT_SECONDS = 60
DEFAULT_MAX_ARRAY_SIZE = 1001
# Users' defaults in these would filter or reshape what we parse.
_DISTORTING = ("SQUEUE_", "SACCT_", "SCANCEL_")


class SlurmError(Exception):
    """A Slurm program is missing, did not answer, or refused."""


def slurm(*argv: str, script: str = "") -> str:
    """What the program prints."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(_DISTORTING)}
    try:
        done = subprocess.run(
            argv,
            input=script,
            env=environment | {"SLURM_TIME_FORMAT": "%s"},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
    except OSError as error:
        raise SlurmError(f"{argv[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{argv[0]} gave no answer in {TIMEOUT_SECONDS} s") from None
    if done.returncode:
        complaint = " ".join(done.stderr.split())
        raise SlurmError(complaint or f"{argv[0]} exited with {done.returncode}")
    return done.stdout or done.stderr


def max_array_size() -> int:
    """The most tasks in one array; Slurm's default if it cannot be asked."""
    try:
        settings = slurm("scontrol", "show", "config")
    except SlurmError:
        return DEFAULT_MAX_ARRAY_SIZE
    limits = re.findall(r"(?:^MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", settings, re.MULTILINE)
    return max(1, min(map(int, limits), default=DEFAULT_MAX_ARRAY_SIZE))
