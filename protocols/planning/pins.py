"""Check the files that a frozen protocol pins."""

from collections.abc import Iterator
from pathlib import Path

from ..errors import Problem
from ..hashing import pinned_file, still_holds
from ..kept_secrets import missing_secrets
from .plan import Plan
from .seals import configurations_sha256

PACKAGE = Path(__file__).parents[2]
OWN_PREFIX = "rlvram/"


def data_path(name: str, plan: Plan, data_folder: Path) -> Path:
    """Find a data file: under the site's data root, or else beside the protocol."""
    beside = plan.path.parent / name
    return beside if beside.is_file() and not (data_folder / name).is_file() else data_folder / name


def pinned_code_path(name: str, plan: Plan) -> Path:
    if name.startswith(OWN_PREFIX):
        return PACKAGE / name.removeprefix(OWN_PREFIX)
    return plan.path.parent / name


class Pins:
    """A protocol's pinned files. A second check hashes only those that were touched since."""

    def __init__(self, plan: Plan, data_folder: Path) -> None:
        self._plan = plan
        self._fix = f"restore it, or pin today's files in a new protocol: rlvram freeze {plan.path}"
        data, code = plan.protocol.data_sha256, plan.protocol.implementation_sha256
        pins = [(name, data_path(name, plan, data_folder), data[name]) for name in data]
        pins += [(name, pinned_code_path(name, plan), code[name]) for name in code]
        self.files = {name: pinned_file(path, digest) for name, path, digest in pins}

    def file_problems(self) -> Iterator[Problem]:
        plan, code = self._plan, self._plan.protocol.implementation_sha256
        changed = {name: Path(f["path"]) for name, f in self.files.items() if not still_holds(f)}
        if own := [name for name in code if name in changed and name.startswith(OWN_PREFIX)]:
            more = f" and {len(own) - 1} more files have" if own[1:] else " has"
            yield Problem(
                plan.path.name,
                f"was frozen with another version of rlvram: {own[0]}{more} changed.",
                f"go on with that version, or pin this one with `rlvram freeze {plan.path}`. "
                "That keeps the sealed predictions, and starts a new campaign.",
            )
        for name, path in changed.items():
            if name not in own:
                differs = f"has changed: {path} no longer has its pinned hash."
                is_gone = f"is pinned by the protocol, but {path} is missing."
                yield Problem(name, differs if path.is_file() else is_gone, self._fix)

    def problems(self) -> Iterator[Problem]:
        """Check the files, and also the protocol's secrets and its configurations."""
        yield from self.file_problems()
        plan, protocol = self._plan, self._plan.protocol
        yield from missing_secrets(protocol, plan.path)
        pinned = protocol.configurations_sha256
        if pinned and pinned != configurations_sha256(plan.configurations):
            table = protocol.configurations
            place = table if isinstance(table, str) else "configurations"
            cause = "has changed: the configurations no longer have their hash."
            yield Problem(place, cause, self._fix)


def pin_problems(plan: Plan, data_folder: Path) -> Iterator[Problem]:
    return Pins(plan, data_folder).problems()
