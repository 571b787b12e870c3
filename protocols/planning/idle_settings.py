"""Settings that would not reach the trainer, so that a label would name what never ran."""

from collections.abc import Iterator, Sequence

from ...frameworks.verl.keys import COLUMN_ALIASES, COLUMN_KEYS, STACK_KEYS, VERL_DEFAULTS
from ..configuration import Configuration
from ..errors import Problem
from ..schema import Protocol

_SECTIONS = ("actor_rollout_ref", "algorithm", "critic", "data", "reward_model", "trainer")


def idle_setting_problems(protocol: Protocol, rows: Sequence[Configuration]) -> Iterator[Problem]:
    if protocol.trainer_description.is_users_command:  # it reads any column
        return
    if protocol.model_revision and not any(row.model_id for row in rows):
        fix = "give the protocol a model too, or remove it."
        yield Problem("model_revision", "has no effect on the script's own model.", fix)
    for name in sorted({key for row in rows for key in row.model_extra or ()}):
        if fix := _fix_for_verls_key(name):
            yield Problem(f"configurations, {name}", "is verl's name, which no run would get.", fix)


def _fix_for_verls_key(name: str) -> str:
    """Empty for any other name, which may be a note."""

    def is_named(key: str) -> bool:
        return key == name or ("_" in name and key.endswith(f".{name}"))

    columns = [
        column
        for column, keys in COLUMN_KEYS.items()
        if any(map(is_named, [*keys, *COLUMN_ALIASES[column]]))
    ]
    if columns:
        return f"use the column {' or '.join(columns)}."
    is_dotted = name.lstrip("+").startswith(tuple(f"{section}." for section in _SECTIONS))
    if is_dotted or any(map(is_named, [*STACK_KEYS.values(), *VERL_DEFAULTS])):
        return "set it for all rows in verl_overrides, or rename the column if it is a note."
    return ""
