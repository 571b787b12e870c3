"""Decide whether another split of an update leaves its gradient, and so the training, the same."""

from __future__ import annotations

from collections.abc import Sequence

from .choices import Choices, Split, split_in
from .records import OK, UNEVEN, ProbeResult
from .stages import ACTOR_UPDATE, UPDATES

# The largest difference between two gradients, as a share of the norm. Rounding in bf16 makes up to
# 0.05, and a loss that depends on the split 0.5 or more.
TOLERANCE = 0.1
# These act on a few tokens of each micro batch, which moves a gradient less than rounding does.
_HIDDEN_LOSS_MODES = ("clip_cov", "kl_cov")


class Gradients:
    """The comparisons of each split's gradient with that of the script's own."""

    def __init__(self, choices: Choices, results: Sequence[ProbeResult]) -> None:
        self._choices = choices
        # None where the comparison failed.
        self.differences: dict[str, dict[Split, float | None]] = {stage: {} for stage in UPDATES}
        for result in results:
            if result["batch"] == UNEVEN and result["stage"] in UPDATES:
                split = split_in(result["stage"], {**choices.job["launched"], **result["settings"]})
                difference = result["gradient_difference"]
                is_number = result["outcome"] == OK and difference is not None and difference >= 0
                self.differences[result["stage"]][split] = difference if is_number else None

    def largest(self, stage: str) -> float | None:
        found = self.differences.get(stage, {}).values()
        return max((each for each in found if each is not None), default=None)

    def depends_on_split(self, stage: str) -> bool:
        """One split that differs shows that the loss is affected, whatever the others gave."""
        settings = self._choices.job["loss_settings"]
        modes = [value for key, value in settings.items() if key.endswith("policy_loss.loss_mode")]
        is_hidden = stage == ACTOR_UPDATE and any(mode in _HIDDEN_LOSS_MODES for mode in modes)
        return is_hidden or (self.largest(stage) or 0) > TOLERANCE

    def has_failed(self, stage: str) -> bool:
        return None in self.differences.get(stage, {}).values()

    def is_same(self, stage: str, split: Split) -> bool:
        """Whether the split was shown to train as the script's own does."""
        if stage not in UPDATES or split == self._choices.own[stage]:
            return True
        return self.differences[stage].get(split) is not None and not self.depends_on_split(stage)

    def is_allowed(self, stage: str, split: Split) -> bool:
        return self.is_same(stage, split) or self._choices.is_asked_for(stage, split)

    def may_be_allowed(self, stage: str, split: Split) -> bool:
        """Whether the split is allowed, or a comparison could still allow it."""
        return self.is_allowed(stage, split) or not self._is_in_doubt(stage)

    def is_closed(self, stage: str) -> bool:
        """Whether no further split of this stage can come to be allowed."""
        is_varied = any(self._choices.is_asked_for(stage, s) for s in self._choices.splits[stage])
        return self._is_in_doubt(stage) and not is_varied

    def _is_in_doubt(self, stage: str) -> bool:
        return self.depends_on_split(stage) or self.has_failed(stage)

    def wants_check(self, stage: str, split: Split) -> bool:
        is_other = stage in UPDATES and split != self._choices.own[stage]
        return is_other and split not in self.differences[stage] and not self.has_failed(stage)
