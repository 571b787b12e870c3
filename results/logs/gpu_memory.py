"""What to change when a GPU ran out of memory."""

from ...frameworks.log_settings import Settings
from ...frameworks.verl.tunables import TUNABLE
from ...protocols.tunables import Memory
from ...protocols.vocabulary import Stage
from .log_rule import Situation, Work, choices
from .memory_figures import capacity_gib, held_by_others_gib

_UTILIZATION = "vllm_gpu_memory_utilization"
_AMPLE_UTILIZATION = 0.8
_NOTABLE_SHARE = 0.15  # of a GPU; the contexts of a run's own processes take less
_GPU_TOOL = "nvidia-smi (rocm-smi on AMD)"
_CHECK_GPU = f"Check with {_GPU_TOOL} that no other job, or what is left of a run, holds the GPU."


def cache_too_small(situation: Situation) -> str:
    s = situation.settings
    changes = choices(
        s.raise_to(_UTILIZATION, TUNABLE[_UTILIZATION].most),
        s.lower("max_model_len", least=s.sequence_tokens),
        _save(s, "parameter_offload") if s.text("parameter_offload") else "",
        _spread_engine(s),
    )
    check = f" {_CHECK_GPU}" if s.number(_UTILIZATION) >= _AMPLE_UTILIZATION else ""
    return f"The rollout engine's share of the GPU is too small for its cache. {changes}{check}"


def pool_ran_out(situation: Situation) -> str:
    s = situation.settings
    more = s.raise_to(_UTILIZATION, TUNABLE[_UTILIZATION].most)
    changes = choices(more, _save(s, "max_num_seqs"), _spread_engine(s))
    return f"SGLang's pool of tokens, which is its mem_fraction_static, ran out. {changes}"


def budget_not_free(situation: Situation) -> str:
    return f"vLLM asked for more than was free. {_make_room(situation.settings)} {_CHECK_GPU}"


def warm_up(situation: Situation) -> str:
    s = situation.settings
    changes = choices(_save(s, "max_num_seqs"), _save(s, _UTILIZATION)) or choices(s["more_gpus"])
    return f"vLLM's warm-up did not fit. {changes}"


def graph_capture(situation: Situation) -> str:
    s = situation.settings
    changes = choices(_save(s, _UTILIZATION), _save(s, "max_num_seqs"), _save(s, "enforce_eager"))
    return f"The rollout engine's CUDA graphs did not fit. {changes or choices(s['more_gpus'])}"


def engine_weights(situation: Situation) -> str:
    s = situation.settings
    changes = choices(_spread_engine(s), _save(s, "parameter_offload"))
    return f"The rollout engine's copy of the weights did not fit. {changes}"


def wake_up(situation: Situation) -> str:
    changes = _make_room(situation.settings, _save(situation.settings, "optimizer_offload"))
    if "TrainRayActor" in situation.line:  # slime pauses its trainer in the same way
        return f"The actor could not take its memory back from the rollout engine. {changes}"
    return f"The rollout engine could not take its memory back from the actor. {changes}"


