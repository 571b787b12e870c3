"""Audit a campaign, with whatever Slurm can add from here."""

from pathlib import Path
from typing import Any

from ...results.audit.kept_evidence import KeptEvidence
from ...results.audit.recompute import audit_campaign
from ...results.audit.summary import Summary
from ...results.store.campaign import open_campaign
from ...results.store.history import History
from ...slurm.sacct import save_accounting
from ..queue_state import current_activity


def audit_with_scheduler(
    folder: str | Path, patience_seconds: float = 0, kept: KeptEvidence[Any] | None = None
) -> Summary:
    """Save what sacct says, waiting up to `patience_seconds` for it, and then audit."""
    campaign = open_campaign(folder)
    save_accounting(History(campaign), patience_seconds)
    return audit_campaign(campaign.folder, current_activity(campaign).queue, kept)
