"""A search's jobs are turns: each runs whichever claim the rule picks when the job starts.

All turns are queued at once and run one at a time, so the search outlives any one of them.
"""

import time
from contextlib import suppress

from ..results.audit.answer import SearchState
from ..results.audit.slots import list_slots
from ..results.audit.stored_results import StoredResults
from ..results.store.campaign import Campaign
from ..results.store.files import numbered
from ..results.store.history import History
from ..results.store.records import CHOICES
from ..slurm.cli_calls import SlurmError
from ..slurm.squeue import cancel_arrays
from .queue_state import current_activity

_POLL_SECONDS = 2


def search_state(campaign: Campaign) -> SearchState:
    history = History(campaign)
    if any(allocation["job_id"] for allocation in history.open_allocations().values()):
        history = History(campaign, current_activity(campaign, ask_slurm=True).queue)
    return SearchState(history, list_slots(history, StoredResults(campaign).result))


def choose_claim(campaign: Campaign) -> int | None:
    """Puts the choice on record first. None if the search is over, or a run is still going on."""
    deadline = time.monotonic() + campaign.plan.protocol.resource_cap.idle_timeout_seconds
    while True:
        state = search_state(campaign)
        if choice := state.next_choice:  # whoever else writes it now writes the same
            campaign.store.create(numbered(CHOICES, len(state.choices) + 1), choice)
        elif state.is_running and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        else:
            return state.pending_claim if state.is_intact else None


def cancel_spare_turns(campaign: Campaign) -> None:
    with suppress(SlurmError, OSError):  # a turn that does start finds nothing to do, and leaves
        if History(campaign).stop or search_state(campaign).is_over:
            cancel_arrays(current_activity(campaign).all_jobs, "--state=PENDING")