def failed_allocation(situation: Situation) -> str:
    """Advice by what the traceback shows was being allocated, or else by the stage."""
    s, work = situation.settings, situation.work
    if work is Work.GRAPH_CAPTURE:
        return graph_capture(situation)
    if work is Work.PROFILING:  # the cache comes later, so the engine's share plays no part
        tokens = s.lower("max_num_batched_tokens", least=s.sequence_tokens)
        changes = choices(
            tokens, _save(s, "max_num_seqs"), _save(s, "parameter_offload"), _spread_engine(s)
        )
        return f"vLLM's profiling of its largest batch did not fit. {changes}"
    if work is Work.LOADING_ENGINE and situation.stage == Stage.INITIALIZING:
        return engine_weights(situation)
    if work is Work.BUILDING_ACTOR:
        changes = choices(s["more_gpus"], s.halve_weights(), "use a smaller model")
        return f"The model's weights did not fit. {changes}"
    if work is Work.BROADCASTING_STATE:
        changes = choices("use torch 2.7 or later", s.change("use_fsdp_1"), s["more_gpus"])
        return (
            "FSDP2 was loading the full state dict, which torch 2.6 and older can keep whole on a "
            f"GPU although the shards would fit. {changes}"
        )
    if work is Work.GENERATING_WITHOUT_ENGINE and s.words("generation_batch"):
        batch = "evaluation_batch" if situation.stage == Stage.VALIDATION else "generation_batch"
        changes = choices(s.lower(batch), _save(s, "max_response_length"), "generate with vLLM")
        return f"The KV cache of the sequences that are generated at once did not fit. {changes}"
    if work is Work.OPTIMIZER or (work is Work.RELOADING and situation.stage != Stage.WEIGHT_SYNC):
        # Offloading between stages does not help: verl brings everything back for the step.
        what = "The optimizer's state" if work is Work.OPTIMIZER else "The model's weights"
        changes = choices(
            _free_engine(s),
            s["more_gpus"],
            _save(s, "lora_rank") if s.number("lora_rank") > 0 else s.change("use_lora"),
            s.keep_state_on_host(),
            s.change("smaller_optimizer"),
        )
        return f"{what} did not fit, and smaller batches would not change that. {changes}"
    if work is Work.CRITIC_STATE:
        changes = choices(_free_engine(s), s["more_gpus"], f"use a smaller {s['critic_model']}")
        return f"The critic's weights and optimizer did not fit, whatever the batch. {changes}"
    if work is Work.CRITIC_UPDATE:
        return f"The critic's update did not fit. {_smaller_pass(s, 'critic_micro_batch')}"
    if work is Work.CRITIC_VALUES:
        changes = _smaller_pass(s, "critic_forward_micro_batch")
        return f"The critic's forward pass did not fit. {changes}"
    if work is Work.REWARD_MODEL:
        changes = choices(s.smaller_batch("reward_micro_batch"), s["more_gpus"])
        return f"The reward model's pass did not fit. {changes}"
    return _in_stage(situation)


def _in_stage(situation: Situation) -> str:
    s, stage = situation.settings, situation.stage
    if stage == Stage.INITIALIZING:
        changes = choices(_shrink_idle_engine(s), _save(s, "parameter_offload"), s["more_gpus"])
        return f"The models did not fit at the start. {changes}"
    # The logits take tokens × vocabulary, and are often the largest tensor of a pass.
    logits = [_save(s, "use_fused_kernels"), s.change("chunk_logits")]
    logits = logits if situation.work is Work.LOGITS else []
    if stage == Stage.VALIDATION and s.change("evaluation_batch"):
        changes = choices(s.lower("evaluation_batch"), s.change("evaluate_in_parts"), *logits)
        return f"The evaluation did not fit. {changes or choices(s['more_gpus'])}"
    if stage in (Stage.ROLLOUT, Stage.VALIDATION):
        changes = choices(
            _save(s, _UTILIZATION), _save(s, "max_num_seqs"), _save(s, "parameter_offload")
        )
        return f"Generation needs room beside the engine's cache. {changes or _make_room(s)}"
    if stage == Stage.ACTOR_LOGPROB:
        return _smaller_pass(s, "rollout_logprob_micro_batch", *logits)
    if stage == Stage.REFERENCE_LOGPROB:
        return _smaller_pass(s, "ref_logprob_micro_batch", *logits)
    if stage == Stage.ACTOR_UPDATE or logits:
        return _smaller_pass(s, "actor_micro_batch", *logits, s.recompute_activations())
    if stage == Stage.WEIGHT_SYNC:
        return f"The actor's and the rollout engine's weights share the GPU here. {_make_room(s)}"
    if stage == Stage.CHECKPOINT:
        changes = choices(
            _free_engine(s), s.change("save_less"), _shrink_idle_engine(s), s["more_gpus"]
        )
        return f"A checkpoint needs room for the gathered weights, whatever the batch. {changes}"
    actor_batch = s.smaller_batch("actor_micro_batch")
    actor_batch = actor_batch and f"{actor_batch} if it was in the actor update"
    last_resort = _as_last_resort(s, "actor_micro_batch", actor_batch)
    changes = choices(
        "" if last_resort else actor_batch,
        _save(s, _UTILIZATION)
        and f"{_save(s, _UTILIZATION)} if it was in the rollout or the weight sync",
        _free_engine(s),
        s["more_gpus"],
    )
    return f"A GPU ran out of memory. {changes}{last_resort}"


