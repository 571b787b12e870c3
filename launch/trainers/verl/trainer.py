"""rlvram's own command for verl: the published settings, with what a row's columns change."""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from ....frameworks.verl import cpu, keys, launched, limits
from ....frameworks.verl.batch_rules import release_problems, rows_needed
from ....frameworks.verl.keys import COLUMN_KEYS, RAY_INIT, RAY_VARIABLES, STACK_KEYS, USE_V1
from ....frameworks.verl.launched import with_forced_lengths
from ....frameworks.verl.overrides import spell
from ....frameworks.verl.releases import uses_legacy_trainer, verl_release
from ....protocols.configuration import Configuration, complete
from ....protocols.errors import Problem, refuse
from ....protocols.planning.plan import Plan
from ....protocols.reading.field_types import release_of
from ....slurm.site import Site
from ...data.workload_files import CODE_WORKLOADS, SAFE_REWARDS
from ...environment import (
    PAYLOAD,
    ask_payload,
    environment_name,
    probe_packages,
    trainer_python,
    wrap,
)
from ...trainer import Invocation, RunContext, SlowCheck
from .base import JOIN_RAY, VerlBase, ray_resources, shared_binds
from .variables import run_variables, variables_for_workers

MAIN_MODULE = "verl.trainer.main_ppo"
_ALWAYS_SET = [
    (key, name) for name in COLUMN_KEYS if name not in keys.LATER_KEYS for key in COLUMN_KEYS[name]
]
_OPTIONAL_MODULES = ("transfer_queue", "flash_attn")
_DATA_COLUMNS = (
    "model_id",
    "workload_id",
    "max_prompt_length",
    "train_max_samples",
    "val_max_samples",
)


@lru_cache(maxsize=1024, typed=True)  # a large plan repeats most overrides thousands of times
def _override(key: str, value: object) -> str:
    return f"{key}={spell(value)}"


