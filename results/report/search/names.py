"""Name a search's stages, settings, probes and amounts."""

from collections.abc import Mapping, Sequence
from typing import Any

from ....protocols.probing import records
from ....protocols.probing.records import Job, Probe, Settings
from ....protocols.probing.stages import SPLIT_COLUMNS
from ....protocols.vocabulary import Stage

MICRO_BATCH, TOKEN_BUDGET = "micro batch", "token budget"
_STAGES: dict[str, str] = {
    Stage.INITIALIZING: "the trainer's start",
    Stage.ROLLOUT: "generation",
    Stage.REWARD: "the reward",
    Stage.ACTOR_LOGPROB: "the old log-probs",
    Stage.REFERENCE_LOGPROB: "the reference's log-probs",
    Stage.CRITIC_VALUES: "the critic's values",
    Stage.ADVANTAGE: "the advantages",
    Stage.CRITIC_UPDATE: "the critic's update",
    Stage.ACTOR_UPDATE: "the actor's update",
    Stage.CHECKPOINT: "a save",
    Stage.WEIGHT_SYNC: "the weight sync",
    Stage.VALIDATION: "a validation",
}
_BATCHES = {
    records.REAL: "real batch",
    records.WORST_CASE: "worst case",
    records.UNEVEN: "gradient check",
}


def stage_name(stage: str) -> str:
    """A stage in words. A user's own command may report others, which keep their names."""
    return _STAGES.get(stage, stage)


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def listed(items: Sequence[str], most: int = 8) -> str:
    """Join names as a sentence does. Only the first few of a long list are named."""
    if len(items) > most:
        items = [*items[:most], f"{len(items) - most:,} more"]
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else "".join(items)


def mib(amount: float) -> str:
    return f"{amount:,.0f} MiB"


def amount(value: Any) -> str:
    """A setting's value, with separators if it is a large number."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return f"{value:,.10g}" if is_number else str(value)


def rate(value: float) -> str:
    """A number with at least three digits, since a step may take a moment or an hour."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def span(seconds: float) -> str:
    """A length of time, as exactly as someone who waits cares."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes:02d} min" if hours else f"{minutes} min"


def settings_text(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{column}={value}" for column, value in settings.items())


def split_of(stage: str, settings: Settings) -> tuple[str, int] | None:
    """The size by which a training stage splits its batch, and its unit. None if it is unknown."""
    if (columns := SPLIT_COLUMNS.get(stage)) is None:
        return None
    if settings.get(columns.dynamic):
        unit, size = TOKEN_BUDGET, settings.get(columns.token_budget)
    else:
        unit, size = MICRO_BATCH, settings.get(columns.micro_batch)
    return (unit, size) if isinstance(size, int) else None


def probe_name(probe: Probe, job: Job) -> str:
    """Say what a probe tries, such as "the actor's update at micro batch 8, worst case"."""
    stage, launched = probe["stage"], job["launched"]
    name = stage_name(stage)
    if split := split_of(stage, launched | probe["settings"]):
        name += f" at {split[0]} {split[1]:,}"
    splits = {column for columns in SPLIT_COLUMNS.values() for column in columns}
    others = {
        column: value
        for column, value in probe["settings"].items()
        if column not in splits and value != launched.get(column)
    }
    if others:
        name += f" with {settings_text(others)}"
    if probe["response_tokens"]:
        return f"{name}, responses of {probe['response_tokens']:,} tokens"
    return f"{name}, {_BATCHES.get(probe['batch'], probe['batch'])}" if split else name
