"""What a search chooses among, and which candidates need at least as much memory as others."""

from dataclasses import dataclass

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
