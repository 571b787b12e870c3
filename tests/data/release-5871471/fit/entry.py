
import json, os, runpy, sys
import verl.trainer
from verl.utils.tracking import Tracking

def train(config, **_):
    json.dump(dict(os.environ), open("environment.json", "w"))
    size = config.actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu
    fault, trainer = os.environ.get("FAULT"), config.trainer
    if fault == "memory":
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
    runpy.run_path("fake_gpu.py")["hold"](15_000 * size); __import__("time").sleep(1)
    logger = Tracking(trainer.project_name, trainer.experiment_name, list(trainer.logger))
    for step in range(1, trainer.total_training_steps + 1):
        logger.log({"timing_s/step": 1 / size, "perf/total_num_tokens": 100, "response_length/max": 3}, step=step)
    if fault == "killed":
        os.kill(os.getpid(), 9)

if __name__ == "__main__":
    import hydra
    folder = os.path.join(os.path.dirname(verl.trainer.__file__), "config")
    hydra.main(folder, "ppo_trainer", version_base=None)(train)()
