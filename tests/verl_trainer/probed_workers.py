"""Probe verl's real workers in one process. test_probed_workers.py judges what this returns."""

import resource
from contextlib import contextmanager

import psutil
import torch
import transformers
from rlvram_verl.probing.engines import can_switch_offload
from rlvram_verl.probing.remote import WorkerFailure
from rlvram_verl.probing.training import InvalidProbe
from support.local_workers import build_config, build_workers, legacy_step, probe, v1_step

ACTOR = "actor_rollout_ref.actor"
OVERRIDES = [
    *("data.max_prompt_length=8", "data.max_response_length=24", "data.train_batch_size=2"),
    *("actor_rollout_ref.rollout.n=2", "actor_rollout_ref.rollout.name=vllm"),
    *(f"{ACTOR}.ppo_mini_batch_size=2", f"{ACTOR}.ppo_micro_batch_size_per_gpu=1"),
    *(f"{ACTOR}.optim.lr=0.1", f"{ACTOR}.optim.lr_scheduler_type=cosine"),
    *(f"{ACTOR}.optim.total_training_steps=10", f"{ACTOR}.use_kl_loss=True"),
    *(f"actor_rollout_ref.{x}.log_prob_micro_batch_size_per_gpu=1" for x in ("rollout", "ref")),
    *("critic.ppo_mini_batch_size=2", "critic.ppo_micro_batch_size_per_gpu=1"),
    "critic.ppo_max_token_len_per_gpu=32",
]
SCRIPTS_BATCH = {"prompts": 16, "actor_mini_batch": 8, "critic_mini_batch": 8}
DYNAMIC = {"use_dynamic_bsz": True, "max_tokens_per_gpu": 64}


def write_weights(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=4000, num_hidden_layers=1, attention_dropout=0.5, eos_token_id=1, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


@contextmanager
def inputs_of(engine):
    """Collect the rows and the tokens of each micro batch, as the model itself gets them."""
    shapes = []
    hook = engine.module.register_forward_pre_hook(
        lambda _, __, given: shapes.append(list(given["input_ids"].shape)), with_kwargs=True
    )
    yield shapes
    hook.remove()


def state_of(engine):
    weights = torch.cat([each.detach().flatten() for each in engine.module.parameters()])
    return weights.tolist(), engine.lr_scheduler.last_epoch, engine.optimizer.param_groups[0]["lr"]


def adam_steps(engine):
    return max(int(state["step"]) for state in engine.optimizer.state.values())


def difference(runner, actor, mode, **settings):
    object.__setattr__(actor.loss_fn.keywords["config"], "loss_agg_mode", mode)
    return probe(runner, "actor_update", "uneven", **settings)["gradient_difference"]


def error_of(*arguments, **settings):
    try:
        probe(*arguments, **settings)
    except (InvalidProbe, WorkerFailure) as error:
        return type(error).__name__, getattr(error, "is_out_of_memory", None)


def of_v1_with_lora(model):
    config = build_config(model, [*OVERRIDES, "actor_rollout_ref.model.lora_rank=4"])
    workers = build_workers(config)
    runner, actor = v1_step(config, workers), workers["actor"].actor
    runner.batch |= SCRIPTS_BATCH
    before, found = state_of(actor.engine), {"lengths": runner.lengths()}
    for name, arguments, settings in (
        ("worst_case", ("worst_case",), {"actor_micro_batch": 4}),
        ("whole_mini_batch", ("worst_case", None, 40), {"actor_micro_batch": 16}),
        ("real", ("real", 32), {"actor_micro_batch": 8}),
    ):
        steps = adam_steps(actor.engine)
        with inputs_of(actor.engine) as shapes:
            probe(runner, "actor_update", *arguments, **settings)
        found[name] = {"shapes": shapes, "steps": adam_steps(actor.engine) - steps}
    found["differences"] = {
        mode: [
            difference(runner, actor, mode, **each) for each in ({"actor_micro_batch": 2}, DYNAMIC)
        ]
        for mode in ("seq-mean-token-sum-norm", "token-mean")
    }
    found["moving_seconds"] = [
        probe(runner, "actor_update", "real", 1, **each)["moving_seconds"]
        for each in ({"parameter_offload": True, "optimizer_offload": True}, {})
    ]
    # glibc maps a block of over 32 MiB by itself, so these logits leave no holes in the heap.
    found["peaks"] = [
        probe(runner, "actor_logprob", "worst_case", None, 152, rollout_logprob_micro_batch=size)
        for size in (16, 32, 16)
    ]
    found["is_unchanged"] = state_of(actor.engine) == before
    actor.engine.optimizer.state.clear()  # as if the real step's gradient had not been finite
    runner._has_optimizer_state = False
    probe(runner, "actor_logprob", "real", 1)
    found["adam_steps_under_a_forward_pass"] = adam_steps(actor.engine)
    found["invalid"] = [
        error_of(runner, "actor_update", "real", 6, actor_micro_batch=4),
        error_of(runner, "actor_update", "worst_case", **DYNAMIC | {"max_tokens_per_gpu": 31}),
        error_of(runner, "critic_update", "worst_case"),
    ]
    return found, runner


def of_legacy_with_critic(model):
    config = build_config(model, [*OVERRIDES, "trainer.critic_warmup=5"])
    workers = build_workers(config, critic=True)
    runner, actor = legacy_step(config, workers), workers["actor"].actor
    engines = {"actor": actor.engine, "critic": workers["critic"].engine}
    engines["reference"] = workers["ref"].ref.engine
    found = {"stages": runner.stages, "lengths": runner.lengths(), "shapes": {}}
    for stage in runner.stages:
        with inputs_of(engines[stage.partition("_")[0]]) as found["shapes"][stage]:
            probe(runner, stage, "worst_case")
    found["dr_grpo"] = difference(runner, actor, "seq-mean-token-sum-norm", actor_micro_batch=4)
    found["critic"] = probe(runner, "critic_update", "uneven", critic_max_tokens=64)
    return found


def of_fsdp2_without_padding(model):
    more = [f"{ACTOR}.strategy=fsdp2", "actor_rollout_ref.model.use_remove_padding=True"]
    more += [f"{ACTOR}.fsdp_config.use_no_sync_for_gradient_accumulation=True"]
    more += [f"{ACTOR}.use_kl_loss=False"]
    config = build_config(model, [*OVERRIDES, *more])
    workers = build_workers(config)
    runner, actor = v1_step(config, workers), workers["actor"].actor
    runner.batch |= SCRIPTS_BATCH
    with inputs_of(actor.engine) as shapes:
        probe(runner, "actor_update", "worst_case", **DYNAMIC | {"max_tokens_per_gpu": 75})
    dr_grpo = difference(runner, actor, "seq-mean-token-sum-norm", actor_micro_batch=2)
    policy = f"{ACTOR}.fsdp_config.offload_policy=True"
    with_policy = build_workers(build_config(model, [*OVERRIDES, *more, policy]))["actor"].actor
    switchable = [can_switch_offload(each.engine) for each in (actor, with_policy)]
    return {"shapes": shapes, "dr_grpo": dr_grpo, "can_switch_offload": switchable}


def of_everything(model):
    write_weights(model)
    (v1, runner), legacy = of_v1_with_lora(model), of_legacy_with_critic(model)
    fsdp2 = of_fsdp2_without_padding(model)
    most = psutil.Process().memory_info().data + 100 * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    too_large = error_of(runner, "actor_update", "worst_case", None, 1000, actor_micro_batch=16)
    return {"v1": v1, "legacy": legacy, "fsdp2": fsdp2, "too_large": too_large}
