"""The slow checks of `doctor`, in which verl itself judges the plan. They need no GPU."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ....frameworks.verl.batch_rules import rows_needed
from ....frameworks.verl.keys import COLUMN_KEYS
from ....protocols.configuration import Configuration
from ....protocols.errors import Problem
from ...environment import PAYLOAD, ask_payload, environment_name
from ...trainer import RunContext
from .command import MAIN_MODULE, VerlCommand

_DATA_COLUMNS = (
    "model_id",
    "workload_id",
    "max_prompt_length",
    "train_max_samples",
    "val_max_samples",
)


def environment_problems(trainer: VerlCommand) -> list[Problem]:
    """Check that verl and its packages import, and that it accepts the runs' overrides."""
    rows = list(_covering_rows(trainer))
    versions = trainer.probe()
    modules = [*trainer.framework.packages, *trainer.modules(versions), MAIN_MODULE]
    if "transfer_queue" in modules:
        modules.append("verl.trainer.ppo.v1")  # from 0.9, imported only once Ray runs
    outcomes = _ask(trainer, versions, "validate", rows, modules)
    fix = "repair the trainer's environment, or point the site file at another."
    broken = [
        Problem(environment_name(trainer.site), f"cannot import {name}: {outcome['error']}", fix)
        for name, outcome in zip(modules, outcomes, strict=False)
        if "error" in outcome
    ]
    if any("error" in outcomes[modules.index(name)] for name in ("verl", MAIN_MODULE)):
        return broken  # every command would only fail in the same way
    fix = f"correct verl_overrides or the configuration for verl {versions['verl']}."
    return broken + _errors(rows, outcomes[len(modules) :], "verl refuses it", fix)


def data_problems(trainer: VerlCommand) -> list[Problem]:
    """Check that verl loads and scores each workload, and that enough prompts are short enough."""
    if missing := trainer.missing_inputs():
        return missing
    neediest: dict[tuple[Any, ...], Configuration] = {}
    for row in sorted(trainer.plan.complete_rows, key=rows_needed):
        neediest[tuple(getattr(row, column) for column in _DATA_COLUMNS)] = row
    rows = list(neediest.values())
    outcomes = _ask(trainer, trainer.probe(), "count_rows", rows)
    fix = "give the workload verl's columns, and a reward if verl has none for its data_source."
    problems = _errors(rows, outcomes, "verl cannot load or score its data", fix)
    for row, outcome in zip(rows, outcomes, strict=True):
        if counts := outcome.get("value"):
            files = trainer.workloads[row.workload_id]
            problems += files.shortages(row, counts["train"], counts["val"])
    return problems


def _covering_rows(trainer: VerlCommand) -> Iterator[Configuration]:
    """A few rows that hold every column's values between them, as each takes a second to check."""
    seen: set[tuple[str, Any]] = set()
    for row in trainer.plan.complete_rows:
        values = {(column, getattr(row, column)) for column in (*COLUMN_KEYS, "workload_id")}
        if not values <= seen:
            seen |= values
            yield row


def _ask(
    trainer: VerlCommand,
    versions: dict[str, str],
    check: str,
    rows: Sequence[Configuration],
    imports: Sequence[str] = (),
) -> list[dict[str, Any]]:
    """Run the imports and then each row's check where verl runs, and return their outcomes."""
    with tempfile.TemporaryDirectory(prefix="rlvram-") as name:
        folder, seed = Path(name), trainer.plan.protocol.evaluation_seeds[0]
        runs = [RunContext(row, seed, folder, folder, folder, versions=versions) for row in rows]
        questions: list[tuple[str, Any]] = [("import", module) for module in imports]
        questions += [(check, trainer.overrides(run)) for run in runs]
        (folder / "questions.json").write_text(json.dumps(questions))
        invocation = trainer.python_invocation(runs[0], [str(PAYLOAD / "rlvram_verl/check.py")])
        return list(ask_payload(trainer.site, invocation, str(folder / "questions.json")))


def _errors(
    rows: Sequence[Configuration], outcomes: Sequence[dict[str, Any]], lead: str, fix: str
) -> list[Problem]:
    """One problem for each distinct error, at the first configuration that has it."""
    first: dict[str, str] = {}
    for row, outcome in zip(rows, outcomes, strict=True):
        if "error" in outcome:
            first.setdefault(outcome["error"], f"configuration {row.configuration_id}")
    return [Problem(place, f"{lead}: {error}", fix) for error, place in first.items()]
