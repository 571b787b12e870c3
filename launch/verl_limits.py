"""Settings that verl would refuse only after start-up: each is avoided, or refused here."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from ..protocols.configuration import Configuration
from ..protocols.errors import Problem
from ..protocols.plan import Plan


def safe_settings(row: Configuration) -> dict[str, object]:
    """What this configuration needs changed in the fixed settings, by Hydra key."""
    return {"actor_rollout_ref.rollout.layered_summon": False} if row.gpu_count == 1 else {}


def limit_problems(plan: Plan) -> Iterator[Problem]:
    yield from ()


def model_problems(plan: Plan, folders: Mapping[str, Path]) -> Iterator[Problem]:
    yield from ()
