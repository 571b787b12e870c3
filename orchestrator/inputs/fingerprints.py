"""Take fingerprints of what a campaign's runs load, as seen from this machine and shell."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from ...frameworks.verl.scripts.reading import Script, read_command
from ...launch.environment import PAYLOAD, ask_payload, wrap
from ...launch.model_files import Model, plan_models
from ...launch.trainer import Inputs, trainer_for
from ...launch.trainers.verl.held_settings import ONLY_A_PLACE, trainer_variables
from ...launch.trainers.verl.script_inputs import SETTINGS, UNSEEN
from ...protocols.hashing import sha256_of_json
from ...protocols.planning.plan import Plan
from ...protocols.schema import OwnCommand
from ...protocols.secrets import hidden_data, hidden_words, is_secret, secrets_in
from ...results.store.records import FoundInput
from ...shell.unknown import doubt
from ...slurm.site import Site
from .own_code import files_of_command, files_of_unknown_use, with_imported

Found = dict[str, FoundInput]

FILE = "file"  # the kind of an input that is known by its own path, not by a setting
LAUNCH, SHELL = "the script's arguments or variables", "your shell's variables for torch or vLLM"
BEFORE_SETUP = " before the set-up lines"

_SITE = "the site file's trainer environment"
_OF_THIS_SESSION = re.compile(r"SLURM\w*|HOSTNAME|SSH_\w+|TMPDIR|CUDA_VISIBLE_DEVICES|OLDPWD|SHLVL")
_SIZE_OF_THE_JOB = re.compile(r"SLURM_\w*(CPUS|MEM|PARTITION|_ON_NODE|_PER_)\w*|OMP_NUM_THREADS")
_ALLOCATOR_VARIABLE = re.compile(r"PYTORCH_\w*ALLOC_CONF")
_SOURCED = re.compile(r"""(?:^|[\s;&|])(?:source|\.) +["']?([^\s;&|"']+)""")
_LOGIN_FILES = (".bashrc", ".bash_profile", ".profile", ".zshrc")  # edited for many other reasons


def before_the_queue(plan: Plan, site: Site, inputs: Inputs) -> Found:
    """What every submission must agree on. Set-up lines may change any path, and the software."""
    script = _script(plan, site)
    found = _launch(script) if script else _shell_variables(plan)
    for name, each in inputs.found.items():
        if each["kind"] == SETTINGS:
            found[name] = each
        elif site.setup and each["kind"] not in ("verl", "packages", UNSEEN):
            found[name + BEFORE_SETUP] = each
    return found | fingerprinted(_code(plan, site, script, inputs))


def loaded_before_the_queue(plan: Plan, site: Site, inputs: Inputs) -> Found:
    """What an allocation would find, as far as it is sure here. Only allocations record these."""
    found = _site_environment(site)
    return found if site.setup else found | _models_and_data(plan, site, {}) | inputs.found


def in_allocation(plan: Plan, site: Site, inputs: Inputs) -> Found:
    """A script may give other settings on another machine, so those are named after the node."""
    node = f" on a node of kind {_kind_of_node()}"
    found = _models_and_data(plan, site, _code(plan, site, _script(plan, site), inputs))
    for name, each in inputs.found.items():
        found[name + node if each["kind"] == SETTINGS else name] = each
    found["the job's PYTORCH_*ALLOC_CONF"] = _of_settings(_allocator_variables(plan))
    return found | _site_environment(site)


def fingerprinted(inputs: Mapping[str, FoundInput]) -> Found:
    """Those of the inputs that this machine can read, as they are now."""
    files = {name: each for name, each in inputs.items() if each["paths"]}
    if not files:
        return {}
    argv = [sys.executable, "-S", str(PAYLOAD / "rlvram_fingerprints.py")]
    question = [[each["kind"], each["paths"]] for each in files.values()]
    digests = ask_payload(Site(), wrap(Site(), argv, cwd=PAYLOAD, variables={}), question)
    return {
        name: with_fingerprint(files[name], digest)
        for name, digest in zip(files, digests, strict=True)
        if digest
    }


def with_fingerprint(found: FoundInput, fingerprint: str) -> FoundInput:
    return FoundInput(kind=found["kind"], paths=found["paths"], fingerprint=fingerprint)


def _script(plan: Plan, site: Site) -> Script | None:
    if not (words := plan.protocol.script):
        return None
    environment = {n: v for n, v in os.environ.items() if not _OF_THIS_SESSION.fullmatch(n)}
    allow = plan.protocol.script_allow
    return read_command(words, plan.path.parent, environment | site.environment, allow)


def _code(plan: Plan, site: Site, script: Script | None, inputs: Inputs) -> Found:
    """The user's own files, without fingerprints yet."""
    folder, trainer = plan.path.parent, plan.protocol.trainer
    unknown: list[Path] = []
    if script:
        named = [each["paths"] for each in inputs.found.values() if each["kind"] == "code"]
        files = [file for file in script.launch.files if file.name not in _LOGIN_FILES]
        files += [Path(path) for paths in named for path in paths if path.endswith(".py")]
    elif isinstance(trainer, OwnCommand):
        files = files_of_command(trainer.command, folder)
        unknown = files_of_unknown_use(trainer.command, folder)
    else:
        files = list(trainer_for(plan, site).code_files().values())
    # A file of the kind "other" is held only until a run rewrites it.
    kinds = dict.fromkeys(unknown, "other") | dict.fromkeys(with_imported(files, folder), FILE)
    return {f"the file {os.path.relpath(p, folder)}": _of_path(kinds[p], p) for p in kinds}


def _models_and_data(plan: Plan, site: Site, others: Found) -> Found:
    """Those that the protocol names. `others` get their fingerprints in the same pass."""
    models = plan_models(plan, site)
    data = {} if plan.protocol.script else trainer_for(plan, site).input_files()
    files = {f"the model {name}": _of_model(model) for name, model in models.items()}
    files |= {name: _of_path("data", path) for name, path in data.items()}
    return fingerprinted(files | others) | {"the list of data files": _of_settings(sorted(data))}


def _site_environment(site: Site) -> Found:
    keys = site.model_dump(include={"python", "container", "wrapper", "environment", "setup"})
    if site.container and os.path.isfile(site.container.image):  # noqa: PTH113
        image = Path(site.container.image).stat()
        keys["image"] = [image.st_size, int(image.st_mtime)]
    found = {_SITE: _of_values(hidden_data(keys))}
    for path in _sourced(site):
        lines = os.fsdecode(path.read_bytes()).splitlines()
        settings = [line for line in lines if not any(secrets_in(line))]
        found[f"{path}, which a set-up line sources"] = _of_settings(settings)
    return found


def _sourced(site: Site) -> Iterator[Path]:
    """The user's own files among them: those of the system may differ from node to node."""
    for name in _SOURCED.findall("\n".join(site.setup)):
        path = Path(os.path.expanduser(os.path.expandvars(name)))  # noqa: PTH111 - it never raises
        is_readable = path.is_absolute() and os.access(path, os.R_OK) and path.is_file()
        if is_readable and path.name not in _LOGIN_FILES and path.stat().st_uid == os.getuid():
            yield path


def _launch(script: Script) -> Found:
    # After `export $(...)` the reader doubts every variable of the shell, whichever it has.
    variables = {
        name: value
        for name, value in (trainer_variables(os.environ) | script.launch.variables).items()
        if value and not (doubt(value) or ONLY_A_PLACE.search(name) or is_secret(name, value))
    }
    return {LAUNCH: _of_values([hidden_words(script.launch.arguments), hidden_data(variables)])}


def _shell_variables(plan: Plan) -> Found:
    variables = trainer_variables(os.environ) | _allocator_variables(plan)
    settings = {name: value for name, value in variables.items() if not is_secret(name, value)}
    return {SHELL: _of_values(settings)}


def _allocator_variables(plan: Plan) -> dict[str, str]:
    if plan.protocol.framework.is_verl:  # its runs inherit none
        return {}
    return {name: os.environ[name] for name in filter(_ALLOCATOR_VARIABLE.fullmatch, os.environ)}


def _kind_of_node() -> str:
    """Equal where `nproc`, `free`, `nvidia-smi` and Slurm tell a script the same."""
    gpus = [path.name for path in sorted(Path("/proc/driver/nvidia/gpus").glob("*"))]
    job = {name: value for name, value in os.environ.items() if _SIZE_OF_THE_JOB.fullmatch(name)}
    cpus = os.cpu_count(), len(os.sched_getaffinity(0))
    return sha256_of_json([cpus, psutil.virtual_memory().total // 2**20, gpus, job])[:8]


def _of_path(kind: str, path: Path) -> FoundInput:
    return FoundInput(kind=kind, paths=[str(path)], fingerprint="")


def _of_model(model: Model) -> FoundInput:
    """A hub's model is known by its commit, as any run may add files to the snapshot.

    A revision that is itself a commit has no such file, and cannot change.
    """
    reference = model.location / "refs" / (model.revision or "main")
    return _of_path("model", reference if model.on_hub else model.folder)


def _of_values(values: object) -> FoundInput:
    return FoundInput(kind="values", paths=[], fingerprint=sha256_of_json(values))


def _of_settings(values: object) -> FoundInput:
    """For values that not every look can see, so that their absence is no change."""
    return FoundInput(kind=SETTINGS, paths=[], fingerprint=sha256_of_json(values))
