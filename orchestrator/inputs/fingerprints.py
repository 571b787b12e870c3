"""Take fingerprints of what a campaign's runs load, as seen from this machine and shell."""

import os
import pkgutil
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from threading import Thread

import psutil

from ...launch.environment import (
    ALLOCATOR_VARIABLE,
    LOCATION_VARIABLE,
    PROBE_TIMEOUT_SECONDS,
    trainer_variables,
)
from ...launch.model_files import plan_models
from ...launch.trainer import SETTINGS, UNSEEN, Inputs, ScriptLaunch, Trainer
from ...protocols.errors import InputError, Problem, refuse
from ...protocols.hashing import sha256_of_json
from ...protocols.schema import OwnCommand
from ...protocols.secrets import hidden_data, hidden_words, is_secret, secrets_in
from ...results.store.records import FoundInput
from ...slurm.site import Site
from .own_code import files_of_command, files_of_unknown_use, with_imported

Found = dict[str, FoundInput]

FILE = "file"  # the kind of an input that is known by its own path, not by a setting
LAUNCH, SHELL = "the script's arguments or variables", "your shell's variables for torch or vLLM"
BEFORE_SETUP = " before the set-up lines"

_SITE = "the site file's trainer environment"
_SIZE_OF_THE_JOB = re.compile(r"SLURM_\w*(CPUS|MEM|PARTITION|_ON_NODE|_PER_)\w*|OMP_NUM_THREADS")
_SOURCED = re.compile(r"""(?:^|[\s;&|])(?:source|\.) +["']?([^\s;&|"']+)""")
_LOGIN_FILES = (".bashrc", ".bash_profile", ".profile", ".zshrc")  # edited for many other reasons


def before_the_queue(trainer: Trainer, inputs: Inputs) -> Found:
    """The inputs that every submission must agree on, as the submitting shell sees them."""
    launch = trainer.script_launch()
    if launch:
        # A variable that the script leaves unknown is left out, whatever this shell has for it.
        variables = {
            name: value
            for name, value in (trainer_variables(os.environ) | launch.variables).items()
            if value and not (LOCATION_VARIABLE.search(name) or is_secret(name, value))
        }
        found = {LAUNCH: _of_values([hidden_words(launch.arguments), hidden_data(variables)])}
    else:
        variables = trainer_variables(os.environ) | _allocator_variables(trainer)
        found = {SHELL: _of_values({n: v for n, v in variables.items() if not is_secret(n, v)})}
    for name, each in inputs.found.items():
        if each["kind"] == SETTINGS:
            found[name] = each
        # Set-up lines may change any path and the software, so a job may rightly find others.
        elif trainer.site.setup and each["kind"] not in ("verl", "packages", UNSEEN):
            found[name + BEFORE_SETUP] = each
    return found | fingerprinted(_code(trainer, launch, inputs))


def loaded_before_the_queue(trainer: Trainer, site: Site, inputs: Inputs) -> Found:
    """What an allocation would find, as far as it is sure here. Only allocations record these."""
    found = _site_environment(site)
    return found if site.setup else found | _models_and_data(trainer) | inputs.found


def in_allocation(
    trainer: Trainer, site: Site, inputs: Inputs, check_interrupts: Callable[[], None]
) -> Found:
    """All the inputs, as an allocation sees them."""
    # A script may give other settings on another machine, so those are named after the node.
    node = f" on a node of kind {_kind_of_node()}"
    found = _models_and_data(trainer, check_interrupts)
    found |= fingerprinted(_code(trainer, trainer.script_launch(), inputs), check_interrupts)
    for name, each in inputs.found.items():
        found[name + node if each["kind"] == SETTINGS else name] = each
    found["the job's PYTORCH_*ALLOC_CONF"] = _of_values(_allocator_variables(trainer), SETTINGS)
    return found | _site_environment(site)


def fingerprinted(inputs: Found, check_interrupts: Callable[[], None] | None = None) -> Found:
    """The inputs with their present fingerprints, without those that this machine cannot read.

    A read from a hung file system never returns, so a thread reads, and is left behind if it takes
    too long. `check_interrupts` is called each second meanwhile, and may raise to end the wait.
    """
    # The payload is no package, as a trainer's environment imports its modules by their bare names.
    fingerprint = pkgutil.resolve_name("rlvram.launch.payload.rlvram_fingerprints:fingerprint")
    files = {name: each for name, each in inputs.items() if each["paths"]}
    digests: dict[str, str] = {}
    problems: list[Problem] = []

    def read() -> None:
        for name, each in files.items():
            try:
                digests[name] = fingerprint(each["kind"], each["paths"])
            except Exception as error:  # a thread's own error would pass for a timeout
                problems.append(Problem(name, f"could not be read ({error}).", "check its path."))

    reader = Thread(target=read, daemon=True)
    reader.start()
    for _ in range(PROBE_TIMEOUT_SECONDS):
        reader.join(timeout=1)
        if not reader.is_alive():
            break
        if check_interrupts:
            check_interrupts()
    refuse(problems)
    if unread := [name for name in files if name not in digests]:
        cause = f"could not be read within {PROBE_TIMEOUT_SECONDS} s."
        raise InputError(Problem(unread[0], cause, "check that its file system answers."))
    return {name: with_fingerprint(files[name], digests[name]) for name in files if digests[name]}


