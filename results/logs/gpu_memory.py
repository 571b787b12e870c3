"""A GPU ran out of memory: what to change."""

from ...protocols.vocabulary import Stage
from .gpu_figures import capacity_gib, held_by_others_gib
from .log_rule import Situation, Work
from .settings import Settings, choices

_ROLLOUT, _REF = "actor_rollout_ref.rollout", "actor_rollout_ref.ref"
CACHE_TOO_SMALL = "The rollout engine's share of the GPU is too small for its cache."
_UTILIZATION = "vllm_gpu_memory_utilization"
_LEAST_UTILIZATION, _MOST_UTILIZATION = 0.1, 0.95
_AMPLE_UTILIZATION = 0.8
_NOTABLE_SHARE = 0.15  # of a GPU; the contexts of a run's own processes take less
_WHOSE = "nvidia-smi (rocm-smi on AMD)"
_CHECK_GPU = f"Check with {_WHOSE} that no other job, or what is left of a run, holds the GPU."


def by_stage(situation: Situation) -> str:
    """For a message that tells no more than that an allocation failed."""
    return _by_work(situation) or _in_stage(situation)


def cache_too_small(situation: Situation) -> str:
    s = situation.settings
    changes = choices(
        s.raise_to(_UTILIZATION, _MOST_UTILIZATION),
        s.lower("max_model_len", least=_sequence_tokens(s)),
        s.turn_on("parameter_offload") if s.text("parameter_offload") else "",
        _spread_engine(s),
    )
    check = f" {_CHECK_GPU}" if s.number(_UTILIZATION) >= _AMPLE_UTILIZATION else ""
    return f"{CACHE_TOO_SMALL} {changes}{check}"


def pool_ran_out(situation: Situation) -> str:
    s = situation.settings
    more = s.raise_to(_UTILIZATION, _MOST_UTILIZATION)
    changes = choices(more, s.lower("max_num_seqs"), _spread_engine(s))
    return f"SGLang's pool of tokens, which is its mem_fraction_static, ran out. {changes}"


def budget_not_free(situation: Situation) -> str:
    return f"vLLM asked for more than was free. {_make_room(situation.settings)} {_CHECK_GPU}"


def warm_up(situation: Situation) -> str:
    s = situation.settings
    changes = choices(s.lower("max_num_seqs"), _shrink_engine(s)) or choices(_more_gpus(s))
    return f"vLLM's warm-up did not fit. {changes}"


def graph_capture(situation: Situation) -> str:
    s = situation.settings
    changes = choices(_shrink_engine(s), s.lower("max_num_seqs"), s.turn_on("enforce_eager"))
    return f"The rollout engine's CUDA graphs did not fit. {changes or choices(_more_gpus(s))}"


def engine_weights(situation: Situation) -> str:
    s = situation.settings
    changes = choices(_spread_engine(s), s.turn_on("parameter_offload"))
    return f"The rollout engine's copy of the weights did not fit. {changes}"


def wake_up(situation: Situation) -> str:
    changes = _make_room(situation.settings, situation.settings.turn_on("optimizer_offload"))
    if "TrainRayActor" in situation.line:  # slime pauses its trainer in the same way
        return f"The actor could not take its memory back from the rollout engine. {changes}"
    return f"The rollout engine could not take its memory back from the actor. {changes}"


