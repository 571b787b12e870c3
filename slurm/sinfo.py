"""Whether a request only has to wait for nodes that are drained or down, from sinfo.

`sbatch --test-only` refuses such a request in the same words as one that no node could ever serve.
"""

import os
import re
from dataclasses import dataclass

from .cli_calls import SlurmError, slurm
from .request import Options
from .squeue import parse_duration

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


def waits_for_nodes(request: Options, refusal: str) -> bool:
    """True if enough nodes could serve the request, and too few of those are in service."""
    if not _NOT_AVAILABLE.search(refusal):
        return False
    try:
        suitable = [node for node in _nodes(request) if _could_serve(node, request)]
    except SlurmError:
        return False
    in_service = [
        n for n in suitable if n.partition_state == "up" and _IN_SERVICE.fullmatch(n.state)
    ]
    return len(in_service) < int(request.get("nodes", 1)) <= len(suitable)


def _nodes(request: Options) -> list[_Node]:
    """The nodes of the request's partitions, or else of the default partition."""
    partitions, cluster = _option(request, "partition"), _option(request, "clusters")
    options = ["--all", "--Node", "--noheader", "--format=%P|%a|%l|%t|%c|%m|%G|%f"]
    options += [f"--nodes={request['nodelist']}"] if "nodelist" in request else []
    rows = (row.split("|") for row in slurm("sinfo", *options, cluster=cluster or None).split("\n"))
    nodes = [_Node(*row) for row in rows if len(row) == 8]
    if partitions:
        return [node for node in nodes if node.partition.rstrip("*") in partitions.split(",")]
    return [node for node in nodes if node.partition.endswith("*")]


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
