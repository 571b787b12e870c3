"""What a search's rule is told of each run, and how it asks for the next."""

from typing import NamedTuple, TypedDict

from ..probing.records import ProbeLog, ProbeOrders, Settings
from ..vocabulary import Label, Word

# Raise it with any change to what is chosen: an audit replays only choices of its own version.
SEARCH_RULE_VERSION = 2
TOO_LARGE = (Label.ABOVE_MARGIN, Label.MEMORY_FAILURE)


class Purpose(Word):
    """Why a search ran a slot."""

    BASELINE = "baseline"
    SCREEN = "screen"
    CONFIRM = "confirm"
    PROBE = "probe"  # a start-up that runs probes. It gives no label
    PROOF = "proof"  # it also validates and saves, if the script does


class Coverage(TypedDict):
    """What a run did beside its steps."""

    worst_case: bool  # the worst-case batch passed through every training stage
    stages: list[str]  # the stages that ran after the steps
    not_covered: list[str]  # what the run does not show, in words


class SlotResult(NamedTuple):
    """How one slot's run ended. A choice record stores these fields under `previous`."""

    configuration_id: str
    seed: int
    label: str = Label.UNRESOLVED.value
    peak_mib: float | None = None
    tokens_per_second: float | None = None
    cache_too_small: bool = False  # it failed because the KV cache got too little of the GPU
    # Choices of rule version 1 have none of the rest.
    reason: str = ""
    seconds: float | None = None
    failed_stage: str | None = None  # where a run that did not complete was when it ended
    step_speeds: list[float] | None = None  # tokens a second, of each step but the first
    stage_seconds: dict[str, float] | None = None  # of a mean timed step; `step` is the whole
    stage_peaks_mib: dict[str, float] | None = None
    coverage: Coverage | None = None
    probes: ProbeLog | None = None  # only of a start-up that probes
    lacked_memory: bool = False  # it has no label, but went above the margin or ran out of memory

    @property
    def is_too_large(self) -> bool:
        return self.lacked_memory or self.label in TOO_LARGE


class NextSlot(NamedTuple):
    """The slot to run next, and why. A choice record stores these fields."""

    configuration_id: str  # a sealed candidate, or a new name for `settings`
    seed: int
    purpose: str
    settings: Settings | None = None  # of a new configuration: its columns beyond the baseline's
    probe_orders: ProbeOrders | None = None
    replaces: int | None = None  # of a spare slot: the number of the choice whose run had a fault
    seconds_left: float | None = None  # what the rule was told when it chose this


class Run(NamedTuple):
    """A choice, and what came of it."""

    chosen: NextSlot
    result: SlotResult
    rule_version: int = SEARCH_RULE_VERSION  # of the choice