def with_fingerprint(found: FoundInput, fingerprint: str) -> FoundInput:
    return FoundInput(kind=found["kind"], paths=found["paths"], fingerprint=fingerprint)


def _code(trainer: Trainer, launch: ScriptLaunch | None, inputs: Inputs) -> Found:
    """The user's own files, without fingerprints yet."""
    folder, own = trainer.plan.path.parent, trainer.plan.protocol.trainer
    unknown: list[Path] = []
    if launch:
        named = [each["paths"] for each in inputs.found.values() if each["kind"] == "code"]
        files = [file for file in launch.files if file.name not in _LOGIN_FILES]
        files += [Path(path) for paths in named for path in paths if path.endswith(".py")]
    elif isinstance(own, OwnCommand):
        files = files_of_command(own.command, folder)
        unknown = files_of_unknown_use(own.command, folder)
    else:
        files = list(trainer.code_files().values())
    # A file of the kind "other" is held only until a run rewrites it.
    kinds = dict.fromkeys(unknown, "other") | dict.fromkeys(with_imported(files, folder), FILE)
    return {f"the file {os.path.relpath(p, folder)}": _of_path(kinds[p], p) for p in kinds}


def _models_and_data(trainer: Trainer, check_interrupts: Callable[[], None] | None = None) -> Found:
    """The models and data files that the protocol names."""
    models = plan_models(trainer.plan, trainer.site)
    data = {} if trainer.plan.protocol.script else trainer.input_files()
    files = {}
    for name, model in models.items():
        # A hub's model is known by its commit, as any run may add files to the snapshot. A revision
        # that is itself a commit has no such file, and cannot change.
        commit = model.location / "refs" / (model.revision or "main")
        files[f"the model {name}"] = _of_path("model", commit if model.on_hub else model.folder)
    files |= {name: _of_path("data", path) for name, path in data.items()}
    names = {"the list of data files": _of_values(sorted(data), SETTINGS)}
    return fingerprinted(files, check_interrupts) | names


def _site_environment(site: Site) -> Found:
    keys = site.model_dump(include={"python", "container", "wrapper", "environment", "setup"})
    if site.container and os.path.isfile(site.container.image):  # noqa: PTH113
        image = Path(site.container.image).stat()
        keys["image"] = [image.st_size, int(image.st_mtime)]
    found = {_SITE: _of_values(hidden_data(keys))}
    for name in _SOURCED.findall("\n".join(site.setup)):
        path = Path(os.path.expanduser(os.path.expandvars(name)))  # noqa: PTH111 - it never raises
        is_readable = path.is_absolute() and os.access(path, os.R_OK) and path.is_file()
        # Only the user's own files count, as the system's may differ between nodes.
        if is_readable and path.name not in _LOGIN_FILES and path.stat().st_uid == os.getuid():
            lines = os.fsdecode(path.read_bytes()).splitlines()
            settings = [line for line in lines if not any(secrets_in(line))]
            found[f"{path}, which a set-up line sources"] = _of_values(settings, SETTINGS)
    return found


def _allocator_variables(trainer: Trainer) -> dict[str, str]:
    """The settings of torch's allocator that a run would inherit from this process."""
    unset = trainer.framework.unset_variables
    return {
        name: os.environ[name]
        for name in filter(ALLOCATOR_VARIABLE.fullmatch, os.environ)
        if not any(fnmatchcase(name, pattern) for pattern in unset)
    }


def _kind_of_node() -> str:
    """A short hash of what `nproc`, `free`, `nvidia-smi` and Slurm would tell a script here."""
    gpus = [path.name for path in sorted(Path("/proc/driver/nvidia/gpus").glob("*"))]
    job = {name: value for name, value in os.environ.items() if _SIZE_OF_THE_JOB.fullmatch(name)}
    cpus = os.cpu_count(), len(os.sched_getaffinity(0))
    return sha256_of_json([cpus, psutil.virtual_memory().total // 2**20, gpus, job])[:8]


def _of_path(kind: str, path: Path) -> FoundInput:
    return FoundInput(kind=kind, paths=[str(path)], fingerprint="")


def _of_values(values: object, kind: str = "values") -> FoundInput:
    """The kind SETTINGS is for values that some machines cannot see, so absence is no change."""
    return FoundInput(kind=kind, paths=[], fingerprint=sha256_of_json(values))
