"""Report the versions of some modules, and what is plainly wrong with them, importing none."""

import json
import platform
import re
import sys
from importlib import metadata, util
from pathlib import Path

from rlvram_evidence import answer

_DISTRIBUTIONS = {"hydra": "hydra-core", "transfer_queue": "TransferQueue"}


class FaultError(Exception):
    """What is wrong with a module. Its text follows the module's name in a sentence."""


def version_of(name: str) -> str:
    spec = util.find_spec(name)
    if spec is None or spec.origin is None:  # a folder left by an uninstall has no origin
        raise FaultError("is not installed")
    # verl is often a checkout on PYTHONPATH, in front of another version's metadata.
    version_file = Path(spec.origin).parent / "version" / "version"
    if version_file.is_file():
        return version_file.read_text().strip()
    try:
        distribution = metadata.distribution(_DISTRIBUTIONS.get(name, name))
    except metadata.PackageNotFoundError:
        return "unknown"
    # A purge of a scratch file system, or a full quota, leaves libraries missing.
    for file in re.findall(r"^([^,\n]+\.so),", distribution.read_text("RECORD") or "", re.M):
        if not Path(str(distribution.locate_file(file))).exists():
            raise FaultError(f"is damaged: its file {file} is gone")
    # A compiled extension loads only with the release of torch that it was built for.
    for requirement in distribution.requires or []:
        pin = re.fullmatch(r"torch ?\(?==(\d+\.\d+)[^;]*", requirement)
        torch = next(iter(metadata.distributions(name="torch")), None) if pin else None
        if pin and torch and torch.version.split(".")[:2] != pin[1].split("."):
            raise FaultError(f"was built for torch {pin[1]}, but torch is {torch.version}")
    return distribution.version


def main() -> None:
    versions, faults = {"python": platform.python_version()}, {}
    for name in json.loads(sys.argv[1]):
        try:
            versions[name] = version_of(name)
        except FaultError as fault:
            faults[name] = str(fault)
    answer({"versions": versions, "faults": faults})


if __name__ == "__main__":
    main()
