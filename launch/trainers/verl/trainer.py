"""The verl trainer's checks: of the plan, of the environment, and the slow ones of `doctor`."""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ....frameworks.verl import limits
from ....frameworks.verl.batch_rules import release_problems, rows_needed
from ....frameworks.verl.idle_goal import idle_goal_problems
from ....frameworks.verl.keys import COLUMN_KEYS
from ....frameworks.verl.launched import with_forced_lengths
from ....frameworks.verl.releases import verl_release
from ....protocols.configuration import Configuration
from ....protocols.errors import Problem, refuse
from ....protocols.reading.field_types import release_of
from ...environment import PAYLOAD, ask_payload, environment_name, probe_packages
from ...trainer import RunContext, SlowCheck
from . import cpu
from .command import MAIN_MODULE, VerlCommand

_OPTIONAL_MODULES = ("transfer_queue", "flash_attn")
_DATA_COLUMNS = (
    "model_id",
    "workload_id",
    "max_prompt_length",
    "train_max_samples",
    "val_max_samples",
)


class VerlTrainer(VerlCommand):
    """Refuses, before a claim is taken, what verl would refuse after."""

    def plan_problems(self) -> list[Problem]:
        protocol, rows = self.plan.protocol, self.plan.complete_rows
        return [
            *super().plan_problems(),
            *limits.limit_problems(
                rows, self.given, self.overrides_place, protocol.device, protocol.allocation_nodes
            ),
            *idle_goal_problems(self.plan),
            *limits.model_problems(rows, self.given, self._model_folders),
            *self._path_problems(),
        ]

    def _path_problems(self) -> Iterator[Problem]:
        others = [*self._model_folders.values(), *self.code_files().values()]
        for paths, unsafe, reader in (
            (self.input_files().values(), r"[*?[]|::|\$\{", "verl's data loader"),
            ([*others, self.site.scratch_root], r"\$\{", "Hydra"),
            ([PAYLOAD], os.pathsep, "PYTHONPATH"),
        ):
            for path in paths:
                if match := re.search(unsafe, str(path)):
                    cause = f"holds {match[0]!r}, which {reader} does not take as text."
                    yield Problem(str(path), cause, "use a path without it.")
        for name in self.input_files():
            if not name.endswith(".parquet"):
                cause = "does not end in .parquet, and verl goes by the ending."
                yield Problem(f"workloads, {name}", cause, "convert or rename the file.")

    def fetch(self) -> None:
        if self.on_cpu:  # a GPU's models are too large to fetch unasked
            for model in self.models.values():
                model.download()

    def probe(self) -> dict[str, str]:
        refuse(cpu.unbuilt_problems(self.site))
        versions = probe_packages(self.site, self.framework.packages, _OPTIONAL_MODULES)
        place = environment_name(self.site)
        problems = [
            Problem(place, f"{name} is not installed, or is damaged.", fix)
            for name, fix in self.modules(versions).items()
            if name not in versions
        ]
        release = verl_release(versions["verl"])
        if not release.is_supported:
            cause = f"verl {versions['verl']} is too old."
            problems.append(Problem(place, cause, "install verl 0.7.1, 0.8.0 or 0.9.1."))
        bad_peft = release.first_incompatible_peft
        if bad_peft and release_of(versions["peft"]) >= bad_peft:
            problems += limits.peft_problems(self.plan.complete_rows, self.given)
        refuse([*problems, *self._version_problems(versions), *self.device_problems(versions)])
        return versions

    def _version_problems(self, versions: Mapping[str, str]) -> Iterator[Problem]:
        """Refuse rows that these releases cannot run, or that name other releases."""
        release = verl_release(versions["verl"])
        for row in self.plan.complete_rows:
            yield from release_problems(with_forced_lengths(row, self.given), release)
            for name, stated in (("verl", row.verl_version), ("vllm", row.vllm_version)):
                wanted = release_of(stated or "")
                if release_of(versions[name])[: len(wanted)] != wanted:
                    cause = f"has {name} {versions[name]}, but {name}_version is {stated}."
                    fix = "install that release, or change the column."
                    yield Problem(environment_name(self.site), cause, fix)

    def slow_checks(self) -> list[SlowCheck]:
        config = partial(environment_problems, self)
        data = partial(data_problems, self)
        return [
            SlowCheck("verl config", "imports, composes and validates", config),
            SlowCheck("length filter", "enough rows survive it", data, needs_inputs=True),
        ]


def environment_problems(trainer: VerlTrainer) -> list[Problem]:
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


def data_problems(trainer: VerlTrainer) -> list[Problem]:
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


def _covering_rows(trainer: VerlTrainer) -> Iterator[Configuration]:
    """A few rows that hold every column's values between them, as each takes a second to check."""
    seen: set[tuple[str, Any]] = set()
    for row in trainer.plan.complete_rows:
        values = {(column, getattr(row, column)) for column in (*COLUMN_KEYS, "workload_id")}
        if not values <= seen:
            seen |= values
            yield row


def _ask(
    trainer: VerlTrainer,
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
