"""The types that the log rules share: a rule, a line that matches one, and what advice is given."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto

from ...frameworks.log_settings import Settings
from ...protocols.vocabulary import Reason, Stage
from .activity import Activity

ORIGIN = "[rlvram: first exception:]"  # in a shortened log, restates how a chain of them began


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
    CRITIC_STATE = auto()  # the critic's optimizer, or reloading its weights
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
    """All that is known of a failed run, and that advice may depend on."""

    settings: Settings
    stage: str | None = None
    work: Work | None = None
    line: str = ""  # the line that decided the diagnosis
    context: tuple[str, ...] = ()  # its frames, and any reports of dead data workers
    activity: Activity = field(default_factory=Activity)
    framework_is_known: bool = False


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
    at_any_level: bool = False  # counts even if it is not logged as an error
    overrules_gpu_memory: bool = False  # CUDA may report this as its own lack of memory
    tells_exit_code: bool = False  # a shell reports how a child died, and may still exit with 0
    only_first: bool = False  # counts only as the first failure, as a teardown prints it too
    exit_codes: tuple[int, ...] = ()  # if there are any, it counts only with one of them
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
    last_frame: str = ""  # that frame, or a later line of source that bears on the kind
    origin: str = ""  # the first exception of its chain, quoted
    detail: list[str] = field(default_factory=list)  # what follows a message that ends in a colon

    def lines(self) -> list[str]:
        """The lines from which a scanner would make this finding again."""
        origin = f"{self.source} {ORIGIN} {self.origin}" if "above exception" in self.aside else ""
        last = dict.fromkeys((self.raised_at, self.last_frame))
        outer = (frame for frame in self.frames if frame not in last)
        lines = (self.aside, self.header, origin, *outer, *last, self.line, *self.detail)
        return list(filter(None, lines))


def choices(*changes: str) -> str:
    """One sentence of advice that offers each of these changes, leaving out the empty ones."""
    *others, last = list(dict.fromkeys(filter(None, changes))) or [""]
    sentence = f"{', '.join(others)}, or {last}" if others else last
    return f"{sentence[0].upper()}{sentence[1:]}." if sentence else ""
