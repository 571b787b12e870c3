"""Read the #SBATCH lines of a user's script as sbatch does. No other module parses them."""

import math
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from ..protocols.errors import InputError
from .script_text import script_text

_SHORT_NAMES = {
    "A": "account",
    "C": "constraint",
    "G": "gpus",
    "M": "clusters",
    "N": "nodes",
    "c": "cpus-per-task",
    "n": "ntasks",
    "p": "partition",
    "q": "qos",
    "t": "time",
    "w": "nodelist",
    "x": "exclude",
}
_GPU_OPTIONS = ("gres", "gpus-per-node", "gpus", "gpus-per-task", "gpus-per-socket")
_LONG_NAMES = {
    *(*_SHORT_NAMES.values(), *_GPU_OPTIONS, "cpus-per-gpu", "ntasks-per-node", "reservation"),
    *("mem", "mem-per-cpu", "mem-per-gpu", "ntasks-per-gpu", "export", "job-name"),
}
_GPUS = re.compile(r"(?P<count>\d{1,4})|(?P<type>[^:]+)(?::(?P<typed_count>\d{1,4})?.*)?")
_GPU_RESOURCE = re.compile(r"(?:gres[:/])?gpu(?::(.+))?")
_MIB_PER_UNIT = {"K": 2**-10, "M": 1, "": 1, "G": 2**10, "T": 2**20}
_SCRIPT_STARTERS = ("bash", "sh", "dash", "zsh", "env", "sbatch")


class GpuRequest(NamedTuple):
    """The GPUs that a header asks for."""

    option: str  # such as gres
    gpu_type: str | None
    per_node: int | None


