"""Refuse, before the queue, the overrides and sizes that verl would refuse only after start-up.

A plan does not know verl's release, so it must suit all the supported ones. An override of
`trainer.use_v1`, a key that only 0.9 has, narrows that to one trainer.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ...protocols.batch_rules import divisors
from ...protocols.configuration import Configuration
from ...protocols.errors import Problem
from ...protocols.planning.plan import Plan
from .keys import (
    ACTOR,
    LATER_KEYS,
    MICRO_BATCHES,
    RAY_INIT,
    REF,
    ROLLOUT,
    STACK_KEYS,
    STORAGE_UNITS,
    TOTAL_EPOCHS,
    USE_V1,
    VERL_DEFAULTS,
    VLLM,
    winning_key,
)
from .launched import (
    AGENT_WORKERS,
    BUCKET_MIB,
    COLUMN_DEFAULTS,
    DEFAULT_AGENT_WORKERS,
    LAYERED_SUMMON,
    has_dummy_weights,
    is_layered,
    model_shape,
    overridden_columns,
    with_columns,
)
from .overrides import Overrides

if TYPE_CHECKING:
    from .scripts.reading import Script

BATCHED_TOKENS = STACK_KEYS["max_num_batched_tokens"]
DYNAMIC_BATCH = LATER_KEYS["use_dynamic_bsz"]
TOKEN_BUDGET = LATER_KEYS["max_tokens_per_gpu"]
SEQUENCE_PARALLEL = LATER_KEYS["sequence_parallel_size"]
_MERGES_ADAPTERS = STACK_KEYS["merge_adapters"]
SHARDS = STACK_KEYS["fsdp_size"]
ROLLOUT_DATA_PARALLEL = f"{ROLLOUT}.data_parallel_size"

# verl's own defaults. They are the same in each release that has the key, as a test checks.
DEFAULTS = {
    AGENT_WORKERS: DEFAULT_AGENT_WORKERS,
    **{key: int(VERL_DEFAULTS[key]) for key in (BUCKET_MIB, BATCHED_TOKENS, TOKEN_BUDGET)},
    STORAGE_UNITS: 8,
}

_COUNT = (r"[1-9][\d_]*", "a whole number above 0")
# Key -> (a pattern for the values that work, the same in words).
_CHOICES = {
    **dict.fromkeys((*DEFAULTS, SEQUENCE_PARALLEL, ROLLOUT_DATA_PARALLEL), _COUNT),
    **dict.fromkeys(("reward.num_workers", f"{ACTOR}.ppo_epochs", "trainer.total_epochs"), _COUNT),
    BATCHED_TOKENS: (f"{_COUNT[0]}|null", _COUNT[1]),
    SHARDS: (f"-?{_COUNT[0]}", "-1, or a divisor of gpu_count"),
    f"{ACTOR}.kl_loss_type": (r"(kl|k[123]|abs|mse|low_var_kl)\+?", "kl, abs, mse or low_var_kl"),
    f"{ROLLOUT}.mode": ("(?!sync$).*", "async"),
    f"{ROLLOUT}.pipeline_model_parallel_size": ("1", "1"),
}
# vLLM checks these in each request. verl 0.9 catches the error, and the step has no rollouts.
_SAMPLING: dict[str, tuple[Callable[[float], bool], str]] = {
    "temperature": (lambda value: value < 0 or value > 2, "0 to 2"),
    "top_p": (lambda value: value <= 0 or value > 1, "a value above 0, and at most 1"),
    "top_k": (lambda value: value < -1, "-1 or more"),
}

_Rows = Iterable[Configuration]
_Findings = Iterable[tuple[str, str]]  # a cause and its fix


def limit_problems(
    rows: _Rows, given: Overrides, place: str, device: str, nodes: int = 1
) -> Iterator[Problem]:
    """What the overrides at `place` rule out, by themselves or with a configuration."""
    if bad_values := [Problem(place, *found) for found in _bad_values(given)]:
        yield from bad_values
        return  # the other rules compute with them
    rows = list(rows)
    for column, value in overridden_columns(given).items():
        # A column that has its default in every row may never have been written, so it gives way.
        if {getattr(row, column) for row in rows} not in ({value}, {COLUMN_DEFAULTS[column]}):
            cause = f"makes {column} {value} in every run, against the configurations."
            yield Problem(place, cause, "remove the override, or the column.")
    whole = {row.configuration_id: with_columns(given, row) for row in rows}
    combined = (x for row in rows for x in _combinations(row, whole[row.configuration_id], device))
    yield from (Problem(place, *found) for found in dict.fromkeys(combined))

    def findings(row: Configuration) -> _Findings:
        for rule in (_weight_sync, _parallel_sizes, _batches, _token_budgets, _vllm):
            yield from rule(row, whole[row.configuration_id])
        yield from _ray_resources(row.gpu_count // nodes, whole[row.configuration_id])

    yield from _row_problems(rows, findings)


def model_problems(rows: _Rows, given: Overrides, folders: Mapping[str, Path]) -> Iterator[Problem]:
    """What the models' config.json files rule out, for those that are on disk."""
    replaced = {key.rpartition(".")[2] for key in given.texts if "override_config." in key}
    shapes = {}
    for name, folder in folders.items():
        shape = model_shape(folder)
        shapes[name] = {key: size for key, size in shape.items() if key not in replaced}
    on_disk = (row for row in rows if shapes[str(row.model_id)])
    return _row_problems(
        on_disk, lambda row: _model(row, with_columns(given, row), shapes[str(row.model_id)])
    )


