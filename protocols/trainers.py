"""The trainers that a protocol can name, and what planning must know of each."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from ..frameworks.verl.batch_rules import verl_problems
from ..frameworks.verl.scripts.columns import script_row_problems
from .batch_rules import trl_problems
from .configuration import REQUIRED_SETTINGS, Configuration
from .errors import Problem

OWN_COMMAND = "command"  # the name for `trainer: {command: [...]}`
OWN_SCRIPT = "script"  # the description of `trainer: verl` with a `script`


@dataclass(frozen=True)
class TrainerDescription:
    """The defaults assume nothing: no batch rules, no model, and no predictions."""

    launcher: str  # the class that builds its commands, as module:name
    required_columns: tuple[str, ...] = ("gpu_count",)  # of a table
    row_problems: Callable[[Configuration], Iterable[Problem]] = lambda _: ()
    unused_columns: tuple[str, ...] = ()
    unused_columns_by_device: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    needs_model: bool = False
    needs_data: bool = False  # each workload must be built in, or listed under `workloads`
    is_verl: bool | None = False  # what `predict` models; None if it cannot be known
    is_users_command: bool = False  # it runs in the protocol's folder, and reads any column


_OF_VLLM = ("vllm_gpu_memory_utilization", "free_cache_engine")
TRAINERS = {
    "verl": TrainerDescription(
        launcher="rlvram.launch.trainers.verl.trainer:VerlTrainer",
        required_columns=REQUIRED_SETTINGS,
        row_problems=verl_problems,
        unused_columns_by_device={"host": _OF_VLLM},
        needs_model=True,
        needs_data=True,
        is_verl=True,
    ),
    "trl": TrainerDescription(
        launcher="rlvram.launch.trainers.trl:TrlTrainer",
        required_columns=("gpu_count", "actor_micro_batch", "train_batch_size"),
        row_problems=trl_problems,
        unused_columns=(
            *("rollout_tp_size", "rollout_logprob_micro_batch", "ref_logprob_micro_batch"),
            *("max_num_seqs", "parameter_offload", "optimizer_offload", *_OF_VLLM),
        ),
        needs_model=True,
    ),
    OWN_SCRIPT: TrainerDescription(
        launcher="rlvram.launch.trainers.verl.script:ScriptTrainer",
        required_columns=(),
        row_problems=script_row_problems,
        unused_columns_by_device={"host": _OF_VLLM},
        is_verl=True,
    ),
    OWN_COMMAND: TrainerDescription(
        launcher="rlvram.launch.trainers.command:CommandTrainer",
        is_verl=None,
        is_users_command=True,
    ),
}
NAMED_TRAINERS = tuple(name for name in TRAINERS if name not in (OWN_COMMAND, OWN_SCRIPT))
