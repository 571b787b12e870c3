"""verl's real workers in this one process, on a CPU, without Ray or a rollout engine.

Only a process that `fresh_process.call` starts can import it.
"""

import os
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from rlvram_verl.check import compose
from rlvram_verl.probing import remote, seam
from verl import DataProto
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import TrainingWorkerConfig
from verl.workers.engine_workers import ActorRolloutRefWorker, TrainingWorker
from verl.workers.utils.losses import value_loss

from rlvram.frameworks.verl import cpu
from rlvram.protocols.probing.stages import SPLIT_COLUMNS

LENGTHS = [(5, 3), (5, 1), (7, 4), (7, 2)]  # two responses to each of two prompts


class LocalWorkers:
    """Takes the place of `RayWorkers`."""

    def __init__(self, trainer):
        self.process = trainer.process

    def call(self, method, *args):
        answer = remote.in_worker(self.process, method, *args)
        if isinstance(answer, remote.WorkerFailure):
            raise answer
        return [answer]


def build_config(model, overrides):
    settings = cpu.settings(SimpleNamespace(gpu_count=1, max_num_seqs=4)) | cpu.CRITIC_SETTINGS
    words = [f"++{key.lstrip('+')}={value}" for key, value in settings.items()]
    words += [f"{part}.model.path={model}" for part in ("actor_rollout_ref", "critic")]
    return compose([*words, *overrides])


def build_workers(config, critic=False):
    if not torch.distributed.is_initialized():
        os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    workers = {"actor": ActorRolloutRefWorker(config.actor_rollout_ref, "actor")}
    if config.actor_rollout_ref.actor.use_kl_loss and not config.actor_rollout_ref.model.lora_rank:
        workers["ref"] = ActorRolloutRefWorker(config.actor_rollout_ref, "ref")
    for worker in workers.values():
        worker.init_model()
    if critic:
        own = omega_conf_to_dataclass(config.critic)
        own.engine.infer_max_token_len_per_gpu = own.ppo_infer_max_token_len_per_gpu
        own.engine.max_token_len_per_gpu = own.ppo_max_token_len_per_gpu
        parts = {"model_config": own.model, "engine_config": own.engine}
        parts |= {"optimizer_config": own.optim, "checkpoint_config": own.checkpoint}
        workers["critic"] = TrainingWorker(TrainingWorkerConfig(model_type="value_model", **parts))
        workers["critic"].reset()
        workers["critic"].set_loss_fn(partial(value_loss, config=own))
    return workers


def legacy_step(config, workers):
    """Take a padded batch through the legacy trainer's own methods, and give the seam's runner."""
    trainer_class = type("Trainer", (RayPPOTrainer,), {"__init__": lambda *_: None})
    found = []
    seam.RayWorkers = LocalWorkers
    seam.Seam(found.append, found.append, keeps_all_rows=True).follow(trainer_class)
    trainer = trainer_class(config)
    trainer.config, trainer.global_steps = config, 1
    trainer.process = SimpleNamespace(worker_dict=workers)
    trainer.actor_rollout_wg, trainer.ref_policy_wg = workers["actor"], workers.get("ref")
    trainer.ref_in_actor = "ref" not in workers

    batch = _padded_batch(config.data.max_prompt_length, config.data.max_response_length)
    batch = batch.union(trainer._compute_old_log_prob(batch)[0])
    if config.actor_rollout_ref.actor.use_kl_loss:
        batch = batch.union(trainer._compute_ref_log_prob(batch))
    if critic := workers.get("critic"):
        trainer.critic_wg = SimpleNamespace(
            infer_batch=_as_future(critic.infer_batch),
            train_mini_batch=_as_future(critic.train_mini_batch),
        )
        batch = batch.union(trainer._compute_values(batch))
        trainer._update_critic(batch)
    if config.trainer.critic_warmup <= 1:
        trainer._update_actor(batch)
    (runner,) = found
    return _with_columns(runner)


def _as_future(method):
    return lambda data: SimpleNamespace(get=partial(method, data))


def _padded_batch(prompt_cap, response_cap):
    places = torch.arange(-prompt_cap, response_cap)
    mask = torch.stack([(places >= -p) & (places < r) for p, r in LENGTHS]).long()
    tokens = mask * 7
    zeros = torch.zeros(len(LENGTHS), response_cap)
    tensors = {"input_ids": tokens, "attention_mask": mask, "position_ids": mask.cumsum(1) - 1}
    tensors |= {"prompts": tokens[:, :prompt_cap], "responses": tokens[:, prompt_cap:]}
    tensors |= {"response_mask": mask[:, prompt_cap:], "advantages": zeros, "returns": zeros}
    uids = np.array([str(prompt) for prompt, _ in LENGTHS], dtype=object)
    meta = {"temperature": 1.0, "global_token_num": mask.sum(1).tolist()}
    return DataProto.from_dict(tensors, {"uid": uids}, meta)


def v1_step(config, workers):
    """Pass the actor the jagged batch that the v1 trainer's queue gives, and make a runner."""

    def batch(**options):
        rows = {
            "input_ids": [torch.full((p + r,), 7) for p, r in LENGTHS],
            "position_ids": [torch.arange(p + r) for p, r in LENGTHS],
            "prompts": [torch.full((p,), 7) for p, _ in LENGTHS],
        }
        values = {"responses": 7, "response_mask": 1, "loss_mask": 1, "advantages": 0.0}
        for key, value in (values | {"old_log_probs": -5.0, "ref_log_prob": -5.0}).items():
            rows[key] = [torch.full((r,), value) for _, r in LENGTHS]
        jagged = {k: torch.nested.as_nested_tensor(v, layout=torch.jagged) for k, v in rows.items()}
        return tensordict_utils.get_tensordict(jagged, {"temperature": 1.0, **options})

    trainer = SimpleNamespace(config=config, process=SimpleNamespace(worker_dict=workers))
    local, count = LocalWorkers(trainer), len(LENGTHS)
    processes = local.call("start_recording", True)
    workers["actor"].compute_log_prob(batch(calculate_entropy=True, compute_loss=False))
    workers["actor"].update_actor(batch(mini_batch_size=count, global_batch_size=count))
    return _with_columns(seam.Runner(trainer, local, local.call("stop_recording", processes)))


def _with_columns(runner):
    assert not isinstance(runner, str), runner
    runner.use_script({}, {}, SPLIT_COLUMNS)
    return runner


def probe(runner, stage, batch, sequences=None, response_tokens=None, **settings):
    sizes = {"sequences": sequences, "response_tokens": response_tokens}
    return runner.run({"stage": stage, "settings": settings, "batch": batch, **sizes})


def one_probe(model, overrides, wanted):
    """Run the Probe `wanted` of an actor's stage as the first after a small step."""
    config = build_config(model, overrides)
    return v1_step(config, build_workers(config)).run(wanted)
