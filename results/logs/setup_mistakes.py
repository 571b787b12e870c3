"""Exceptions that look like bugs until they are held against the run's settings."""

import re

from ...protocols.vocabulary import Reason
from .log_rule import Finding, LogRule, Situation, Weight
from .settings import Settings

_TEXT_FOR_A_NUMBER = re.compile(r"\b(?:Type|Value|Validation)Error\b.*(?:\bstr\b|'')")
_NUMBER_KEY = re.compile(
    r"(?:size|len|length|_gpu|_node|nodes|rank|alpha|lr|freq|steps|epochs|seqs|tokens|workers"
    r"|utilization|coeff?|ratio|temperature|seed|\.n|top_[pk])$"
)
_BATCH_OF_ZERO = re.compile(
    r"ZeroDivisionError: integer|range\(\) arg 3 must not be zero|split_size can only be 0"
)
_WORKERS_START = re.compile(r'/verl/workers/[^"]*", line \d+, in __init__')
_LIBRARY = re.compile(r"/(?:(?:site|dist)-packages|verl|recipe|vllm|sglang|megatron|torch)/")
_SCORING = re.compile(r"/(?:reward_score|math_verify|sympy)/|reward\w*\.py|, in \w*compute_score")
# verl divides these among the GPUs.
_FOR_ALL_GPUS = (
    "actor_rollout_ref.actor.ppo_micro_batch_size",
    "actor_rollout_ref.rollout.log_prob_micro_batch_size",
    "actor_rollout_ref.ref.log_prob_micro_batch_size",
    "critic.ppo_micro_batch_size",
    "critic.forward_micro_batch_size",
    "reward_model.micro_batch_size",
)


def explained(finding: Finding, run: Situation) -> LogRule:
    """For an exception that no rule knows."""
    if not may_be_a_setting(finding, run):
        return finding.rule
    settings = run.settings
    if _TEXT_FOR_A_NUMBER.search(finding.line) and any(map(_NUMBER_KEY.search, settings.empty)):
        return _EMPTY_NUMBER
    is_verls_share = _below_gpu_count(settings) or _WORKERS_START.search(finding.raised_at)
    if is_verls_share and _BATCH_OF_ZERO.search(finding.line):
        return _BATCH_BELOW_GPUS
    return finding.rule


def may_be_a_setting(finding: Finding, run: Situation) -> bool:
    """A wrong setting fails before the first step, and in the libraries that read it."""
    frame = finding.raised_at
    in_library = not frame or bool(_LIBRARY.search(frame) and not _SCORING.search(frame))
    return in_library and run.activity.steps_done is None


def empty_overrides(settings: Settings) -> str:
    if not settings.empty:
        return ""
    keys = " and ".join(settings.empty)
    return f"The command gives no value for {keys}: is a shell variable unset? `set -u` finds it."


def _below_gpu_count(s: Settings) -> list[str]:
    return [key for key in _FOR_ALL_GPUS if s.number(key) < s.all_gpus]


def batch_below_gpus(situation: Situation) -> str:
    s = situation.settings
    keys = " and ".join(_below_gpu_count(s)) or "each micro batch and mini batch"
    return (
        f"A batch was divided among the GPUs and became 0. Raise {keys} to at least the number of "
        "GPUs, or give the micro batch by the key that ends in _per_gpu."
    )


_EMPTY_NUMBER = LogRule(Reason.CONFIGURATION, Weight.EXCEPTION, "", "empty_override")
_BATCH_BELOW_GPUS = LogRule(Reason.CONFIGURATION, Weight.EXCEPTION, "", "batch_below_gpus")
