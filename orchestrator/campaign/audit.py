"""Audit a campaign, with whatever Slurm can add from here."""

from pathlib import Path

from ...results.audit.recompute import audit_campaign
from ...results.audit.summary import Summary
from ...results.store.campaign import open_campaign
from ...results.store.history import History
from ...slurm.sacct import save_accounting
from ..queue_state import current_activity


def audit_with_scheduler(folder: str | Path, patience_seconds: float = 0) -> Summary:
    """`patience_seconds` is how long to wait for sacct to catch up."""
    campaign = open_campaign(folder)
    save_accounting(History(campaign), patience_seconds)
    return audit_campaign(campaign.folder, current_activity(campaign).queue)
