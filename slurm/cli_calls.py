"""Call Slurm's programs, which may be absent, slow or failing."""

import os
import re
import subprocess
from dataclasses import dataclass

from .job_environment import own_cluster

TIMEOUT_SECONDS = 60
DEFAULT_MAX_ARRAY_SIZE = 1001
# Users' defaults in these would filter or reshape what we parse.
_DISTORTING = ("SQUEUE_", "SACCT_", "SCANCEL_", "SINFO_", "SCONTROL_", "SLURM_CLUSTERS")
# A site with no accounting starts with the second message. If its database is only down, other
# errors come first.
_NO_SUCH_CLUSTER = re.compile(r"known by database|^\w+: error: Problem talking to database")
_default_clusters: dict[str | None, str | None] = {}


class SlurmError(Exception):
    """A Slurm program is missing, did not answer, or refused."""


class UnknownClusterError(SlurmError):
    """This machine's Slurm does not know the cluster."""


@dataclass(frozen=True)
class ClusterSettings:
    """What `scontrol show config` says; Slurm's defaults if it cannot be asked."""

    name: str | None
    max_array_size: int
    kills_step_on_oom: bool


def slurm(program: str, *arguments: str, cluster: str | None = None, script: str = "") -> str:
    """Run one of Slurm's programs, with `script` as its input, and return what it prints."""
    # --clusters goes through the accounting database, which is slower, and which a site may lack.
    if cluster is None or cluster == default_cluster():
        return _call(program, *arguments, script=script)
    try:
        return _call(program, f"--clusters={cluster}", *arguments, script=script)
    except SlurmError as error:
        if default_cluster() and _NO_SUCH_CLUSTER.search(str(error)):
            raise UnknownClusterError(str(error)) from None
        raise


def default_cluster() -> str | None:
    """The cluster that Slurm's commands reach by themselves. None while Slurm does not say."""
    if "SLURMD_NODENAME" in os.environ and (own := own_cluster()):
        return own
    settings_file = os.environ.get("SLURM_CONF")
    if not _default_clusters.get(settings_file):
        _default_clusters[settings_file] = cluster_settings(None).name
    return _default_clusters[settings_file]


def _call(*argv: str, script: str = "") -> str:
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


def cluster_settings(cluster: str | None) -> ClusterSettings:
    try:
        text = slurm("scontrol", "show", "config", cluster=cluster)
    except SlurmError:
        text = ""
    name = re.search(r"^ClusterName\s*=\s*(\S+)", text, re.MULTILINE)
    limits = re.findall(r"(?:^MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", text, re.MULTILINE)
    return ClusterSettings(
        name=name[1] if name else None,
        max_array_size=max(1, min(map(int, limits), default=DEFAULT_MAX_ARRAY_SIZE)),
        kills_step_on_oom="oomkillstep" in text.lower(),
    )