def _as_last_resort(s: Settings, micro_batch: str, change: str) -> str:
    """Put a smaller batch after all other advice if it may change the loss, and else give ""."""
    warning = change and s.loss_warning(micro_batch)
    return warning and f" If that is not enough, {change}. {warning}"


def _smaller_pass(s: Settings, micro_batch: str, *more: str) -> str:
    """Advice for a forward or backward pass that works through this micro batch."""
    usual = [_free_engine(s), *more, s.turn_back_on("remove_padding"), s.change("sleep_engine")]
    batch = s.smaller_batch(micro_batch)
    if last_resort := _as_last_resort(s, micro_batch, batch):
        is_actor = micro_batch == "actor_micro_batch"
        lean = [_save(s, n) for n in ("use_fused_kernels", "activation_offload") if is_actor]
        return choices(*usual, *lean, s["more_gpus"]) + last_resort
    if batch:
        return choices(batch, *usual, s["more_gpus"])
    shorter = _save(s, "max_response_length"), s.split_sequences(), _save(s, "use_fused_kernels")
    return f"Even one sequence at a time did not fit. {choices(*usual, *shorter, s['more_gpus'])}"


def _save(s: Settings, name: str) -> str:
    """The change to a setting that saves memory, in the direction and bounds of its tunable."""
    tunable = TUNABLE[name]
    return s.lower(name, tunable.least) if tunable.memory is Memory.RISES else s.turn_on(name)


def _make_room(s: Settings, *more: str) -> str:
    return choices(_save(s, _UTILIZATION), _save(s, "parameter_offload"), *more, s["more_gpus"])


def _shrink_idle_engine(s: Settings) -> str:
    """Lower the utilization, in a stage that does not show whether an engine shares the GPU."""
    return _save(s, _UTILIZATION) and _save(s, _UTILIZATION) + s.change("if_engine_shares")


def _free_engine(s: Settings) -> str:
    return s.turn_back_on("free_cache_engine")


def _spread_engine(s: Settings) -> str:
    both = f"raise {s['gpu_count']} together with {s['rollout_tp_size']}"
    return s.raise_to("rollout_tp_size", s.number("gpu_count")) or both


def has_company(situation: Situation) -> bool:
    """Whether other processes held more of the GPU than the run can explain."""
    s, line = situation.settings, situation.line
    asleep = situation.stage in (Stage.ACTOR_LOGPROB, Stage.REFERENCE_LOGPROB, Stage.ACTOR_UPDATE)
    engine_share = (
        0 if asleep and s.text("free_cache_engine") != "false" else s.number(_UTILIZATION)
    )
    return held_by_others_gib(line) > (max(0, engine_share) + _NOTABLE_SHARE) * capacity_gib(line)


def other_processes(situation: Situation) -> str:
    """Suggest a check for another job, if there may be one."""
    if not has_company(situation):
        return ""
    held_gib, whole_gib = held_by_others_gib(situation.line), capacity_gib(situation.line)
    return (
        f"Other processes held {held_gib:.1f} of the GPU's {whole_gib:.1f} GiB. They may be "
        f"this run's own rollout engine and workers; check with {_GPU_TOOL} whether one belongs to "
        "another job or an earlier run, and if so, free the GPU."
    )
