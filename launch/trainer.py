"""What every trainer is: a way to turn one configuration and seed into a command."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..protocols.configuration import Configuration
from ..protocols.errors import Problem
from ..protocols.plan import Plan
from ..slurm.site import Site


@dataclass(frozen=True)
class RunContext:
    """One run. For `plan`, the folders are placeholders that do not exist."""

    configuration: Configuration
    seed: int
    evidence: Path  # the run's folder in the campaign; every file in it is hashed when the run ends
    work: Path  # shared and private to the run, for checkpoints; not evidence; not yet created
    scratch: Path  # node-local, short and private to the run; removed after it
    variables: Mapping[str, str] = field(default_factory=dict)  # CUDA_* and RLVRAM_*
    versions: Mapping[str, str] = field(default_factory=dict)  # from Trainer.probe; empty in `plan`

    def checkpoint_binds(self) -> list[Path]:
        """A bind must exist, so a container gets the campaign, and the trainer creates `work`."""
        saves = self.configuration.save_freq > 0
        return [Path(os.path.commonpath([self.evidence, self.work]))] if saves else []


@dataclass(frozen=True)
class Invocation:
    argv: list[str]
    variables: dict[str, str]  # set on top of the inherited environment, and recorded
    cwd: Path
    unset: tuple[str, ...] = ()  # patterns of inherited variables to drop, such as RAY_*


class Trainer(ABC):
    def __init__(self, plan: Plan, site: Site) -> None:
        self.plan = plan
        self.site = site

    @abstractmethod
    def invocation(self, run: RunContext) -> Invocation:
        """The whole command, container included. Quick, writes nothing, needs no data."""

    def plan_problems(self) -> list[Problem]:
        """What is wrong with the protocol or site for this trainer, whatever the machine holds."""
        return []

    def input_files(self) -> dict[str, Path]:
        """The data files that runs read, by the names under which `freeze` pins them."""
        return {}

    def code_files(self) -> dict[str, Path]:
        """The user's own code that runs execute, by the names under which `freeze` pins it."""
        return {}

    def fetch(self) -> None:
        """Download what can be fetched unasked, before anything is submitted."""
        return

    def missing_inputs(self) -> list[Problem]:
        """Data, model and programs that are not there. Only looks at files."""
        return []

    def probe(self) -> dict[str, str]:
        """Package versions where the trainer runs. Raises InputError if it cannot run there.

        Every allocation calls this before it takes its claim, so it imports nothing heavy.
        """
        return {}

    def try_imports(self) -> None:
        """For `doctor`, after `probe`: too slow for an allocation. Raises InputError on failure."""
        return
