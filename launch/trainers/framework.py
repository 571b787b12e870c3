"""The launcher of a registered framework, which those with needs of their own extend."""

from functools import cached_property
from pathlib import Path

from ...protocols.configuration import DESCRIPTIONS, Configuration, Row
from ...protocols.errors import Problem
from ...protocols.planning.pins import PACKAGE
from ...protocols.trainers import CommandRequest
from ..data.workload_files import WorkloadFiles, plan_workloads
from ..environment import missing_programs, probe_packages, trainer_python, wrap
from ..model_files import Model, plan_models
from ..trainer import Invocation, RunContext, Trainer


class FrameworkTrainer(Trainer):
    """Runs the command that the framework's record gives, in the site's environment."""

    missing_data_fix = "run `rlvram prepare PROTOCOL` with the same site file."

    @cached_property
    def models(self) -> dict[str, Model]:
        return plan_models(self.plan, self.site)

    @cached_property
    def workloads(self) -> dict[str, WorkloadFiles]:
        return plan_workloads(self.plan, self.site) if self.framework.needs_data else {}

    def invocation(self, run: RunContext) -> Invocation:
        row, name = run.configuration, self.plan.protocol.trainer_name
        if self.framework.command is None:
            raise NotImplementedError(f"The framework {name} has no command and no launcher.")
        model, files = self.models.get(row.model_id or ""), self.workloads.get(row.workload_id)
        request = CommandRequest(
            python=trainer_python(self.site),
            configuration=row,
            seed=run.seed,
            model_folder=model.folder if model else None,
            train_file=files.train.path if files else None,
        )
        return wrap(
            self.site,
            self.framework.command(request),
            cwd=run.scratch,
            variables=run.variables,
            binds=[run.evidence, PACKAGE / "frameworks" / name, *self.input_binds],
            unset=self.framework.unset_variables,
        )

    def plan_problems(self) -> list[Problem]:
        """Name the first two configurations that differ only in columns which have no effect."""
        if not (unused := self.framework.unused_columns_on(self.plan.protocol.device)):
            return []
        columns = (*Configuration.model_fields, *self.framework.own_columns)
        used = [name for name in columns if name not in (*unused, *DESCRIPTIONS)]
        first_with: dict[tuple[object, ...], Row] = {}
        for row in self.plan.configurations.values():
            twin = first_with.setdefault(tuple(getattr(row, name, None) for name in used), row)
            if differing := [name for name in unused if getattr(row, name) != getattr(twin, name)]:
                place = f"configurations {twin.configuration_id} and {row.configuration_id}"
                is_never_used = differing[0] in self.framework.unused_columns
                where = "with this trainer" if is_never_used else "on a CPU"
                cause = f"would run alike, since {', '.join(differing)} has no effect {where}."
                return [Problem(place, cause, "give that column one value.")]
        return []

    def input_folders(self) -> list[Path]:
        return [folder for model in self.models.values() for folder in (model.root, model.folder)]

    def input_files(self) -> dict[str, Path]:
        workloads = self.workloads.values()
        return {file.name: file.path for files in workloads for file in (files.train, files.test)}

    def code_files(self) -> dict[str, Path]:
        rewards = (files.own_reward for files in self.workloads.values())
        return {reward.name: reward.path for reward in rewards if reward}

    def missing_inputs(self) -> list[Problem]:
        problems = self.missing_programs()
        for name, files in self.workloads.items():
            own_fix = f"correct workloads.{name}, or put the file there."
            fix = self.missing_data_fix if files.built_in else own_fix
            problems += [
                Problem(str(file.path), f"is missing, and workload {name} needs it.", fix)
                for file in dict.fromkeys((files.train, files.test, files.own_reward))
                if file and not file.path.is_file()
            ]
        return problems + [problem for model in self.models.values() for problem in model.missing()]

    def missing_programs(self) -> list[Problem]:
        return missing_programs(self.site)

    def probe(self) -> dict[str, str]:
        return probe_packages(self.site, self.framework.packages)
