"""The answer of a search: its conclusion, with the runs and the probes that it took."""

from dataclasses import asdict, dataclass
from typing import Any, TypedDict

from ...protocols.probing.records import ProbeResult, Settings
from ...protocols.search.findings import Conclusion
from ..store.records import Choice


class UnresolvedRun(TypedDict):
    """A run that has ended without a label. Of probing, only one that failed or was cut off."""

    choice: int  # its number, from 1
    claim: int
    configuration_id: str
    seed: int
    purpose: str
    reason: str
    detail: str
    folder: str | None
    replaced_by: int | None  # the choice of the spare slot that followed it


class SearchProbe(ProbeResult):
    """A probe, with the start-up in which it ran."""

    choice: int
    claim: int
    launched: Settings  # the start-up's changes to the baseline


@dataclass(frozen=True, kw_only=True)
class Answer(Conclusion):
    """What a search has found so far, and what it has spent."""

    maximize: str
    runs: int
    max_runs: int
    startups: int  # how many times a trainer was launched
    allocations: int  # how many jobs took a slot
    choices: list[Choice]
    unresolved_runs: list[UnresolvedRun]
    probes: list[SearchProbe]
    time_note: str  # if a run of the latest job lacked time: how long it needs, and what to raise

    def as_json(self) -> dict[str, Any]:
        effects = [effect._asdict() for effect in self.loss_effects]
        return asdict(self) | {"finished": self.finished, "loss_effects": effects}
