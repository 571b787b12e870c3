"""What a case allocates because of its release of verl."""

from enum import Enum

from .activations import Division
from .case import Case


class Outlook(Enum):
    """Which value to take for what is not known."""

    LOW = "low"
    EXPECTED = "expected"
    HIGH = "high"


def defers_reduction(case: Case, outlook: Outlook) -> bool:
    """Whether whole gradients wait on every GPU until an update's last micro batch."""
    when, is_asked = case.release.defers_gradient_reduction, case.stack.defer_gradient_reduction
    if when in ("never", "always"):
        return when == "always"
    if when == "unknown" and is_asked is None:
        return outlook != Outlook.LOW
    return bool(is_asked)


def temperature_division(case: Case) -> Division:
    """How the logits are divided by the temperature."""
    how = case.release.divides_by_temperature
    if how == "copy_unless_1":
        return "copy" if case.stack.scales_logits else "none"
    return how
