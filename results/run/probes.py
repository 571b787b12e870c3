"""Read what a start-up's probes measured. Any line may be cut off or malformed."""

import math
from pathlib import Path
from typing import Any, cast

from ...protocols.probing.records import Job, Probe, ProbeLog, ProbeResult
from ..store.records import PROBES
from .events import json_lines


def read_probe_log(folder: Path) -> ProbeLog:
    """Read the probes.jsonl in a run's folder. A run that left none has an empty log.

    Reading stops at the first record that is not whole, since each probe follows from those before.
    """
    log = ProbeLog(job=None, results=[], unfinished=None, ended=False, unavailable="")
    for _, line in json_lines(folder / PROBES):
        event = line.get("event")
        if event == "unavailable":
            log["unavailable"] = str(line.get("reason") or "The workers cannot be probed.")
        elif event == "job" and not log["job"] and (job := _fields(line, Job)):
            log["job"] = cast(Job, job)
        elif event == "started" and log["job"] and (probe := _fields(line, Probe)):
            log["unfinished"] = cast(Probe, probe)
        elif event == "done" and log["unfinished"] and (result := _fields(line, ProbeResult)):
            log["results"].append(cast(ProbeResult, result))
            log["unfinished"] = None
        else:
            log["ended"] = event == "ended" and log["job"] is not None
            break
    return log


def _fields(line: dict[str, Any], record: Any) -> dict[str, Any] | None:
    """The record's own keys from a line. None if one is missing, or is no finite number."""
    found = {name: line[name] for name in record.__annotations__ if name in line}
    is_finite = all(math.isfinite(value) for value in found.values() if isinstance(value, float))
    return found if is_finite and record.__required_keys__ <= found.keys() else None
