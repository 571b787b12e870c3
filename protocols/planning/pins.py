"""Check the files that a frozen protocol pins."""

from collections.abc import Iterator
from pathlib import Path

from ..errors import Problem
from ..hashing import sha256_of_file
from .plan import Plan
from .seals import configurations_sha256

PACKAGE = Path(__file__).parents[2]
OWN_PREFIX = "rlvram/"


def data_path(name: str, plan: Plan, data_folder: Path) -> Path:
    """A data file is under the site's data root, or else beside the protocol."""
    beside = plan.path.parent / name
    return beside if beside.is_file() and not (data_folder / name).is_file() else data_folder / name


def pinned_code_path(name: str, plan: Plan) -> Path:
    if name.startswith(OWN_PREFIX):
        return PACKAGE / name.removeprefix(OWN_PREFIX)
    return plan.path.parent / name


def pin_problems(plan: Plan, data_folder: Path) -> Iterator[Problem]:
    protocol = plan.protocol
    fix = f"restore it, or pin today's files in a new protocol: rlvram freeze {plan.path}"
    data, code = protocol.data_sha256, protocol.implementation_sha256
    pins = [(name, data_path(name, plan, data_folder), data[name]) for name in data]
    pins += [(name, pinned_code_path(name, plan), code[name]) for name in code]
    changed = {
        name: path
        for name, path, digest in pins
        if not path.is_file() or sha256_of_file(path) != digest
    }
    if own := [name for name in code if name in changed and name.startswith(OWN_PREFIX)]:
        more = f" and {len(own) - 1} more files have" if own[1:] else " has"
        yield Problem(
            plan.path.name,
            f"was frozen with another version of rlvram: {own[0]}{more} changed.",
            f"go on with that version, or pin this one with `rlvram freeze {plan.path}`. "
            "That keeps the sealed predictions, and starts a new campaign.",
        )
    for name, path in changed.items():
        if name not in own and path.is_file():
            yield Problem(name, f"has changed: {path} no longer has its pinned hash.", fix)
        elif name not in own:
            yield Problem(name, f"is pinned by the protocol, but {path} is missing.", fix)
    pinned = protocol.configurations_sha256
    if pinned and pinned != configurations_sha256(plan.configurations):
        table = protocol.configurations
        place = table if isinstance(table, str) else "configurations"
        yield Problem(place, "has changed: the configurations no longer have their hash.", fix)
