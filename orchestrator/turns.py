"""Ask a campaign's design which claim to run, run it, and act on the result.

Each job is one turn. Under a fixed design, a turn's number is the index of its claim. Under an
adaptive design, a turn runs whichever claim the design picks when the job starts. Its turns are
all queued at once and run one at a time, so that the search outlives any one of them.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from ..protocols.designs import AdaptiveDesign
from ..protocols.errors import InputError, Problem
from ..protocols.vocabulary import Reason
from ..results.audit.slots import list_slots, slot_records
from ..results.audit.stored_results import StoredResults
from ..results.search.state import SearchState
from ..results.store.campaign import RESTORE, Campaign
from ..results.store.files import numbered
from ..results.store.history import History
from ..results.store.records import CHOICES, AllocationEnd, claim_record
from ..slurm.cli_calls import SlurmError
from ..slurm.squeue import cancel_arrays
from .queue_state import Activity, current_activity

_POLL_SECONDS = 2


def take_turn(
    campaign: Campaign, turn: int, run: Callable[[int], AllocationEnd], on_slurm: bool
) -> AllocationEnd:
    """Ask, run and tell. Every job does this, on Slurm or under the local scheduler."""
    if (claim := ask(campaign, turn)) is None:
        reason, detail = Reason.NOT_NEEDED, "The search has no run for this turn."
        end = AllocationEnd(took_claim=False, records=[], reason=reason, detail=detail, seconds=0)
    else:
        end = run(claim)
    if on_slurm:  # the local scheduler asks before it starts a job, so it has none to cancel
        tell(campaign)
    return end


def ask(campaign: Campaign, turn: int) -> int | None:
    """The claim that this turn is to run. None if the search is over, or its last run goes on.

    An adaptive design's choice is recorded first, so asking again gives the same claim.
    """
    deadline = time.monotonic() + campaign.plan.protocol.resource_cap.idle_timeout_seconds
    while state := search_state(campaign):
        if choice := state.next_choice:
            if campaign.store.create(numbered(CHOICES, len(state.choices) + 1), choice):
                return choice["claim"]
            # Another job has just recorded this choice, and may have run it too, so look again.
        elif state.is_running and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        else:
            return state.pending_claim if state.is_intact else None
    return turn


def tell(campaign: Campaign) -> None:
    """Show the design the run's records, and cancel the queued turns if it wants no more runs."""
    with suppress(SlurmError, OSError):  # a turn that does start finds nothing to do, and leaves
        if (state := search_state(campaign)) and (state.is_over or History(campaign).stop):
            cancel_arrays(current_activity(campaign).all_jobs, "--state=PENDING")


def turns_to_submit(campaign: Campaign, activity: Activity) -> list[int]:
    """The turns that the design wants now, and that no queued job stands for."""
    if state := search_state(campaign):
        if not state.is_intact:
            cause = "has lost a record of its choices, or has a damaged one, so the search "
            raise InputError(Problem(str(campaign.folder), cause + "cannot go on.", RESTORE))
        if state.is_over or any(job.state == "PENDING" for job in activity.all_jobs):
            return []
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


def search_state(campaign: Campaign) -> SearchState | None:
    """Where the campaign's search stands now. None if its design is not adaptive."""
    if not isinstance(design := campaign.plan.design, AdaptiveDesign):
        return None
    history = History(campaign)
    if any(allocation["job_id"] for allocation in history.open_allocations().values()):
        history = History(campaign, current_activity(campaign, ask_slurm=True).queue)
    slots = list_slots(history, StoredResults(campaign).result)
    return SearchState(design, history, slot_records(history, slots))
