"""Choose the GPUs that an answer is for, from all that tells which GPU a run will get.

The first clue that names any GPU decides. Later ones only narrow it, as an A100 to one size.
"""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, product
from typing import Any, NamedTuple

from ..monitors.devices.base import DeviceError, SourceSpec, open_source
from ..protocols.errors import InputError, Problem
from ..protocols.reading.field_types import parse_integer
from ..protocols.vendors import VENDORS
from ..shell.sbatch_header import Header
from .gpus import (
    GPUS,
    Gpu,
    boards_like,
    find_gpu,
    gpus_with,
    sizes_of,
    smallest_first,
    unknown_gpu_problem,
)

CARD_COLUMNS = ("accelerator", "device_capacity_mib")
_BY_NAME = {gpu.name: gpu for gpu in GPUS}
_MEASURED = _BY_NAME["A100 40GB"]
# The commonest GPU of each size that people train on.
_LIKELY = tuple(_BY_NAME[name] for name in ("RTX 4090", "A100 40GB", "L40S", "H100 80GB", "H200"))
_COMMON = (*_LIKELY, _BY_NAME["A100 80GB"], _BY_NAME["H20"])
_SAME_SIZE = 0.007  # drivers differ by this share in how much of a GPU they show to CUDA
_MIG_SLICE = re.compile(r"\dg\.\d+gb|(?<![a-z])mig(?![a-z])", re.IGNORECASE)
_NEAR_CAPACITY = 0.05  # as 80,000 MiB is to an 80 GB GPU
# A feature that is the size of a GPU's memory. A bare size is more often that of the host's.
_SIZE = re.compile(r"(?:gpu(?:[-_]?mem(?:ory)?)?|vram|hbm)[-_:]?(\d{2,3})(?:gb?)?|([48]0)gb?")
_MOST_WORDS_IN_A_NAME = 6
_LONGEST_REQUEST = 500
_MOST_ALTERNATIVES = 100


class Clue(NamedTuple):
    """What one source tells of the GPU. It has no GPUs if it names one that is not known."""

    source: str  # as the end of "The GPU is taken from ..."
    possible: Sequence[Gpu] = ()
    likely: Sequence[Gpu] = ()  # those of them to answer for, unless another clue narrows them
    remark: str = ""
    problem: Problem | None = None  # it names a part of a GPU, so no known one may stand for it


class Choice(NamedTuple):
    """The GPUs to answer for, smallest first."""

    cards: list[dict[str, Any]]  # as columns, which are empty if there is nothing to change
    note: str = ""  # where they come from

    @classmethod
    def of(cls, gpus: Iterable[Gpu], note: str) -> "Choice":
        return cls([_columns(gpu) for gpu in gpus], note)


AS_GIVEN = Choice([{}])


def choose_cards(
    stated: Mapping[str, Any], clues: Iterable[Clue], *, may_be_any: bool, only_one: bool
) -> Choice:
    """Choose from the user's `stated` columns, then from the clues, and then from this machine.

    If nothing tells, it is each likely GPU for a launch that `may_be_any`, and otherwise the
    measured one. With `only_one` the choice is one GPU, and its note says what was assumed.
    """
    name = str(stated.get("accelerator") or "")
    if "device_capacity_mib" in stated:
        return AS_GIVEN if name else _of_capacity(stated["device_capacity_mib"], clues)
    if name and len(sizes_of(name)) < 2:
        return AS_GIVEN
    named = [_named(f"the name {name}", [name])] if name else []
    gpus, notes = narrowed(chain(named, clues, _this_machine()))
    if not (gpus or may_be_any):
        return Choice([{}], " ".join(notes))
    is_open = not gpus
    gpus = gpus or list(_LIKELY)
    with suppress(ValueError):  # Configuration reports a bad limit later
        limit_mib = parse_integer(stated.get("margin_limit_mib", 0))
        gpus = [gpu for gpu in gpus if gpu.capacity_mib >= limit_mib] or gpus
    if is_open:
        notes.append("Nothing names the GPU.")
    if len(gpus) > 1 and only_one:
        chosen = _MEASURED if is_open and _MEASURED in gpus else gpus[0]
        others = "" if is_open else f"It may be the {' or '.join(gpu.name for gpu in gpus)}. "
        notes.append(f"{others}The {chosen.name} is assumed; --accelerator names another.")
        if is_open and chosen == _MEASURED:  # a row that names no GPU means this one
            return Choice([{}], " ".join(notes))
        gpus = [chosen]
    elif len(gpus) > 1:
        notes.append("Each likely one has an answer; --accelerator names one, with its size.")
    return Choice.of(gpus, " ".join(notes))


