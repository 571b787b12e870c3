"""Where each workload's parquet files and reward are."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ...frameworks.verl.batch_rules import rows_needed
from ...protocols.configuration import Configuration
from ...protocols.errors import Problem
from ...protocols.planning.pins import data_path
from ...protocols.planning.plan import Plan
from ...protocols.workloads import WORKLOADS
from ...slurm.site import Site
from ..environment import PAYLOAD

CODE_WORKLOADS = ("code_standard", "longer_prompt_code")
SAFE_REWARDS = PAYLOAD / "rlvram_reward.py"


@dataclass(frozen=True)
class DataFile:
    """A file that runs read."""

    name: str  # as `freeze` pins it
    path: Path


@dataclass(frozen=True)
class WorkloadFiles:
    """The data and the reward of one workload."""

    train: DataFile
    test: DataFile
    built_in: bool
    own_reward: DataFile | None = None

    def shortages(self, row: Configuration, train_rows: int, test_rows: int) -> Iterator[Problem]:
        """Name each file with too few usable prompts, which verl counts after max_samples."""
        for file, column, usable, needed in (
            (self.train, "train_max_samples", train_rows, rows_needed(row)),
            (self.test, "val_max_samples", test_rows, 1),
        ):
            if usable < needed:
                cause = (
                    f"gives {usable} prompts of at most {row.max_prompt_length} tokens at {column} "
                    f"{getattr(row, column)}, but {row.configuration_id} needs {needed}."
                )
                fix = f"raise {column} or max_prompt_length, or " + (
                    "run `rlvram prepare PROTOCOL --force`."
                    if self.built_in
                    else "put enough short prompts first in the file."
                )
                yield Problem(str(file.path), cause, fix)


def built_in_files(workload_id: str, site: Site) -> WorkloadFiles:
    names = (f"{WORKLOADS[workload_id].folder}/{split}.parquet" for split in ("train", "test"))
    train, test = (DataFile(name, site.data_folder / name) for name in names)
    return WorkloadFiles(train, test, built_in=True)


def plan_workloads(plan: Plan, site: Site) -> dict[str, WorkloadFiles]:
    """The files of the workloads that the plan's configurations use, if they have files."""

    def data_file(name: str) -> DataFile:
        return DataFile(name, data_path(name, plan, site.data_folder))

    files = {}
    for workload_id in dict.fromkeys(row.workload_id for row in plan.configurations.values()):
        if own := plan.protocol.workloads.get(workload_id):
            reward = DataFile(own.reward, plan.path.parent / own.reward) if own.reward else None
            train, test = data_file(own.train), data_file(own.test or own.train)
            files[workload_id] = WorkloadFiles(train, test, built_in=False, own_reward=reward)
        elif workload_id in WORKLOADS:
            files[workload_id] = built_in_files(workload_id, site)
    return files
