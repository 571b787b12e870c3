"""Read runs' stored results, for commands that cannot wait for all to be recomputed."""

from ..run.outcome import RULE_VERSION
from ..store.campaign import Campaign
from ..store.files import BrokenRecordError
from ..store.records import EXIT, RESULT, RunResult


class StoredResults:
    """Gives each run's result, and caches those that are final."""

    def __init__(self, campaign: Campaign) -> None:
        self._store = campaign.store
        self._results: dict[str, RunResult] = {}

    def result(self, run: str) -> RunResult | None:
        try:
            if run not in self._results:
                stored = self._store.read(f"{run}/{RESULT}")
                if stored and stored.setdefault("rule_version", 1) == RULE_VERSION:
                    self._results[run] = stored
            if run in self._results or not self._store.exists(f"{run}/{EXIT}"):
                return self._results.get(run)
            # The run has ended, but has no result stored under today's rule.
            from ..run.evidence import read_evidence  # numpy is slow to import
            from ..run.result import run_result

            evidence = read_evidence(self._store, run, memory_only=True)
            return run_result(evidence) if evidence else None
        except BrokenRecordError:
            return None  # `audit` reports the broken record
