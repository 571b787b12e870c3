"""What a search's runs show of each configuration, and which runs it still needs as an answer."""

from collections import defaultdict
from collections.abc import Sequence

from ..probing.records import Settings
from ..vocabulary import Label
from .candidates import SearchSpace
from .faults import is_doubtful_fault, is_outside_fault
from .runs import NextSlot, Purpose, Run, SlotResult

NEAR_LIMIT_SHARE = 0.07  # the peak of one published setting moved this much between seeds


class Evidence:
    """The runs of a search, by configuration_id. Start-ups that probe count only as runs spent."""

    def __init__(self, space: SearchSpace, runs: Sequence[Run]) -> None:
        self.space, self.runs = space, runs
        self.runs_left = space.max_runs - len(runs)
        replaced = {run.chosen.replaces for run in runs} - {None}
        self.has_spare = len(replaced) < space.spare_runs
        self.by_name: dict[str, list[Run]] = defaultdict(list)
        self._to_replace: dict[str, int] = {}  # the number of a run that a spare slot may repeat
        self._spoiled: set[str] = set()  # these had a fault that is likely their own
        doubted = set()
        for number, run in enumerate(runs, 1):
            if run.chosen.purpose == Purpose.PROBE:
                continue
            name = run.chosen.configuration_id
            self.by_name[name].append(run)
            if run.result.label != Label.UNRESOLVED:
                continue
            if is_doubtful_fault(run) and name not in doubted:
                doubted.add(name)
            elif not is_outside_fault(run.result, space.timeout_seconds):
                self._spoiled.add(name)
            if number not in replaced:
                self._to_replace[name] = number

    def results(self, name: str) -> list[SlotResult]:
        return [run.result for run in self.by_name.get(name, ())]

    def passed(self, name: str) -> list[Run]:
        return [r for r in self.by_name.get(name, ()) if r.result.label == Label.WITHIN_MARGIN]

    def passed_seeds(self, name: str) -> list[int]:
        return sorted({run.chosen.seed for run in self.passed(name)})

    def missing_seeds(self, name: str) -> list[int]:
        passed = self.passed_seeds(name)
        return [seed for seed in self.space.seeds if seed not in passed]

    def peak_mib(self, name: str) -> float:
        return max((result.peak_mib or 0 for result in self.results(name)), default=0)

    def is_near_limit(self, peak_mib: float) -> bool:
        return peak_mib >= (1 - NEAR_LIMIT_SHARE) * self.space.limit_mib

    def is_too_large(self, name: str) -> bool:
        return any(result.is_too_large for result in self.results(name))

    def has_failed(self, name: str) -> bool:
        """Whether it was too large, or had a fault that is likely its own."""
        return name in self._spoiled or self.is_too_large(name)

    def can_run(self, name: str) -> bool:
        """Whether it may run again. After a fault, that takes a spare slot."""
        return not self.has_failed(name) and (self.has_spare or name not in self._to_replace)

    def lacks_proof(self, name: str) -> bool:
        purposes = {run.chosen.purpose for run in self.passed(name)}
        return self.space.worst_case and Purpose.PROOF not in purposes

    def required_runs(self, name: str) -> int:
        """How many more runs it must pass before it can be the answer."""
        seeds = self.space.least_seeds - len(self.passed_seeds(name))
        # Near the limit, a crash with no known cause may well have been for memory.
        may_not_fit = self._is_in_doubt(name) and self.is_near_limit(self.peak_mib(name))
        return max(seeds, int(self.lacks_proof(name) or may_not_fit))

    def wanted_runs(self, name: str) -> int:
        """The required runs, and those that an answer gets if time and runs are left."""
        if not self.can_run(name):
            return 0
        seeds = len(self.missing_seeds(name)) if self.is_near_limit(self.peak_mib(name)) else 0
        return max(self.required_runs(name), seeds, int(self._is_in_doubt(name)))

    def is_confirmed(self, name: str) -> bool:
        return not self.has_failed(name) and not self.required_runs(name)

    def is_open(self, name: str) -> bool:
        """Whether it is confirmed, or still can be with the runs that are left."""
        can_be = self.can_run(name) and self.required_runs(name) <= self.runs_left
        return can_be or self.is_confirmed(name)

    @property
    def runs_in_hand(self) -> int:
        """The run to keep for a spare slot until there is an answer, if the budget has room."""
        return int(self.has_spare and self.space.max_runs >= 2 * self.space.least_seeds)

    def slot(
        self, name: str, purpose: Purpose, first_seed: int, settings: Settings | None = None
    ) -> NextSlot:
        """A configuration's next slot: a spare after a fault, or else a seed that it lacks."""
        if number := self._to_replace.get(name):
            seed = self.runs[number - 1].chosen.seed
            return NextSlot(name, seed, purpose.value, settings, replaces=number)
        seeds = self.space.seeds
        missing = self.missing_seeds(name) or [seeds[len(self.passed(name)) % len(seeds)]]
        seed = first_seed if first_seed in missing else missing[0]
        return NextSlot(name, seed, purpose.value, settings)

    def repeat(self, name: str, first_seed: int, settings: Settings | None = None) -> NextSlot:
        """Another run of a configuration that may be the answer. The first such is its proof."""
        purpose = Purpose.PROOF if self.lacks_proof(name) else Purpose.CONFIRM
        return self.slot(name, purpose, first_seed, settings)

    def confirm(
        self, name: str, affordable: int, first_seed: int, settings: Settings | None = None
    ) -> NextSlot | None:
        """The next run that an answer wants. A required one is returned whatever time is left."""
        if self.wanted_runs(name) and (affordable > 0 or self.required_runs(name)):
            return self.repeat(name, first_seed, settings)
        return None

    def _is_in_doubt(self, name: str) -> bool:
        number = self._to_replace.get(name)
        return number is not None and is_doubtful_fault(self.runs[number - 1])
