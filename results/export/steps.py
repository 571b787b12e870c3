"""The table of training steps, in trackio's columns and units."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timezone
from itertools import count

from ...monitors.devices.base import is_host
from ...monitors.trace.read import largest
from ...protocols.trainers import first_reported, known_metrics
from ..audit.audited_folder import AuditedFolder, has_evidence
from ..run.evidence import Evidence

MIB_PER_GIB = 1024
# Each of trackio's columns, with the field of `Metrics` that has the frameworks' names for it.
_METRICS = {
    "train/loss": "loss",
    "train/grad_norm": "grad_norm",
    "train/learning_rate": "learning_rate",
    "train/num_tokens": "tokens_so_far",
    "train/epoch": "epoch",
    "train/global_step": "global_step",
}
_READINGS = ("allocated_memory", "memory_usage", "power")


def step_columns(audited: AuditedFolder) -> list[str]:
    gpus = range(max(slot.gpu_count for slot in audited.slots))
    readings = [f"gpu/{number}/{name}" for number in gpus for name in _READINGS]
    if audited.on_host:
        readings = ["host/allocated_memory", "host/memory_usage"]
    run = ("configuration_id", "seed", "state") if audited.summary else ("state",)
    return ["id", "timestamp", "run_name", "step", *_METRICS, *readings, *run]


def step_rows(audited: AuditedFolder) -> Iterator[dict[str, object]]:
    """The whole table. The audit must have kept the `run_steps` of each run."""
    ids, measured = count(1), audited.measured
    for slot in audited.slots:
        if slot.steps_done and has_evidence(slot):
            run = vars(slot) | {"run_name": audited.run_name(slot)}
            for row in run_steps(measured) if measured else audited.kept[str(slot.folder)]:
                yield run | row | {"id": next(ids)}


def run_steps(evidence: Evidence) -> list[dict[str, object]]:
    """The time, metrics and readings of each step of one run."""
    metrics, readings = known_metrics(), _step_readings(evidence)
    # A trainer may also report a metric under trackio's own name.
    sources = {column: (column, *getattr(metrics, field)) for column, field in _METRICS.items()}
    tokens_so_far = {0: 0.0}  # by step, for as long as every step has reported its tokens
    rows: list[dict[str, object]] = []
    for number, step, _ in evidence.sampled_steps():
        row = {column: first_reported(step.metrics, names) for column, names in sources.items()}
        tokens = first_reported(step.metrics, metrics.step_tokens)
        if tokens is not None and number - 1 in tokens_so_far:
            row["train/num_tokens"] = tokens_so_far[number] = tokens_so_far[number - 1] + tokens
        if row["train/global_step"] is None:
            row["train/global_step"] = number
        for name in ("train/num_tokens", "train/global_step"):
            row[name] = None if (value := row[name]) is None else round(value)
        timestamp = None
        if step.seconds is not None:
            end = datetime.fromtimestamp(evidence.ended["origin_at"] + step.seconds, timezone.utc)
            timestamp = end.isoformat(timespec="microseconds")
        rows.append({"step": number, "timestamp": timestamp, **row, **readings[number]})
    return rows


def _step_readings(evidence: Evidence) -> dict[int, dict[str, float]]:
    """Each step's peak memory and mean power, by column.

    GPUs are numbered across the nodes. In a campaign, a missing node's GPUs keep their numbers.
    """
    readings: dict[int, dict[str, float]] = defaultdict(dict)
    on_host = is_host(evidence.launch["source"])
    shifts, first_gpu = {node.folder: seconds for node, seconds in evidence.nodes()}, 0
    planned_gpus = len(evidence.launch["devices"]) if evidence.launch["configuration_id"] else 0
    for node in (evidence, *evidence.peers.values()):
        if node is None:
            first_gpu += planned_gpus
            continue
        for step, _, samples in evidence.steps_on(node, shifts[node.folder]):
            for gpu, device in enumerate(node.launch["devices"]):
                prefix = "host" if on_host else f"gpu/{first_gpu + gpu}"
                if (mib := largest(node.trace.used_mib[samples, gpu])) is not None:
                    readings[step][f"{prefix}/allocated_memory"] = mib / MIB_PER_GIB
                    readings[step][f"{prefix}/memory_usage"] = mib / device["capacity_mib"]
                if (watts := node.trace.mean_power_watts(samples, gpu)) is not None:
                    readings[step][f"{prefix}/power"] = round(watts, 1)
        first_gpu += len(node.launch["devices"])
    return readings
