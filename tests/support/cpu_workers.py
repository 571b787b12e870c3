"""Added to a copy of verl's ray_trainer.py: its real loop then runs with made-up tensors."""

import os
from pathlib import Path

import torch
from verl import DataProto


class CpuWorkers:
    """Stands for each group of GPU workers, and notes every call in the file `calls`."""

    world_size = 1

    def __init__(self, config):
        self.rollout = config.actor_rollout_ref.rollout

    def note(self, call):
        with Path("calls").open("a") as file:
            print(call, os.getpid(), file=file)

    def generate_sequences(self, prompts):
        validates = prompts.meta_info.get("validate")
        self.note("validate" if validates else "generate")
        prompt, mask = prompts.batch["input_ids"], prompts.batch["attention_mask"]
        responses = torch.full((len(prompt), self.rollout.response_length), 2)
        mask = torch.cat([mask, torch.ones_like(responses)], dim=1)
        tensors = {"prompts": prompt, "responses": responses, "attention_mask": mask}
        tensors |= {"input_ids": torch.cat([prompt, responses], dim=1)}
        tensors |= {"position_ids": mask.cumsum(1), "old_log_probs": responses * 0.0}
        return DataProto.from_dict(tensors, meta_info={"timing": {}})

    def zeros(self, batch, *names):
        return DataProto.from_dict(dict.fromkeys(names, batch.batch["responses"] * 0.0))

    def compute_log_prob(self, batch):
        return self.zeros(batch, "old_log_probs", "entropys")

    def compute_ref_log_prob(self, batch):
        return self.zeros(batch, "ref_log_prob")

    def compute_values(self, batch):
        return self.zeros(batch, "values")

    def update_critic(self, _):
        return DataProto(meta_info={"metrics": {"critic/vf_loss": [0.5]}})

    def update_actor(self, _):
        self.note("update")
        return DataProto(meta_info={"metrics": {"actor/pg_loss": [0.5]}})

    def save_checkpoint(self, path, *_, **__):
        self.note("save")
        Path(path).mkdir(parents=True, exist_ok=True)

    def load_checkpoint(self, path, **_):
        if path:  # verl 0.6 also calls this with none, to offload
            self.note("load")


def init_workers(trainer):
    workers = CpuWorkers(trainer.config)
    trainer.actor_rollout_wg = trainer.critic_wg = trainer.ref_policy_wg = workers
    trainer.async_rollout_mode, trainer.use_critic = False, True
