"""The columns that set one stage of a script's step apart, and the keys that verl reads for them.

A row holds them beside the fields of `Configuration`, and only where they were given. So they
change no stored row, seal or command. A run's supervisor loads this module: no pydantic.
"""

_ROLLOUT, _REF = "actor_rollout_ref.rollout", "actor_rollout_ref.ref"

CRITIC_SECTION = "{section}"  # stands for the section of the critic's engine
# The critic's config has one of these. The first is the usual one.
CRITIC_SECTIONS = tuple(
    f"critic.{name}" for name in ("fsdp", "model.fsdp_config", "megatron", "veomni", "torchtitan")
)
_CRITIC_UPDATE_BUDGET = "critic.ppo_max_token_len_per_gpu"
_CRITIC_FORWARD_BUDGET = "critic.ppo_infer_max_token_len_per_gpu"

_WITH_OLDER_WORKERS = {
    "rollout_logprob_dynamic_bsz": [f"{_ROLLOUT}.log_prob_use_dynamic_bsz"],
    "rollout_logprob_max_tokens": [f"{_ROLLOUT}.log_prob_max_token_len_per_gpu"],
    "ref_logprob_dynamic_bsz": [f"{_REF}.log_prob_use_dynamic_bsz"],
    "ref_logprob_max_tokens": [f"{_REF}.log_prob_max_token_len_per_gpu"],
    "critic_dynamic_bsz": ["critic.use_dynamic_bsz"],
    "critic_micro_batch": ["critic.ppo_micro_batch_size_per_gpu"],
    "critic_max_tokens": [_CRITIC_UPDATE_BUDGET],
    "critic_forward_micro_batch": ["critic.forward_micro_batch_size_per_gpu"],
    "critic_forward_max_tokens": ["critic.forward_max_token_len_per_gpu"],
    "critic_parameter_offload": [f"{CRITIC_SECTION}.param_offload"],
    "critic_optimizer_offload": [f"{CRITIC_SECTION}.optimizer_offload"],
    "critic_mini_batch_size": ["critic.ppo_mini_batch_size"],
    "generation_batch_size": ["data.gen_batch_size"],
    "max_num_batched_tokens": [f"{_ROLLOUT}.max_num_batched_tokens"],
}
# From 0.8, verl validates the critic's older keys but never reads them. The trainer hands the
# critic's engine only two token budgets, and the engine's own section decides the rest.
_WITH_ENGINE_WORKERS = _WITH_OLDER_WORKERS | {
    "critic_dynamic_bsz": [f"{CRITIC_SECTION}.use_dynamic_bsz"],
    "critic_micro_batch": [f"{CRITIC_SECTION}.micro_batch_size_per_gpu"],
    "critic_forward_micro_batch": [f"{CRITIC_SECTION}.infer_micro_batch_size_per_gpu"],
    "critic_forward_max_tokens": [_CRITIC_FORWARD_BUDGET],
}
# The V1 trainer updates the critic with the forward pass's budget. The other key is set too,
# since a recipe may start the legacy trainer whatever trainer.use_v1 says.
_WITH_V1 = _WITH_ENGINE_WORKERS | {
    "critic_max_tokens": [_CRITIC_FORWARD_BUDGET, _CRITIC_UPDATE_BUDGET]
}
OLDER_WORKERS, LEGACY_TRAINER, V1_TRAINER = "older workers", "legacy trainer", "v1 trainer"
# By what runs the step: the keys that each column sets. verl reads the first.
STAGE_KEYS = {
    OLDER_WORKERS: _WITH_OLDER_WORKERS,
    LEGACY_TRAINER: _WITH_ENGINE_WORKERS,
    V1_TRAINER: _WITH_V1,
}
STAGE_COLUMNS = tuple(_WITH_OLDER_WORKERS)
STAGE_SWITCHES = tuple(name for name in STAGE_COLUMNS if name.endswith(("_bsz", "_offload")))
# verl's classes accept these keys, but its YAML files lack them. Each has its class's default.
UNLISTED_KEYS: dict[str, bool | int | None] = {
    f"{CRITIC_SECTION}.use_dynamic_bsz": True,
    f"{CRITIC_SECTION}.micro_batch_size_per_gpu": None,
    f"{CRITIC_SECTION}.infer_micro_batch_size_per_gpu": None,
    _CRITIC_FORWARD_BUDGET: 32768,
    "data.gen_batch_size": None,
}
# Unless a script sets it apart, each of these copies another column's value.
LEADERS = {
    "rollout_logprob_dynamic_bsz": "use_dynamic_bsz",
    "ref_logprob_dynamic_bsz": "use_dynamic_bsz",
    "rollout_logprob_max_tokens": "max_tokens_per_gpu",
    "ref_logprob_max_tokens": "max_tokens_per_gpu",
}
OLDER_WORKERS_LEADERS = LEADERS | {
    "critic_dynamic_bsz": "use_dynamic_bsz",
    "critic_forward_micro_batch": "critic_micro_batch",
    "critic_forward_max_tokens": "critic_max_tokens",
}


def stage_keys(column: str, runner: str, critic_section: str) -> list[str]:
    """The keys that a column sets. `runner` is one of those in STAGE_KEYS."""
    return [key.replace(CRITIC_SECTION, critic_section) for key in STAGE_KEYS[runner][column]]


def is_unlisted(key: str, critic_section: str) -> bool:
    """Whether an override of the key needs ++, since verl's YAML files may lack it."""
    return any(key == each.replace(CRITIC_SECTION, critic_section) for each in UNLISTED_KEYS)
