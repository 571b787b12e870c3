"""Choose the next probe of a start-up."""

from __future__ import annotations

from collections.abc import Sequence

from .records import OK, REAL, UNEVEN, WORST_CASE, Job, Probe, ProbeOrders, ProbeResult, Settings
from .stages import ROLLOUT, SPLIT_COLUMNS, UPDATES, WEIGHT_SYNC


def next_probe(orders: ProbeOrders, job: Job, results: Sequence[ProbeResult]) -> Probe | None:
    """The probe to run after these, or None when the start-up has found what it can."""
    if results and (
        results[-1]["outcome"] != OK or results[-1]["elapsed_seconds"] > orders["seconds"]
    ):
        return None
    probes = []
    for stage in reversed(job["stages"]):
        columns = SPLIT_COLUMNS[stage]
        for size in (job["micro_batch_unit"], 2 * job["micro_batch_unit"]):
            settings: Settings = {columns.dynamic: False, columns.micro_batch: size}
            probes.append(_probe(stage, settings, WORST_CASE))
            probes.append(_probe(stage, settings, REAL, 2 * size))
            if stage in UPDATES:
                probes.append(_probe(stage, settings, UNEVEN))
    probes += [_probe(WEIGHT_SYNC, {}, WORST_CASE), _probe(ROLLOUT, {}, REAL, len(job["lengths"]))]
    return probes[len(results)] if len(results) < len(probes) else None


def _probe(stage: str, settings: Settings, batch: str, sequences: int | None = None) -> Probe:
    return Probe(
        stage=stage, settings=settings, batch=batch, sequences=sequences, response_tokens=None
    )
