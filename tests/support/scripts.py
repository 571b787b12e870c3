"""A user's launch script, written as verl's examples are, and a protocol that runs it."""

import json
import shutil
import sys
from pathlib import Path

from .verl import NEWEST, search_path

ARGUMENTS = """\\
    algorithm.adv_estimator=grpo \\
    data.train_files="$DATA" data.val_files="$DATA" \\
    data.train_batch_size=4 data.max_prompt_length=32 data.max_response_length=4 \\
    actor_rollout_ref.model.path="$MODEL" \\
    actor_rollout_ref.model.lora_rank=8 \\
    actor_rollout_ref.actor.optim.lr=$LR \\
    actor_rollout_ref.actor.ppo_mini_batch_size=2 \\
    actor_rollout_ref.actor.ppo_micro_batch_size=1 \\
    actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=2 \\
    actor_rollout_ref.rollout.load_format=safetensors \\
    actor_rollout_ref.rollout.max_num_seqs=4 actor_rollout_ref.rollout.max_model_len=36 \\
    actor_rollout_ref.rollout.tensor_model_parallel_size=1 \\
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=1 \\
    trainer.n_gpus_per_node=1 trainer.logger='[console,wandb]' \\
    trainer.default_local_dir=checkpoints trainer.rollout_data_dir=dumps \\
    trainer.save_freq=1 trainer.test_freq=1 trainer.total_epochs=15"""

# verl's own configuration and logger, with no training and no Ray.
ENTRY = """
import json, os, runpy, sys
import verl.trainer
from verl.utils.tracking import Tracking

def train(config, **_):
    json.dump(dict(os.environ), open("environment.json", "w"))
    fault, trainer = os.environ.get("FAULT"), config.trainer
    if fault == "memory":
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
    gpu = runpy.run_path("fake_gpu.py")
    gpu["hold"](20_000)
    gpu["until_sampled"]()
    logger = Tracking(trainer.project_name, trainer.experiment_name, list(trainer.logger))
    for step in range(1, trainer.total_training_steps + 1):
        logger.log({"timing_s/step": 1.0}, step=step)
    if fault == "killed":
        os.kill(os.getpid(), 9)

if __name__ == "__main__":
    import hydra
    folder = os.path.join(os.path.dirname(verl.trainer.__file__), "config")
    hydra.main(folder, "ppo_trainer", version_base=None)(train)()
"""


def write_script(folder, before="", entry="verl.trainer.main_ppo", more="", **values):
    values = {"MODEL": "Qwen/Qwen2.5-3B-Instruct", "DATA": "sums.parquet"} | values
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "common.sh").write_text("".join(f"{k}=${{{k}:-{v}}}\n" for k, v in values.items()))
    (folder / "run.sh").write_text(
        f"#!/bin/bash\nset -e\nsource ./common.sh\n{before}\n"
        'if [ "$1" = fast ]; then LR=1e-4; else LR=2e-6; fi\n'
        f"python3 -m {entry} {ARGUMENTS} {more} 2>&1 | tee train.log\n"
    )
    return folder / "run.sh"


def write_script_protocol(folder, rows=({},), **keys):
    protocol = {
        "script": ["bash", "run.sh"],
        "design": "single",
        "evaluation_seeds": [7],
        "device_capacity_mib": 40960,
        "memory_margin_limit_mib": 38912,
        "max_trace_gap_ms": 10000,
        "resource_cap": {
            "wall_minutes_per_allocation": 30,
            "payload_timeout_seconds": 900,
            "maximum_reserved_gpu_hours": 100,
        },
        "configurations": [{"configuration_id": f"c{i}", **row} for i, row in enumerate(rows)],
    }
    (folder / "protocol.json").write_text(json.dumps(protocol | keys))
    return folder / "protocol.json"


def write_stand_in(folder, version=NEWEST):
    """The entry point `entry`, and the site in which it finds verl."""
    (folder / "sums.parquet").touch()
    (folder / "entry.py").write_text(ENTRY)
    shutil.copy(Path(__file__).with_name("fake_gpu.py"), folder)
    return {
        "python": sys.executable,
        "environment": {"PYTHONPATH": search_path(folder, version, ())},
    }