def _of_capacity(capacity: Any, clues: Iterable[Clue]) -> Choice:
    """Name the GPU whose capacity the user gave, if the clues agree: its maker matters too."""
    with suppress(InputError, ValueError):
        capacity_mib = parse_integer(capacity)
        for gpu in narrowed(clues)[0]:
            if abs(gpu.capacity_mib - capacity_mib) < _NEAR_CAPACITY * gpu.capacity_mib:
                return Choice([{"accelerator": gpu.name}])
    return AS_GIVEN


def narrowed(clues: Iterable[Clue]) -> tuple[list[Gpu], list[str]]:
    """The GPUs that the clues leave, with sentences on where they come from."""
    possible, likely, used, remarks = list[Gpu](), list[Gpu](), list[str](), list[str]()
    for clue in clues:
        if clue.problem and (not possible or any(each in clue.source for each in used)):
            raise InputError(clue.problem)
        before = set(possible)
        possible, likely = _shared(possible, likely, clue)
        if set(possible) != before:
            used.append(clue.source)
        elif clue.possible:
            continue
        remarks.append(clue.remark)
        if len(possible) == 1:
            break  # so that this machine's driver is not loaded for nothing
    origin = f"The GPU is taken from {' and '.join(dict.fromkeys(used))}." if used else ""
    return smallest_first(likely), list(filter(None, [origin, *remarks]))


def _shared(possible: list[Gpu], likely: list[Gpu], clue: Clue) -> tuple[list[Gpu], list[Gpu]]:
    """The possible and the likely GPUs after one more clue, which counts only if it agrees."""
    if not (shared := [gpu for gpu in clue.possible if gpu in possible or not possible]):
        return possible, likely
    likely = [gpu for gpu in likely or clue.likely if gpu in shared]
    return shared, likely or [gpu for gpu in clue.likely if gpu in shared] or shared


def _columns(gpu: Gpu) -> dict[str, Any]:
    if gpu in GPUS:
        return {"accelerator": gpu.name}
    return {"accelerator": gpu.name, "device_capacity_mib": gpu.capacity_mib}


def header_clues(header: Header, source: str = "the script's #SBATCH lines") -> Iterator[Clue]:
    options = header.options
    sizes = [each for each in options.get("gres", "").split(",") if _SIZE.fullmatch(each.lower())]
    features = "&".join([options.get("constraint", ""), *sizes])
    gpu_type = header.gpus.gpu_type if header.gpus else None
    return slurm_clues(source, gpu_type, features, options.get("partition"))


def slurm_clues(
    source: str, gpu_type: str | None, constraint: str | None, partition: str | None
) -> Iterator[Clue]:
    """What a request to Slurm tells. Its names are each cluster's own, so many tell nothing."""
    gpu_type, constraint, partition = (
        (each or "")[:_LONGEST_REQUEST] for each in (gpu_type, constraint, partition)
    )
    requests = (gpu_type, *re.split(r"[][&|,()*\s]+", constraint), *partition.split(","))
    for at, text in enumerate(requests):
        if _is_part_of_a_gpu(text, is_type=at == 0):
            yield Clue(source, problem=unknown_gpu_problem(source, text))
            return
    if (by_type := _named(source, _names_in(gpu_type))).possible:
        yield by_type
    elif gpu_type:
        yield Clue(source, remark=f"The GPU type {gpu_type!r} in {source} is not a known one.")
    # A job may run on any of its alternatives, or in any of its partitions, so each must tell.
    clues = [_of_features(source, each) for each in _alternatives(constraint)]
    if all(clue.possible for clue in clues):
        possible = dict.fromkeys(gpu for clue in clues for gpu in clue.possible)
        yield Clue(source, list(possible), [gpu for clue in clues for gpu in clue.likely])
    if all(names := [_names_in(each) for each in partition.split(",")]):
        yield _named(f"the partition in {source}", list(chain(*names)))


def _is_part_of_a_gpu(text: str, is_type: bool) -> bool:
    """A MIG slice, or a size that no GPU of that name has, as in a100_20gb or the type h100-47."""
    unit = "(?:gb?)?" if is_type else "gb?"  # in a partition, a bare number may count the GPUs
    sized = re.search(rf"([a-z]+\d+)[-_]\d\d{unit}(?![a-z0-9])", text.lower())
    is_odd = sized and sizes_of(sized[1]) and not sizes_of(sized[0])
    return bool(is_odd or _MIG_SLICE.search(text))


