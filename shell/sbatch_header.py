"""The #SBATCH lines of a user's script, read as sbatch reads them."""

import math
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from ..protocols.errors import InputError
from ..protocols.reading.encoding import read_text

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
    *("mem", "mem-per-cpu", "mem-per-gpu", "ntasks-per-gpu", "export"),
}
_GPUS = re.compile(r"(?P<count>\d{1,4})|(?P<type>[^:]+)(?::(?P<typed_count>\d{1,4})?.*)?")
_GPU_RESOURCE = re.compile(r"(?:gres[:/])?gpu(?::(.+))?")
_BEFORE_A_SCRIPT = ("bash", "sh", "dash", "zsh", "env", "sbatch")


class GpuRequest(NamedTuple):
    """The GPUs that a header asks for."""

    option: str  # such as gres
    gpu_type: str | None
    per_node: int | None


@dataclass(frozen=True)
class Header:
    """The options that rlvram knows, by their long names. The last of each name counts."""

    options: dict[str, str] = field(default_factory=dict)

    def count(self, name: str) -> int:
        """0 if the option is absent or no number. Of a range of nodes, the least."""
        found = re.fullmatch(r"(\d{1,6})(?:-\d+)?", self.options.get(name, ""))
        return int(found[1]) if found else 0

    def tasks_on_a_node(self, nodes: int, gpus: int) -> int:
        """`nodes` counts if the header names none. With --ntasks, --ntasks-per-node is a limit."""
        spread = math.ceil(self.count("ntasks") / (self.count("nodes") or nodes))
        counts = filter(None, [spread, self.count("ntasks-per-node")])
        return min(counts, default=gpus * self.count("ntasks-per-gpu") or 1)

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


def parse_header(text: str) -> Header:
    options = {}
    words = takewhile(lambda word: word not in ("hetjob", "packjob"), _words(text))
    for word in words:
        if word.startswith("--"):
            given, equals, value = word[2:].partition("=")
            name, has_value = _long_name(given), bool(equals)
        else:
            name = _SHORT_NAMES.get(word[1:2]) if word.startswith("-") else None
            value, has_value = word[2:].removeprefix("="), bool(word[2:])
        if name:
            options[name] = value if has_value else next(words, "")
    return Header({name: value for name, value in options.items() if value})


def command_header(words: Sequence[str], folder: Path) -> Header:
    """The header of the script that a protocol's command starts. Empty if it starts none."""
    for word in words:
        if Path(word).name not in _BEFORE_A_SCRIPT and os.path.isfile(folder / word):  # noqa: PTH113
            with suppress(InputError):  # such as a compiled program
                return parse_header(read_text(folder / word))
            break
    return Header()


def _words(text: str) -> Iterator[str]:
    """sbatch stops at the first command, and takes an indented #SBATCH for a comment."""
    for line in takewhile(lambda line: line.lstrip()[:1] in ("", "#"), text.splitlines()):
        if line.startswith("#SBATCH"):
            with suppress(ValueError):  # a quote that is never closed
                yield from shlex.split(line.removeprefix("#SBATCH"), comments=True)


def _long_name(given: str) -> str | None:
    """sbatch also takes the start of a name, where only one name starts so."""
    if given in _LONG_NAMES:
        return given
    names = [name for name in _LONG_NAMES if name.startswith(given)]
    return names[0] if len(names) == 1 else None