def _by_work(situation: Situation) -> str:
    s, work = situation.settings, situation.work
    if work is Work.GRAPH_CAPTURE:
        return graph_capture(situation)
    if work is Work.PROFILING:  # the cache comes later, so the engine's share plays no part
        tokens = s.lower("max_num_batched_tokens", least=_sequence_tokens(s))
        changes = choices(
            tokens, s.lower("max_num_seqs"), s.turn_on("parameter_offload"), _spread_engine(s)
        )
        return f"vLLM's trial of its largest batch did not fit. {changes}"
    if work is Work.LOADING_ENGINE and situation.stage == Stage.INITIALIZING:
        return engine_weights(situation)
    if work is Work.BUILDING_ACTOR:
        in_16_bits = s.uses_megatron or "16" in s.text("model_dtype")
        halve = "" if in_16_bits else s.change("in_16_bits")
        changes = choices(_more_gpus(s), halve, "use a smaller model")
        return f"The model's weights did not fit. {changes}"
    if work is Work.BROADCASTING_STATE:
        changes = choices("use torch 2.7 or later", s.change("use_fsdp_1"), _more_gpus(s))
        return (
            "FSDP2 was loading the full state dict, which torch 2.6 and older can keep whole on a "
            f"GPU although the shards would fit. {changes}"
        )
    if work is Work.GENERATING_WITHOUT_ENGINE and not s.is_verl:
        batch = "evaluation_batch" if situation.stage == Stage.VALIDATION else "generation_batch"
        changes = choices(s.lower(batch), s.lower("max_response_length"), "generate with vLLM")
        return f"The KV cache of the sequences that are generated at once did not fit. {changes}"
    if work is Work.OPTIMIZER or (work is Work.RELOADING and situation.stage != Stage.WEIGHT_SYNC):
        # Offloading between stages does not help: verl brings everything back for the step.
        what = "The optimizer's state" if work is Work.OPTIMIZER else "The model's weights"
        changes = choices(
            _free_engine(s),
            _more_gpus(s),
            _train_less(s),
            _keep_on_host(s),
            s.change("smaller_optimizer"),
        )
        return f"{what} did not fit, and smaller batches would not change that. {changes}"
    if work is Work.CRITIC_STATE:
        changes = choices(_free_engine(s), _more_gpus(s), f"use a smaller {s['critic_model']}")
        return f"The critic's weights and optimizer did not fit, whatever the batch. {changes}"
    if work is Work.CRITIC_UPDATE:
        batch = _smaller_batch(s, "critic.ppo_micro_batch_size_per_gpu", "critic.", "ppo_")
        return f"The critic's update did not fit. {_smaller_pass(s, batch)}"
    if work is Work.CRITIC_VALUES:
        batch = _smaller_batch(s, "critic.forward_micro_batch_size_per_gpu", "critic.", "forward_")
        return f"The critic's forward pass did not fit. {_smaller_pass(s, batch)}"
    if work is Work.REWARD_MODEL:
        section = "reward_model."
        batch = _smaller_batch(s, f"{section}micro_batch_size_per_gpu", section, "forward_")
        return f"The reward model's pass did not fit. {choices(batch, _more_gpus(s))}"
    return ""


def _in_stage(situation: Situation) -> str:
    s, stage = situation.settings, situation.stage
    actor_batch = _smaller_batch(s, "actor_micro_batch", "actor_rollout_ref.actor.", "ppo_")
    if stage == Stage.INITIALIZING:
        changes = choices(_shrink_idle_engine(s), s.turn_on("parameter_offload"), _more_gpus(s))
        return f"The models did not fit at the start. {changes}"
    # The logits take tokens × vocabulary, and are often the largest tensor of a pass.
    logits = [s.turn_on("use_fused_kernels"), s.change("chunk_logits")]
    logits = logits if situation.work is Work.LOGITS else []
    if stage == Stage.VALIDATION and s.change("evaluation_batch"):
        changes = choices(s.lower("evaluation_batch"), s.change("evaluate_in_parts"), *logits)
        return f"The evaluation did not fit. {changes or choices(_more_gpus(s))}"
    if stage in (Stage.ROLLOUT, Stage.VALIDATION):
        changes = choices(
            _shrink_engine(s), s.lower("max_num_seqs"), s.turn_on("parameter_offload")
        )
        return f"Generation needs room beside the engine's cache. {changes or _make_room(s)}"
    if stage == Stage.ACTOR_LOGPROB:
        batch = _smaller_batch(s, "rollout_logprob_micro_batch", f"{_ROLLOUT}.log_prob_")
        return _smaller_pass(s, batch, *logits)
    if stage == Stage.REFERENCE_LOGPROB:
        batch = _smaller_batch(s, "ref_logprob_micro_batch", f"{_REF}.log_prob_")
        return _smaller_pass(s, batch, *logits)
    if stage == Stage.ACTOR_UPDATE or logits:
        return _smaller_pass(s, actor_batch, *logits, _recompute(s))
    if stage == Stage.WEIGHT_SYNC:
        return f"The actor's and the rollout engine's weights share the GPU here. {_make_room(s)}"
    if stage == Stage.CHECKPOINT:
        changes = choices(
            _free_engine(s), s.change("save_less"), _shrink_idle_engine(s), _more_gpus(s)
        )
        return f"A checkpoint needs room for the gathered weights, whatever the batch. {changes}"
    changes = choices(
        actor_batch and f"{actor_batch} if it was in the actor update",
        _shrink_engine(s) and f"{_shrink_engine(s)} if it was in the rollout or the weight sync",
        _free_engine(s),
        _more_gpus(s),
    )
    return f"A GPU ran out of memory. {changes}"


