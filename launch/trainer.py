"""The interface of a trainer, which turns one configuration and seed into a command."""

import json
import os
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..protocols.configuration import Row
from ..protocols.errors import Problem
from ..protocols.planning.plan import Plan
from ..protocols.probing.records import ProbeOrders
from ..protocols.search.runs import Purpose
from ..results.store.files import create_file
from ..results.store.records import PROBE_ORDERS, FoundInput
from ..slurm.site import Site
from .linked_folders import folders_to_bind

SETTINGS, UNSEEN = "settings", "unseen"  # the kinds of FoundInput that stand for no file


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

    configuration: Row
    seed: int
    evidence: Path  # the run's folder in the campaign; every file in it is hashed when the run ends
    work: Path  # shared and private to the run, for checkpoints; not evidence; not yet created
    scratch: Path  # node-local, short and private to the run; removed after it
    variables: Mapping[str, str] = field(default_factory=dict)  # the vendor's, and RLVRAM_*
    versions: Mapping[str, str] = field(default_factory=dict)  # from Trainer.probe; empty in `plan`
    node: NodePlace = field(default_factory=NodePlace)  # only `work` is the same on all nodes
    purpose: str = "measure"  # in a search, the Purpose of its choice
    probe_orders: ProbeOrders | None = None  # only of a start-up that probes

    def write_probe_orders(self) -> None:
        """Put the orders in the head's folder. They can be too long for a variable."""
        if self.probe_orders and not self.node.rank:
            create_file(self.evidence / PROBE_ORDERS, f"{json.dumps(self.probe_orders)}\n".encode())

    @property
    def shared_secrets(self) -> Path:
        """The file for secrets that the run's nodes share. Each removes it when its part ends."""
        return self.work / "secrets.json"

    @property
    def campaign_folder(self) -> Path:
        """A container binds this in place of `work`, which does not exist when it starts."""
        return Path(os.path.commonpath([self.evidence, self.work]))

    def checkpoint_binds(self) -> list[Path]:
        """What a container must see for the run to write in `work`, if it saves checkpoints."""
        may_save = self.configuration.save_freq > 0 or self.purpose == Purpose.PROOF
        return [self.campaign_folder] if may_save else []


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
    """What a trainer found when it looked for the code, models and data that its runs load."""

    problems: list[Problem] = field(default_factory=list)  # what is missing
    notes: list[str] = field(default_factory=list)  # what cannot be judged here, and why
    found: dict[str, FoundInput] = field(default_factory=dict)  # by a name such as `verl`
    is_complete: bool = False  # a run loads nothing but what was found
    to_download: dict[str, FoundInput] = field(default_factory=dict)  # with no fingerprint yet
    framework_version: str = ""


class ScriptLaunch(NamedTuple):
    """How a user's script starts its framework, as far as reading the script tells."""

    arguments: list[str]
    variables: dict[str, str]  # those that it exports; a value is empty where it is not known
    files: list[Path]  # the script, and all that it sources or calls


class Trainer(ABC):
    """Builds and checks the commands of a plan's runs. Only `invocation` is required."""

    # True if the other nodes only serve the head, so that they are ended when its command ends.
    peers_only_serve = False

    def __init__(self, plan: Plan, site: Site) -> None:
        self.plan, self.framework = plan, plan.protocol.framework
        self.site = site.with_gpu_flags(plan.protocol.vendor.container_flags)

    @abstractmethod
    def invocation(self, run: RunContext) -> Invocation:
        """The whole command, container included. It must be quick, and write and load nothing."""

    def peer_invocation(self, run: RunContext) -> Invocation:
        """The command on each node but the head. All nodes start theirs at about the same time."""
        return self.invocation(run)

    def plan_problems(self) -> list[Problem]:
        """What is wrong with the protocol or site for this trainer, whatever the machine holds."""
        return []

    def skipped_commands(self) -> list[str]:
        """The commands of the user's own that a run will leave out."""
        return []

    def dry_run_warnings(self) -> list[str]:
        """The inputs that seem to be missing, judged without starting anything."""
        return []

    def script_launch(self) -> ScriptLaunch | None:
        """What the user's script launches, read so that every login and job sees the same."""
        return None

    def may_rewrite(self, kind: str, paths: Sequence[Path]) -> bool:
        """Whether a run may itself write this input, so that no hash of it can be held."""
        return kind == "other"  # a path of unknown use may be an output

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
        """Download the inputs that are small enough to fetch without asking, before the queue."""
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
        """Import the trainer's packages, for `doctor` alone. Raises InputError on failure."""
        return

    def slow_checks(self) -> list[SlowCheck]:
        """What else `doctor` can ask the trainer itself."""
        return []


def trainer_for(plan: Plan, site: Site) -> Trainer:
    launcher: type[Trainer] = pkgutil.resolve_name(plan.protocol.framework.launcher)
    return launcher(plan, site)
