"""Refuse a search that maximizes a column which verl ignores, since any value would fit."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...protocols.configuration import Row
from ...protocols.errors import Problem
from ...protocols.planning.plan import Plan
from .keys import MICRO_BATCHES

if TYPE_CHECKING:
    from .scripts.reading import Script


def idle_goal_problems(plan: Plan, script: "Script | None" = None) -> Iterator[Problem]:
    if plan.protocol.search is None:
        return
    # These load the bash reader, which most plans do without.
    from .scripts.batches import Batches, why_idle
    from .scripts.settings import script_settings

    goal, rows = plan.protocol.search.maximize, plan.configurations.values()
    if script is None:
        reasons = (_why_idle_in_row(row, goal) for row in rows)
    else:
        settings = script_settings(script, *plan.protocol.verl_overrides)
        if settings.is_partial:
            return  # a config that could not be read may set the switch
        reasons = (why_idle(Batches(settings, vars(row)), goal) for row in rows)
    if why := next(filter(None, reasons), None):
        cause = f"names {goal}, which has no effect {why}."
        yield Problem("search.maximize", cause, "name another column, or change that setting.")


def _why_idle_in_row(row: Row, column: str) -> str | None:
    idle = MICRO_BATCHES if row.use_dynamic_bsz else ("max_tokens_per_gpu",)
    return f"with use_dynamic_bsz {row.use_dynamic_bsz}" if column in idle else None