def _alternatives(constraint: str) -> list[list[str]]:
    """The sets of features that satisfy a constraint, which Slurm reads from left to right."""
    # Each open bracket has its alternatives so far, and whether the next term is another one.
    levels: list[tuple[list[list[str]], bool]] = [([[]], False)]
    for word in re.findall(r"[][()|]|\*\d+&|[^][()|&,*\s]+", constraint.lower()):
        if word in "([":
            levels.append(([[]], False))
        elif word == "|" or word.startswith("*"):  # as in [a100*1&h100*1], on different nodes
            levels[-1] = levels[-1][0], True
        else:
            term = levels.pop()[0] if word in ")]" and len(levels) > 1 else [[word]]
            before, is_another = levels[-1]
            joined = before + term if is_another else [a + b for a, b in product(before, term)]
            if len(joined) > _MOST_ALTERNATIVES:
                return [[]]
            levels[-1] = joined, False
    return levels[0][0]


def _of_features(source: str, features: Sequence[str]) -> Clue:
    """The GPUs of a node that has all these features."""
    features = [each for each in features if not each.startswith("!")]
    names = [_named(source, _names_in(feature)) for feature in features]
    sizes = [int(found[1] or found[2]) for found in map(_SIZE.fullmatch, features) if found]
    sized = [gpu for size in sizes for gpu in gpus_with(size)]
    by_size = Clue(source, sized, [gpu for gpu in sized if gpu in _COMMON] or sized[:1])
    possible, likely = list[Gpu](), list[Gpu]()
    for clue in (*names, by_size):
        possible, likely = _shared(possible, likely, clue)
    return Clue(source, possible, likely)


def _names_in(text: str) -> list[str]:
    """The GPUs' names among the words of a text, such as gpu_a100_80gb or gpuH100x4."""
    words = re.findall(r"[a-z0-9]+", text.lower())
    words = [re.sub(r"^gpu(?=[a-z]+\d)|(?<=\d\d)x\d$", "", word) for word in words]
    names, start = [], 0
    while start < len(words):
        ends = range(min(len(words), start + _MOST_WORDS_IN_A_NAME), start, -1)
        end = next((end for end in ends if sizes_of("-".join(words[start:end]))), 0)
        if end:
            names.append("-".join(words[start:end]))
        start = end or start + 1
    return names


def _named(source: str, names: Sequence[str]) -> Clue:
    likely = [gpu for name in names for gpu in sizes_of(name)]
    # A plain h100 is nearly always the 80 GB one, but another clue may show that it is not.
    unsized = [name for name in names if not re.search(r"\d\d[-_ ]?g|[-_ ]\d\d\b|nvl|100l", name)]
    possible = [*likely, *(gpu for name in unsized for gpu in boards_like(name))]
    return Clue(source, list(dict.fromkeys(possible)), likely)


def log_clues(name: str | None, total_mib: float | None) -> Iterator[Clue]:
    """What a log tells. `total_mib` is the memory that CUDA saw, which is less than NVML's."""
    named = _named("the log", [name] if name else [])
    if not total_mib:
        yield named
        return

    def distance(gpu: Gpu) -> float:
        return abs(gpu.capacity_mib - gpu.reserved_mib - total_mib) / total_mib

    sized = sorted((gpu for gpu in GPUS if distance(gpu) < _SAME_SIZE), key=distance)
    if both := [gpu for gpu in sized if gpu in named.possible]:
        yield Clue("the log", both[:1], both[:1])
    elif sized and not name:
        nearest = next((gpu for gpu in sized if gpu in _COMMON), sized[0])
        remark = f"The log shows only its size, {total_mib / 1024:.1f} GiB, which others share."
        yield Clue("the log", sized, [nearest], remark if len(sized) > 1 else "")
    else:
        gpu = Gpu(name or f"GPU of {total_mib:,.0f} MiB", round(total_mib), 0)
        yield Clue("the log", [gpu], [gpu])


def _this_machine() -> Iterator[Clue]:
    """This machine's GPUs, unless it is a cluster's login node, whose GPUs are not the job's."""
    # The shell of salloc has the job's variables, but stays on the login node.
    is_salloc_shell = "SLURM_JOB_NODELIST" in os.environ and "SLURMD_NODENAME" not in os.environ
    is_in_allocation = "SLURM_JOB_ID" in os.environ and not is_salloc_shell
    if shutil.which("sbatch") and not is_in_allocation:
        return
    gpus = []
    for kind in (name for name, vendor in VENDORS.items() if vendor.is_gpu):
        with suppress(DeviceError):
            for device in open_source(SourceSpec(kind=kind)).devices():
                name, capacity_mib = device["name"], round(device["capacity_mib"])
                known = find_gpu(name)
                is_known = known and known.capacity_mib == capacity_mib
                if not device["mig"]:  # NVML gives the size of the whole GPU, and not the slice's
                    gpus.append(known if known and is_known else Gpu(name, capacity_mib, 0, kind))
    yield Clue("this machine", gpus, gpus)
