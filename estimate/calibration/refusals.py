"""What the memory model cannot predict."""

from collections.abc import Iterator

from ...frameworks.verl.stage_keys import STAGE_COLUMNS
from ...protocols.counts import counted
from ...protocols.errors import Problem
from ..gpus import unknown_gpu_problem
from ..memory.case import Case

HOST_ACCELERATOR = "host memory"
_MEASURE = "measure it instead, with `rlvram measure -- COMMAND`."
_LEAST_CAPACITY_MIB = 512


def refusals(case: Case) -> Iterator[Problem]:
    row = case.row
    place = f"configuration {row.configuration_id}"
    for model in filter(None, (case.model, case.critic_model, case.reward_model)):
        for feature in model.refusals:
            yield Problem(model.model_id, f"has {feature}, which is not modelled.", _MEASURE)
    if row.accelerator == HOST_ACCELERATOR:
        yield Problem(place, "is for host memory, and only GPU memory is modelled.", _MEASURE)
    elif not case.capacity_mib:
        yield unknown_gpu_problem(place, str(row.accelerator))
    elif case.capacity_mib < _LEAST_CAPACITY_MIB:
        cause = f"has a capacity of only {case.capacity_mib} MiB."
        yield Problem(place, cause, "give it in MiB: 40960 for a 40 GB GPU.")
    elif case.margin_limit_mib > case.capacity_mib:
        cause = f"has a margin limit above its capacity of {case.capacity_mib:,} MiB."
        yield Problem(place, cause, "lower it; 95% of the capacity is usual.")
    for kind, mean, cap in (
        ("prompt", row.mean_prompt_tokens, row.max_prompt_length),
        ("response", row.mean_response_tokens, row.max_response_length),
    ):
        if mean and mean > cap:
            cause = f"has {kind}s of {mean:,.0f} tokens on average, above their cap of {cap:,}."
            yield Problem(place, cause, f"raise max_{kind}_length.")
    for column in (name for name in row.model_extra or () if name in STAGE_COLUMNS):
        cause = f"has {column}, which only a protocol with a script can set."
        yield Problem(place, cause, "give verl's key as an override, or rename the column.")
    heads = case.model.num_attention_heads
    for column in ("rollout_tp_size", "sequence_parallel_size"):
        size = getattr(row, column)
        if row.gpu_count % size or heads % size:
            cause = (
                f"{column} {size} must divide both {counted(row.gpu_count, 'GPU')} and "
                f"{heads} attention heads."
            )
            yield Problem(place, cause, "use 1, or another common divisor.")
