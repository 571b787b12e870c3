"""Keep a campaign to one framework, model, data set and environment, as its labels hold for those.

The campaign records each input's fingerprint when it is first seen, and later looks must agree.
Until a run has a label or is under way, a change only starts the record anew.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ...launch.trainer import SETTINGS, UNSEEN, Inputs, trainer_for
from ...protocols.errors import InputError, Problem, refuse
from ...protocols.hashing import PinnedFile, pinned_file, still_holds
from ...protocols.planning.plan import Plan
from ...protocols.vocabulary import Label
from ...results.audit.slots import list_slots
from ...results.audit.stored_results import StoredResults
from ...results.store.campaign import HEADER, RESTORE, Campaign, open_campaign
from ...results.store.files import BrokenRecordError, numbered
from ...results.store.history import History
from ...results.store.lookups import exists
from ...results.store.records import INPUTS, FoundInput, InputsSeen
from ...slurm.site import Site
from ..turns import search_state
from . import fingerprints
from .fingerprints import BEFORE_SETUP, FILE, LAUNCH, SHELL, Found, fingerprinted, with_fingerprint
from .own_code import CODE_SUFFIXES


class _FreshStart(InputsSeen):
    """A record that replaces all those before it."""

    starts_anew: bool


def changed_inputs(plan: Plan, site: Site, folder: Path, inputs: Inputs) -> list[str]:
    """Name the inputs that have changed since the campaign in `folder` began. For a submission."""
    campaign = _existing_campaign(plan, folder)
    if campaign is None or not _recorded(campaign):
        return []
    _, changed = _look_before_the_queue(campaign, site, inputs)
    return changed if changed and _is_bound(campaign) else []


def changed_input_problems(plan: Plan, site: Site, folder: Path, inputs: Inputs) -> list[Problem]:
    return _problems(plan, folder, changed_inputs(plan, site, folder, inputs))


def unseen_config_problems(plan: Plan, folder: Path) -> list[Problem]:
    """Refuse to repeat a finished search's answer if a change of its inputs would not show."""
    campaign = _existing_campaign(plan, folder)
    if not (campaign and any(each["kind"] == UNSEEN for each in _recorded(campaign).values())):
        return []
    if not ((state := search_state(campaign)) and state.is_over):
        return []
    cause = (
        "holds a finished search, but only a run shows this launch's config, so a change to its "
        "model, data or YAML would go unnoticed."
    )
    fix = f"see its answer with `rlvram audit {folder}`, or give a new --out to search again."
    return [Problem(str(folder), cause, fix)]


def record_launch(campaign: Campaign, site: Site, inputs: Inputs) -> None:
    """Record the inputs as a submission sees them, free of the variables that each job adds."""
    plan = campaign.sealed_plan
    is_over = len(History(campaign).claims) == plan.most_runs // plan.protocol.runs_per_claim
    is_outdated = plan.protocol.script and not campaign.header.get("skips_commands")
    if campaign.rehearsal or is_over or is_outdated:  # no run will follow
        return
    found, changed = _look_before_the_queue(campaign, site, inputs)
    if changed and not _is_bound(campaign):
        campaign.store.append(INPUTS, _FreshStart(found=found, starts_anew=True))
    else:
        _record_new(campaign, found)


class AllocationInputs:
    """Checks the inputs inside an allocation: before its claim, and around each run."""

    def __init__(
        self, campaign: Campaign, site: Site, check_interrupts: Callable[[], None] = lambda: None
    ) -> None:
        self._campaign, self._site, self._check_interrupts = campaign, site, check_interrupts
        self._fixed: Found = {}
        self._writable: Found = {}  # those that a run may itself rewrite
        self._to_download: Found = {}
        self.pins: dict[str, PinnedFile] = {}  # code that must not change while a run loads it

    def require_the_same(self) -> None:
        """Raises InputError if an input is missing, or is not that of the campaign's other runs."""
        campaign, plan = self._campaign, self._campaign.sealed_plan
        if campaign.rehearsal:
            return
        trainer = trainer_for(plan, self._site)
        inputs = trainer.look_at_inputs(in_allocation=True)
        refuse(inputs.problems)
        if plan.protocol.script_allow:  # those commands may have just rewritten the script's files
            trainer = trainer_for(plan, self._site)
        found = fingerprints.in_allocation(trainer, self._site, inputs, self._check_interrupts)
        writable = {
            name: each
            for name, each in found.items()
            if trainer.may_rewrite(each["kind"], list(map(Path, each["paths"])))
        }
        # What a script's walkthrough found may lie in a container, out of this process's sight.
        ours = found.keys() - writable.keys() - inputs.found.keys()
        self._fixed = {name: each for name, each in found.items() if name in ours}
        if plan.protocol.resource_cap.max_concurrent_allocations > 1:
            # Another allocation's run may be rewriting them just now.
            found |= {name: with_fingerprint(each, "") for name, each in writable.items()}
        while not self._agree_with_the_record(found, inputs.is_complete):
            pass
        self._writable = fingerprinted(writable, self._check_interrupts)
        self._to_download = inputs.to_download
        self.pins = {}
        for name, each in self._fixed.items():
            if each["kind"] == FILE and (path := each["paths"][0]).endswith(CODE_SUFFIXES):
                with suppress(OSError):  # it has just gone, so the run cannot load it
                    self.pins[name] = pinned_file(Path(path))

    def _agree_with_the_record(self, found: Found, is_complete: bool) -> bool:
        """Compare with the record, and add what is new. False if another allocation wrote first."""
        campaign = self._campaign
        name = numbered(INPUTS, campaign.store.next_number(INPUTS))
        recorded = _recorded(campaign)
        comparable = {
            name: each
            for name, each in recorded.items()
            if name not in (LAUNCH, SHELL) and not name.endswith(BEFORE_SETUP)
        }
        if changed := _differences(comparable, found, is_complete):
            if _is_bound(campaign):
                refuse(_problems(campaign.sealed_plan, campaign.folder, changed))
            shell = {SHELL: recorded[SHELL]} if SHELL in recorded else {}  # the jobs still have it
            return campaign.store.create(name, _FreshStart(found=found | shell, starts_anew=True))
        new = {key: each for key, each in found.items() if key not in recorded}
        return not new or campaign.store.create(name, InputsSeen(found=new))

    def require_the_same_files(self) -> None:
        """Check the files again just before a run, as much time may have passed."""
        now = fingerprinted(self._fixed, self._check_interrupts)
        changed = _differences(self._fixed, now, is_complete=False)
        refuse(_problems(self._campaign.sealed_plan, self._campaign.folder, changed))
        for pin in self.pins.values():
            still_holds(pin)  # which notes the file's times

    def note_what_the_run_wrote(self) -> None:
        """Record a model that the run downloaded, and stop holding the files that it rewrote."""
        now = fingerprinted(self._writable, self._check_interrupts)
        rewritten = [name for name, each in self._writable.items() if now.get(name) != each]
        if unheld := {name: with_fingerprint(self._writable[name], "") for name in rewritten}:
            self._campaign.store.append(INPUTS, InputsSeen(found=unheld))
        if downloaded := fingerprinted(self._to_download, self._check_interrupts):
            _record_new(self._campaign, downloaded)


