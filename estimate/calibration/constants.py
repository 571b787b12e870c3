"""Calibrate the memory model's constants on measured peaks, of whole runs and of their stages."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import TYPE_CHECKING, NamedTuple

from ...protocols.vocabulary import Label, Stage
from ..memory.case import Case
from ..memory.moments import STAGE_OF, Moments, demand
from ..memory.overheads import NOT_FITTED, TENSORS_ONLY, Constants
from ..memory.volumes import Volumes, volumes

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_NOISE_MIB = 150  # larger residuals count linearly, so that a rare spike has little weight
_GUESSED_LENGTHS_WEIGHT = 0.1  # of a stage whose token counts were not recorded
_ROUNDS = 3
LONG_RUN_STEPS = 10


@dataclass(frozen=True, eq=False)
class Observation:
    """A measurement that a method learns from, with its model and stack."""

    case: Case
    state: Label
    peak_mib: float | None
    stages: Mapping[str, float] = field(default_factory=dict)  # their mean peaks, where recorded
    # Only a user's own measurements set these.
    failed_stage: str | None = None  # in which it ran out of memory, if that is known
    is_whole_run: bool = True  # False for a probe, or a run of which something is not known
    is_floor: bool = False  # the case needs at least its figures, and may need far more

    def vouches_for(self, steps: int) -> bool:
        """Whether it may narrow the bound of a run of so many steps. A short run's memory grows."""
        is_long_enough = self.case.row.total_training_steps >= min(steps, LONG_RUN_STEPS)
        return self.is_whole_run and is_long_enough

    @cached_property
    def sizes(self) -> Volumes:
        return volumes(self.case)

    def moments(self, constants: Constants) -> Moments:
        return demand(self.case, self.sizes, constants)


class _Target(NamedTuple):
    """One measured figure, which should be the largest of some moments of one observation."""

    row: int
    moments: list[bool]
    mib: float
    weight: float


@cache
def calibrate_constants(observations: tuple[Observation, ...]) -> Constants:
    """Huber regression of each figure on its binding moment, with every model weighing the same."""
    completed = [each for each in observations if each.peak_mib is not None]
    constants = Constants()
    # Demand is linear in the constants until another allocation becomes the largest.
    for _ in range(_ROUNDS if completed else 0):
        constants = _regress(completed, constants)
    return constants


def _targets(completed: Sequence[Observation]) -> Iterator[_Target]:
    groups = [(each.case.model.model_id, each.case.is_amd) for each in completed]
    sizes = Counter(groups)
    for row, (each, group) in enumerate(zip(completed, groups, strict=True)):
        weight = len(completed) / len(sizes) / sizes[group]
        yield _Target(row, [True] * len(Moments._fields), each.peak_mib or 0, weight)
        if each.case.row.mean_response_tokens is None:
            weight *= _GUESSED_LENGTHS_WEIGHT
        for stage, mib in each.stages.items():
            # The measured start-up includes the first weight sync.
            first_sync = "gather" if stage == Stage.INITIALIZING else None
            moments = [STAGE_OF[name] == stage or name == first_sync for name in Moments._fields]
            yield _Target(row, moments, mib, weight)


def _regress(completed: Sequence[Observation], start: Constants) -> Constants:
    import numpy as np
    from scipy.optimize import least_squares
    from scipy.special import huber

    defaults, origin = np.array(Constants(), dtype=float), np.array(start, dtype=float)
    steps = defaults / 1000
    probes = [start, *(Constants(*each) for each in (origin + np.diag(steps)).tolist())]
    values = np.array([[each.moments(probe) for probe in probes] for each in completed])
    rows, spans, measured, weights = map(np.array, zip(*_targets(completed), strict=True))
    at_start = np.where(spans, values[rows, 0], -np.inf)
    slopes = ((values[:, 1:] - values[:, :1]) / steps[:, None])[rows].swapaxes(1, 2)
    slopes[..., list(map(Constants._fields.index, NOT_FITTED))] = 0

    def residuals(constants: "NDArray[np.float64]") -> "NDArray[np.float64]":
        error = (at_start + slopes @ (constants - origin)).max(axis=1) - measured
        # loss="huber" cannot weigh rows, so each residual is the root of its weighted loss.
        robust = np.sign(error) * np.sqrt(2 * weights * huber(_NOISE_MIB, error))
        # A weak pull towards the defaults keeps a constant that no row informs where it is.
        return np.concatenate([robust, _NOISE_MIB * (constants / defaults - 1)])

    bounds = np.array(TENSORS_ONLY, dtype=float), np.inf
    solution = least_squares(residuals, origin, bounds=bounds, x_scale=defaults, ftol=1e-10)
    return Constants(*solution.x.tolist())
