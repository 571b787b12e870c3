"""A project that carries an old verl: its real entry point, data set, loop and logger, on a CPU."""

import shutil
from pathlib import Path

import pytest

from .verl import verl_folder, write_model

# What these releases import, and today's setuptools and transformers have dropped.
_DROPPED = """
import sys, types, transformers
sys.modules["pkg_resources"] = types.SimpleNamespace(DistributionNotFound=None)
transformers.AutoModelForCausalLM
sys.modules["transformers"].AutoModelForVision2Seq = None
"""
_WORKERS = """
class ActorRolloutRefWorker: pass
AsyncActorRolloutRefWorker = CriticWorker = ActorRolloutRefWorker
"""
# The project's own entry module. It calls what verl would hand to Ray.
ENTRY = """
import hydra
from verl.trainer import main_ppo

@hydra.main("verl/trainer/config", "ppo_trainer", version_base=None)
def main(config):
    if hasattr(main_ppo, "main_task"):
        return main_ppo.main_task._function(config)
    runner = getattr(main_ppo.TaskRunner, "__ray_actor_class__", main_ppo.TaskRunner)
    runner().run(config)

main()
"""


def write_project(folder, version):
    """Returns the overrides of its real job, which would resume from `checkpoints`."""
    pandas = pytest.importorskip("pandas")
    copy = folder / "verl"
    shutil.copytree(verl_folder(version) / "verl", copy)
    shutil.copy(Path(__file__).with_name("cpu_workers.py"), folder)
    (copy / "__init__.py").write_text(_DROPPED + (copy / "__init__.py").read_text())
    next(copy.rglob("fsdp_workers.py")).write_text(_WORKERS)
    (copy / "utils/vllm_utils.py").write_text("is_version_ge = None")  # it imports vLLM
    with (copy / "trainer/ppo/ray_trainer.py").open("a") as file:
        file.write("\nimport cpu_workers\nRayPPOTrainer.init_workers = cpu_workers.init_workers\n")
    (folder / "entry.py").write_text(ENTRY)
    write_model(folder / "model", words=8)
    row = {"data_source": "openai/gsm8k", "prompt": [{"role": "user", "content": "3 4"}]}
    row |= {"reward_model": {"style": "rule", "ground_truth": "7"}, "extra_info": {"index": 0}}
    pandas.DataFrame([row] * 8).to_parquet(folder / "sums.parquet")
    (folder / "checkpoints/global_step_50/actor").mkdir(parents=True)
    (folder / "checkpoints/latest_checkpointed_iteration.txt").write_text("50")
    micro = "micro_batch_size" if version == "0.1" else "micro_batch_size_per_gpu"
    actor = "actor_rollout_ref.actor"
    return [
        *("data.train_files=sums.parquet", "data.val_files=sums.parquet"),
        *("data.train_batch_size=4", "data.val_batch_size=4", "++data.dataloader_num_workers=0"),
        *("data.max_prompt_length=8", "data.max_response_length=6"),
        *("actor_rollout_ref.model.path=model", "actor_rollout_ref.rollout.name=vllm"),
        *(f"{actor}.ppo_mini_batch_size=4", f"{actor}.ppo_{micro}=1", f"critic.ppo_{micro}=1"),
        *(f"actor_rollout_ref.{role}.log_prob_{micro}=1" for role in ("rollout", "ref")),
        "actor_rollout_ref.rollout.tensor_model_parallel_size=1",
        *("critic.model.path=model", "trainer.n_gpus_per_node=1", "trainer.total_epochs=15"),
        *("trainer.default_local_dir=checkpoints", "trainer.save_freq=1", "trainer.test_freq=1"),
    ]


def calls(folder):
    """What the trainer asked of its workers, in order."""
    return [line.split()[0] for line in (folder / "calls").read_text().splitlines()]
