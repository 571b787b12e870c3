"""The verl trainer: its command, and all that is checked before that runs."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import partial

from ....frameworks.verl import limits
from ....frameworks.verl.batch_rules import release_problems
from ....frameworks.verl.idle_goal import idle_goal_problems
from ....frameworks.verl.launched import with_forced_lengths
from ....frameworks.verl.releases import verl_release
from ....protocols.errors import Problem, refuse
from ....protocols.reading.field_types import release_of
from ...environment import PAYLOAD, environment_name, probe_packages
from ...trainer import SlowCheck
from . import cpu, doctor_checks
from .command import VerlCommand

_OPTIONAL_MODULES = ("transfer_queue", "flash_attn")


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
        config = partial(doctor_checks.environment_problems, self)
        data = partial(doctor_checks.data_problems, self)
        return [
            SlowCheck("verl config", "imports, composes and validates", config),
            SlowCheck("length filter", "enough rows survive it", data, needs_inputs=True),
        ]