class VerlTrainer(VerlBase):
    """Builds the command, and refuses before a claim is taken what verl would refuse after."""

    def __init__(self, plan: Plan, site: Site) -> None:
        super().__init__(plan, site)
        self._model_folders = {name: model.folder for name, model in self.models.items()}
        self._settings: dict[str, list[str]] = {}  # each configuration's overrides, by its id

    def invocation(self, run: RunContext) -> Invocation:
        return self.python_invocation(run, ["-m", MAIN_MODULE, *self.overrides(run)])

    def peer_invocation(self, run: RunContext) -> Invocation:
        return self.python_invocation(run, JOIN_RAY)

    def python_invocation(self, run: RunContext, arguments: list[str]) -> Invocation:
        """Python with these arguments, seeing the files and variables that the run would."""
        variables = run_variables(run, self.site)
        if self.on_cpu:
            variables |= cpu.variables(run.configuration, run.node.count)
            if not run.configuration.lora_rank or self.given.flag(STACK_KEYS["merge_adapters"]):
                variables["RLVRAM_SYNCS_ALL_WEIGHTS"] = "1"
        return wrap(
            self.site,
            [trainer_python(self.site), *arguments],
            cwd=run.scratch,  # Hydra writes there, and no folder of the user's shadows a package
            variables=variables,
            binds=[run.evidence, *shared_binds(run), *self.input_binds],
            unset=self.framework.unset_variables,
        )

    def overrides(self, run: RunContext) -> list[str]:
        """The run's Hydra overrides; the protocol's own come last."""
        row = complete(run.configuration)
        release = verl_release(run.versions.get("verl", row.verl_version))
        if row.configuration_id not in self._settings:
            self._settings[row.configuration_id] = self._spelled(self._configuration_settings(row))
        bucket, folder = {}, self._model_folders[str(row.model_id)]
        if release.needs_bucket_for_largest_weight:
            bucket = launched.bucket_settings(row, self.given, folder)
        of_release = launched.release_settings(row, release)
        if row.algorithm == "ppo":
            of_release["critic.model.path"] = folder
            of_release["critic.data_loader_seed"] = run.seed
            of_release[f"{release.critic_fsdp_section}.seed"] = run.seed
            of_release |= cpu.CRITIC_SETTINGS if self.on_cpu else {}
        return [
            *self._settings[row.configuration_id],
            *self._spelled(bucket | of_release),
            *(f"{key}={run.seed}" for key in (*keys.SEEDS, release.rollout_seed_key)),
            f"trainer.default_local_dir={spell(str(run.work))}",
            f"+{RAY_INIT}._temp_dir={spell(str(run.scratch))}",
            *(
                f"+{RAY_VARIABLES}.{name}={spell(value)}"
                for name, value in variables_for_workers(run).items()
            ),
            *self.plan.protocol.verl_overrides,
        ]

    def _spelled(self, settings: Mapping[str, object]) -> list[str]:
        """Spell the settings as overrides, leaving out those that the protocol replaces."""
        if self.given.keys:
            settings = {k: v for k, v in settings.items() if k.lstrip("+") not in self.given.keys}
        return list(map(_override, settings, settings.values()))

    def _configuration_settings(self, row: Configuration) -> dict[str, object]:
        nodes = self.plan.protocol.allocation_nodes
        columns, files = vars(row), self.workloads[row.workload_id]
        settings = {key: columns[name] for key, name in _ALWAYS_SET if columns[name] is not None}
        settings |= dict.fromkeys(COLUMN_KEYS["model_id"], self._model_folders[str(row.model_id)])
        settings |= launched.column_settings(row) | launched.node_settings(row.gpu_count, nodes)
        settings |= {"data.train_files": files.train.path, "data.val_files": files.test.path}
        if files.own_reward:
            settings["reward.custom_reward_function.path"] = files.own_reward.path
        elif not files.built_in or row.workload_id in CODE_WORKLOADS:
            settings["reward.custom_reward_function.path"] = SAFE_REWARDS
            if files.built_in:
                settings["reward.custom_reward_function.name"] = "score_code"
        resources = ray_resources(self.plan.protocol, row)
        settings |= {
            "trainer.project_name": self.plan.name,
            "trainer.experiment_name": row.configuration_id,
            f"{RAY_INIT}.num_cpus": resources["num_cpus"],
            f"+{RAY_INIT}.address": "local",
            f"+{RAY_INIT}.include_dashboard": False,
            f"+{RAY_INIT}.object_store_memory": resources["object_store_memory"],
        }
        settings |= launched.safe_settings(row)
        settings |= cpu.settings(row, nodes) if self.on_cpu else {}
        return {**keys.FIXED_OVERRIDES, **settings, "trainer.logger": ("console", "file")}

    def modules(self, versions: Mapping[str, str]) -> dict[str, str]:
        """The modules that runs import beside the required ones, with how to install each."""
        modules, release = {}, verl_release(versions.get("verl"))
        is_legacy = all(map(uses_legacy_trainer, self.plan.configurations.values()))
        if release.has_v1_trainer and USE_V1 not in self.given.keys and not is_legacy:
            modules["transfer_queue"] = "install verl[vllm], which brings TransferQueue."
        own_attention = any("attn_implementation" in each.argument for each in self.given.entries)
        unpads = release.needs_flash_attn_to_unpad and self.given.flag(
            STACK_KEYS["remove_padding"], True
        )
        # verl loads a critic with flash-attn, whatever its configuration says.
        has_critic = any(row.algorithm == "ppo" for row in self.plan.configurations.values())
        if not self.on_cpu and (unpads or has_critic or not own_attention):
            modules["flash_attn"] = "install flash-attn, verl's default attention."
        return modules

    def plan_problems(self) -> list[Problem]:
        protocol, rows = self.plan.protocol, self.plan.complete_rows
        return [
            *super().plan_problems(),
            *limits.limit_problems(
                rows, self.given, self.overrides_place, protocol.device, protocol.allocation_nodes
            ),
            *limits.idle_goal_problems(self.plan),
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
        refuse(cpu.unbuilt_problems(self.site.python))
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
        for row in self.plan.complete_rows:
            problems += release_problems(with_forced_lengths(row, self.given), release)
            for name, stated in (("verl", row.verl_version), ("vllm", row.vllm_version)):
                wanted = release_of(stated or "")
                if release_of(versions[name])[: len(wanted)] != wanted:
                    cause = f"has {name} {versions[name]}, but {name}_version is {stated}."
                    fix = "install that release, or change the column."
                    problems.append(Problem(place, cause, fix))
        refuse([*problems, *self.device_problems(versions)])
        return versions

    def slow_checks(self) -> list[SlowCheck]:
        config, data = partial(environment_problems, self), partial(data_problems, self)
        return [
            SlowCheck("verl config", "imports, composes and validates", config),
            SlowCheck("length filter", "enough rows survive it", data, needs_inputs=True),
        ]


def environment_problems(trainer: VerlTrainer) -> list[Problem]:
    """Check that verl and its packages import, and that it accepts the runs' overrides."""
    # Each row takes a second to check, so a few are chosen that hold every column's values.
    rows, seen = [], set[tuple[str, Any]]()
    for row in trainer.plan.complete_rows:
        values = {(column, getattr(row, column)) for column in (*COLUMN_KEYS, "workload_id")}
        if not values <= seen:
            seen |= values
            rows.append(row)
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
