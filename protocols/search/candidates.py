"""What a search chooses among, and which candidates need at least as much memory as others."""

from dataclasses import dataclass, field
from functools import cached_property

from ..probing.history import ProbeSpace

SPEED = "tokens_per_second"
MAX_CANDIDATES, MAX_RUNS = 1000, 200


@dataclass(frozen=True, eq=False)
class Candidate:
    """One configuration, reduced to what the search compares."""

    configuration_id: str
    value: float  # the maximized column; in a search for speed, how heavy its settings are
    loads: tuple[float, ...]  # its tunable settings, signed so that a higher one needs more memory
    kind: tuple[str, ...]  # its other settings. Candidates of different kinds cannot be compared
    predicted_mib: float | None
    is_ruled_out: bool  # its sealed verdict is `no`
    change: tuple[int, float] = (0, 0)  # in how many columns it leaves the baseline, and how far
    is_last_resort: bool = False  # it changes the training, so it may run only if nothing else fits

    def needs_at_least(self, other: "Candidate") -> bool:
        """Whether this candidate's peak is sure to be no lower than the other's."""
        pairs = zip(self.loads, other.loads, strict=True)
        return self.kind == other.kind and all(own >= theirs for own, theirs in pairs)


@dataclass(frozen=True)
class SearchSpace:
    """The candidates, goal and budget of a search. They are fixed before its first run."""

    candidates: list[Candidate]  # by rising value
    seeds: list[int]
    limit_mib: float
    max_runs: int
    for_speed: bool
    baseline: str | None
    least_seeds: int  # an answer must pass this many of the seeds, and all of them near the limit
    spare_runs: int
    worst_case: bool  # an answer needs a run whose purpose is `proof`
    timeout_seconds: float  # of one run
    probes: ProbeSpace | None = None
    loss_changes: dict[str, str] = field(default_factory=dict)  # by candidate, the effect in words
    left_alone: str = ""  # the split that the candidates hold because it changes the loss, and why

    @cached_property
    def by_id(self) -> dict[str, Candidate]:
        return {each.configuration_id: each for each in self.candidates}
