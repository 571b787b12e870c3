"""Refuse a campaign whose results would compare settings that its trainer never applies."""

from collections.abc import Iterator

from ...protocols.configuration import DESCRIPTIONS, Configuration
from ...protocols.errors import Problem
from ...protocols.planning.plan import Plan


def comparison_problems(plan: Plan) -> Iterator[Problem]:
    """The first two configurations that differ only in columns with no effect."""
    protocol, trainer = plan.protocol, plan.protocol.framework
    unused = (*trainer.unused_columns, *trainer.unused_columns_by_device.get(protocol.device, ()))
    if not unused:
        return
    used = [name for name in Configuration.model_fields if name not in (*unused, *DESCRIPTIONS)]
    first_with: dict[tuple[object, ...], Configuration] = {}
    for row in plan.configurations.values():
        twin = first_with.setdefault(tuple(getattr(row, name) for name in used), row)
        if differing := [name for name in unused if getattr(row, name) != getattr(twin, name)]:
            place = f"configurations {twin.configuration_id} and {row.configuration_id}"
            where = "with this trainer" if differing[0] in trainer.unused_columns else "on a CPU"
            cause = f"would run alike, since {', '.join(differing)} has no effect {where}."
            yield Problem(place, cause, "give that column one value.")
            return
