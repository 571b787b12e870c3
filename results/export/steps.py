"""One row a step, in trackio's columns and units."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime, timezone
from itertools import count

from ...monitors.trace.read import largest
from ..audit.audited_folder import AuditedFolder
from ..run.evidence import Evidence

MIB_PER_GIB = 1024
# trackio's name, then verl's and trl's. A trainer may also use trackio's own.
_METRICS = {
    "train/loss": ("actor/loss", "actor/pg_loss", "loss"),
    "train/grad_norm": ("actor/grad_norm", "grad_norm"),
    "train/learning_rate": ("actor/lr", "learning_rate"),
    "train/num_tokens": ("num_tokens",),
    "train/epoch": ("training/epoch", "epoch"),
    "train/global_step": ("training/global_step", "global_step"),
}
_TOKENS_IN_STEP = "perf/total_num_tokens"  # verl does not add them up
_READINGS = ("allocated_memory", "memory_usage", "power")


def step_columns(audited: AuditedFolder) -> list[str]:
    gpus = range(max(slot.gpu_count for slot in audited.slots))
    readings = [f"gpu/{number}/{name}" for number in gpus for name in _READINGS]
    if audited.on_host:
        readings = ["host/allocated_memory", "host/memory_usage"]
    run = ("configuration_id", "seed", "state") if audited.summary else ("state",)
    return ["id", "timestamp", "run_name", "step", *_METRICS, *readings, *run]


def step_rows(audited: AuditedFolder) -> Iterator[dict[str, object]]:
    ids = count(1)
    for slot in audited.slots:
        if slot.steps_done and (evidence := audited.evidence(slot, memory_only=False)):
            run = vars(slot) | {"run_name": audited.run_name(slot)}
            for row in _run_rows(evidence, audited.on_host):
                yield run | row | {"id": next(ids)}


def _run_rows(evidence: Evidence, on_host: bool) -> Iterator[dict[str, object]]:
    totals = {0: 0.0}  # tokens up to each step, while no step's count is missing
    readings = _step_readings(evidence, on_host)
    for number, step, _ in evidence.sampled_steps():
        row = {name: _first(step.metrics, name, *others) for name, others in _METRICS.items()}
        if _TOKENS_IN_STEP in step.metrics and number - 1 in totals:
            totals[number] = totals[number - 1] + step.metrics[_TOKENS_IN_STEP]
            row["train/num_tokens"] = totals[number]
        if row["train/global_step"] is None:
            row["train/global_step"] = number
        for name in ("train/num_tokens", "train/global_step"):
            row[name] = None if (value := row[name]) is None else round(value)
        timestamp = None
        if step.seconds is not None:
            end = datetime.fromtimestamp(evidence.ended["origin_at"] + step.seconds, timezone.utc)
            timestamp = end.isoformat(timespec="microseconds")
        yield {"step": number, "timestamp": timestamp, **row, **readings[number]}


def _first(metrics: Mapping[str, float], *names: str) -> float | None:
    return next((metrics[name] for name in names if name in metrics), None)


def _step_readings(evidence: Evidence, on_host: bool) -> dict[int, dict[str, float]]:
    """GPUs are numbered through the nodes. Those of a campaign's missing node keep their place."""
    readings: dict[int, dict[str, float]] = defaultdict(dict)
    shifts, first_gpu = {node.folder: seconds for node, seconds in evidence.nodes()}, 0
    planned_gpus = len(evidence.launch["devices"]) if evidence.launch["configuration_id"] else 0
    for node in (evidence, *evidence.peers.values()):
        if node:
            for number, _, samples in evidence.steps_on(node, shifts[node.folder]):
                readings[number] |= _readings(node, samples, on_host, first_gpu)
        first_gpu += len(node.launch["devices"]) if node else planned_gpus
    return readings


def _readings(
    evidence: Evidence, samples: slice, on_host: bool, first_gpu: int
) -> dict[str, float]:
    trace, readings = evidence.trace, {}
    for number, device in enumerate(evidence.launch["devices"]):
        prefix = "host" if on_host else f"gpu/{first_gpu + number}"
        if (mib := largest(trace.used_mib[samples, number])) is not None:
            readings[f"{prefix}/allocated_memory"] = mib / MIB_PER_GIB
            readings[f"{prefix}/memory_usage"] = mib / device["capacity_mib"]
        if (watts := trace.mean_power_watts(samples, number)) is not None:
            readings[f"{prefix}/power"] = round(watts, 1)
    return readings
