"""Ask a campaign's design which claims to run, and which jobs it still needs.

Each job is one turn. Under a fixed design, a turn's number is the index of its claim. Under an
adaptive design, a turn runs the claims that the design picks, for as long as it has time. A search
with `one_allocation` has one turn. Any other queues a turn for each run, and they run one at a
time, so that it outlives any one of them.
"""

import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from ..protocols.designs import AdaptiveDesign
from ..protocols.errors import InputError, Problem
from ..protocols.search.runs import Purpose
from ..protocols.vocabulary import Reason
from ..results.audit.search_slots import search_of
from ..results.audit.slots import list_slots, slot_records
from ..results.audit.stored_results import StoredResults
from ..results.search.state import SearchState
from ..results.store.campaign import RESTORE, Campaign
from ..results.store.files import numbered
from ..results.store.history import History
from ..results.store.records import CHOICES, AllocationEnd, Choice, claim_record, work_folder
from ..slurm.cli_calls import SlurmError
from ..slurm.squeue import cancel_arrays
from .queue_state import Activity, current_activity

_POLL_SECONDS = 2


def take_turn(
    campaign: Campaign, turn: int, run: Callable[[int], AllocationEnd], on_slurm: bool
) -> AllocationEnd:
    """Run the job's allocation if it has work, and then cancel the jobs that have none."""
    if (claim := wanted_claim(campaign, turn)) is None:
        reason, detail = Reason.NOT_NEEDED, "The search has no run for this turn."
        end = AllocationEnd(took_claim=False, records=[], reason=reason, detail=detail, seconds=0)
    else:
        end = run(claim)
    # The local scheduler asks before it starts a job, so it has none to cancel.
    if on_slurm and not campaign.sealed_plan.one_allocation:
        _cancel_needless_turns(campaign)
    return end


def wanted_claim(campaign: Campaign, turn: int) -> int | None:
    """The first claim that this turn would run. None if the search is over, or another job has it.

    This records no choice, as only the allocation knows how much time is left.
    """
    deadline = time.monotonic() + campaign.plan.protocol.resource_cap.idle_timeout_seconds
    while state := search_state(campaign):
        if not state.is_running or time.monotonic() >= deadline:
            remove_saves(state)
            return state.wanted_claim if state.is_intact else None
        time.sleep(_POLL_SECONDS)
    return turn


def choose(state: SearchState, seconds_left: float | None) -> Choice | None:
    """The choice to run in the time that is left, which is recorded if it is new.

    None if the design wants no run in that time. Raises FileExistsError if another job was first.
    """
    if state.pending_claim is not None:  # an allocation recorded it, and died
        earlier = state.runs_before(len(state.choices))
        has_time = seconds_left is None or state.choice_after(earlier, seconds_left)
        return state.choices[-1] if has_time else None
    choice, name = state.next_choice(seconds_left), numbered(CHOICES, len(state.choices) + 1)
    if choice and not state.history.campaign.store.create(name, choice):
        raise FileExistsError(name)
    return choice


def remove_saves(state: SearchState) -> None:
    """Delete the checkpoints of proofs that have ended. A trainer does so, unless it is killed."""
    has_ended = state.pending_claim is None and not state.is_running
    for choice in state.choices if has_ended else state.choices[:-1]:
        remove_save(state.history.campaign, choice)


def remove_save(campaign: Campaign, choice: Choice) -> None:
    if choice["purpose"] == Purpose.PROOF:
        shutil.rmtree(campaign.folder / work_folder(choice["claim"], 0), ignore_errors=True)


def _cancel_needless_turns(campaign: Campaign) -> None:
    with suppress(SlurmError, OSError):  # a turn that does start finds nothing to do, and leaves
        if (state := search_state(campaign)) and (state.is_over or History(campaign).stop):
            cancel_arrays(current_activity(campaign).all_jobs, "--state=PENDING")


def turns_to_submit(campaign: Campaign, activity: Activity) -> list[int]:
    """The turns that the design wants now, and that no queued job stands for."""
    if state := search_state(campaign):
        if not state.is_intact:
            cause = "has lost a record of its choices, or has a damaged one, so the search "
            raise InputError(Problem(str(campaign.folder), cause + "cannot go on.", RESTORE))
        remove_saves(state)  # no job may follow that would
        if state.is_over or any(job.state == "PENDING" for job in activity.all_jobs):
            return []
        if campaign.sealed_plan.one_allocation:
            return [] if activity.all_jobs or state.is_running else [0]
        return list(range(state.space.max_runs - len(state.taken_claims)))
    history = History(campaign)
    records = slot_records(history, list_slots(history, StoredResults(campaign).result))
    wanted = dict.fromkeys(slot.claim for slot in campaign.plan.design.next_slots(records))
    return [index for index in wanted if index not in activity.queued_claims]


def open_turns(campaign: Campaign, turns: Iterable[int]) -> Iterator[int]:
    """Those of the given turns that may still have a claim to run."""
    if state := search_state(campaign):
        return iter(() if state.is_over else turns)
    return (index for index in turns if not campaign.store.exists(claim_record(index)))


def search_state(campaign: Campaign, between_runs: int | None = None) -> SearchState | None:
    """Where the campaign's search stands now. None if its design is not adaptive.

    An allocation that asks between two of its runs gives its own number.
    """
    if not isinstance(design := campaign.sealed_plan.design, AdaptiveDesign):
        return None
    history = History(campaign)
    if any(each["job_id"] for n, each in history.open_allocations().items() if n != between_runs):
        history = History(campaign, current_activity(campaign, ask_slurm=True).queue)
    _ = history.ends, history.claims  # in the order in which `list_slots` reads them
    history.running_allocations.pop(between_runs or 0, None)
    return search_of(design, history, list_slots(history, StoredResults(campaign).result))
