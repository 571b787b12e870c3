"""What a rule is, and what a line that matches one has shown."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto

from ...protocols.vocabulary import Reason, Stage
from .activity import Activity
from .settings import Settings

ORIGIN = "[rlvram: first exception:]"


class Weight(Enum):
    """How well a message explains a failure, the best first."""

    CAUSE = auto()  # explains the failures around it
    SYMPTOM = auto()  # decides when no cause is known
    DEATH = auto()  # something ended and the line does not say why
    EXCEPTION = auto()  # programs survive these, so only the last one counts
    ECHO = auto()  # passes on an error that another line names
    WAIT = auto()  # no failure; it explains a time limit, if the run never got further


class Work(Enum):
    """What a traceback's frames were doing, where the stage does not tell enough."""

    OPTIMIZER = auto()
    RELOADING = auto()  # bringing offloaded weights back to the GPU
    CRITIC_UPDATE = auto()
    CRITIC_STATE = auto()  # its optimizer, or reloading it
    CRITIC_VALUES = auto()
    REWARD_MODEL = auto()
    PROFILING = auto()  # vLLM tries its largest batch, before it allocates its cache
    GRAPH_CAPTURE = auto()
    LOADING_ENGINE = auto()
    BUILDING_ACTOR = auto()
    BROADCASTING_STATE = auto()  # FSDP2 hands rank 0's whole model to the other ranks
    LOGITS = auto()
    GENERATING_WITHOUT_ENGINE = auto()
    OFFLOADING = auto()
    READING_DATA = auto()
    RECEIVING_OBJECTS = auto()  # a collective in which another rank says how much to allocate


@dataclass(frozen=True)
class Situation:
    """All that advice may depend on."""

    settings: Settings
    stage: str | None = None
    work: Work | None = None
    line: str = ""  # the deciding one
    context: tuple[str, ...] = ()  # its frames, and the deaths that were reported beside it
    activity: Activity = field(default_factory=Activity)


@dataclass(frozen=True, eq=False)
class LogRule:
    """A known message, and the kind of failure that it shows.

    Patterns see every digit as 0, so that lines which differ only in their figures are read once.
    """

    kind: Reason
    weight: Weight
    pattern: str
    cause: str = ""  # a key of `ADVICE`, if the message tells more than the kind
    stage: Stage | None = None  # if the message is printed in one stage only
    fatal: bool = True  # a run does not survive it
    ends_run: bool = False  # printed as the whole run ends; no later line undoes it
    by_scheduler: bool = False
    at_any_level: bool = False  # has a format of its own, or is logged as a mere warning
    overrules_gpu_memory: bool = False  # CUDA may report this as its own lack of memory
    tells_exit_code: bool = False  # a shell's word on how a child ended; its own code hides that
    only_first: bool = False  # also printed while a run that has failed is torn down
    exit_codes: tuple[int, ...] = ()  # counts only with one of these
    unless: str = ""  # a pattern that voids the match; it sees the line's true digits

    @property
    def code(self) -> str:
        return self.cause or str(self.kind)

    def is_void(self, line: str) -> bool:
        return bool(self.unless and re.search(self.unless, line))

    def __deepcopy__(self, memo: object) -> "LogRule":
        return self  # rules are told apart by identity


@dataclass(frozen=True, eq=False)
class Finding:
    """A line of the log that matches a rule."""

    rule: LogRule
    line: str
    source: str  # the process that printed it, if the line says
    stage: Stage | None
    work: Work | None
    frames: tuple[str, ...]  # the lines of its traceback that told the stage, work or kind
    header: str  # "Traceback ...", if Python printed that itself and not through a logger
    aside: str  # Python's notice that it arose from another exception, or in a thread
    raised_at: str = ""  # the innermost frame
    last_frame: str = ""  # that, or a later line of source that bears on the kind
    origin: str = ""  # the first exception of its chain, quoted
    detail: list[str] = field(default_factory=list)  # what follows a message that ends in a colon

    def lines(self) -> list[str]:
        origin = f"{self.source} {ORIGIN} {self.origin}" if "above exception" in self.aside else ""
        last = dict.fromkeys((self.raised_at, self.last_frame))
        outer = (frame for frame in self.frames if frame not in last)
        told = (self.aside, self.header, origin, *outer, *last, self.line, *self.detail)
        return list(filter(None, told))
