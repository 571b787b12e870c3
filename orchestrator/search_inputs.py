"""Hold a search to one verl, model, data set and environment: its runs prove nothing for another.

The campaign records each input's fingerprint when it is first seen. Later looks must agree.
A script may give other settings on another machine, so those are compared only like with like.
"""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

import psutil

from ..launch.environment import PAYLOAD, ask_payload, wrap
from ..launch.model_files import plan_models
from ..launch.trainer import Inputs, trainer_for
from ..launch.trainers.verl.held_settings import ONLY_A_PLACE, trainer_variables
from ..launch.trainers.verl.rewritten import rewritable_inputs
from ..launch.trainers.verl.script_inputs import SETTINGS, UNSEEN
from ..protocols.errors import InputError, Problem, refuse
from ..protocols.hashing import sha256_of_json
from ..protocols.planning.plan import Plan
from ..protocols.secrets import hidden_data, hidden_words, is_secret
from ..protocols.shell.unknown import doubt
from ..protocols.verl.scripts.reading import read_command
from ..results.store.campaign import HEADER, RESTORE, Campaign, open_campaign
from ..results.store.files import BrokenRecordError, numbered
from ..results.store.lookups import exists
from ..results.store.records import INPUTS, FoundInput, InputsSeen
from ..slurm.site import Site
from .search_turns import search_state

Found = dict[str, FoundInput]

_LAUNCH, _SITE = "the script's arguments or variables", "the site file's trainer environment"
_OF_THIS_SESSION = re.compile(r"SLURM\w*|HOSTNAME|SSH_\w+|TMPDIR|CUDA_VISIBLE_DEVICES|OLDPWD|SHLVL")
_SIZE_OF_THE_JOB = re.compile(r"SLURM_\w*(CPUS|MEM|PARTITION|_ON_NODE|_PER_)\w*|OMP_NUM_THREADS")
_BEFORE_SETUP = " before the set-up lines"


def changed_inputs(plan: Plan, site: Site, folder: Path, inputs: Inputs) -> list[str]:
    """Before the queue: the names of the inputs that the search in `folder` had otherwise."""
    if not (campaign := _held_campaign(plan, folder)):
        return []
    recorded = _recorded(campaign)
    found = _before_the_queue(plan, site, inputs) | _protocols_inputs(plan, site)
    if not site.setup:
        found |= inputs.found
    if not inputs.is_complete:  # the files that an allocation named may still be seen from here
        found = _fingerprinted({n: each for n, each in recorded.items() if n not in found}) | found
    return _differences(recorded, found, inputs.is_complete)


def unseen_config_problems(plan: Plan, folder: Path) -> list[Problem]:
    """For a finished search whose answer may be about other inputs, for all that can be seen."""
    campaign = _held_campaign(plan, folder)
    if not (campaign and any(each["kind"] == UNSEEN for each in _recorded(campaign).values())):
        return []
    if not search_state(campaign).is_over:
        return []
    cause = (
        "holds a finished search, but only a run shows this launch's config, so a change to its "
        "model, data or YAML would go unnoticed."
    )
    fix = f"see its answer with `rlvram audit {folder}`, or give a new --out to search again."
    return [Problem(str(folder), cause, fix)]


def changed_input_problems(plan: Plan, site: Site, folder: Path, inputs: Inputs) -> list[Problem]:
    return _problems(folder, changed_inputs(plan, site, folder, inputs))


def record_launch(campaign: Campaign, site: Site, inputs: Inputs) -> None:
    """Where a search is submitted, as a job's own variables differ from job to job."""
    if _is_held(campaign.plan) and campaign.header.get("skips_commands"):
        _record_new(campaign, _before_the_queue(campaign.plan, site, inputs))


class AllocationInputs:
    """An allocation's looks at the inputs: one before its claim, and one after a search's run."""

    def __init__(self, campaign: Campaign, site: Site) -> None:
        self._campaign, self._site = campaign, site
        self._writable: Found = {}  # by the run itself
        self._to_download: Found = {}

    def require_the_same(self) -> None:
        """Raises InputError if an input is missing, or is not that of the search's other runs."""
        campaign = self._campaign
        if campaign.rehearsal:
            return
        inputs = trainer_for(campaign.plan, self._site).look_at_inputs(in_allocation=True)
        refuse(inputs.problems)
        if not _is_held(campaign.plan):
            return
        node = f" on a node of kind {_kind_of_node()}"
        found = _protocols_inputs(campaign.plan, self._site) | {
            name + node if each["kind"] == SETTINGS else name: each
            for name, each in inputs.found.items()
        }
        recorded = {
            name: each
            for name, each in _recorded(campaign).items()
            if name != _LAUNCH and not name.endswith(_BEFORE_SETUP)
        }
        refuse(_problems(campaign.folder, _differences(recorded, found, inputs.is_complete)))
        _record_new(campaign, found)
        self._to_download = inputs.to_download
        self._writable = _fingerprinted(rewritable_inputs(campaign.plan, self._site, found))

    def note_what_the_run_wrote(self) -> None:
        """A run may download its model. What it rewrites is no longer held."""
        now = _fingerprinted(self._writable)
        rewritten = [name for name, each in self._writable.items() if now.get(name) != each]
        if unheld := {name: _with_fingerprint(self._writable[name], "") for name in rewritten}:
            self._campaign.store.append(INPUTS, InputsSeen(found=unheld))
        if downloaded := _fingerprinted(self._to_download):
            _record_new(self._campaign, downloaded)


