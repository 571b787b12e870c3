"""The verl trainer: its command, and all that is checked before that runs."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import partial

from ....frameworks.verl import limits
from ....frameworks.verl.batch_rules import release_problems
from ....frameworks.verl.launched import with_forced_lengths
from ....frameworks.verl.overrides import override_problems
from ....protocols.errors import Problem, refuse
from ....protocols.reading.field_types import release_of
from ....slurm.site import Site
from ...environment import PAYLOAD, environment_name, missing_programs, probe_packages
from ...trainer import SlowCheck
from ..unused_columns import comparison_problems
from . import cpu, doctor_checks
from .command import REQUIRED_MODULES, VerlCommand, release
from .idle_goal import idle_goal_problems
from .nodes import replica_problems
from .variables import NOT_FOR_SITES

OLDEST_VERSION = (0, 7, 1)
# Ray's socket paths must fit 107 bytes, and it adds 64 to its temporary folder.
MAX_SCRATCH_BYTES = 43
SCRATCH_NAME_BYTES = 16


def site_problems(site: Site) -> Iterator[Problem]:
    for name in NOT_FOR_SITES:
        if name in site.environment:
            cause = "would break verl's runs or their evidence."
            yield Problem(f"site file, environment.{name}", cause, "remove it.")
    longest = MAX_SCRATCH_BYTES - SCRATCH_NAME_BYTES
    if len(os.fsencode(site.scratch_root or "")) > longest:
        fix = f"use a folder of at most {longest} characters, such as /tmp."
        yield Problem("site file, scratch_root", "is too long for Ray's sockets.", fix)


class VerlTrainer(VerlCommand):
    """Refuses, before a claim is taken, what verl would refuse after."""

    def plan_problems(self) -> list[Problem]:
        protocol, rows = self.plan.protocol, self.plan.configurations.values()
        place = f"{self.plan.path}, verl_overrides"
        return [
            *override_problems(protocol.verl_overrides, place),
            *limits.limit_problems(
                rows, self.given, place, protocol.device, protocol.allocation_nodes
            ),
            *replica_problems(self.plan),
            *comparison_problems(self.plan),
            *idle_goal_problems(self.plan),
            *limits.model_problems(rows, self.given, self._model_folders),
            *(cpu.plan_problems(self.plan) if self.on_cpu else ()),
            *site_problems(self.site),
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

    def missing_inputs(self) -> list[Problem]:
        problems = cpu.unbuilt_problems(self.site) or missing_programs(self.site)
        for workload_id, files in self.workloads.items():
            fix = (
                "run `rlvram prepare PROTOCOL` with the same site file."
                if files.built_in
                else f"correct workloads.{workload_id}, or put the file there."
            )
            problems += [
                Problem(str(file.path), f"is missing, and workload {workload_id} needs it.", fix)
                for file in dict.fromkeys((files.train, files.test, files.own_reward))
                if file and not file.path.is_file()
            ]
        return problems + [problem for model in self.models.values() for problem in model.missing()]

    def probe(self) -> dict[str, str]:
        refuse(cpu.unbuilt_problems(self.site))
        versions = probe_packages(self.site, REQUIRED_MODULES, ("transfer_queue", "flash_attn"))
        place = environment_name(self.site)
        problems = [
            Problem(place, f"{name} is not installed, or is damaged.", fix)
            for name, fix in self.modules(versions).items()
            if name not in versions
        ]
        if release(versions) < OLDEST_VERSION:
            cause = f"verl {versions['verl']} is too old."
            problems.append(Problem(place, cause, "install verl 0.7.1, 0.8.0 or 0.9.1."))
        if release(versions) < (0, 9) and release(versions, "peft") >= (0, 21):
            problems += limits.peft_problems(self.plan.configurations.values(), self.given)
        problems += self._version_problems(versions)
        if self.on_cpu:
            problems += cpu.machine_problems(self.plan, self.site, versions)
        refuse(problems)
        return versions

    def _version_problems(self, versions: Mapping[str, str]) -> Iterator[Problem]:
        """A result must not carry the name of a release that did not run."""
        for row in self.plan.configurations.values():
            yield from release_problems(with_forced_lengths(row, self.given), release(versions))
            for name, stated in (("verl", row.verl_version), ("vllm", row.vllm_version)):
                wanted = release_of(stated or "")
                if release_of(versions[name])[: len(wanted)] != wanted:
                    cause = f"has {name} {versions[name]}, but {name}_version is {stated}."
                    fix = "install that release, or change the column."
                    yield Problem(environment_name(self.site), cause, fix)

    def slow_checks(self) -> list[SlowCheck]:
        config = partial(doctor_checks.environment_problems, self)
        data = partial(doctor_checks.data_problems, self)
        return [
            SlowCheck("verl config", "imports, composes and validates", config),
            SlowCheck("length filter", "enough rows survive it", data, needs_inputs=True),
        ]
