"""A user's own launch script as the trainer. It runs behind the gate, with the hook in verl."""

import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from ....frameworks.verl import cpu
from ....frameworks.verl.keys import COLUMN_KEYS
from ....frameworks.verl.limits import idle_goal_problems
from ....frameworks.verl.scripts.batches import rows_problems
from ....frameworks.verl.scripts.checks import command_problems
from ....frameworks.verl.scripts.reading import Script, read_command
from ....frameworks.verl.scripts.settings import script_settings
from ....frameworks.verl.scripts.skipped import (
    foreseen_commands,
    has_launch,
    is_named_by_allowed,
    skipped_commands,
    writing_commands,
)
from ....protocols.errors import InputError, Problem, refuse
from ....protocols.planning.plan import Plan
from ....results.store.records import SETTINGS, SKIPPED
from ....shell.unknown import mark_in
from ....slurm.site import Site
from ...environment import probe_packages, wrap
from ...trainer import Inputs, Invocation, RunContext, ScriptLaunch
from ...trial.invocation import trial_invocation, trial_python
from ...trial.orders import TrialOrders
from .base import JOIN_RAY, VerlBase, shared_binds
from .script_inputs import data_file_names, find_inputs, read_warnings
from .script_orders import PROBING_RULE, script_orders
from .variables import fixed_variables, run_variables

_CODE_SUFFIXES = (".py", ".sh", ".bash", ".yaml", ".yml", ".jinja", ".j2")
# These differ between logins and jobs, so a script that uses one is fingerprinted without it.
_SESSION_VARIABLE = re.compile(
    r"SLURM\w*|HOSTNAME|SSH_\w+|TMPDIR|CUDA_VISIBLE_DEVICES|OLDPWD|SHLVL"
)
_NO_REPORTS = {"WANDB_MODE": "disabled", "RAY_USAGE_STATS_ENABLED": "0", "VLLM_NO_USAGE_STATS": "1"}


