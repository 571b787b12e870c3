"""Compare sealed predictions with the labels, and the two runs of a pair with each other."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import fmean

from ...protocols.schema import SealedPrediction
from ...protocols.vocabulary import Label
from .slots import LabelledConfiguration, Slot


@dataclass(frozen=True)
class MethodScore:
    """How one method's predictions fared. An approval is a prediction of within_margin."""

    useful_approvals: int
    failing_approvals: int
    above_margin_approvals: int
    unscored_approvals: int
    correct: int
    scored: int
    peak_mae_mib: float | None  # over configurations whose seeds all completed
    peak_count: int
    retrospective: list[str]  # configurations whose settings the method had seen measured


@dataclass(frozen=True)
class PairedDifference:
    """Within one pair of runs: the one on more GPUs minus the one on fewer."""

    claim: int
    seed: int
    smaller: str
    larger: str
    peak_difference_mib: float
    time_difference_seconds: float


def score_method(
    predictions: dict[str, SealedPrediction], configurations: list[LabelledConfiguration]
) -> MethodScore:
    pairs = [(p, c) for c in configurations if (p := predictions.get(c.configuration_id))]
    approved = Counter(c.label for p, c in pairs if p.predicted_state == Label.WITHIN_MARGIN)
    scored = [p.predicted_state == c.label for p, c in pairs if c.label != Label.UNRESOLVED]
    errors = [
        abs(p.peak_mib - c.peak_mib)
        for p, c in pairs
        if p.peak_mib is not None and c.peak_mib is not None
    ]
    return MethodScore(
        useful_approvals=approved[Label.WITHIN_MARGIN],
        failing_approvals=approved[Label.MEMORY_FAILURE],
        above_margin_approvals=approved[Label.ABOVE_MARGIN],
        unscored_approvals=approved[Label.UNRESOLVED],
        correct=sum(scored),
        scored=len(scored),
        peak_mae_mib=round(fmean(errors), 1) if errors else None,
        peak_count=len(errors),
        retrospective=[c.configuration_id for p, c in pairs if p.retrospective],
    )


def paired_differences(slots: list[Slot]) -> list[PairedDifference]:
    """The difference within each pair whose runs both completed."""
    completed = defaultdict(list)
    for slot in slots:
        if slot.peak_mib is not None and slot.seconds is not None:
            completed[slot.claim].append((slot.gpu_count, slot.peak_mib, slot.seconds, slot))
    pairs = (sorted(runs) for runs in completed.values() if len(runs) == 2)
    return [
        PairedDifference(
            claim=smaller.claim,
            seed=smaller.seed,
            smaller=smaller.configuration_id,
            larger=larger.configuration_id,
            peak_difference_mib=round(larger_peak - peak, 3),
            time_difference_seconds=round(larger_seconds - seconds, 3),
        )
        for (_, peak, seconds, smaller), (_, larger_peak, larger_seconds, larger) in pairs
    ]
