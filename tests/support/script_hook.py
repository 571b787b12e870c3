"""Run a project's entry point as a trial would, beside the project's own copy of verl."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

from rlvram.launch.trainer import RunContext
from rlvram.launch.trainers.verl.script_orders import script_orders
from rlvram.launch.trainers.verl.variables import fixed_variables
from rlvram.protocols.planning.load import load_plan
from rlvram.results.run.events import json_lines
from rlvram.results.run.script_record import composed_config, read_script_record

from .scripts import write_script_protocol
from .verl import verl_folder

# What a real job would do with the user's files and trackers.
REAL_JOB = (
    *("trainer.default_local_dir=checkpoints", "trainer.default_hdfs_dir=hdfs"),
    *("trainer.logger=[console,wandb]", "trainer.save_freq=1", "trainer.test_freq=1"),
    *("trainer.n_gpus_per_node=1", "data.train_batch_size=4"),
)
# In place of the two modules that need torch. They keep only the names that the hook guards.
_TRAINER = """
import os
from codetiming import Timer
from omegaconf import OmegaConf
from verl.utils.tracking import Tracking

class RayPPOTrainer:
    def __init__(self, config):
        self.config = config

    def _validate(self):
        pass

    def fit(self):
        trainer, plain = self.config.trainer, OmegaConf.to_container(self.config)
        logger = Tracking(trainer.project_name, trainer.experiment_name, trainer.logger, plain)
        open("trained", "w").close()
        first = int(os.environ.get("FIRST_STEP", 1))
        for step in range(first, trainer.total_training_steps + 1):
            for name in ("gen", "update_actor"):
                with Timer(name=name, logger=None):
                    pass
            logger.log(data={"timing_s/step": 2.0, "perf/total_num_tokens": 500}, step=step)
"""
_WORKERS = """
class RayWorkerGroup:
    def __init__(self):
        pass

    def execute_all_async(self, method_name, *args, **kwargs):
        open("saved", "w").close()
"""


def write_light_copy(folder, version):
    """A `verl` with the release's real configs and logger, which imports without torch."""
    real, copy = verl_folder(version) / "verl", folder / "verl"
    for name in ("trainer/config", "utils/logger"):
        shutil.copytree(real / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(real / "utils/tracking.py", copy / "utils")
    files = {
        "__init__.py": f"__version__ = {version!r}",
        "trainer/config/__init__.py": "",
        "trainer/ppo/ray_trainer.py": _TRAINER,
        "single_controller/ray/base.py": _WORKERS,
        "../torch.py": "Tensor = type(None)",  # some loggers name it
    }
    for name, text in files.items():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_text(text)
    return copy


def write_entry(folder, body="RayPPOTrainer(config).fit()", before="", name="ppo_trainer"):
    """The module `entry`, whose Hydra function has this body."""
    (folder / "entry.py").write_text(
        f"import hydra\n{before}\n"
        "from verl.trainer.ppo.ray_trainer import RayPPOTrainer\n\n"
        f"@hydra.main('verl/trainer/config', {name!r}, version_base=None)\n"
        f"def main(config):\n    {body}\n\nmain()\n"
    )


def trial_orders(folder, row=None, scratch=None, **keys):
    """The orders of a run of three steps, with seed 7, in `folder/run`."""
    row = {"total_training_steps": 3, **(row or {})}
    plan = load_plan(write_script_protocol(folder, [row], **keys))
    evidence, work = folder / "run/evidence", folder / "run/work"
    scratch = scratch or folder / "run/scratch"
    for made in (evidence, scratch):
        made.mkdir(parents=True)
    run = RunContext(plan.configurations["c0"], 7, evidence, work, scratch, {}, {})
    return json.loads(json.dumps(script_orders(plan, run, None, fixed_variables(run))))


def run_entry(folder, *overrides, orders=None, command=(sys.executable,), **variables):
    """Run `python -m entry` with the variables that a trial gives its launch."""
    orders = orders or trial_orders(folder)
    lists = {name: ours for name, (ours, _) in orders["lists"].items()}
    ours = orders["variables"] | lists | {"RLVRAM_SCRIPT": json.dumps(orders)}
    done = subprocess.run(
        [*map(str, command), "-m", "entry", *overrides],
        cwd=folder,
        env=os.environ | ours | variables,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    evidence = folder / "run/evidence"
    events = [line for _, line in json_lines(evidence / "events.jsonl")]
    return SimpleNamespace(
        code=done.returncode,
        output=done.stdout + done.stderr,
        evidence=evidence,
        record=read_script_record(evidence, {"configuration_id": "c0", "variables": ours}),
        config=composed_config(evidence),
        steps={line["step"]: line["data"] for _, line in json_lines(evidence / "metrics.jsonl")},
        stages=[event["stage"] for event in events if "stage" in event],
        notes=[event["note"] for event in events if "note" in event],
        trained=(folder / "trained").exists(),
    )


def imported_verl(folder):
    """The `path` and `version` of the verl that the hook recorded last in a run's folder."""
    lines = map(json.loads, (folder / "settings.jsonl").read_text().splitlines())
    last = [line for line in lines if "verl_version" in line][-1]
    return {"path": last["verl_path"], "version": last["verl_version"]}
