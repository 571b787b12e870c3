
import json, os, runpy, sys
import verl.trainer
from verl.utils.tracking import Tracking

def train(config, **_):
    json.dump(dict(os.environ), open("environment.json", "w"))
    fault, trainer = os.environ.get("FAULT"), config.trainer
    if fault == "memory":
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
    runpy.run_path("fake_gpu.py")["hold"](20_000)
    logger = Tracking(trainer.project_name, trainer.experiment_name, list(trainer.logger))
    for step in range(1, trainer.total_training_steps + 1):
        logger.log({"timing_s/step": 1.0}, step=step)
    if fault == "killed":
        os.kill(os.getpid(), 9)

if __name__ == "__main__":
    import hydra
    folder = os.path.join(os.path.dirname(verl.trainer.__file__), "config")
    hydra.main(folder, "ppo_trainer", version_base=None)(train)()