def peft_problems(rows: _Rows, given: Overrides) -> Iterator[Problem]:
    """Refuse layered summon. Call it for the release's `first_incompatible_peft` and later."""
    cause = "with this verl and peft, layered summon would silently send vLLM no adapters."
    fix = f"install peft 0.20 or older, or set {LAYERED_SUMMON}=False in verl_overrides."
    affected = [row for row in rows if is_layered(row, given) and not given.flag(_MERGES_ADAPTERS)]
    return _row_problems(affected, lambda _: [(cause, fix)])


def idle_goal_problems(plan: Plan, script: "Script | None" = None) -> Iterator[Problem]:
    """Refuse a search that maximizes a column which verl ignores, since any value would fit."""
    if plan.protocol.search is None:
        return
    # These load the bash reader, which most plans do without.
    from .scripts.batches import Batches, why_idle
    from .scripts.columns import row_columns
    from .scripts.settings import script_settings

    goal, rows = plan.protocol.search.maximize, plan.configurations.values()
    if script is None:
        idle = {True: MICRO_BATCHES, False: ("max_tokens_per_gpu",)}
        switches = (bool(row.use_dynamic_bsz) for row in rows)
        reasons = (f"with use_dynamic_bsz {on}" if goal in idle[on] else None for on in switches)
    else:
        settings = script_settings(script, *plan.protocol.verl_overrides)
        if settings.is_partial:
            return  # a config that could not be read may set the switch
        reasons = (why_idle(Batches(settings, row_columns(row)), goal) for row in rows)
    if why := next(filter(None, reasons), None):
        cause = f"names {goal}, which has no effect {why}."
        yield Problem("search.maximize", cause, "name another column, or change that setting.")


def _row_problems(rows: _Rows, rule: Callable[[Configuration], _Findings]) -> Iterator[Problem]:
    """Apply a rule to each row. Rows with the same finding share one problem."""
    names: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for found in rule(row):
            names.setdefault(found, []).append(row.configuration_id)
    for found, (first, *others) in names.items():
        more = f" and {len(others)} more" if others else ""
        yield Problem(f"configuration {first}{more}", *found)


def _bad_values(given: Overrides) -> _Findings:
    for key, (pattern, wanted) in _CHOICES.items():
        text = given.texts.get(key)
        if text is not None and "${" not in text and not re.fullmatch(pattern, text):
            yield f"verl cannot run with {key}={text}.", f"use {wanted}."
    for name, (outside, wanted) in _SAMPLING.items():
        if outside(given.number(key := f"{ROLLOUT}.{name}")):
            yield f"vLLM refuses every request with {key}={given.texts[key]}.", f"use {wanted}."