def _is_fit(plan: Plan) -> bool:
    return bool(plan.protocol.script and plan.protocol.search)


def _is_bound(campaign: Campaign) -> bool:
    """Whether a result rests on the recorded inputs, or soon may."""
    if _is_fit(campaign.sealed_plan):  # `fit` starts a new search when its inputs change
        return True
    history = History(campaign)
    takers = {claim["allocation"] for claim in history.claims.values() if claim}
    if takers.intersection(history.running_allocations):
        return True
    slots = list_slots(history, StoredResults(campaign).result)
    return any(slot.state != Label.UNRESOLVED for slot in slots)


def _existing_campaign(plan: Plan, folder: Path) -> Campaign | None:
    if not exists(folder / HEADER):
        return None
    campaign = open_campaign(folder)
    return campaign if campaign.header["protocol_sha256"] == plan.protocol_sha256 else None


def _look_before_the_queue(
    campaign: Campaign, site: Site, inputs: Inputs
) -> tuple[Found, list[str]]:
    """What a submission records, and the names of the inputs that differ from the record."""
    trainer = trainer_for(campaign.sealed_plan, site)
    submitted = fingerprints.before_the_queue(trainer, inputs)
    if not (recorded := _recorded(campaign)):
        return submitted, []
    found = submitted | fingerprints.loaded_before_the_queue(trainer, site, inputs)
    # The files that an allocation named may still be seen from here.
    unseen = {
        name: each
        for name, each in recorded.items()
        if name not in found and (each["kind"] == FILE or not inputs.is_complete)
    }
    return submitted, _differences(recorded, fingerprinted(unseen) | found, inputs.is_complete)


def _recorded(campaign: Campaign) -> Found:
    recorded: Found = {}
    for number in campaign.store.numbers(INPUTS):
        name = numbered(INPUTS, number)
        try:
            seen = campaign.store.read(name)
        except BrokenRecordError:
            raise InputError(Problem(name, "is not as it was written.", RESTORE)) from None
        recorded = seen["found"] if seen.get("starts_anew") else recorded | seen["found"]
    return recorded


def _record_new(campaign: Campaign, found: Found) -> None:
    recorded = _recorded(campaign)
    if new := {name: each for name, each in found.items() if name not in recorded}:
        campaign.store.append(INPUTS, InputsSeen(found=new))


def _differences(recorded: Found, found: Found, is_complete: bool) -> list[str]:
    def differs(name: str, was: FoundInput) -> bool:
        if name in found:
            return found[name]["fingerprint"] not in ("", was["fingerprint"])
        return is_complete and was["kind"] not in (SETTINGS, FILE)

    released = {name for name, each in recorded.items() if not each["fingerprint"]}
    return [
        name
        for name, each in recorded.items()
        if name.removesuffix(BEFORE_SETUP) not in released and differs(name, each)
    ]


def _problems(plan: Plan, folder: Path, changed: list[str]) -> list[Problem]:
    if _is_fit(plan):
        what = "search"
        way_out = "start a new search: run `rlvram fit` again, or give another --out"
    else:
        what = "campaign"
        way_out = (
            "start a new campaign with another --out. `rlvram audit` still shows this one, and "
            "`rlvram follow-up` writes a protocol for the slots that it has left"
        )
    cause = f"holds a {what} that began with something else for {', '.join(changed)}."
    return [Problem(str(folder), cause, f"restore that, or {way_out}.")] if changed else []
