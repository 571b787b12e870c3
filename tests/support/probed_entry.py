"""An entry point for a script, with rlvram's real probing and proof on stand-in workers.

A stage's peak grows with its micro batch, and an update of over MOST_TOKENS runs out of memory.
"""

import json
import os
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

PROMPT_TOKENS, RESPONSE_TOKENS = 100, 300  # of the real batch
RESTING_MIB, ENGINE_MIB, RESERVED_MIB = 9000, 24000, 490
MOST_TOKENS = 3000
MIB_PER_TOKEN = {"actor_logprob": 0.5, "actor_update": 4}


def peak_mib(stage, tokens):
    return RESTING_MIB + MIB_PER_TOKEN[stage] * tokens


class Workers:
    mib = ENGINE_MIB

    def call(self, name, *arguments):
        from rlvram_verl.probing.peaks import Reading

        if name == "start_meter":
            self.mib = ENGINE_MIB
        elif name == "stop_meter":
            return [Reading("gpu", self.mib, RESTING_MIB, RESTING_MIB, 0)]
        elif name == "compare_gradients":
            return [(1, 0, True)]
        elif name == "run_made_up":
            stage, shape, _ = arguments
            return self._run(stage, shape.split.size * sum(shape.rows[0]))
        elif name == "run_real":
            stage, split, *_ = arguments
            sequence = 1 if split.dynamic else PROMPT_TOKENS + RESPONSE_TOKENS
            return self._run(stage, split.size * sequence)
        return []

    def _run(self, stage, tokens):
        self.mib = peak_mib(stage, tokens)
        if stage == "actor_update" and tokens > MOST_TOKENS:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return [(1.0, 0.0)]


def train(config, **_):
    import fake_gpu
    from rlvram_verl.probing import loop, proof, rollout, shapes, training
    from rlvram_verl.script_record import Record
    from verl.utils.tracking import Tracking

    actor, engine = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
    sizes = {
        "actor_logprob": engine.log_prob_micro_batch_size_per_gpu,
        "actor_update": actor.ppo_micro_batch_size_per_gpu,
    }
    rows = [(str(n // engine.n), PROMPT_TOKENS, RESPONSE_TOKENS) for n in range(4 * engine.n)]
    facts = {
        stage: shapes.StageFacts(
            "actor", False, size, None, shapes.Layout(), 0, 1, rows, False, 32768, True, True
        )
        for stage, size in sizes.items()
    }
    trainer = SimpleNamespace(config=config, checkpoint_manager=Mock(), global_steps=1)
    runner, orders = training.Runner(trainer, Workers(), [facts]), read_orders()

    def step():
        real = {x: peak_mib(x, n * (PROMPT_TOKENS + RESPONSE_TOKENS)) for x, n in sizes.items()}
        for stage, mib in {"rollout": ENGINE_MIB, **real}.items():
            fake_gpu.stage(stage)
            fake_gpu.hold(round(mib) - RESERVED_MIB)
            fake_gpu.until_sampled()

    if "probe" in orders:
        step()
        rollout.run = lambda runner, probe, _: runner.measure(list) | {"seconds": 1.0}
        loop.Loop(orders["probe"], runner, Record(orders).first("started")["job"]).run()
        return
    logger = Tracking("project", "experiment", list(config.trainer.logger))
    lengths = {"prompt_length/mean": PROMPT_TOKENS, "response_length/mean": RESPONSE_TOKENS}
    for number in range(1, config.trainer.total_training_steps + 1):
        step()
        logger.log({"timing_s/step": 1.0, "perf/total_num_tokens": 100, **lengths}, step=number)
    runner.use_script({}, {}, {})
    proof.Proof(orders, trainer, runner, "").run()


def read_orders():
    return json.loads(os.environ["RLVRAM_SCRIPT"])


if __name__ == "__main__":
    import hydra
    import verl.trainer

    folder = str(Path(verl.trainer.__file__).with_name("config"))
    hydra.main(folder, "ppo_trainer", version_base=None)(train)()
