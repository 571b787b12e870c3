"""A user's own launch script as the trainer. It runs unchanged, and the hook does the rest."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from ....protocols.errors import InputError, Problem, refuse
from ....protocols.planning.plan import Plan
from ....protocols.verl.batch_rules import release_problems
from ....protocols.verl.keys import COLUMN_KEYS
from ....protocols.verl.overrides import Overrides, override_problems
from ....protocols.verl.scripts.batches import batch_problems
from ....protocols.verl.scripts.checks import command_problems
from ....protocols.verl.scripts.reading import Script, read_command
from ....protocols.verl.settings.own_config import CONFIG_FOLDER_OPTIONS
from ....results.store.records import SCRIPT_ORDERS
from ....slurm.site import Site
from ...environment import PAYLOAD, missing_programs, probe_packages, trainer_python, wrap
from ...model_files import plan_models
from ...trainer import Invocation, RunContext, Trainer
from . import cpu
from .command import REQUIRED_MODULES, release
from .nodes import JOIN_RAY, replica_problems, shared_binds
from .script_orders import script_orders
from .trainer import site_problems
from .variables import HOOK, HOOK_VARIABLE, UNSET, fixed_variables, run_variables

_CODE_SUFFIXES = (".py", ".sh", ".bash", ".yaml", ".yml", ".jinja", ".j2")
_NO_REPORTS = {"WANDB_MODE": "disabled", "RAY_USAGE_STATS_ENABLED": "0", "VLLM_NO_USAGE_STATS": "1"}


class ScriptTrainer(Trainer):
    """Runs the words of `script` in the protocol's folder, on the head alone."""

    peers_only_serve = True

    def __init__(self, plan: Plan, site: Site) -> None:
        self._on_cpu = plan.protocol.device == "host"
        site = cpu.with_python(site) if self._on_cpu else site
        super().__init__(plan, site.model_copy(update={"python": site.python or "python3"}))
        self._words, self._folder = plan.protocol.script or [], plan.path.parent
        self._models = plan_models(plan, site)

    @cached_property
    def script(self) -> Script:
        ours = {HOOK_VARIABLE: HOOK, SCRIPT_ORDERS: "{}"}
        return read_command(self._words, self._folder, os.environ | self.site.environment | ours)

    def invocation(self, run: RunContext) -> Invocation:
        fixed = self._fixed_variables(run)
        model = self._models.get(run.configuration.model_id or "")
        orders = script_orders(self.plan.protocol, run, model.folder if model else None, fixed)
        starter = str(PAYLOAD / "rlvram_verl" / "start_script.py")
        return self._python(
            run, [starter, *self._words], fixed | {SCRIPT_ORDERS: json.dumps(orders)}
        )

    def peer_invocation(self, run: RunContext) -> Invocation:
        return self._python(run, JOIN_RAY, self._fixed_variables(run))

    def _fixed_variables(self, run: RunContext) -> dict[str, str]:
        fixed = fixed_variables(run) | _NO_REPORTS
        if self._on_cpu:
            fixed |= cpu.variables(run.configuration, run.node.count)
            fixed["RLVRAM_SYNCS_ALL_WEIGHTS"] = "1"
        return fixed

    def _python(self, run: RunContext, arguments: list[str], ours: dict[str, str]) -> Invocation:
        variables = run_variables(run, self.site) | ours
        variables.pop("HF_HUB_OFFLINE", None)  # the script finds its model as it always does
        return wrap(
            self.site,
            [trainer_python(self.site), *arguments],
            cwd=self._folder,
            variables=variables,
            binds=[run.evidence, run.scratch, *shared_binds(run), *self.input_binds],
            unset=UNSET,
        )

    def plan_problems(self) -> list[Problem]:
        overrides = self.plan.protocol.verl_overrides
        problems = [
            *override_problems(overrides, f"{self.plan.path}, verl_overrides"),
            *self._contradictions(),
            *replica_problems(self.plan),
            *site_problems(self.site),
            *(cpu.plan_problems(self.plan) if self._on_cpu else ()),
        ]
        try:
            problems += [*command_problems(self.script), *self._variable_problems()]
        except InputError as error:
            return [*problems, *error.problems]
        for row in self.plan.configurations.values():
            problems += batch_problems(
                row, self.script, overrides, self.plan.protocol.allocation_nodes
            )
        return list(dict.fromkeys(problems))

    def _contradictions(self) -> Iterator[Problem]:
        replaced = Overrides(self.plan.protocol.verl_overrides).keys
        for name, (key, *_) in COLUMN_KEYS.items():
            rows = self.plan.configurations.values()
            if key in replaced and any(getattr(row, name) is not None for row in rows):
                cause = f"{key} would contradict the column {name}."
                yield Problem("verl_overrides", cause, "remove the override, or the column.")

    def _variable_problems(self) -> Iterator[Problem]:
        """Without the hook, verl would run the whole training, into the user's checkpoints."""
        launch = self.script.launch
        if {HOOK_VARIABLE, SCRIPT_ORDERS} & {*launch.unset}:
            cause = "starts verl without rlvram's variables, so no setting would arrive."
            yield Problem("script", cause, f"drop `env -i` or `unset {HOOK_VARIABLE}`.")
        elif HOOK not in launch.variables.get(HOOK_VARIABLE, HOOK).split(","):
            own = f"${{{HOOK_VARIABLE}:+${HOOK_VARIABLE},}}your_module"
            cause = f"replaces {HOOK_VARIABLE}, through which rlvram's settings arrive."
            yield Problem("script", cause, f"add to it: export {HOOK_VARIABLE}={own}")

    def code_files(self) -> dict[str, Path]:
        """What it sources or calls, and the modules, rewards and configs that it names."""
        launch = self.script.launch
        words = [word for command in launch.commands for word in command]
        named = [*words, *self.script.overrides.texts.values()]
        named.append(launch.entry.replace(".", "/") + ".py")
        called = (command[0] for command in launch.commands if command[0].startswith("."))
        code = (name for name in named if name.endswith(_CODE_SUFFIXES))
        files = [*launch.files, *self._existing([*code, *called]), *self._config_files()]
        folder = self._folder.resolve()
        return {os.path.relpath(path.resolve(), folder): path for path in files}

    def _config_files(self) -> list[Path]:
        folders = filter(None, map(self.script.text, CONFIG_FOLDER_OPTIONS))
        name = (self.script.text("--config-name") or "").removesuffix(".yaml")
        return self._existing(f"{folder}/{name}.yaml" for folder in folders)

    def input_files(self) -> dict[str, Path]:
        lists = (self.script.text(key) or "" for key in ("data.train_files", "data.val_files"))
        names = (name for text in lists for name in re.split(r"""\s*[][,'"]\s*""", text))
        return {str(path): path for path in self._existing(names)}

    def _existing(self, names: Iterable[str]) -> list[Path]:
        paths = (self._folder / os.path.expanduser(name) for name in names)  # noqa: PTH111
        return list(filter(os.path.isfile, paths))

    def input_folders(self) -> list[Path]:
        own = self._folder / (self.script.text(COLUMN_KEYS["model_id"][0]) or "")
        given = [folder for model in self._models.values() for folder in (model.root, model.folder)]
        return [self._folder, own, *given]

    def missing_inputs(self) -> list[Problem]:
        problems = cpu.unbuilt_problems(self.site) or missing_programs(self.site)
        program = self._words[0]
        if "/" in program and not self.site.container and not shutil.which(self._folder / program):
            fix = "correct it, or put bash before it; a path starts at the protocol's folder."
            problems.append(Problem("script", f"{program} is no program here.", fix))
        return problems + [each for model in self._models.values() for each in model.missing()]

    def probe(self) -> dict[str, str]:
        """On a GPU no package is required, as the script may activate an environment of its own."""
        refuse(cpu.unbuilt_problems(self.site))
        versions = probe_packages(self.site, REQUIRED_MODULES * self._on_cpu, REQUIRED_MODULES)
        rows = self.plan.configurations.values()
        refuse(problem for row in rows for problem in release_problems(row, release(versions)))
        if self._on_cpu:
            refuse(cpu.machine_problems(self.plan, self.site, versions))
        return versions
