"""Fit the memory model's constants to measured peaks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ...protocols.vocabulary import Label
from ..memory.moments import Constants, Moments, demand
from ..memory.volumes import Case, volumes

_NOISE_MIB = 150  # residuals beyond this count linearly, so that a rare spike cannot pull the fit
_ITERATIONS = 20


@dataclass(frozen=True, eq=False)
class Observation:
    """A measurement that a method learns from, with its model and stack."""

    case: Case
    state: Label
    peak_mib: float | None

    @cached_property
    def terms(self) -> NDArray[np.float64]:
        """A row for each moment: its demand with no constants, then its slope in each."""
        sizes = volumes(self.case)
        probes = np.eye(len(Constants._fields) + 1)[:, 1:].tolist()
        values = np.array([demand(self.case, *sizes, Constants(*each)) for each in probes])
        values[1:] -= values[0]
        return values.T

    def moments(self, constants: Constants) -> Moments:
        return Moments(*(self.terms @ [1, *constants]).tolist())


def fit_constants(observations: Sequence[Observation]) -> Constants:
    """Huber regression of each peak on its binding moment, with every model weighing the same.

    By reweighted least squares, as importing scipy's solvers would make `predict` twice as slow.
    """
    completed = [each for each in observations if each.peak_mib is not None]
    if not completed:
        return Constants()
    terms = np.array([each.terms for each in completed])
    peaks = np.array([each.peak_mib for each in completed])
    rows_of = Counter(each.case.model.model_id for each in completed)
    share = np.array([1 / rows_of[each.case.model.model_id] for each in completed])
    share *= len(completed) / share.sum()

    # A weak pull towards the defaults keeps a constant that no row informs where it is.
    defaults = np.array(Constants(), dtype=float)
    pull = np.diag((_NOISE_MIB / defaults) ** 2)
    constants = defaults
    for _ in range(_ITERATIONS):
        binding = terms[np.arange(len(terms)), (terms @ [1, *constants]).argmax(axis=1)]
        slopes, target = binding[:, 1:], peaks - binding[:, 0]
        weight = share * _NOISE_MIB / np.maximum(_NOISE_MIB, abs(target - slopes @ constants))
        weighted = slopes.T * weight
        constants = np.linalg.solve(weighted @ slopes + pull, weighted @ target + pull @ defaults)
        constants = np.maximum(constants, 0)
    return Constants(*constants.tolist())
