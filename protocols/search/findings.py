"""What a search has found, and why it ended."""

from dataclasses import dataclass, field
from typing import TypedDict

from ..probing.history import LossEffect
from ..probing.records import Settings
from ..vocabulary import Word
from .runs import Coverage


class Standing(Word):
    """What a search knows of one configuration."""

    ANSWER = "answer"
    FITS = "fits"  # each of its runs that has a label is within the margin
    ABOVE_MARGIN = "above_margin"
    MEMORY_FAILURE = "memory_failure"
    RULED_OUT = "ruled_out"  # it needs at least as much memory as one that was too large
    UNRESOLVED = "unresolved"  # a run of it gave no label, and no spare slot made up for that
    NOT_TRIED = "not_tried"


class Basis(Word):
    """Why the answer is the answer."""

    LARGEST = "largest"  # of the maximized column
    FASTER = "faster"  # than the baseline, with an interval that is clear of 1
    NO_CLEAR_GAIN = "no_clear_gain"  # so the answer is the baseline
    BASELINE_TOO_LARGE = "baseline_too_large"
    FASTEST = "fastest"  # there is no baseline, or it gave no result


class Ending(Word):
    """Whether a search is over, and why."""

    UNFINISHED = "unfinished"  # it wants another run
    ANSWERED = "answered"
    OUT_OF_RUNS = "out_of_runs"  # this and the rest have no answer
    NOTHING_FITS = "nothing_fits"
    UNRESOLVED = "unresolved"  # what might fit gave no label
    NO_SPEED = "no_speed"  # the trainer reports none


class Speedup(TypedDict):
    """The speed of a whole step as a multiple of the baseline's, with its interval."""

    low: float
    estimate: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Conclusion:
    """The answer of a search, and what it rests on. Without an answer, its fields are empty."""

    configuration_id: str | None = None
    value: float | None = None  # of what is maximized
    basis: Basis | None = None
    settings: Settings | None = None  # if it is no sealed candidate: its changes to the baseline
    speedup: Speedup | None = None  # None if the baseline was not timed
    proof: Coverage | None = None  # of its proof; None if the search asks for none
    proof_choice: int | None = None  # the number, from 1, of the run that proves the most
    seeds: list[int] = field(default_factory=list)  # those that it passed
    peak_mib: float | None = None  # the highest of its runs
    changes_loss: str = ""  # how a sealed answer changes the training, if it does

    ending: Ending = Ending.UNFINISHED
    wanted: str = ""  # the run that an unfinished search wants next, in words
    seconds_needed: float | None = None  # for the runs that an answer still requires, if known
    used_probes: bool = False  # the probes' advice was followed, and not whole runs
    baseline_fits: bool | None = None
    holds_to_response_tokens: int | None = None  # of a baseline that does not fit; 0 for none
    loss_effects: list[LossEffect] = field(default_factory=list)  # as the probes found them
    standings: dict[str, Standing] = field(default_factory=dict)  # by configuration_id
    undecided: list[str] = field(default_factory=list)  # may be better, and are not ruled out
    never_timed: list[str] = field(default_factory=list)  # only where speed is maximized
    not_told_apart: list[str] = field(default_factory=list)  # timed, and as fast within the noise
    notes: list[str] = field(default_factory=list)  # whole sentences for the user

    @property
    def finished(self) -> bool:
        return self.ending != Ending.UNFINISHED