@dataclass(frozen=True)
class Header:
    """The options that rlvram knows, by their long names. The last of each name counts."""

    options: dict[str, str] = field(default_factory=dict)
    is_batch_job: bool = False  # there is an #SBATCH line or an sbatch command, of any options

    def count(self, name: str) -> int:
        """Read an option as a number, or 0 if it has none. A range of nodes gives its minimum."""
        found = re.fullmatch(r"(\d{1,6})(?:-\d+)?", self.options.get(name, ""))
        return int(found[1]) if found else 0

    def tasks_on_a_node(self, nodes: int, gpus: int) -> int:
        """Count the tasks on a node with `gpus` GPUs. `nodes` applies if the header names none."""
        spread = math.ceil(self.count("ntasks") / (self.count("nodes") or nodes))
        counts = filter(None, [spread, self.count("ntasks-per-node")])
        return min(counts, default=gpus * self.count("ntasks-per-gpu") or 1)

    def cpus_on_a_node(self, nodes: int, gpus: int) -> int:
        """Count the CPUs asked for on a node with `gpus` GPUs, or 0 if the header does not say."""
        for_tasks = self.tasks_on_a_node(nodes, gpus) * self.count("cpus-per-task")
        return for_tasks or gpus * self.count("cpus-per-gpu")

    def host_memory_mib(self, cpus: int, gpus: int) -> int:
        """Work out the memory asked for on such a node, or 0 if the header does not say."""
        for name, count in (("mem", 1), ("mem-per-gpu", gpus), ("mem-per-cpu", cpus)):
            size = re.fullmatch(r"(\d{1,12})([KMGT]?)B?", self.options.get(name, "").upper())
            if size and (total_mib := count * math.ceil(int(size[1]) * _MIB_PER_UNIT[size[2]])):
                return total_mib
        return 0

    @property
    def time_limit_minutes(self) -> int:
        """The whole minutes of --time, or 0 if the header sets no limit."""
        time = self.options.get("time", "")
        found = re.fullmatch(r"(?:(\d{1,6})-)?(\d{1,6})(?::(\d\d?))?(?::(\d\d?))?", time)
        if not found:
            return 0
        days, first, second = (int(each or 0) for each in found.group(1, 2, 3))
        starts_with_hours = found[1] or found[4]  # otherwise it is MINUTES or MINUTES:SECONDS
        return (days * 24 + first) * 60 + second if starts_with_hours else first

    @property
    def job_variables(self) -> dict[str, str]:
        """The variables that Slurm sets in the job, as far as the header decides them."""
        gpus = self.gpus
        # With --gpus, Slurm may spread the GPUs unevenly over the nodes.
        is_even = gpus and (gpus.option != "gpus" or self.count("nodes") == 1)
        values = {
            "SLURM_NNODES": self.options.get("nodes"),
            "SLURM_JOB_NUM_NODES": self.options.get("nodes"),
            "SLURM_NTASKS": self.options.get("ntasks"),
            "SLURM_NTASKS_PER_NODE": self.options.get("ntasks-per-node"),
            "SLURM_CPUS_PER_TASK": self.options.get("cpus-per-task"),
            "SLURM_GPUS": self.options.get("gpus", "").rpartition(":")[2],
            "SLURM_GPUS_PER_NODE": self.options.get("gpus-per-node"),
            "SLURM_GPUS_ON_NODE": str(gpus.per_node) if gpus and is_even else None,
        }
        return {name: value for name, value in values.items() if value and value.isdigit()}

    @property
    def gpus(self) -> GpuRequest | None:
        requests = [each for name in _GPU_OPTIONS if (each := self._gpu_request(name))]
        if not requests:
            return None
        gpu_type = next((each.gpu_type for each in requests if each.gpu_type), None)
        return requests[0]._replace(gpu_type=gpu_type)

    def _gpu_request(self, option: str) -> GpuRequest | None:
        entries = self.options.get(option, "").split(",")
        if option == "gres":
            entries = [found[1] or "1" for found in map(_GPU_RESOURCE.fullmatch, entries) if found]
        if not entries or not (gpus := _GPUS.fullmatch(entries[0])):
            return None
        is_only_a_type = option == "gres" and ":" not in entries[0]
        count = int(gpus["count"] or gpus["typed_count"] or (1 if is_only_a_type else 0))
        nodes = self.count("nodes") or 1
        if option == "gpus":
            count //= nodes
        elif option == "gpus-per-task":
            count *= self.count("ntasks-per-node") or max(1, self.count("ntasks") // nodes)
        elif option == "gpus-per-socket":
            count = 0  # only the node knows its sockets
        return GpuRequest(option, gpus["type"], count or None)


def read_header(script: Path) -> Header:
    return parse_header(script_text(script))


def parse_header(text: str, sbatch_words: Sequence[str] = ()) -> Header:
    """Read a script's header. The options on sbatch's own command line replace the header's."""
    # sbatch stops at the first command, and takes an indented #SBATCH for a comment.
    comments = takewhile(lambda line: line.lstrip()[:1] in ("", "#"), text.split("\n"))
    lines = [line.removeprefix("#SBATCH") for line in comments if line.startswith("#SBATCH")]
    words = []
    for line in lines:
        with suppress(ValueError):  # a quote that is never closed
            words += shlex.split(line, comments=True)
    options, given = _options(words), _options(sbatch_words)
    return Header(options | given, is_batch_job=bool(lines or sbatch_words))


def _options(all_words: Sequence[str]) -> dict[str, str]:
    options = {}
    words = takewhile(lambda word: word not in ("hetjob", "packjob"), all_words)
    for word in words:
        if word.startswith("--"):
            given, equals, value = word[2:].partition("=")
            # sbatch accepts any unambiguous start of an option's name.
            names = {given} & _LONG_NAMES or {x for x in _LONG_NAMES if x.startswith(given)}
            name, has_value = names.pop() if len(names) == 1 else None, bool(equals)
        else:
            name = _SHORT_NAMES.get(word[1:2]) if word.startswith("-") else None
            value, has_value = word[2:].removeprefix("="), bool(word[2:])
        if name:
            options[name] = value if has_value else next(words, "")
    return {name: value for name, value in options.items() if value}


def command_header(words: Sequence[str], folder: Path) -> Header:
    """Read the header of the script that a command starts. It is empty if there is no script."""
    for word in words:
        if Path(word).name not in _SCRIPT_STARTERS and os.path.isfile(folder / word):  # noqa: PTH113
            with suppress(InputError):  # such as a compiled program
                return read_header(folder / word)
            break
    return Header()
