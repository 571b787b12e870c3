"""What every trainer is: a way to turn one configuration and seed into a command."""

import os
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..protocols.configuration import Configuration
from ..protocols.errors import Problem
from ..protocols.planning.plan import Plan
from ..results.store.records import FoundInput
from ..slurm.site import Site
from .linked_folders import folders_to_bind


@dataclass(frozen=True)
class NodePlace:
    """Which of a run's nodes this is. The head, of rank 0, runs the trainer's own command."""

    rank: int = 0
    count: int = 1
    address: str = "127.0.0.1"  # its own, at which the job's other nodes reach it
    head_address: str = "127.0.0.1"


@dataclass(frozen=True)
class RunContext:
    """One run. For `plan`, the folders are placeholders that do not exist."""

    configuration: Configuration
    seed: int
    evidence: Path  # the run's folder in the campaign; every file in it is hashed when the run ends
    work: Path  # shared and private to the run, for checkpoints; not evidence; not yet created
    scratch: Path  # node-local, short and private to the run; removed after it
    variables: Mapping[str, str] = field(default_factory=dict)  # the vendor's, and RLVRAM_*
    versions: Mapping[str, str] = field(default_factory=dict)  # from Trainer.probe; empty in `plan`
    node: NodePlace = field(default_factory=NodePlace)  # only `work` is the same on all nodes

    @property
    def shared_secrets(self) -> Path:
        """A file for what only the run's nodes may know. Each removes it when its part ends."""
        return self.work / "secrets.json"

    def checkpoint_binds(self) -> list[Path]:
        """A bind must exist, so a container gets the campaign, and the trainer creates `work`."""
        saves = self.configuration.save_freq > 0
        return [Path(os.path.commonpath([self.evidence, self.work]))] if saves else []


@dataclass(frozen=True)
class Invocation:
    """A command, with where and how to start it."""

    argv: list[str]
    variables: dict[str, str]  # set on top of the inherited environment, and recorded
    cwd: Path
    unset: tuple[str, ...] = ()  # patterns of inherited variables to drop, such as RAY_*


class SlowCheck(NamedTuple):
    """A row of `doctor` that starts the trainer's environment."""

    name: str
    when_ok: str
    problems: Callable[[], list[Problem]]
    needs_inputs: bool = False


@dataclass(frozen=True)
class Inputs:
    """What a trainer found of the things that its runs load."""

    problems: list[Problem] = field(default_factory=list)  # what is missing
    notes: list[str] = field(default_factory=list)  # what cannot be judged here, and why
    found: dict[str, FoundInput] = field(default_factory=dict)  # by a name such as `verl`
    is_complete: bool = False  # a run loads nothing but what was found
    to_download: dict[str, FoundInput] = field(default_factory=dict)  # with no fingerprint yet
    verl_version: str = ""


class Trainer(ABC):
    """Only `invocation` is required. The other methods feed `plan`, `freeze` and `doctor`."""

    # Whether the command on the other nodes only serves the head's, and is ended when that ends.
    peers_only_serve = False

    def __init__(self, plan: Plan, site: Site) -> None:
        self.plan = plan
        self.site = site.with_gpu_flags(plan.protocol.vendor.container_flags)

    @abstractmethod
    def invocation(self, run: RunContext) -> Invocation:
        """The whole command, container included. Quick, writes nothing, needs no data."""

    def peer_invocation(self, run: RunContext) -> Invocation:
        """The command on each node but the head. All nodes start theirs at about the same time."""
        return self.invocation(run)

    def plan_problems(self) -> list[Problem]:
        """What is wrong with the protocol or site for this trainer, whatever the machine holds."""
        return []

    def skipped_commands(self) -> list[str]:
        """The commands of the user's own that a run will leave out."""
        return []

    def input_files(self) -> dict[str, Path]:
        """The data files that runs read, by the names under which `freeze` pins them."""
        return {}

    def code_files(self) -> dict[str, Path]:
        """The user's own code that runs execute, by the names under which `freeze` pins it."""
        return {}

    def input_folders(self) -> list[Path]:
        """The folders that runs may read any file of, such as a model's."""
        return []

    @cached_property
    def input_binds(self) -> list[Path]:
        """What a container must see of the inputs and the code, wherever their links lead."""
        if not self.site.container:
            return []
        files = [*self.input_files().values(), *self.code_files().values()]
        folders = self.input_folders()
        return folders_to_bind([*files, *folders], searched=folders)

    def fetch(self) -> None:
        """Download what can be fetched unasked, before anything is submitted."""
        return

    def missing_inputs(self) -> list[Problem]:
        """Data, model and programs that are not there. Only looks at files."""
        return []

    def look_at_inputs(self, in_allocation: bool) -> Inputs:
        """Find the inputs that only the trainer's own environment can name. May take seconds."""
        return Inputs()

    def probe(self) -> dict[str, str]:
        """Package versions where the trainer runs. Raises InputError if it cannot run there.

        Every allocation calls this before it takes its claim, so it imports nothing heavy.
        """
        return {}

    def try_imports(self) -> None:
        """For `doctor`, after `probe`: too slow for an allocation. Raises InputError on failure."""
        return

    def slow_checks(self) -> list[SlowCheck]:
        """What else `doctor` can ask the trainer itself."""
        return []


def trainer_for(plan: Plan, site: Site) -> Trainer:
    launcher: type[Trainer] = pkgutil.resolve_name(plan.protocol.framework.launcher)
    return launcher(plan, site)
