"""Refuse a search that maximizes a column which verl ignores, since any value would fit."""

from collections.abc import Iterator

from ...protocols.configuration import Row
from ...protocols.errors import Problem
from ...protocols.planning.plan import Plan
from .keys import MICRO_BATCHES
from .scripts.batches import TOKEN_BUDGET, Batches, why_idle
from .scripts.reading import Script
from .scripts.settings import script_settings


def idle_goal_problems(plan: Plan, script: Script | None = None) -> Iterator[Problem]:
    if plan.protocol.search is None:
        return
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
    idle = MICRO_BATCHES if row.use_dynamic_bsz else (TOKEN_BUDGET,)
    return f"with use_dynamic_bsz {row.use_dynamic_bsz}" if column in idle else None
