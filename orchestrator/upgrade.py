"""Refuse to go on with what an earlier release left, where that would go wrong, and say why."""

import os
from pathlib import Path

from ..protocols.errors import Problem
from ..results.store.campaign import HEADER, open_campaign
from ..results.store.history import History
from ..results.store.lookups import exists
from .turns import search_state


def upgrade_problems(folder: Path, new_start: str = "") -> list[Problem]:
    """Refuse an unfinished campaign whose runs executed every command of the user's script.

    Further runs would skip commands, and so could not be compared with those.
    """
    if not (folder.is_dir() and exists(folder / HEADER)):
        return []
    campaign = open_campaign(folder)
    if campaign.header.get("skips_commands") or not campaign.plan.protocol.script:
        return []
    history, search = History(campaign), search_state(campaign)
    taken = history.claims.keys() | history.spent_claims()
    if search.is_over if search else len(taken) >= len(campaign.plan.claims):
        return []
    cause = (
        "was begun by an earlier rlvram, whose runs executed the whole script. A trial now skips "
        "every command but the launch and what prepares it, so this campaign cannot go on."
    )
    new_start = new_start or "start a new campaign with --out, or with `rlvram follow-up`"
    fix = (
        "see the skipped commands with `rlvram plan`, and name those that the launch needs in "
        f"script_allow (with `fit`, --allow). Then {new_start}. CHANGELOG.md has this upgrade step."
    )
    return [Problem(str(folder), cause, fix)]


def old_script_problems() -> list[Problem]:
    """Refuse a job whose sbatch script chains its arrays as an earlier release did."""
    queues_itself = "RLVRAM_FIRST_JOB" in os.environ
    lacks_its_path = "RLVRAM_ARRAY_SIZE" in os.environ and "RLVRAM_JOB_SCRIPT" not in os.environ
    if not (queues_itself or lacks_its_path):
        return []
    cause = "was written by an earlier rlvram, and queues its later arrays in another way."
    fix = (
        "cancel its queued jobs with `scancel`, write it again with `rlvram sbatch`, and submit "
        "that. No claim was taken, and the campaign goes on where it was."
    )
    return [Problem("This job's sbatch script", cause, fix)]
