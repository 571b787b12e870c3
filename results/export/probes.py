"""The table of a search's probes: one row for each, in the order in which they ran."""

import json
from collections.abc import Iterator, Mapping

from ..audit.audited_folder import AuditedFolder

PROBE_COLUMNS = (
    *("choice", "claim", "stage", "settings", "batch", "sequences", "response_tokens", "outcome"),
    *("peak_mib", "worker_peak_mib", "resting_mib", "seconds", "moving_seconds"),
    *("gradient_difference", "elapsed_seconds", "launched", "detail"),
)


def probe_rows(audited: AuditedFolder) -> Iterator[Mapping[str, object]]:
    answer = audited.summary.answer if audited.summary else None
    for probe in answer.probes if answer else ():
        settings, launched = map(_in_words, (probe["settings"], probe["launched"]))
        yield {**probe, "settings": settings, "launched": launched}


def _in_words(settings: Mapping[str, object]) -> str:
    return " ".join(f"{column}={json.dumps(value)}" for column, value in sorted(settings.items()))
