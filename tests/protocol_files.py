"""Small protocols and the ways in which people save files, for the tests of the readers."""

import json

import pytest

from rlvram.protocols.errors import InputError
from rlvram.protocols.planning.load import load_plan

CAP = {
    "wall_minutes_per_allocation": 60,
    "payload_timeout_seconds": 600,
    "maximum_reserved_gpu_hours": 10**6,
}
PROTOCOL = {
    "model": "Qwen/Qwen2.5-3B-Instruct",
    "configurations": {"gpu_count": [2, 4]},
    "evaluation_seeds": [1, 2, 3],
    "allocation_gpus": 4,
    "device_capacity_mib": 40960,
    "memory_margin_limit_mib": 38912,
    "resource_cap": CAP,
}
ENCODINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-le"),
    "utf-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "no last line end": lambda text: text.rstrip().encode(),
    "spaces at line ends": lambda text: text.replace("\n", "  \n").encode(),
    "empty lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
}


def plan_of(folder, **changes):
    return plan_of_text(folder / "study.json", json.dumps(PROTOCOL | changes))


def plan_of_text(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_plan(path)


def refusal(read, *args, **kwargs):
    """The problems that `read` refuses its input for, one a line."""
    with pytest.raises(InputError) as caught:
        read(*args, **kwargs)
    return str(caught.value)
