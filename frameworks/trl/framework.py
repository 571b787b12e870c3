"""trl's entry in the registry of frameworks: GRPO with LoRA, through rlvram's own program."""

from collections.abc import Iterator

from ...protocols.batch_rules import split_problems
from ...protocols.configuration import LATER_COLUMNS, Configuration
from ...protocols.errors import Problem
from ...protocols.trainers import Framework, Metrics
from ..verl.tunables import TUNABLES

_FIXED_COLUMNS = ("algorithm", "adaptation", *sorted(LATER_COLUMNS))


def _row_problems(row: Configuration) -> Iterator[Problem]:
    place = f"configuration {row.configuration_id}"
    yield from split_problems(row, ("actor_micro_batch",))
    for name in _FIXED_COLUMNS:
        if (value := getattr(row, name)) != Configuration.model_fields[name].default:
            cause = f"has {name} {value}, which the trl trainer cannot do."
            yield Problem(place, cause, 'use trainer "verl".')
    if row.rollout_n < 2:
        yield Problem(place, "GRPO compares responses, but rollout_n is 1.", "set it to 2 or more.")


FRAMEWORK = Framework(
    launcher="rlvram.launch.trainers.trl:TrlTrainer",
    packages=("trl", "torch", "peft", "transformers", "datasets", "accelerate"),
    # Left by an outer launcher, these would make one process wait for peers that do not exist.
    unset_variables=(
        *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
        *("ACCELERATE_*", "PMI_*", "OMPI_COMM_*"),
    ),
    needs_model=True,
    tunables=TUNABLES,  # it takes the same columns as verl
    required_columns=("gpu_count", "actor_micro_batch", "train_batch_size"),
    unused_columns=(
        *("rollout_tp_size", "rollout_logprob_micro_batch", "ref_logprob_micro_batch"),
        *("max_num_seqs", "parameter_offload", "optimizer_offload"),
        *("vllm_gpu_memory_utilization", "free_cache_engine"),
    ),
    row_problems=_row_problems,
    metrics=Metrics(
        tokens_so_far=("num_tokens",),
        loss=("loss",),
        grad_norm=("grad_norm",),
        learning_rate=("learning_rate",),
        epoch=("epoch",),
        global_step=("global_step",),
    ),
)