def _smaller_batch(s: Settings, micro_batch: str, section: str, budget_prefix: str = "") -> str:
    """With dynamic batches, a budget of tokens takes the place of the micro batch."""
    dynamic = s.text(f"{section}use_dynamic_bsz") or s.text("use_dynamic_bsz")
    if dynamic != "true":
        return s.lower_micro_batch(micro_batch)
    budget = f"{section}{budget_prefix}max_token_len_per_gpu"
    inherits = section.endswith("log_prob_") and not s.text(budget)
    tokens = s.number("max_tokens_per_gpu" if inherits else budget)
    if tokens * max(1, s.number("sequence_parallel_size")) <= _sequence_tokens(s):
        return ""  # verl refuses a budget that is less than one sequence
    return f"lower {budget} (it must still hold one prompt and response)"


def _smaller_pass(s: Settings, batch: str, *more: str) -> str:
    usual = [_free_engine(s), *more, s.turn_back_on("remove_padding"), s.change("sleep_engine")]
    if batch:
        return choices(batch, *usual, _more_gpus(s))
    changes = choices(
        *usual,
        s.lower("max_response_length"),
        _split_sequences(s),
        s.turn_on("use_fused_kernels"),
        _more_gpus(s),
    )
    return f"Even one sequence at a time did not fit. {changes}"


def _split_sequences(s: Settings) -> str:
    megatrons = "actor_rollout_ref.actor.megatron.context_parallel_size"
    change = s.raise_to(
        megatrons if s.uses_megatron else "sequence_parallel_size", s.number("gpu_count")
    )
    if change and s.is_on("use_dynamic_bsz"):  # verl multiplies the budget by this size
        return f"{change} and divide each max_token_len_per_gpu by as much"
    return change


def _make_room(s: Settings, *more: str) -> str:
    return choices(_shrink_engine(s), s.turn_on("parameter_offload"), *more, _more_gpus(s))


def _shrink_engine(s: Settings) -> str:
    return s.lower(_UTILIZATION, least=_LEAST_UTILIZATION)


def _shrink_idle_engine(s: Settings) -> str:
    """Where nothing shows that the run has an engine on this GPU."""
    return _shrink_engine(s) and _shrink_engine(s) + s.change("if_engine_shares")


def _recompute(s: Settings) -> str:
    """Only verl is known to have it on by default."""
    name = "gradient_checkpointing"
    return s.turn_back_on(name) if s.is_verl or s.text(name) else f"{s.turn_on(name)} if it is off"


def _free_engine(s: Settings) -> str:
    return s.turn_back_on("free_cache_engine")


def _spread_engine(s: Settings) -> str:
    both = f"raise {s['gpu_count']} together with {s['rollout_tp_size']}"
    return s.raise_to("rollout_tp_size", s.number("gpu_count")) or both


def _more_gpus(s: Settings) -> str:
    return s.change("more_gpus")


def _train_less(s: Settings) -> str:
    if s.number("lora_rank") > 0:
        return s.lower("lora_rank")
    return s.change("use_lora")


def _keep_on_host(s: Settings) -> str:
    if not s.is_verl or s.uses_megatron or s.is_on("offload_policy"):
        return ""
    needs = "" if s.text("strategy") == "fsdp2" else f" with {s['strategy']}=fsdp2"
    return s.turn_on("offload_policy") + needs


def _sequence_tokens(s: Settings) -> float:
    return s.number("max_prompt_length") + s.number("max_response_length")


def other_processes(situation: Situation) -> str:
    """Only a check: verl's own rollout engine and workers are other processes on the GPU too."""
    s, whole_gib = situation.settings, capacity_gib(situation.line)
    held_gib = held_by_others_gib(situation.line)
    asleep = situation.stage in (Stage.ACTOR_LOGPROB, Stage.REFERENCE_LOGPROB, Stage.ACTOR_UPDATE)
    engine_share = 0 if asleep and not s.is_off("free_cache_engine") else s.number(_UTILIZATION)
    if not held_gib > (max(0, engine_share) + _NOTABLE_SHARE) * whole_gib:
        return ""
    return (
        f"Other processes held {held_gib:.1f} of the GPU's {whole_gib:.1f} GiB. They may be "
        f"this run's own rollout engine and workers; check with {_WHOSE} whether one belongs to "
        "another job or an earlier run, and if so, free the GPU."
    )
