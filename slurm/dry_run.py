"""Find out what Slurm would do with a request, from `sbatch --test-only` and sinfo."""

import os
import re
from bisect import bisect_left
from dataclasses import dataclass

from .cli_calls import SlurmError, slurm
from .job_environment import submission_environment
from .request import Options, header_lines
from .squeue import parse_duration

# As in QOSMaxSubmitJobPerUserLimit, AssocGrpSubmitJobsLimit and MaxSubmitJobsPerAccount.
_SUBMIT_LIMIT = re.compile("(Max|Grp)SubmitJob")
_NOT_AVAILABLE = re.compile(r"(node|partition)( configuration)?( is)? not available(?! \(inactive)")
_IN_SERVICE = re.compile(r"(idle|alloc|mix|comp|plnd)[~#%!+-]?")


@dataclass(frozen=True)
class _Node:
    """One node in one partition."""

    partition: str  # the default one ends in *
    partition_state: str
    time_limit: str
    state: str
    cpus: str
    memory_mib: str
    gres: str
    features: str


def trial_submission(request: Options) -> str:
    """When and where sbatch would start the job. Raises SlurmError if it would refuse it."""
    script = "\n".join(["#!/bin/bash", *header_lines(request), "true", ""])
    with submission_environment(request):
        return slurm("sbatch", "--test-only", script=script)


def refusal(request: Options) -> str:
    """Why sbatch would refuse the request; empty if it would not."""
    try:
        trial_submission(request)
    except SlurmError as error:
        return str(error)
    return ""


def is_submit_limit(refusal: str) -> bool:
    """Whether Slurm refused because the user has too many jobs in the queue."""
    return bool(_SUBMIT_LIMIT.search(refusal))


def room_for_jobs(request: Options, wanted: int) -> int:
    """How many of the tasks that are wanted in one array the submit limit allows now."""

    def too_many(tasks: int) -> bool:
        return is_submit_limit(refusal(request | {"array": f"0-{tasks - 1}"}))

    if wanted < 1 or not too_many(wanted):
        return max(0, wanted)
    return bisect_left(range(1, wanted), True, key=too_many)


def job_limit(request: Options, jobs: int, max_array_size: int, stated: int | None) -> int | None:
    """How many jobs may be in the queue, if that is fewer than `jobs`.

    `stated` is the site file's limit. `max_array_size` must be Slurm's own, as trying a smaller
    array might not reach Slurm's limit.
    """
    allowed = jobs if stated is None else max(0, min(jobs, stated))
    tried = min(allowed, max_array_size)
    if (room := room_for_jobs(request, tried)) < tried:
        return room
    return allowed if allowed < jobs else None


def array_size_under(limit: int) -> int:
    """The size of a chain's arrays. Each queues the next when it starts, so two must fit."""
    return limit // 2


def waits_for_nodes(request: Options, refusal: str) -> bool:
    """Whether enough nodes could serve the request, but too few of those are in service.

    sbatch refuses such a request in the same words as one that no node could ever serve.
    """
    if not _NOT_AVAILABLE.search(refusal):
        return False
    options = ["--all", "--Node", "--noheader", "--format=%P|%a|%l|%t|%c|%m|%G|%f"]
    options += [f"--nodes={request['nodelist']}"] if "nodelist" in request else []
    try:
        listing = slurm("sinfo", *options, cluster=_option(request, "clusters") or None)
    except SlurmError:
        return False
    rows = (row.split("|") for row in listing.split("\n"))
    nodes = [_Node(*row) for row in rows if len(row) == 8]
    if partitions := _option(request, "partition"):
        nodes = [node for node in nodes if node.partition.rstrip("*") in partitions.split(",")]
    else:
        nodes = [node for node in nodes if node.partition.endswith("*")]
    suitable = [node for node in nodes if _could_serve(node, request)]
    in_service = [
        n for n in suitable if n.partition_state == "up" and _IN_SERVICE.fullmatch(n.state)
    ]
    return len(in_service) < int(request.get("nodes", 1)) <= len(suitable)


def _could_serve(node: _Node, request: Options) -> bool:
    cpus = int(request["cpus-per-task"])
    memory_mib = _mib(request.get("mem")) + cpus * _mib(request.get("mem-per-cpu"))
    longest_seconds = parse_duration(node.time_limit)
    gres = [f"gpu:{request[name]}" for name in ("gpus", "gpus-per-node") if name in request]
    gres += str(request["gres"]).split(",") if "gres" in request else []
    return (
        _number(node.cpus) >= cpus
        and _number(node.memory_mib) >= memory_mib
        and (not longest_seconds or longest_seconds >= (parse_duration(str(request["time"])) or 0))
        and all(_has_resource(node, wanted) for wanted in gres)
        and _has_features(node, _option(request, "constraint"))
    )


def _has_resource(node: _Node, wanted: str) -> bool:
    """Whether a node's list, like `gpu:a100:4(S:0-1),nvme:3600`, covers one like `gpu:a100:4`."""
    kind, _, count = wanted.rpartition(":")
    if not kind.startswith("gpu") or not count.isdecimal():
        return wanted.partition(":")[0] in node.gres  # other resources have units of their own
    entries = re.sub(r"\(.*?\)", "", node.gres).split(",")
    counts = [_number(e.rpartition(":")[2]) for e in entries if e.startswith(f"{kind}:")]
    return sum(counts) >= int(count)


def _has_features(node: _Node, constraint: str) -> bool:
    if re.search(r"[\[(*]", constraint):
        return True  # too intricate to judge here; sbatch has checked that the names exist
    features = {"", *node.features.split(",")}
    return any(set(re.split("[&,]", option)) <= features for option in constraint.split("|"))


def _option(request: Options, name: str) -> str:
    return str(request.get(name) or os.environ.get(f"SBATCH_{name.upper()}", ""))


def _mib(size: str | bool | None) -> int:
    return _number(str(size)) * (1024 if str(size).endswith("G") else 1)


def _number(text: str) -> int:
    found = re.match(r"\d+", text)
    return int(found[0]) if found else 0
