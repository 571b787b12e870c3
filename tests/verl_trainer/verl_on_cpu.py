"""Stands in for `python -m verl.trainer.main_ppo` where there is no GPU, and starts no Ray.

The configuration, timers, metrics and loggers are verl's own; only the training is left out.
The configuration's id names what else happens: silent, no_step, aborted or extras.
"""

import asyncio
import importlib
import json
import os
import runpy
import sys
import time
import types
from pathlib import Path

BEHAVIOUR = next(word for word in sys.argv if word.startswith("trainer.experiment_name="))
TIMERS = ("gen", "reward", "old_log_prob", "ref", "adv", "update_actor", "update_weights")


def step_metrics():
    import torch
    from verl import DataProto
    from verl.trainer.ppo.metric_utils import compute_data_metrics

    mask = torch.ones(4, 6, dtype=torch.long)
    if "aborted" in BEHAVIOUR:
        mask[0, 3:] = 0
    names = ("prompts", "responses", "token_level_scores", "token_level_rewards", "advantages")
    tensors = {name: torch.ones(4, 3) for name in (*names, "returns")}
    tensors |= {"attention_mask": mask, "response_mask": mask[:, 3:]}
    return compute_data_metrics(DataProto.from_dict(tensors), use_critic=False)


def work():
    """On a stand-in GPU, a stage lasts until it has a sample."""
    if "FAKE_NVML_STATE" not in os.environ:
        time.sleep(0.15)
        return
    gpu = runpy.run_path(str(Path(__file__).parents[1] / "support/fake_gpu.py"))
    gpu["hold"](20_000)
    gpu["until_sampled"]()


def train(config):
    from verl.utils.profiler import marked_timer, simple_timer
    from verl.utils.tracking import Tracking

    trainer = config.trainer
    logger = Tracking(trainer.project_name, trainer.experiment_name, list(trainer.logger))
    for step in range(1, 1 if "no_step" in BEHAVIOUR else trainer.total_training_steps + 1):
        timing = {}
        with marked_timer("step", timing):
            for name in TIMERS:
                with marked_timer(name, timing), simple_timer("generate_sequences", {}):
                    work()
        if "extras" in BEHAVIOUR and step == 2:
            lose_rollouts()
        logger.log(step_metrics() | {f"timing_s/{k}": v for k, v in timing.items()}, step=step)


def lose_rollouts():
    """From 0.9: three of four sequences came back, and verl pads the batch."""
    import torch
    import verl

    if not verl.__version__.startswith("0.9"):
        return
    from verl.trainer.ppo import padding_utils

    class Batch(types.SimpleNamespace):
        def __len__(self):
            return len(self.keys)

    padding_utils.KVBatchMeta = Batch
    padding_utils.tq = types.SimpleNamespace(
        kv_batch_get=lambda **_: [{"position_ids": torch.arange(3)}], kv_batch_put=lambda **_: None
    )
    batch = Batch(keys=["a", "b", "c"], tags=[{}] * 3, partition_id="", fields=None, extra_info={})
    padding_utils.upsample_batch_to_divisible_size(batch, 4, 1)


def socket_names():
    """Where the two ends of a weight sync would meet."""
    import verl.workers.rollout

    package = types.ModuleType("verl.workers.rollout.vllm_rollout")  # its __init__ needs vLLM
    package.__path__ = [str(Path(verl.workers.rollout.__path__[0]) / "vllm_rollout")]
    sys.modules[package.__name__] = package
    sys.modules["zmq"] = types.SimpleNamespace(Context=types.SimpleNamespace(instance=object))
    from verl.workers.rollout.vllm_rollout import bucketed_weight_transfer as transfer

    shared = "ipc:///tmp/rl-colocate-zmq-01000000-replica-0-rank-0.sock"
    ends = (transfer.BucketedWeightSender(shared), transfer.BucketedWeightReceiver(shared, "cpu"))
    return [end.zmq_handle for end in ends]


def call_worker():
    """Call verl's real worker methods on simulated CUDA; say whether verl can still dispatch."""
    import torch
    from verl.single_controller.base.decorator import MAGIC_ATTR
    from verl.utils import device
    from verl.workers.engine_workers import ActorRolloutRefWorker as Worker

    device.get_torch_device = lambda: torch.cuda
    torch.cuda.is_initialized = lambda: True
    torch.cuda.synchronize = lambda: None
    torch.cuda.memory_allocated = torch.cuda.max_memory_allocated = lambda: 3 * 2**20
    torch.cuda.memory_reserved = torch.cuda.max_memory_reserved = lambda: 5 * 2**20
    actor = types.SimpleNamespace(save_checkpoint=lambda *_: None)
    Worker.save_checkpoint(types.SimpleNamespace(role="actor", actor=actor), "nowhere")
    try:
        asyncio.run(Worker.update_weights(None))
    except AttributeError:
        return all(hasattr(m, MAGIC_ATTR) for m in (Worker.update_actor, Worker.update_weights))


def main():
    if "silent" in BEHAVIOUR:
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    from rlvram_verl.check import compose, validate

    train(compose(sys.argv[3:]))
    if "extras" in BEHAVIOUR:
        validate(sys.argv[3:])
        importlib.import_module("verl.trainer.ppo.ray_trainer")  # the hook notes what it misses
        seen = {"sockets": socket_names(), "dispatchable": call_worker()}
        Path("seen.json").write_text(json.dumps(seen))
    os._exit(0)  # as when Ray ends the trainer: nothing is flushed or closed


if __name__ == "__main__":
    main()
