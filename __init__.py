"""Find out what fits in GPU memory, and prove it with few runs.

These functions and `InputError` are the public API; docs/api.md lists what they return.
Each function imports what it needs when it is called, so that the sampler stays small.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .protocols.errors import InputError

if TYPE_CHECKING:
    from .estimate.calibration.estimator import Prediction
    from .orchestrator.measure import Measured
    from .protocols.planning.plan import Plan
    from .results.audit.summary import Summary

__all__ = ["InputError", "audit", "measure", "plan", "predict"]


def plan(protocol: str | Path) -> "Plan":
    """Check a protocol, given as a file or a shipped name, and expand it into claims."""
    from .protocols.planning.load import load_plan

    return load_plan(protocol)


def audit(folder: str | Path) -> "Summary":
    """Recompute a campaign's labels from its raw evidence, and check its records."""
    from .orchestrator.campaign.audit import audit_with_scheduler

    return audit_with_scheduler(folder)


def predict(source: str | Path | None = None, **options: Any) -> "list[Prediction]":
    """Predict verl's peak GPU memory for a script, a log, a table, a protocol or the options.

    The options are `model`, `gpus`, `revision`, `model_metadata`, `overrides`, `data`,
    `calibrate`, `site`, and any column of a configuration, such as `accelerator`. If the GPU is
    left open, there is an answer for each likely one, smallest first.
    """
    from dataclasses import replace

    from .estimate.predict import predict as predict_peaks
    from .slurm.site_gpu import site_clues

    clues = site_clues(options.pop("site", None))
    predictions = predict_peaks(source, site_clues=clues, **options)
    # Some notes have a class of their own, which a caller's serializer may refuse.
    return [replace(each, notes=list(map(str, each.notes))) for each in predictions]


def measure(
    command: Sequence[str],
    *,
    out: str | Path | None = None,
    limit_mib: float | None = None,
    interval_ms: int = 100,
    timeout_seconds: float | None = None,
    device: str | None = None,
    this_node: bool = False,
) -> "Measured":
    """Run a command and measure it on the visible GPUs, or with `device="host"` in host memory."""
    from .orchestrator.measure import measure_command

    return measure_command(
        command,
        out=None if out is None else Path(out),
        limit_mib=limit_mib,
        interval_ms=interval_ms,
        timeout_seconds=timeout_seconds,
        device=device,
        this_node=this_node,
    )
