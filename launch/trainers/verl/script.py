"""A user's own launch script as the trainer. It runs behind the gate, with the hook in verl."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

from ....frameworks.verl.keys import COLUMN_KEYS
from ....frameworks.verl.overrides import Overrides, override_problems
from ....frameworks.verl.scripts.batches import rows_problems
from ....frameworks.verl.scripts.checks import command_problems
from ....frameworks.verl.scripts.configs import config_files, script_setting
from ....frameworks.verl.scripts.reading import Script, read_command
from ....frameworks.verl.scripts.skipped import foreseen_commands, has_launch, skipped_commands
from ....protocols.errors import InputError, Problem, refuse
from ....protocols.planning.plan import Plan
from ....results.store.records import SETTINGS, SKIPPED
from ....slurm.site import Site
from ...environment import missing_programs, probe_packages, wrap
from ...model_files import plan_models
from ...trainer import Inputs, Invocation, RunContext, Trainer
from ...trial.invocation import trial_invocation, trial_python
from ...trial.orders import TrialOrders
from ...trial.walkthrough import Walkthrough, walk_through
from ..unused_columns import comparison_problems
from . import cpu
from .command import REQUIRED_MODULES
from .idle_goal import idle_goal_problems
from .nodes import JOIN_RAY, replica_problems, shared_binds
from .script_inputs import find_inputs
from .script_orders import script_orders
from .trainer import site_problems
from .variables import UNSET, fixed_variables, run_variables

_CODE_SUFFIXES = (".py", ".sh", ".bash", ".yaml", ".yml", ".jinja", ".j2")
_NO_REPORTS = {"WANDB_MODE": "disabled", "RAY_USAGE_STATS_ENABLED": "0", "VLLM_NO_USAGE_STATS": "1"}


class ScriptTrainer(Trainer):
    """Runs the words of `script` in the protocol's folder, on the head alone."""

    peers_only_serve = True

    def __init__(self, plan: Plan, site: Site) -> None:
        self._on_cpu = plan.protocol.device == "host"
        site = cpu.with_python(site) if self._on_cpu else site
        super().__init__(plan, site)
        self._allow = plan.protocol.script_allow
        self._words, self._folder = plan.protocol.script or [], plan.path.parent
        self._models = plan_models(plan, site)

    @cached_property
    def script(self) -> Script:
        environment = os.environ | self.site.environment
        return read_command(self._words, self._folder, environment, self._allow)

    @cached_property
    def _foreseen(self) -> list[str]:
        return sorted(foreseen_commands(self.script))

    def invocation(self, run: RunContext) -> Invocation:
        fixed, variables = self._fixed_variables(run), self._variables(run)
        model = self._models.get(run.configuration.model_id or "")
        hook_orders = script_orders(self.plan.protocol, run, model.folder if model else None, fixed)
        for name in hook_orders["lists"]:  # the script sees its own, and the launch gets ours too
            del variables[name]
        orders = TrialOrders(
            allow=self._allow,
            foreseen=self._foreseen,
            # verl's workers on the other nodes read the copies too.
            copies=str((run.work if run.node.count > 1 else run.scratch) / "copies"),
            skipped_file=str(run.evidence / SKIPPED),
            refusal_file=str(run.evidence / SETTINGS),
            has_launch=has_launch(self.script),
            nodes=run.node.count,
            gpus=self.plan.protocol.allocation_gpus,
            binds=[str(path) for path in (run.evidence, *shared_binds(run))],
            defaults={name: value for name, value in variables.items() if name not in fixed},
            slurm_variables=self.script.launch.slurm_variables,
        )
        binds = self.input_binds
        return trial_invocation(
            self.site, self._words, self._folder, orders, hook_orders, variables, binds, UNSET
        )

    def peer_invocation(self, run: RunContext) -> Invocation:
        return wrap(
            self.site,
            [trial_python(self.site), *JOIN_RAY],
            cwd=self._folder,
            variables=self._variables(run),
            binds=[run.evidence, run.scratch, *shared_binds(run), *self.input_binds],
            unset=UNSET,
        )

    def _fixed_variables(self, run: RunContext) -> dict[str, str]:
        fixed = fixed_variables(run) | _NO_REPORTS
        if self._on_cpu:
            fixed |= cpu.variables(run.configuration, run.node.count)
            fixed["RLVRAM_SYNCS_ALL_WEIGHTS"] = "1"
        return fixed

    def _variables(self, run: RunContext) -> dict[str, str]:
        variables = run_variables(run, self.site) | self._fixed_variables(run)
        variables.pop("HF_HUB_OFFLINE", None)  # the script finds its model as it always does
        return variables

    def plan_problems(self) -> list[Problem]:
        overrides = self.plan.protocol.verl_overrides
        problems = [
            *override_problems(overrides, f"{self.plan.path}, verl_overrides"),
            *self._contradictions(),
            *replica_problems(self.plan),
            *comparison_problems(self.plan),
            *site_problems(self.site),
            *(cpu.plan_problems(self.plan) if self._on_cpu else ()),
        ]
        try:
            problems += command_problems(self.script)
            problems += idle_goal_problems(self.plan, self.script)
        except InputError as error:
            return [*problems, *error.problems]
        rows, nodes = self.plan.configurations.values(), self.plan.protocol.allocation_nodes
        return list(dict.fromkeys([*problems, *rows_problems(rows, self.script, overrides, nodes)]))

    def _contradictions(self) -> Iterator[Problem]:
        replaced = Overrides(self.plan.protocol.verl_overrides).keys
        for name, (key, *_) in COLUMN_KEYS.items():
            rows = self.plan.configurations.values()
            if key in replaced and any(getattr(row, name) is not None for row in rows):
                cause = f"{key} would contradict the column {name}."
                yield Problem("verl_overrides", cause, "remove the override, or the column.")

    def code_files(self) -> dict[str, Path]:
        """What it sources or calls, and the modules, rewards and configs that it names."""
        launch = self.script.launch
        words = [word for command in launch.commands for word in command]
        named = [*words, *self.script.overrides.texts.values()]
        named.append(launch.entry.replace(".", "/") + ".py")
        called = (command[0] for command in launch.commands if command[0].startswith("."))
        code = (name for name in named if name.endswith(_CODE_SUFFIXES))
        files = [*launch.files, *self._existing([*code, *called]), *config_files(self.script)]
        folder = self._folder.resolve()
        return {os.path.relpath(path.resolve(), folder): path for path in files}

    def skipped_commands(self) -> list[str]:
        return skipped_commands(self.script)

    def input_files(self) -> dict[str, Path]:
        keys = "data.train_files", "data.val_files"
        lists = (script_setting(self.script, key) or "" for key in keys)
        names = (name for text in lists for name in re.split(r"""\s*[][,'"]\s*""", text))
        return {str(path): path for path in self._existing(names)}

    def _existing(self, names: Iterable[str]) -> list[Path]:
        folder = self.script.launch_folder or self._folder
        paths = (folder / os.path.expanduser(name) for name in names)  # noqa: PTH111
        return list(filter(os.path.isfile, paths))

    def input_folders(self) -> list[Path]:
        own = self._folder / (script_setting(self.script, COLUMN_KEYS["model_id"][0]) or "")
        given = [folder for model in self._models.values() for folder in (model.root, model.folder)]
        return [self._folder, own, *given]

    def missing_inputs(self) -> list[Problem]:
        problems = cpu.unbuilt_problems(self.site) or missing_programs(self.site)
        program = self._words[0]
        if "/" in program and not self.site.container and not shutil.which(self._folder / program):
            fix = "correct it, or put bash before it; a path starts at the protocol's folder."
            problems.append(Problem("script", f"{program} is no program here.", fix))
        return problems + [each for model in self._models.values() for each in model.missing()]

    def look_at_inputs(self, in_allocation: bool) -> Inputs:
        return find_inputs(self.plan, self.site, self.script, self._walk_through, in_allocation)

    def _walk_through(self, variables: Mapping[str, str], run_allowed: bool) -> Walkthrough:
        return walk_through(
            self.site, self.plan.protocol, self.script, variables, self.input_binds, run_allowed
        )

    def probe(self) -> dict[str, str]:
        """On a GPU no package is required, as the script may activate an environment of its own."""
        refuse(cpu.unbuilt_problems(self.site))
        required = REQUIRED_MODULES if self._on_cpu else ()
        versions = probe_packages(self.site, required, REQUIRED_MODULES)
        if self._on_cpu:
            refuse(cpu.machine_problems(self.plan, self.site, versions))
        return versions
