"""Refuse to go on with a campaign whose earlier runs executed all of its script."""

from pathlib import Path

from ..protocols.errors import Problem
from ..results.store.campaign import HEADER, Campaign, open_campaign
from ..results.store.history import History
from ..results.store.lookups import exists
from .turns import search_state


def upgrade_problems(folder: Path, new_start: str = "") -> list[Problem]:
    """Its further runs would skip commands, and so could not be compared with those."""
    if not (folder.is_dir() and exists(folder / HEADER)):
        return []
    campaign = open_campaign(folder)
    if campaign.header.get("skips_commands") or not _is_unfinished_script(campaign):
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


def _is_unfinished_script(campaign: Campaign) -> bool:
    plan, history = campaign.plan, History(campaign)
    if not plan.protocol.script:
        return False
    if state := search_state(campaign):
        return not state.is_over
    return len(history.claims.keys() | history.spent_claims()) < len(plan.claims)
