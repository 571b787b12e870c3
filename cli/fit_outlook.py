"""What `fit` says before it starts: the allocation and its cost, the method, and what is varied."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..protocols.counts import counted
from .output import say, wrapped

if TYPE_CHECKING:
    from ..orchestrator.authoring.fit.search_protocol import Draft
    from ..protocols.schema import Probing

_SHOWN_VALUES = 12


def outlook_keys(draft: "Draft") -> dict[str, Any]:
    """The JSON of this command's one allocation."""
    minutes, job = draft.placed.minutes or 0, draft.placed.job
    return {
        "within_minutes": minutes,
        "inside_job": job.job_id if job else None,
        "max_runs": draft.most_runs,
        "max_reserved_gpu_hours": draft.protocol.allocation_gpus * minutes / 60,
    }


def print_outlook(draft: "Draft", stderr: bool) -> None:
    protocol, keys = draft.protocol, outlook_keys(draft)
    if draft.is_frozen:
        say(f"It goes on with {draft.path.name}.", stderr=stderr)
    minutes, job_id = keys["within_minutes"], keys["inside_job"]
    allocation = f"one allocation of {minutes} min"
    if job_id:
        allocation = f"{minutes} min of this allocation (Slurm job {job_id})"
    gpus = f"{counted(protocol.allocation_gpus, 'GPU')} of {protocol.device_capacity_mib:,} MiB"
    where = gpus if protocol.vendor.is_gpu else "a CPU"
    cost = f"At most {keys['max_reserved_gpu_hours']:.4g} GPU-hours: {allocation}, on {where}."
    say(wrapped(cost), stderr=stderr, style="bold")
    for line in _method(draft):
        say(wrapped(line, indent=4 if line.startswith(" ") else 0), stderr=stderr)


def _method(draft: "Draft") -> Iterator[str]:
    from ..protocols.search.candidates import SPEED

    search = draft.protocol.search
    probes, goal = (search.probes, search.maximize) if search else (None, SPEED)
    candidates = counted(len(draft.configurations), "candidate")
    most = f"in at most {counted(draft.most_runs, 'start-up')}"
    if probes:
        yield f"It probes inside verl, and then proves its answer, {most}."
        if goal == SPEED:
            yield from _probed(probes)
        else:
            yield f"  for each stage: the largest {goal} that your own batches hold"
        yield f"If probing fails, it goes on with whole runs among {candidates}:"
    else:
        yield f"It does not probe: it chooses among {candidates} with whole runs, {most}:"
    own, *others = (row.settings() for row in draft.configurations.values())
    for column, value in own.items():
        values = {value, *(row.get(column) for row in others)} - {None}
        if len(values) > 1:
            yield f"  {column}: {_listed(sorted(values))} (yours: {value})"


def _probed(probes: "Probing") -> Iterator[str]:
    yield "  for each stage: its micro batch or token budget, as far as the loss stays the same"
    for column, values in probes.values.items():
        yield f"  {column}: {_listed(values)}"
    if probes.restarts:
        yield f"  in more start-ups, while there is time: {', '.join(probes.restarts)}"
    if probes.held:
        yield f"  left as they are: {', '.join(probes.held)}"


def _listed(values: list[Any]) -> str:
    more = ", ..." if len(values) > _SHOWN_VALUES else ""
    return ", ".join(map(str, values[:_SHOWN_VALUES])) + more
