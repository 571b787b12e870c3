"""Hold a search to one verl, model, data set and environment: its runs prove nothing for another.

The campaign records each input's fingerprint when it is first seen. Later looks must agree.
"""

import os
import re
import sys
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from ..launch.environment import PAYLOAD, ask_payload, wrap
from ..launch.model_files import plan_models
from ..launch.trainer import Inputs, trainer_for
from ..launch.trainers.verl.variables import UNSET
from ..protocols.errors import InputError, Problem, refuse
from ..protocols.hashing import sha256_of_json
from ..protocols.planning.plan import Plan
from ..protocols.secrets import hidden_data, hidden_words, is_secret
from ..protocols.verl.scripts.reading import read_command
from ..results.store.campaign import HEADER, RESTORE, Campaign, open_campaign
from ..results.store.files import BrokenRecordError, numbered
from ..results.store.lookups import exists
from ..results.store.records import INPUTS, FoundInput, InputsSeen
from ..slurm.site import Site

Found = dict[str, FoundInput]

_LAUNCH, _SITE = "the script's arguments or variables", "the site file's trainer environment"
_OF_THIS_SESSION = re.compile(r"SLURM\w*|HOSTNAME|SSH_\w+|TMPDIR|CUDA_VISIBLE_DEVICES|OLDPWD|SHLVL")
_READ_BY_THE_TRAINER = re.compile(r"(VERL|VLLM|SGLANG|NCCL|TORCH|PYTORCH|NVTE|CUDA|CUBLAS)\w*")
# These differ from shell to shell and change no memory. What they lead to has its own fingerprint.
_ONLY_A_PLACE = re.compile(
    r"(PATH|HOME|DIR|ROOT|CACHE|PORT|ADDR|ADDRESS|_IP|HOST|IFNAME|(?i:proxy))$"
    r"|DEBUG|LOGGING|VISIBLE_DEVICES"
)


def changed_inputs(plan: Plan, site: Site, folder: Path, inputs: Inputs) -> list[str]:
    """Before the queue: the names of the inputs that the search in `folder` had otherwise."""
    if not (_is_held(plan) and exists(folder / HEADER)):
        return []
    campaign = open_campaign(folder)
    if campaign.header["protocol_sha256"] != plan.protocol_sha256:
        return []
    recorded = _recorded(campaign)
    found = _launch_input(plan, site) | _with_protocols_inputs(plan, site, inputs)
    if not inputs.is_complete:  # the files that an allocation named may still be seen from here
        found = _fingerprinted({n: each for n, each in recorded.items() if n not in found}) | found
    return _differences(recorded, found, inputs.is_complete)


def changed_input_problems(plan: Plan, site: Site, folder: Path, inputs: Inputs) -> list[Problem]:
    return _problems(folder, changed_inputs(plan, site, folder, inputs))


def record_launch(campaign: Campaign, site: Site) -> None:
    """Where a search is submitted, as a job's own variables differ from job to job."""
    if _is_held(campaign.plan) and campaign.header.get("skips_commands"):
        _record_new(campaign, _launch_input(campaign.plan, site))


class AllocationInputs:
    """An allocation's looks at the inputs: one before its claim, and one after a search's run."""

    def __init__(self, campaign: Campaign, site: Site) -> None:
        self._campaign, self._site = campaign, site
        self._writable: Found = {}  # by allowed commands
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
        found = _with_protocols_inputs(campaign.plan, self._site, inputs)
        recorded = {name: each for name, each in _recorded(campaign).items() if name != _LAUNCH}
        refuse(_problems(campaign.folder, _differences(recorded, found, inputs.is_complete)))
        _record_new(campaign, found)
        self._to_download = inputs.to_download
        if campaign.plan.protocol.script_allow:
            self._writable = _fingerprinted({n: f for n, f in found.items() if n != "verl"})

    def note_what_the_run_wrote(self) -> None:
        """A run may download its model. What its allowed commands rewrite is no longer held."""
        now = _fingerprinted(self._writable)
        rewritten = [name for name, each in self._writable.items() if now.get(name) != each]
        if unheld := {name: _with_fingerprint(self._writable[name], "") for name in rewritten}:
            self._campaign.store.append(INPUTS, InputsSeen(found=unheld))
        if downloaded := _fingerprinted(self._to_download):
            _record_new(self._campaign, downloaded)


def _is_held(plan: Plan) -> bool:
    return bool(plan.protocol.script and plan.protocol.search)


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
    def differs(name: str, fingerprint: str) -> bool:
        return found[name]["fingerprint"] != fingerprint if name in found else is_complete

    held = {name: each["fingerprint"] for name, each in recorded.items() if each["fingerprint"]}
    return [name for name, fingerprint in held.items() if differs(name, fingerprint)]


def _problems(folder: Path, changed: list[str]) -> list[Problem]:
    cause = f"holds a search that began with something else for {', '.join(changed)}."
    fix = "restore that, or start a new search: run `rlvram fit` again, or give another --out."
    return [Problem(str(folder), cause, fix)] if changed else []


def _with_protocols_inputs(plan: Plan, site: Site, inputs: Inputs) -> Found:
    """The script's inputs, with the site's environment and any model that replaces the script's."""
    models = {
        f"the model {name}": FoundInput(kind="model", paths=[str(model.folder)], fingerprint="")
        for name, model in plan_models(plan, site).items()
    }
    keys = site.model_dump(include={"python", "container", "wrapper", "environment", "setup"})
    if site.container and os.path.isfile(site.container.image):  # noqa: PTH113
        image = Path(site.container.image).stat()
        keys["image"] = [image.st_size, int(image.st_mtime)]
    return inputs.found | _fingerprinted(models) | {_SITE: _of_values(hidden_data(keys))}


def _launch_input(plan: Plan, site: Site) -> Found:
    environment = {n: v for n, v in os.environ.items() if not _OF_THIS_SESSION.fullmatch(n)}
    words, allow = plan.protocol.script or [], plan.protocol.script_allow
    script = read_command(words, plan.path.parent, environment | site.environment, allow)
    inherited = {
        name: value
        for name, value in os.environ.items()
        if _READ_BY_THE_TRAINER.fullmatch(name) and not any(fnmatchcase(name, n) for n in UNSET)
    }
    variables = {
        name: value
        for name, value in (inherited | script.launch.variables).items()
        if value and not (_ONLY_A_PLACE.search(name) or is_secret(name, value))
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
