"""The form of a rule: a message that a library prints, and what follows from it.

Patterns see every digit as 0, so that lines which differ only in their figures are read once.
"""

from dataclasses import dataclass
from enum import Enum, auto

from . import advice


class Weight(Enum):
    CAUSE = auto()  # explains the failures around it
    SYMPTOM = auto()  # decides when no cause is known
    DEATH = auto()  # something ended and the line does not say why
    EXCEPTION = auto()  # programs survive these, so only the last one counts
    ECHO = auto()  # passes on an error that another line names


@dataclass(frozen=True)
class LogRule:
    kind: str
    weight: Weight
    pattern: str
    advice: str = advice.UNKNOWN
    stage: str | None = None  # where the message itself tells
    fatal: bool = True  # a run does not survive it
    ends_run: bool = False  # printed as the whole run ends; no later line undoes it
    by_scheduler: bool = False
    at_any_level: bool = False  # has a format of its own, or is logged as a mere warning
    overrules_gpu_memory: bool = False  # CUDA may report this as its own lack of memory
    exit_codes: tuple[int, ...] = ()  # counts only with one of these
    unless: str = ""  # tried on the line with its true digits
