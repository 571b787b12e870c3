"""Score answers to the benchmark's queries, ours or a user's."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict

from ...protocols.errors import InputError, Problem, refuse
from ...protocols.reading.field_types import Line, Mib, plain_key
from ...protocols.reading.tables import read_table
from ...protocols.reading.validation import UserModel, validate
from ...protocols.schema import SealedPrediction
from ...protocols.vocabulary import Label
from ..calibration.constants import Observation
from .tasks import Task, all_tasks


class _AnswerRow(UserModel):
    model_config = ConfigDict(extra="ignore")

    query_id: Line
    predicted_state: Annotated[Label, BeforeValidator(plain_key)]
    peak_mib: Mib | None = None


def score_tasks(tasks: Sequence[Task], answers: Mapping[str, SealedPrediction]) -> dict[str, Any]:
    """The totals, and under `tracks` the same for each track."""
    tracks: dict[str, list[tuple[SealedPrediction, Observation]]] = {}
    for task in tasks:
        pairs = [(answers[query_id], truth) for query_id, truth in task.queries.items()]
        tracks.setdefault(task.track, []).extend(pairs)
    total = score_pairs([pair for pairs in tracks.values() for pair in pairs])
    return total | {"tracks": {track: score_pairs(pairs) for track, pairs in tracks.items()}}


def score_pairs(pairs: Sequence[tuple[SealedPrediction, Observation]]) -> dict[str, Any]:
    """Score predictions against measurements. An approval is a prediction of within_margin."""
    approved = Counter(o.state for p, o in pairs if p.predicted_state == Label.WITHIN_MARGIN)
    useful = approved[Label.WITHIN_MARGIN]
    usable = sum(o.state == Label.WITHIN_MARGIN for _, o in pairs)
    errors = [abs(p.peak_mib - o.peak_mib) for p, o in pairs if p.peak_mib and o.peak_mib]
    return {
        "correct": sum(p.predicted_state == o.state for p, o in pairs),
        "total": len(pairs),
        "approved_useful": useful,
        "approved_failures": approved[Label.MEMORY_FAILURE],
        "approved_above_margin": approved[Label.ABOVE_MARGIN],
        "precision": round(useful / approved.total(), 4) if approved else None,
        "recall": round(useful / usable, 4) if usable else None,
        "mae_mib": round(fmean(errors), 1) if errors else None,
        "peaks_scored": len(errors),
    }


def score_file(path: Path, method: str) -> dict[str, Any]:
    """Score a user's CSV file, which answers every transfer query, every holdout query, or both."""
    tasks = all_tasks()
    queries = {kind: [q for task in each for q in task.queries] for kind, each in tasks.items()}
    known = {query_id for ids in queries.values() for query_id in ids}
    answers: dict[str, SealedPrediction] = {}
    problems: list[Problem] = []
    named: set[str] = set()
    table = read_table(path, list(_AnswerRow.model_fields), ("query_id", "predicted_state"))
    for row in table.rows:
        query_id = row.cells.get("query_id", "").lower()
        if query_id in named:
            problems.append(Problem(row.place, f"repeats the query {query_id}.", "keep one."))
        elif query_id not in known:
            fix = "take the ids from `rlvram benchmark --export DIR`."
            problems.append(Problem(row.place, f"has the unknown query_id {query_id!r}.", fix))
        named.add(query_id)
        try:
            answer = validate(_AnswerRow, row.cells, row.place)
        except InputError as error:
            problems += error.problems
            continue
        answers[query_id] = SealedPrediction(**answer.model_dump(exclude={"query_id"}))
    attempted = [kind for kind, ids in queries.items() if named.intersection(ids)]
    for kind in attempted:
        if missing := [query_id for query_id in queries[kind] if query_id not in named]:
            cause = f"is missing {len(missing)} of the {kind} queries, first {missing[0]}."
            problems.append(Problem(str(path), cause, "answer each; `unresolved` abstains."))
    refuse(problems)
    return {
        kind: {method: score_tasks(tasks[kind], answers)} if kind in attempted else {}
        for kind in tasks
    }
