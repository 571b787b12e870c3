"""Any command as the trainer. It learns its run from the RLVRAM_ variables."""

import shutil
from pathlib import Path
from typing import cast

from ...protocols.errors import Problem, refuse
from ...protocols.planning.plan import Plan
from ...protocols.schema import OwnCommand
from ...slurm.site import Site
from ..environment import missing_programs, probe_program, wrap
from ..trainer import Invocation, RunContext, Trainer


class CommandTrainer(Trainer):
    """Runs the words of `trainer.command` in the protocol's folder."""

    def __init__(self, plan: Plan, site: Site) -> None:
        super().__init__(plan, site)
        self._argv = cast(OwnCommand, plan.protocol.trainer).command
        self._folder = plan.path.parent

    def invocation(self, run: RunContext) -> Invocation:
        binds = [run.evidence, run.scratch, *self.input_binds]
        return wrap(self.site, self._argv, cwd=self._folder, variables=run.variables, binds=binds)

    def input_folders(self) -> list[Path]:
        return [self._folder]

    def code_files(self) -> dict[str, Path]:
        """The arguments that are files beside the protocol."""
        paths = (self._folder / word for word in self._argv if "\n" not in word and len(word) < 200)
        inside = (path for path in paths if path.is_relative_to(self._folder))
        return {str(path.relative_to(self._folder)): path for path in inside if path.is_file()}

    def missing_inputs(self) -> list[Problem]:
        if not self._folder.is_dir():
            cause = "is gone, and the command runs there."
            return [Problem(str(self._folder), cause, "restore it.")]
        if self.site.container or self.site.wrapper:
            return missing_programs(self.site)
        program = self._argv[0]
        path = str(self._folder / program) if "/" in program else program
        if shutil.which(path, path=self.site.environment.get("PATH")):
            return []
        fix = "correct it, or make it executable; a relative path starts at the protocol's folder."
        return [Problem("trainer.command", f"{program} is no program here.", fix)]

    def probe(self) -> dict[str, str]:
        refuse(self.missing_inputs())
        if self.site.container or self.site.wrapper:
            probe_program(self.site, self._argv[0], self._folder)
        return {}
