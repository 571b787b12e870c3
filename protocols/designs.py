"""Designs decide which runs share a claim, and which slots to run next."""

import json
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from .configuration import DESCRIPTIONS, Configuration, Row
from .errors import Problem, refuse
from .search.candidates import SearchSpace
from .search.conclusion import conclude, conclude_whole_runs
from .search.findings import Conclusion
from .search.rule import next_slot
from .search.runs import SEARCH_RULE_VERSION, NextSlot, Run
from .vocabulary import Label

_shared_by_a_pair = operator.attrgetter(
    *(key for key in Configuration.model_fields if key not in (*DESCRIPTIONS, "gpu_count"))
)


class SlotRecord(NamedTuple):
    """What a design may know of one planned slot."""

    claim: int
    spent: bool  # its claim has been taken, so it can never run again
    configuration_id: str
    seed: int
    label: str = Label.UNRESOLVED.value
    peak_mib: float | None = None
    tokens_per_second: float | None = None
    cache_too_small: bool = False


class Design:
    """The plainest design: each run has a claim of its own, and every claim runs."""

    runs_per_claim = 1
    is_adaptive = False

    def groups(self, rows: Sequence[Row], own_columns: bool) -> list[list[Row]]:
        """The rows of each claim. `own_columns` says whether a user's columns are settings too."""
        return [[row] for row in rows]

    def next_slots(self, records: Sequence[SlotRecord]) -> list[SlotRecord]:
        """The slots to run now, in order. The same records must always give the same slots."""
        return [record for record in records if not record.spent]


class AdaptiveDesign(Design):
    """A design that picks one slot at a time, from the runs so far.

    Its protocols give a goal and a budget under `search`. Each slot that it picks is recorded as a
    choice and then run. The audit replays the choices of `rule_version`.
    """

    is_adaptive = True
    rule_version = SEARCH_RULE_VERSION

    def next_slot(
        self, space: SearchSpace, runs: Sequence[Run], seconds_left: float | None
    ) -> NextSlot | None:
        """The slot to run next, or None for none now. The same arguments must give the same slot.

        `seconds_left` is None where there is no deadline, and a None for that ends the campaign.
        """
        raise NotImplementedError

    def conclude(self, space: SearchSpace, runs: Sequence[Run]) -> Conclusion:
        """The answer after these runs: by default, the best candidate that they confirm."""
        is_over = len(runs) >= space.max_runs or self.next_slot(space, runs, None) is None
        return conclude_whole_runs(space, runs, is_over)


class SearchDesign(AdaptiveDesign):
    """Find the best settings by probes or by screening candidates, and then confirm them."""

    def next_slot(
        self, space: SearchSpace, runs: Sequence[Run], seconds_left: float | None
    ) -> NextSlot | None:
        return next_slot(space, runs, seconds_left)

    def conclude(self, space: SearchSpace, runs: Sequence[Run]) -> Conclusion:
        return conclude(space, runs)


class Paired(Design):
    """Two runs that differ only in gpu_count share a claim, and so a node."""

    runs_per_claim = 2

    def groups(self, rows: Sequence[Row], own_columns: bool) -> list[list[Row]]:
        alike: dict[object, list[Row]] = defaultdict(list)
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


DESIGNS = {"paired": Paired(), "single": Design(), "search": SearchDesign()}