def _combinations(row: Configuration, given: Overrides, device: str) -> _Findings:
    dynamic, logprob_key = given.flag(DYNAMIC_BATCH), f"{ROLLOUT}.log_prob_use_dynamic_bsz"
    if given.flag(logprob_key, dynamic) != dynamic:
        yield f"{logprob_key} differs from {DYNAMIC_BATCH}.", "remove it; it follows the actor's."
    unpadded_key = STACK_KEYS["remove_padding"]
    if given.number(SEQUENCE_PARALLEL) > 1 and not given.flag(unpadded_key, True):
        yield f"{SEQUENCE_PARALLEL} above 1 needs {unpadded_key}.", "remove one of the two."
    # With num_gpus, Ray counts GPUs that need not exist.
    may_be_cpu = device == "host" or f"{RAY_INIT}.num_gpus" in given.texts
    if not may_be_cpu and given.texts.get(f"{ROLLOUT}.dtype") in ("float32", "float"):
        cause = f"{ROLLOUT}.dtype is 32 bits wide, which vLLM's LoRA kernels refuse on a GPU."
        if row.lora_rank and not given.flag(_MERGES_ADAPTERS):
            yield cause, "use bfloat16 or float16."
    for name in ("prompt_length", "response_length"):
        if abs(given.number(key := f"{ROLLOUT}.{name}") - getattr(row, f"max_{name}")) > 0:
            yield f"{key} would contradict the column max_{name}.", "remove it; it follows that."
    pool_key = "reward.reward_model.enable_resource_pool"
    if given.flag(pool_key):
        yield f"{pool_key} asks for GPUs beyond the run's own.", "remove it."


def _weight_sync(row: Configuration, given: Overrides) -> _Findings:
    if not is_layered(row, given) or given.flag(_MERGES_ADAPTERS):
        return
    fix = f"set layered_summon to false, or {LAYERED_SUMMON}=False in verl_overrides."
    unsharded = row.gpu_count == 1 or given.number(SHARDS) == 1
    if unsharded and given.texts.get(LATER_KEYS["strategy"], "fsdp") == "fsdp":
        yield "layered summon fails in the first weight sync when the actor is on one shard.", fix
    if has_dummy_weights(given):
        yield "layered summon cannot send the base weights that load_format=dummy leaves out.", fix


def _parallel_sizes(row: Configuration, given: Overrides) -> _Findings:
    replica = row.rollout_tp_size * given.number(ROLLOUT_DATA_PARALLEL, 1)
    shards = given.number(SHARDS)
    sizes = {
        SEQUENCE_PARALLEL: given.number(SEQUENCE_PARALLEL),
        SHARDS: shards if 0 < shards < row.gpu_count else 1,  # any other means all the GPUs
        f"rollout_tp_size × {ROLLOUT_DATA_PARALLEL}": replica,
    }
    for name, size in sizes.items():
        if row.gpu_count % size > 0:
            cause = f"{name} is {size:.0f}, which does not divide gpu_count {row.gpu_count}."
            yield cause, "change it, or gpu_count."
    experts = given.number(key := f"{ROLLOUT}.expert_parallel_size")
    if experts > 1 and abs(experts - replica) > 0:
        yield f"{key} is not rollout_tp_size × data_parallel_size.", f"use 1 or {replica:.0f}."


def _batches(row: Configuration, given: Overrides) -> _Findings:
    sequences = row.train_batch_size * row.rollout_n
    if sequences % given.number(AGENT_WORKERS) > 0 and not given.flag(USE_V1):
        cause = f"{AGENT_WORKERS} does not divide train_batch_size × rollout_n = {sequences}."
        yield cause, f"remove the override, or on verl 0.9 add {USE_V1}=True."
    generated = given.number("data.gen_batch_size")
    if generated > 0 and row.train_batch_size % generated:
        cause = f"data.gen_batch_size does not divide train_batch_size {row.train_batch_size}."
        yield cause, "remove the override."
    batches = row.train_max_samples // row.train_batch_size
    epochs = given.number("trainer.total_epochs", TOTAL_EPOCHS)
    if 0 < batches * epochs < row.total_training_steps:
        cause = f"trainer.total_epochs ends the run before step {row.total_training_steps}."
        yield cause, f"set it to {math.ceil(row.total_training_steps / batches)} or more."


