"""Find the longest time limit with which Slurm would start a job.

By default Slurm accepts a job that is too long for its partition or QOS, and leaves it pending for
ever. `sbatch --test-only` accepts it too, so the limits have to be read.
"""

import os
import re
from bisect import bisect_left
from contextlib import suppress

from .cli_calls import SlurmError, slurm
from .dry_run import is_submit_limit, refusal, trial_submission, waits_for_nodes
from .request import Options
from .squeue import parse_duration


def longest_minutes(request: Options, least: int, wanted: int) -> int:
    """Return `wanted`, or the most minutes from `least` on that the request may have.

    A request that Slurm refuses at any length is left as it is, for the usual checks to report.
    """

    def is_refused(minutes: int) -> bool:
        timed = request | {"time": f"{minutes}:00"}
        said = refusal(timed)
        return bool(said) and not is_submit_limit(said) and not waits_for_nodes(timed, said)

    if is_refused(wanted):
        if is_refused(least):
            return wanted
        lengths = range(least, wanted)
        wanted = lengths[bisect_left(lengths, True, lo=1, key=is_refused) - 1]
    with suppress(SlurmError):
        if limit := _stated_minutes(request | {"time": f"{wanted}:00"}):
            return min(wanted, limit)
    return wanted


def _stated_minutes(request: Options) -> int | None:
    """The limit that the request's partition and QOS state, if any. Raises SlurmError."""
    cluster = str(request.get("clusters", "")) or None
    named = str(request.get("partition") or os.environ.get("SBATCH_PARTITION", ""))
    if "," not in named:  # a site's plugin may choose the partition, so ask where the job would go
        with suppress(SlurmError):
            found = re.search(r"in partition (\S+)", trial_submission(request))
            named = found[1] if found else named
    listing = slurm("scontrol", "--oneliner", "--all", "show", "partition", cluster=cluster)
    partitions = [dict(re.findall(r"(\w+)=(\S+)", line)) for line in listing.splitlines()]
    if named:
        partitions = [each for each in partitions if each.get("PartitionName") in named.split(",")]
    else:
        partitions = [each for each in partitions if each.get("Default") == "YES"]
    qos = _enforced_qos(cluster)
    own_wall, flags = qos.get(str(request.get("qos") or os.environ.get("SBATCH_QOS")), ("", ""))
    limits = []
    for partition in partitions:
        wall, _ = qos.get(partition.get("QoS", ""), ("", ""))
        wall = (own_wall or wall) if "OverPartQOS" in flags else (wall or own_wall)
        stated = [wall, "" if "PartitionTimeLimit" in flags else partition.get("MaxTime", "")]
        if not (seconds := min(filter(None, map(parse_duration, stated)), default=None)):
            return None
        limits.append(seconds // 60)
    return max(limits, default=None)


def _enforced_qos(cluster: str | None) -> dict[str, tuple[str, str]]:
    """By name, each QOS's MaxWall and flags. Empty where the cluster enforces no limits."""
    with suppress(SlurmError):
        settings = slurm("scontrol", "show", "config", cluster=cluster)
        if re.search(r"(?m)^AccountingStorageEnforce\s*=.*\b(limits|safe)\b", settings):
            listing = slurm("sacctmgr", "-nP", "show", "qos", "format=Name,MaxWall,Flags")
            rows = (line.split("|") for line in listing.splitlines())
            return {row[0]: (row[1], row[2]) for row in rows if len(row) == 3}
    return {}
