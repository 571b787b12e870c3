"""Fit the memory model's constants to measured peaks."""

from collections import Counter
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

from ...protocols.vocabulary import Label
from ..memory.moments import Constants, Moments, demand
from ..memory.volumes import Case, volumes

_NOISE_MIB = 150  # residuals beyond this count linearly, so that a rare spike cannot pull the fit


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


@cache
def fit_constants(observations: tuple[Observation, ...]) -> Constants:
    """Huber regression of each peak on its binding moment, with every model weighing the same."""
    from scipy.optimize import least_squares
    from scipy.special import huber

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

    def residuals(constants: NDArray[np.float64]) -> NDArray[np.float64]:
        # loss="huber" cannot weigh rows, so each residual is the root of its weighted loss.
        error = (terms @ [1, *constants]).max(axis=1) - peaks
        robust = np.sign(error) * np.sqrt(2 * share * huber(_NOISE_MIB, error))
        return np.concatenate([robust, _NOISE_MIB * (constants / defaults - 1)])

    fit = least_squares(residuals, defaults, bounds=(0, np.inf), x_scale=defaults, ftol=1e-12)
    return Constants(*fit.x.tolist())