def _token_budgets(row: Configuration, given: Overrides) -> _Findings:
    """A dynamic batch must hold the longest sequence, which 0.7.1 counts with its padding."""
    if not given.flag(DYNAMIC_BATCH):
        return
    longest = row.max_prompt_length + row.max_response_length
    # With V1 only real tokens count, so refuse just what no full response could fit.
    needed = row.max_response_length + 1 if given.flag(USE_V1) else longest
    parallel = given.number(SEQUENCE_PARALLEL, 1)
    for key in (TOKEN_BUDGET, *(f"{x}.log_prob_max_token_len_per_gpu" for x in (ROLLOUT, REF))):
        budget = given.number(key, DEFAULTS.get(key, math.nan))
        if budget * parallel < needed:
            cause = f"{key} {budget:.0f} cannot hold a sequence of {longest} tokens."
            where = "as max_tokens_per_gpu" if row.use_dynamic_bsz else "in verl_overrides"
            yield cause, f"set it to {math.ceil(longest / parallel)} or more {where}."


def _vllm(row: Configuration, given: Overrides) -> _Findings:
    if row.vllm_gpu_memory_utilization == 1:
        cause = "vLLM needs its whole share free, but the actor is on the device before it."
        yield cause, "set vllm_gpu_memory_utilization below 1."
    key = winning_key("max_num_batched_tokens", given.texts)
    tokens = given.number(key, DEFAULTS[BATCHED_TOKENS])
    floors = {"max_num_seqs": row.max_num_seqs}
    # verl makes room when its own key turns chunked prefill off, but not when vLLM's does.
    if not given.flag(f"{VLLM}.enable_chunked_prefill", True):
        floors["max_model_len"] = row.max_model_len
    for column, floor in floors.items():
        if tokens < floor:
            cause = f"vLLM refuses max_num_batched_tokens {tokens:.0f} with {column} {floor}."
            yield cause, f"set it to {floor} or more in verl_overrides, or lower {column}."


def _ray_resources(gpus: int, given: Overrides) -> _Findings:
    """verl takes three CPUs for each GPU, one for its driver, and with V1 one a storage unit."""
    units = given.number(STORAGE_UNITS, DEFAULTS[STORAGE_UNITS]) if given.flag(USE_V1, True) else 0
    for name, needed in (("num_cpus", 3 * gpus + 1 + units), ("num_gpus", gpus)):
        if given.number(key := f"{RAY_INIT}.{name}") < needed:
            cause = f"{key} is below the {needed:.0f} that verl reserves, so it would never start."
            yield cause, "raise it, or remove the override."


def _model(row: Configuration, given: Overrides, shape: Mapping[str, int]) -> _Findings:
    positions = shape.get("max_position_embeddings", row.max_model_len)
    if row.max_model_len > positions:
        cause = f"max_model_len {row.max_model_len} is beyond the model's {positions} positions."
        yield cause, f"keep it, and prompt + response length, at {positions} or less."
    if not (heads := shape.get("num_attention_heads")):
        return
    kv_heads = shape.get("num_key_value_heads", heads)

    def splits(size: float) -> bool:
        """Whether `size` GPUs can share the heads. Key-value heads may be repeated to fit."""
        return heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)

    sizes = {
        "rollout_tp_size": row.rollout_tp_size,
        SEQUENCE_PARALLEL: given.number(SEQUENCE_PARALLEL),
    }
    for name, size in sizes.items():
        if size > 1 and not splits(size):
            cause = (
                f"{name} {size:.0f} cannot split the model's {heads} attention heads and "
                f"{kv_heads} key-value heads."
            )
            yield cause, f"use one of {divisors(row.gpu_count, splits)}."
