"""Designs: which runs share a claim, and which slots to run next."""

import json
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from .configuration import DESCRIPTIONS, Configuration
from .errors import Problem, refuse

_shared_by_a_pair = operator.attrgetter(
    *(key for key in Configuration.model_fields if key not in (*DESCRIPTIONS, "gpu_count"))
)


class SlotRecord(NamedTuple):
    """What a design may know of one planned slot."""

    claim: int
    configuration_id: str
    seed: int
    spent: bool  # its claim has been taken, so it can never run again
    label: str
    peak_mib: float | None


class Design:
    """Each run has a claim of its own, and all of them run. Other designs change either."""

    runs_per_claim = 1

    def groups(self, rows: Sequence[Configuration], own_columns: bool) -> list[list[Configuration]]:
        """The rows of each claim. `own_columns` says whether a user's columns are settings too."""
        return [[row] for row in rows]

    def next_slots(self, records: Sequence[SlotRecord]) -> list[SlotRecord]:
        """The slots to run now, in order. It must depend on the records alone."""
        return [record for record in records if not record.spent]


class Paired(Design):
    """Two runs that differ only in gpu_count share a claim, and so a node."""

    runs_per_claim = 2

    def groups(self, rows: Sequence[Configuration], own_columns: bool) -> list[list[Configuration]]:
        alike: dict[object, list[Configuration]] = defaultdict(list)
        for row in rows:
            own = json.dumps(row.model_extra, sort_keys=True) if own_columns else ""
            alike[_shared_by_a_pair(row), own].append(row)
        refuse(
            Problem(
                "configuration " + ", ".join(row.configuration_id for row in group[:4]),
                "does not form a pair: two rows whose settings differ only in gpu_count.",
                'give each setting exactly two GPU counts, or set design to "single".',
            )
            for group in alike.values()
            if len(group) != 2 or group[0].gpu_count == group[1].gpu_count
        )
        return [sorted(group, key=lambda row: row.gpu_count) for group in alike.values()]


# A search has the claims of `single`, and its own rule for which of them run: see search/.
DESIGNS = {"paired": Paired(), "single": Design(), "search": Design()}
