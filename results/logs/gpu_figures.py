"""The sizes in torch's out-of-memory message."""

import math
import re

_NO_GPU_HAS_GIB = 1024
_SIZE = r"(?<![\d.])(\d{1,24}(?:\.\d+)?) ?(bytes|[KMGTPE]i?B)"


def requested_gib(line: str) -> float:
    return _gib(line, rf"[Tt]ried to allocate (?:more than )?{_SIZE}")


def exceeds_the_device(line: str) -> bool:
    whole_gib = capacity_gib(line)
    return requested_gib(line) > (_NO_GPU_HAS_GIB if math.isnan(whole_gib) else whole_gib)


def held_by_others_gib(line: str) -> float:
    listed = [_in_gib(*size) for size in re.findall(rf"Process \d+ has {_SIZE}", line)]
    if "this process has" in line and listed:
        return sum(listed)
    # In a container torch lists itself as one of the others, and on AMD it lists nobody.
    own_gib = _gib(line, rf"this process has {_SIZE}", rf"{_SIZE} reserved in total")
    if math.isnan(own_gib):
        spare_gib = max(0, _gib(line, rf"{_SIZE} is reserved by PyTorch"))
        own_gib = _gib(line, rf"{_SIZE} is allocated by PyTorch") + spare_gib
    if math.isnan(own_gib):
        return max(listed) if len(listed) > 1 else 0
    return capacity_gib(line) - _gib(line, rf"{_SIZE} (?:is )?free") - own_gib


def capacity_gib(line: str) -> float:
    return _gib(line, rf"total capaci?ty of {_SIZE}", rf"{_SIZE} total capacity")


def _gib(line: str, *patterns: str) -> float:
    """The first of these sizes that the line has; else NaN, so that no comparison holds."""
    found = (re.search(pattern, line) for pattern in patterns)
    return next((_in_gib(*size.groups()) for size in found if size), math.nan)


def _in_gib(figure: str, unit: str) -> float:
    return float(figure) * 1024.0 ** ("bKMGTPE".index(unit[0]) - 3)
