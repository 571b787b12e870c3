"""The sizes in a message about GPU memory, from torch or vLLM.

A size that the message does not give is NaN, so that no comparison with it holds.
"""

import math
import re

_LARGER_THAN_ANY_GPU_GIB = 1024
_SIZE = r"(?<![\d.])(\d{1,24}(?:\.\d+)?) ?(bytes|[KMGTPE]i?B)"
_FREE_OF_WHOLE = r"\((\d{1,6}(?:\.\d+)?)/(\d{1,6}(?:\.\d+)?) GiB\) on startup"  # vLLM's refusal


def requested_gib(line: str) -> float:
    """What was asked for: a tensor, vLLM's budget, or the KV cache of one sequence."""
    tensor = rf"[Tt]ried to allocate (?:more than )?{_SIZE}"
    return _gib(line, tensor, rf"utilization \([\d.]+, {_SIZE}\)", rf"{_SIZE} KV cache is needed")


def free_gib(line: str) -> float:
    """What was left for that request."""
    if refusal := re.search(_FREE_OF_WHOLE, line):
        return float(refusal[1])
    return _gib(line, rf"{_SIZE} (?:is )?free", rf"available KV cache memory \({_SIZE}\)")


def capacity_gib(line: str) -> float:
    """The memory that CUDA sees."""
    if refusal := re.search(_FREE_OF_WHOLE, line):
        return float(refusal[2])
    return _gib(line, rf"total capaci?ty of {_SIZE}", rf"{_SIZE} total capacity")


def exceeds_the_device(line: str) -> bool:
    whole_gib = capacity_gib(line)
    return requested_gib(line) > (_LARGER_THAN_ANY_GPU_GIB if math.isnan(whole_gib) else whole_gib)


def unallocated_gib(line: str) -> float:
    """What torch had reserved, but could not use for the request."""
    spare_gib = _gib(line, rf"{_SIZE} is reserved by PyTorch")
    if math.isnan(spare_gib):
        return _gib(line, rf"{_SIZE} reserved in total") - _gib(line, rf"{_SIZE} already allocated")
    return spare_gib


def held_by_others_gib(line: str) -> float:
    listed = [_in_gib(*size) for size in re.findall(rf"Process \d+ has {_SIZE}", line)]
    if "this process has" in line and listed:
        return sum(listed)
    # In a container torch lists itself as one of the others, and on AMD it lists nobody.
    own_gib = _gib(line, rf"this process has {_SIZE}", rf"{_SIZE} reserved in total")
    if math.isnan(own_gib):
        own_gib = _gib(line, rf"{_SIZE} is allocated by PyTorch") + max(0, unallocated_gib(line))
    if math.isnan(own_gib):
        return max(listed) if len(listed) > 1 else 0
    return capacity_gib(line) - free_gib(line) - own_gib


def _gib(line: str, *patterns: str) -> float:
    """The first of these sizes in the line."""
    found = (re.search(pattern, line) for pattern in patterns)
    return next((_in_gib(*size.groups()) for size in found if size), math.nan)


def _in_gib(figure: str, unit: str) -> float:
    return float(figure) * 1024.0 ** ("bKMGTPE".index(unit[0]) - 3)
