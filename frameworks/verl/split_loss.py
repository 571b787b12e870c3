"""Where the split of a batch into micro batches changes verl's loss, and so the training.

Only an update has a loss, so the split of a forward-only pass never changes it. The table below is
from the source of each release. Whatever it lacks counts as affected. A run's supervisor loads
this module for its advice, so it imports no pydantic.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...protocols.probing.stages import ACTOR_UPDATE, CRITIC_UPDATE, SPLIT_COLUMNS
from .keys import ACTOR, CRITIC, USE_V1

POLICY_LOSS = f"{ACTOR}.policy_loss.loss_mode"
_AGGREGATION = {ACTOR_UPDATE: f"{ACTOR}.loss_agg_mode", CRITIC_UPDATE: f"{CRITIC}.loss_agg_mode"}
_SCALE = {ACTOR_UPDATE: f"{ACTOR}.loss_scale_factor", CRITIC_UPDATE: f"{CRITIC}.loss_scale_factor"}
_WORKERS = "trainer.use_legacy_worker_impl"
LOSS_KEYS = (*_AGGREGATION.values(), *_SCALE.values(), POLICY_LOSS, USE_V1, _WORKERS)
# The columns that change an update's split.
UPDATE_COLUMNS = {column: stage for stage in _AGGREGATION for column in SPLIT_COLUMNS[stage]}

_TOKEN_MEAN, _NORMED = "token-mean", "seq-mean-token-sum-norm"
_SEQUENCE_MEANS = ("seq-mean-token-sum", "seq-mean-token-mean")
_BY_SEQUENCE = ("gspo", "sapo")  # these average over sequences, whatever loss_agg_mode says
_PLAIN_LOSSES = ("vanilla", "gpg", "cispo", "dppo_tv", "dppo_kl", "dro", "bypass_mode")
_PICKS_TOKENS = ("clip_cov", "kl_cov")


class _Losses(NamedTuple):
    """How one line of releases adds up the losses of its micro batches."""

    name: str
    # It divides by the whole mini batch's count, and not by that of each micro batch.
    actor_counts_all: bool
    critic_counts_all: bool
    weighs_by_rows: bool  # it weighs each micro batch's own mean by its share of the sequences
    normed_sum_has_mean: bool = True  # seq-mean-token-sum-norm divides by the sequences too


_TO_0_7_0 = _Losses("verl 0.4 to 0.7.0", False, False, True, normed_sum_has_mean=False)
_0_7_1 = _Losses("verl 0.7.1", False, False, True)
_0_8 = _Losses("verl 0.8", True, False, False)
_0_9 = _Losses("verl 0.9", True, True, False)
_BY_VERSION = {
    r"0\.[456](\.\d+)?|0\.7(\.0)?": _TO_0_7_0,
    r"0\.7\.1": _0_7_1,
    r"0\.8(\.0)?": _0_8,
    r"0\.9(\.[01])?": _0_9,
}


class Effect(NamedTuple):
    """Why another split gives an update another loss."""

    cause: str  # the end of a sentence
    freed_by: str = ""  # a setting or a release with which the split would not matter

    is_sure: bool = True
    stage: str = ACTOR_UPDATE

    def sentences(self) -> str:
        role = "critic" if self.stage == CRITIC_UPDATE else "actor"
        verb = "changes" if self.is_sure else "may change"
        text = f"Another split of the {role}'s update {verb} its loss: {self.cause}."
        return f"{text} With {self.freed_by}, it would not." if self.freed_by else text


def split_effect(stage: str, settings: Mapping[str, Any], version: str | None) -> Effect | None:
    """Why the split of a stage may change the loss. None only if it surely does not.

    `settings` has the values of LOSS_KEYS that are set; the others have verl's defaults. With no
    `version`, the split is free only if it is so in every release of the table.
    """
    effect = _effect_in(version, stage, settings) if stage in _AGGREGATION else None
    return effect and effect._replace(stage=stage)


def _effect_in(version: str | None, stage: str, settings: Mapping[str, Any]) -> Effect | None:
    if version is None and str(settings.get(USE_V1)).lower() == "true":
        return _effect(stage, settings, _0_9)  # no older release has that trainer
    if version is None:
        effects = {each: _effect(stage, settings, each) for each in reversed(_BY_VERSION.values())}
        if all(effects.values()):
            return effects[_0_9]
        for losses, effect in effects.items():
            if effect:
                cause = f"the release of verl is not known, and in {losses.name} {effect.cause}"
                return effect._replace(cause=cause, is_sure=False)
        return None
    public = re.sub(r"(\.post\d+)?(\+.*)?$", "", version)
    known = [each for pattern, each in _BY_VERSION.items() if re.fullmatch(pattern, public)]
    if not known:
        return Effect(f"rlvram does not know how verl {version} adds up its loss", is_sure=False)
    if not known[0].actor_counts_all and str(settings.get(_WORKERS)).lower() == "disable":
        return Effect(f"rlvram does not know the new workers of verl {version}", is_sure=False)
    return _effect(stage, settings, known[0])


def explain(stage: str, loss_settings: Mapping[str, Any]) -> str:
    """Say why a probe found that a split changes the loss, and which setting would free it."""
    effect = _effect(stage, loss_settings, _0_9) or _effect(stage, loss_settings, _0_8)
    unknown = Effect("its gradient differed, although verl's own settings do not explain that")
    return (effect or unknown)._replace(stage=stage).sentences()


def loss_settings(text_of: Callable[[str], str | None]) -> dict[str, str]:
    """Collect LOSS_KEYS. `text_of` gives "" for a key that is not set, and None if it is unread."""
    texts = {key: text_of(key) for key in LOSS_KEYS}
    return {key: "unknown" if text is None else text for key, text in texts.items() if text != ""}


def _effect(stage: str, settings: Mapping[str, Any], losses: _Losses) -> Effect | None:
    def setting(keys: Mapping[str, str]) -> Any:
        """The critic's keys copy the actor's by default."""
        return settings.get(keys[stage]) or settings.get(keys[ACTOR_UPDATE])

    mode, policy = setting(_AGGREGATION) or _TOKEN_MEAN, settings.get(POLICY_LOSS) or "vanilla"
    counts_all = losses.actor_counts_all if stage == ACTOR_UPDATE else losses.critic_counts_all
    if not counts_all and not losses.weighs_by_rows:
        return Effect("the critic adds up the mean loss of each micro batch", "verl 0.9")
    if stage == ACTOR_UPDATE:
        if policy in _PICKS_TOKENS:
            cause = f"the loss {policy} picks its tokens within each micro batch"
            return Effect(cause, f"another {POLICY_LOSS}")
        if policy == "geo_mean" and counts_all:
            cause = "geo_mean adds up the mean loss of each micro batch"
            return Effect(cause, f"another {POLICY_LOSS}")
        if policy not in (*_PLAIN_LOSSES, *_BY_SEQUENCE, "geo_mean"):
            return Effect(f"rlvram does not know the policy loss {policy}", is_sure=False)
    # Even beside a loss that ignores it, this mode averages the KL and entropy terms.
    if mode in _SEQUENCE_MEANS or (counts_all and mode in (_TOKEN_MEAN, "token-sum")):
        return None
    if mode == _TOKEN_MEAN:
        release = "verl 0.8 or later" if stage == ACTOR_UPDATE else "verl 0.9"
        return Effect(f"{_TOKEN_MEAN} averages over the tokens of each micro batch", release)
    if mode != _NORMED:
        return Effect(f"the value of {_AGGREGATION[stage]} is not known to rlvram", is_sure=False)
    if not losses.normed_sum_has_mean:
        return Effect(f"{_NORMED} grows with the size of a micro batch", "verl 0.7.1")
    # The other trainers pad every micro batch to the same width.
    may_be_v1 = counts_all and str(settings.get(USE_V1)).lower() != "false"
    if may_be_v1 and not str(setting(_SCALE)).replace(".", "", 1).isdecimal():
        cause = f"{_NORMED} divides by the longest response of each micro batch"
        return Effect(cause, f"{_SCALE[stage]} set to a constant, such as max_response_length")
    return None
