"""The gain of a whole step from one plan to another, with an interval that allows for picking."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from .evidence import Evidence
from .intervals import Interval, expected_best, joint_degrees, t_quantile
from .plans import Plan
from .stages import ROLLOUT, WEIGHT_SYNC

_CONFIDENCE = 0.95


class _Part(NamedTuple):
    """A share of a step, before and after. The error and the luck are of the ratio's logarithm."""

    stage: str
    before_seconds: float
    after_seconds: float
    error: float = 0
    degrees: float = math.inf
    luck: float = 0  # what having picked the fastest of several is expected to add


def gain(
    evidence: Evidence, before: Plan, after: Plan, stage_seconds: Mapping[str, float] | None = None
) -> Interval | None:
    """How many times as fast a step is. `stage_seconds`, of a real step after, set the shares."""
    found = [_training(evidence, stage, before, after) for stage in after.splits]
    found += [_rollout(evidence, before, after)]
    found += [_moving(evidence, stage, before, after) for stage in (*after.splits, WEIGHT_SYNC)]
    sync_seconds = evidence.main.timings.sync_seconds()
    parts = [part for part in found if part and part.degrees]
    if len(parts) < len(found):
        return None
    parts = _rescaled([*parts, _Part(WEIGHT_SYNC, sync_seconds, sync_seconds)], stage_seconds or {})
    old = math.fsum(part.before_seconds for part in parts)
    new = math.fsum(part.after_seconds for part in parts)
    if not (old and new):
        return None
    shares = [(part.before_seconds / old + part.after_seconds / new) / 2 for part in parts]
    variances = [((share * part.error) ** 2, part.degrees) for share, part in zip(shares, parts)]
    # Stages with few timings share one estimate of the noise, so their degrees do not add up.
    most = max((degrees for variance, degrees in variances if variance), default=math.inf)
    reach = t_quantile((1 + _CONFIDENCE) / 2, min(most, joint_degrees(variances)))
    reach *= math.sqrt(math.fsum(variance for variance, _ in variances))
    luck = math.fsum(share * part.luck for share, part in zip(shares, parts))
    return Interval(old / new / math.exp(reach + luck), old / new, old / new * math.exp(reach))


def _training(evidence: Evidence, stage: str, before: Plan, after: Plan) -> _Part | None:
    first, second = evidence.studies.get(before.fused), evidence.studies.get(after.fused)
    if not first or not second:
        return None
    old = first.timings.working(stage, before.splits[stage])
    new = second.timings.working(stage, after.splits[stage])
    if first is second and before.splits[stage] == after.splits[stage]:
        return _Part(stage, old.seconds, old.seconds) if old else _Part(stage, 0, 0)
    if not old or not new:
        return None
    if first is second:
        pair = first.timings.in_turns(stage, before.splits[stage], after.splits[stage])
        # Only a gain on the script's own split is reported. Others just rank what must change.
        if not pair and before.splits[stage] == first.choices.own[stage]:
            return None
        old, new = pair or (old, new)
    # Each stage is picked apart, and changes where the script's own split was unlucky too. So the
    # luck is that of the difference, and keeping the split is one more rival.
    error = math.hypot(old.error, new.error)
    luck = expected_best(len(second.timings.logs[stage])) * error
    part = _Part(stage, old.seconds, new.seconds, error, min(old.degrees, new.degrees), luck)
    if first is second:
        return part
    # Two processes and two batches. At worst one offset runs through all of a process's stages.
    offsets = evidence.speeds.offset * math.sqrt(2 * len(after.splits))
    scale = first.choices.mean_tokens / second.choices.mean_tokens
    return part._replace(after_seconds=new.seconds * scale, error=math.hypot(part.error, offsets))


def _rollout(evidence: Evidence, before: Plan, after: Plan) -> _Part | None:
    measured, scale = evidence.speeds.measured, evidence.rollout_scale()
    if before.engine == after.engine:
        seconds = evidence.rollout_seconds(after.engine)
        return _Part(ROLLOUT, seconds, seconds)
    if before.engine not in measured or after.engine not in measured:
        return None
    old, new = measured[before.engine], measured[after.engine]
    luck = expected_best(len(measured) - 1) * new.error
    error = math.hypot(old.error, new.error)
    return _Part(ROLLOUT, old.seconds * scale, new.seconds * scale, error, old.degrees, luck)


def _moving(evidence: Evidence, stage: str, before: Plan, after: Plan) -> _Part:
    timings, memory = evidence.main.timings, evidence.main.memory
    old, new = (timings.moving_seconds(stage, plan.offload, memory) for plan in (before, after))
    if old == new:
        return _Part(stage, old, new)
    noise, degrees = timings.noise(stage)
    return _Part(stage, old, new, 2 * noise, degrees)


def _rescaled(parts: list[_Part], real: Mapping[str, float]) -> list[_Part]:
    """Give each stage the time that it took in a real step, and add the rest of that step."""
    scaled = []
    for part in parts:
        probed = math.fsum(each.after_seconds for each in parts if each.stage == part.stage)
        factor = real[part.stage] / probed if probed and real.get(part.stage) else 1
        before_seconds, after_seconds = part.before_seconds * factor, part.after_seconds * factor
        scaled.append(part._replace(before_seconds=before_seconds, after_seconds=after_seconds))
    rest = max(0, real.get("step", 0) - math.fsum(part.after_seconds for part in scaled))
    return [*scaled, _Part("", rest, rest)]
