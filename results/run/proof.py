"""Read what a run did after its steps: the worst-case batch, a validation and a save.

launch/payload/rlvram_verl/probing/proof.py writes the record.
"""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...protocols.search.runs import Coverage
from ..store.records import PROOF, SCRIPT_ORDERS, Launch
from .events import json_lines

_NEVER_BEGAN = (
    "The worst-case batch was not run, nor a validation or a save: the script's trainer is not "
    "one of verl's own, or its release is older than 0.3."
)


@dataclass
class ProofRecord:
    """One run's proof.jsonl. The defaults describe a run that did nothing after its steps."""

    was_ordered: bool = False
    has_begun: bool = False
    has_ended: bool = False
    worst_case_stages: list[str] = field(default_factory=list)  # those that had to be passed
    done: list[str] = field(default_factory=list)
    # The workers' own readings, since a short stage can fall between two samples.
    peaks_mib: dict[str, float] = field(default_factory=dict)
    not_covered: list[str] = field(default_factory=list)

    @property
    def was_cut_off(self) -> bool:
        return self.has_begun and not self.has_ended

    def coverage(self, did_all_steps: bool) -> Coverage | None:
        """What the run showed beside its steps. None if it was not asked for more."""
        if not self.was_ordered:
            return None
        not_covered = list(self.not_covered)
        if self.was_cut_off:
            not_covered.insert(0, "The run ended before the stages after its steps were done.")
        elif not did_all_steps:
            not_covered.insert(0, "The run ended before its steps were done.")
        elif not self.has_begun:
            not_covered.insert(0, _NEVER_BEGAN)
        passed = bool(self.worst_case_stages) and set(self.worst_case_stages) <= set(self.done)
        return Coverage(worst_case=passed, stages=list(self.done), not_covered=not_covered)


def read_proof_record(folder: Path, launch: Launch) -> ProofRecord:
    record = ProofRecord(was_ordered=_is_ordered(launch))
    for _, line in json_lines(folder / PROOF):
        event, stage, peak_mib = line.get("event"), str(line.get("stage")), line.get("peak_mib")
        record.was_ordered = record.has_begun = True
        if event == "planned":
            record.worst_case_stages = _texts(line.get("worst_case"))
            record.not_covered += _texts(line.get("not_covered"))
        elif event == "done":
            record.done.append(stage)
            if isinstance(peak_mib, int | float) and 0 < peak_mib < math.inf:
                record.peaks_mib[stage] = peak_mib
        elif event == "skipped":
            record.not_covered.insert(0, str(line.get("reason")))
        elif event == "ended":
            record.has_ended = True
    return record


def _is_ordered(launch: Launch) -> bool:
    is_head = launch["variables"].get("RLVRAM_NODE_RANK", "0") == "0"
    if launch["configuration_id"] is None or not is_head:
        return False
    return "proof" in json.loads(launch["variables"].get(SCRIPT_ORDERS, "{}"))


def _texts(value: Any) -> list[str]:
    return [str(each) for each in value] if isinstance(value, list) else []