def _is_held(plan: Plan) -> bool:
    return bool(plan.protocol.script and plan.protocol.search)


def _held_campaign(plan: Plan, folder: Path) -> Campaign | None:
    if not (_is_held(plan) and exists(folder / HEADER)):
        return None
    campaign = open_campaign(folder)
    return campaign if campaign.header["protocol_sha256"] == plan.protocol_sha256 else None


def _kind_of_node() -> str:
    """Equal where `nproc`, `free`, `nvidia-smi` and Slurm tell a script the same."""
    gpus = [path.name for path in sorted(Path("/proc/driver/nvidia/gpus").glob("*"))]
    job = {name: value for name, value in os.environ.items() if _SIZE_OF_THE_JOB.fullmatch(name)}
    cpus = os.cpu_count(), len(os.sched_getaffinity(0))
    return sha256_of_json([cpus, psutil.virtual_memory().total // 2**20, gpus, job])[:8]


def _recorded(campaign: Campaign) -> Found:
    recorded: Found = {}
    for number in campaign.store.numbers(INPUTS):
        name = numbered(INPUTS, number)
        try:
            recorded |= campaign.store.read(name)["found"]
        except BrokenRecordError:
            raise InputError(Problem(name, "is not as it was written.", RESTORE)) from None
    return recorded


def _record_new(campaign: Campaign, found: Found) -> None:
    recorded = _recorded(campaign)
    if new := {name: each for name, each in found.items() if name not in recorded}:
        campaign.store.append(INPUTS, InputsSeen(found=new))


def _differences(recorded: Found, found: Found, is_complete: bool) -> list[str]:
    def differs(name: str, was: FoundInput) -> bool:
        if name in found:
            return found[name]["fingerprint"] != was["fingerprint"]
        return is_complete and was["kind"] != SETTINGS

    released = {name for name, each in recorded.items() if not each["fingerprint"]}
    return [
        name
        for name, each in recorded.items()
        if name.removesuffix(_BEFORE_SETUP) not in released and differs(name, each)
    ]


def _problems(folder: Path, changed: list[str]) -> list[Problem]:
    cause = f"holds a search that began with something else for {', '.join(changed)}."
    fix = "restore that, or start a new search: run `rlvram fit` again, or give another --out."
    return [Problem(str(folder), cause, fix)] if changed else []


def _protocols_inputs(plan: Plan, site: Site) -> Found:
    """The site's environment, and any model that replaces the script's."""
    models = {
        f"the model {name}": FoundInput(kind="model", paths=[str(model.folder)], fingerprint="")
        for name, model in plan_models(plan, site).items()
    }
    keys = site.model_dump(include={"python", "container", "wrapper", "environment", "setup"})
    if site.container and os.path.isfile(site.container.image):  # noqa: PTH113
        image = Path(site.container.image).stat()
        keys["image"] = [image.st_size, int(image.st_mtime)]
    return _fingerprinted(models) | {_SITE: _of_values(hidden_data(keys))}


def _before_the_queue(plan: Plan, site: Site, inputs: Inputs) -> Found:
    """What an allocation may see otherwise. Set-up lines may change any path, and the software."""
    found = _launch_input(plan, site)
    for name, each in inputs.found.items():
        if each["kind"] == SETTINGS:
            found[name] = each
        elif site.setup and each["kind"] not in ("verl", "packages", UNSEEN):
            found[name + _BEFORE_SETUP] = each
    return found


def _launch_input(plan: Plan, site: Site) -> Found:
    environment = {n: v for n, v in os.environ.items() if not _OF_THIS_SESSION.fullmatch(n)}
    words, allow = plan.protocol.script or [], plan.protocol.script_allow
    script = read_command(words, plan.path.parent, environment | site.environment, allow)
    # After `export $(...)` the reader doubts every variable of the shell, whichever it has.
    variables = {
        name: value
        for name, value in (trainer_variables(os.environ) | script.launch.variables).items()
        if value and not (doubt(value) or ONLY_A_PLACE.search(name) or is_secret(name, value))
    }
    return {_LAUNCH: _of_values([hidden_words(script.launch.arguments), hidden_data(variables)])}


def _of_values(values: object) -> FoundInput:
    return FoundInput(kind="values", paths=[], fingerprint=sha256_of_json(values))


def _fingerprinted(inputs: Mapping[str, FoundInput]) -> Found:
    """Those of the inputs that this machine can read, as they are now."""
    files = {name: each for name, each in inputs.items() if each["paths"]}
    if not files:
        return {}
    argv = [sys.executable, str(PAYLOAD / "rlvram_fingerprints.py")]
    question = [[each["kind"], each["paths"]] for each in files.values()]
    digests = ask_payload(Site(), wrap(Site(), argv, cwd=PAYLOAD, variables={}), question)
    return {
        name: _with_fingerprint(files[name], digest)
        for name, digest in zip(files, digests, strict=True)
        if digest
    }


def _with_fingerprint(found: FoundInput, fingerprint: str) -> FoundInput:
    return FoundInput(kind=found["kind"], paths=found["paths"], fingerprint=fingerprint)