class ScriptTrainer(VerlBase):
    """Runs the words of `script` in the protocol's folder, on the head alone."""

    def __init__(self, plan: Plan, site: Site) -> None:
        super().__init__(plan, site)
        self._allow = plan.protocol.script_allow
        self._words, self._folder = plan.protocol.script or [], plan.path.parent

    @cached_property
    def script(self) -> Script:
        return self._read(os.environ)

    def _read(self, inherited: Mapping[str, str]) -> Script:
        environment = {**inherited, **self.site.environment}
        return read_command(self._words, self._folder, environment, self._allow)

    @cached_property
    def _foreseen(self) -> list[str]:
        return sorted(foreseen_commands(self.script))

    def invocation(self, run: RunContext) -> Invocation:
        fixed, variables = self._fixed_variables(run), self._variables(run)
        model = self.models.get(run.configuration.model_id or "")
        hook_orders = script_orders(self.plan, run, model.folder if model else None, fixed)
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
            binds=[str(path) for path in (run.evidence, PROBING_RULE, *shared_binds(run))],
            defaults={name: value for name, value in variables.items() if name not in fixed},
            slurm_variables=self.script.launch.slurm_variables,
        )
        binds, unset = self.input_binds, self.framework.unset_variables
        return trial_invocation(
            self.site, self._words, self._folder, orders, hook_orders, variables, binds, unset
        )

    def peer_invocation(self, run: RunContext) -> Invocation:
        return wrap(
            self.site,
            [trial_python(self.site), *JOIN_RAY],
            cwd=self._folder,
            variables=self._variables(run),
            binds=[run.evidence, run.scratch, PROBING_RULE, *shared_binds(run), *self.input_binds],
            unset=self.framework.unset_variables,
        )

    def _fixed_variables(self, run: RunContext) -> dict[str, str]:
        fixed = fixed_variables(run) | _NO_REPORTS
        if self.on_cpu:
            fixed |= cpu.variables(run.configuration, run.node.count)
            fixed["RLVRAM_SYNCS_ALL_WEIGHTS"] = "1"
        return fixed

    def _variables(self, run: RunContext) -> dict[str, str]:
        variables = run_variables(run, self.site) | self._fixed_variables(run)
        variables.pop("HF_HUB_OFFLINE", None)  # the script finds its model as it always does
        return variables

    def plan_problems(self) -> list[Problem]:
        overrides = self.plan.protocol.verl_overrides
        rows, nodes = self.plan.configurations.values(), self.plan.protocol.allocation_nodes
        problems = super().plan_problems()
        for name, (key, *_) in COLUMN_KEYS.items():
            if key in self.given.keys and any(getattr(row, name) is not None for row in rows):
                cause = f"{key} would contradict the column {name}."
                fix = "remove the override, or the column."
                problems.append(Problem("verl_overrides", cause, fix))
        try:
            problems += command_problems(self.script)
            problems += idle_goal_problems(self.plan, self.script)
        except InputError as error:
            return [*problems, *error.problems]
        return list(dict.fromkeys([*problems, *rows_problems(rows, self.script, overrides, nodes)]))

    def code_files(self) -> dict[str, Path]:
        """The files that the script sources or calls, and the code and configs that it names."""
        launch = self.script.launch
        words = [word for command in launch.commands for word in command]
        named = [*words, *self.script.overrides.texts.values()]
        named.append(launch.entry.replace(".", "/") + ".py")
        called = (command[0] for command in launch.commands if command[0].startswith("."))
        code = (name for name in named if name.endswith(_CODE_SUFFIXES))
        configs = script_settings(self.script).config.files
        files = [*launch.files, *self._existing([*code, *called]), *configs]
        folder = self._folder.resolve()
        return {os.path.relpath(path.resolve(), folder): path for path in files}

    def skipped_commands(self) -> list[str]:
        return skipped_commands(self.script)

    def input_files(self) -> dict[str, Path]:
        return {str(path): path for path in self._existing(data_file_names(self.script))}

    def _existing(self, names: Iterable[str]) -> list[Path]:
        folder = self.script.launch_folder or self._folder
        paths = (folder / os.path.expanduser(name) for name in names)  # noqa: PTH111
        return list(filter(os.path.isfile, paths))

    def input_folders(self) -> list[Path]:
        own = self._folder / (script_settings(self.script).text(COLUMN_KEYS["model_id"][0]) or "")
        return [self._folder, own, *super().input_folders()]

    def may_rewrite(self, kind: str, paths: Sequence[Path]) -> bool:
        """Any allowed program may prepare data. It must name a model, code or config to count."""
        if kind in ("other", "verl", "packages") or not self._allow:
            return super().may_rewrite(kind, paths)
        if kind == "data":
            return bool(writing_commands(self.script))
        return any(is_named_by_allowed(self.script, path) for path in paths)

    def missing_programs(self) -> list[Problem]:
        problems, program = super().missing_programs(), self._words[0]
        if "/" in program and not self.site.container and not shutil.which(self._folder / program):
            fix = "correct it, or put bash before it; a path starts at the protocol's folder."
            problems.append(Problem("script", f"{program} is no program here.", fix))
        return problems

    def dry_run_warnings(self) -> list[str]:
        return list(read_warnings(self.plan, self.site, self.script))

    def script_launch(self) -> ScriptLaunch:
        launch = self.script.launch
        text = b"\n".join([*map(os.fsencode, self._words), *map(Path.read_bytes, launch.files)])
        session = list(filter(_SESSION_VARIABLE.fullmatch, os.environ))
        if any(os.fsencode(name) in text for name in session):
            launch = self._read({n: v for n, v in os.environ.items() if n not in session}).launch
        variables = {
            name: "" if mark_in(value) else value for name, value in launch.variables.items()
        }
        return ScriptLaunch(launch.arguments, variables, launch.files)

    def look_at_inputs(self, in_allocation: bool) -> Inputs:
        return find_inputs(self.plan, self.site, self.script, self.input_binds, in_allocation)

    def probe(self) -> dict[str, str]:
        """On a GPU no package is required, as the script may activate an environment of its own."""
        refuse(cpu.unbuilt_problems(self.site.python))
        packages = self.framework.packages
        versions = probe_packages(self.site, packages if self.on_cpu else (), packages)
        refuse(self.device_problems(versions))
        return versions
