"""How verl's releases differ in what they allocate. Where none is stated, it is as measured."""

from enum import Enum

from ...protocols.reading.field_types import release_of
from .activations import Division
from .case import Case

# The measured releases. 0.9.1 defers no reduction unless asked, and skips a temperature of 1.
_MEASURED = ("0.9.0", "0.10.0.dev0")


class Outlook(Enum):
    """Which value to take for what is not known."""

    LOW = "low"
    EXPECTED = "expected"
    HIGH = "high"


def is_before_0_9(case: Case) -> bool:
    version = case.row.verl_version
    return release_of(version) < (0, 9) if version else case.stack.has_older_keys


def defers_reduction(case: Case, outlook: Outlook) -> bool:
    """Whether whole gradients wait on every GPU until an update's last micro batch."""
    version, asked = case.row.verl_version, case.stack.defer_gradient_reduction
    if is_before_0_9(case):
        return False
    if version is None and asked is None:
        return outlook != Outlook.LOW
    return version in _MEASURED or bool(asked)


def temperature_division(case: Case) -> Division:
    if is_before_0_9(case):
        return "in_place"
    is_later = case.row.verl_version not in (None, *_MEASURED)
    return "none" if is_later and not case.stack.scales_logits else "copy"
