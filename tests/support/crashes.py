"""Simulated crashes: logs of runs whose true memory is the model's, plus errors that it cannot see.

No GPU is involved. `python tests/support/crashes.py [COUNT]` prints how the advice fares on them.
"""

import json
import pprint
import random
import sys
from collections import Counter
from copy import deepcopy
from itertools import islice
from typing import NamedTuple

from rlvram.estimate.advice.crash import Place
from rlvram.estimate.advice.crash_room import needs
from rlvram.estimate.advice.resume import resume_after
from rlvram.estimate.launches import launch_case, read_run
from rlvram.estimate.metadata.local_models import LocalModels
from rlvram.estimate.past_runs import RunReader
from rlvram.results.logs.scanner import scan

A = "actor_rollout_ref"
MICRO, BUDGET = f"{A}.actor.ppo_micro_batch_size_per_gpu", f"{A}.actor.ppo_max_token_len_per_gpu"
LOGPROB, REFERENCE = (f"{A}.{x}.log_prob_micro_batch_size_per_gpu" for x in ("rollout", "ref"))
SHARE = f"{A}.rollout.gpu_memory_utilization"
SETTINGS = {
    MICRO: 16,
    LOGPROB: 8,
    REFERENCE: 8,
    SHARE: 0.5,
    f"{A}.actor.ppo_mini_batch_size": 64,
    f"{A}.actor.use_kl_loss": True,
    f"{A}.model.path": "/models/not-here",
    f"{A}.model.use_remove_padding": True,
    f"{A}.rollout.n": 4,
    f"{A}.rollout.name": "vllm",
    f"{A}.rollout.tensor_model_parallel_size": 1,
    "algorithm.adv_estimator": "grpo",
    "data.max_prompt_length": 512,
    "data.max_response_length": 2048,
    "data.train_batch_size": 128,
    "trainer.n_gpus_per_node": 4,
    "trainer.nnodes": 1,
}
_SIZES = "hidden_size intermediate_size num_attention_heads num_hidden_layers num_key_value_heads"
MODELS = {
    name: dict(zip(_SIZES.split(), sizes, strict=True))
    | {"model_type": "qwen2", "vocab_size": 151936, "max_position_embeddings": 32768}
    | {"architectures": ["Qwen2ForCausalLM"], "tie_word_embeddings": name != "7B"}
    for name, sizes in {
        "0.5B": (896, 4864, 14, 24, 2),
        "1.5B": (1536, 8960, 12, 28, 2),
        "3B": (2048, 11008, 16, 36, 2),
        "7B": (3584, 18944, 28, 28, 4),
    }.items()
}
CARDS_GIB = {"A100 40GB": 39.52, "H100 80GB": 79.11}
_FRAMES = {
    Place.ACTOR_UPDATE: ["verl/workers/fsdp_workers.py update_actor"],
    Place.ACTOR_STATE: ["verl/workers/fsdp_workers.py update_actor", "torch/optim/adam.py step"],
    Place.ACTOR_LOGPROB: ["verl/workers/fsdp_workers.py compute_log_prob"],
    Place.REFERENCE_LOGPROB: ["verl/workers/fsdp_workers.py compute_ref_log_prob"],
    Place.CRITIC_UPDATE: ["verl/workers/fsdp_workers.py update_critic"],
    Place.CRITIC_STATE: ["verl/workers/fsdp_workers.py update_critic", "torch/optim/adam.py step"],
    Place.CRITIC_VALUES: ["verl/workers/fsdp_workers.py compute_values"],
    Place.GATHER: ["verl/workers/engine_workers.py update_weights"],
    Place.ROLLOUT: ["vllm/v1/worker/gpu_worker.py execute_model"],
    Place.LOAD: ["verl/workers/fsdp_workers.py _build_model_optimizer"],
    Place.ENGINE_LOAD: ["vllm/v1/worker/gpu_model_runner.py profile_run"],
    Place.START: ["vllm/v1/worker/gpu_model_runner.py capture_model"],
}


def nested(settings, base=None):
    tree = deepcopy(base or {})
    for key, value in settings.items():
        *sections, leaf = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[leaf] = value
    return tree


def start_of(config, model="1.5B"):
    """What verl prints as it starts."""
    lines = [f"(TaskRunner pid=410) {line}" for line in pprint.pformat(config).splitlines()]
    if model:
        printed = f"Model config after override: Qwen2Config {json.dumps(MODELS[model], indent=2)}"
        lines += [f"(WorkerDict pid=520) {line}" for line in printed.splitlines()]
    return "".join(f"{line}\n" for line in lines)


def steps_of(means, prompt=120, longest=None):
    most = f" - response_length/max:{longest:.1f}" if longest else ""
    return "".join(
        f"(TaskRunner pid=410) step:{number} - actor/pg_loss:0.01 - response_length/mean:{mean:.1f}"
        f"{most} - prompt_length/mean:{prompt:.1f}\n"
        for number, mean in enumerate(means, 1)
    )


def error_of(place, total=39.52, asked=4.0, free=1.5, others=0.0):
    """The traceback of a lack of memory at that place. Sizes are in GiB."""
    own = total - free - others
    message = {
        Place.WAKE: "RuntimeError: CUDA Error: out of memory at /csrc/cumem_allocator.cpp:62",
        Place.FREE_CHECK: f"ValueError: Free memory on device ({free:.2f}/{total} GiB) on startup "
        f"is less than desired GPU memory utilization ({asked / total:.2f}, {asked:.2f} GiB).",
        Place.CACHE: "ValueError: To serve at least one request with the models's max seq len "
        f"(32768), ({asked:.2f} GiB KV cache is needed, which is larger than the available KV "
        f"cache memory ({free:.2f} GiB).",
    }.get(place) or (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {asked:.2f} GiB. GPU 0 has "
        f"a total capacity of {total} GiB of which {free:.2f} GiB is free. "
        + (f"Process 977 has {others:.2f} GiB memory in use. " if others else "")
        + f"Including non-PyTorch memory, this process has {own:.2f} GiB memory in use. Of the "
        f"allocated memory {own - 1.5:.2f} GiB is allocated by PyTorch, and 512.00 MiB is reserved "
        "by PyTorch but unallocated."
    )
    frames = (frame.split() for frame in _FRAMES.get(place, []))
    lines = [f'  File "/env/site-packages/{path}", line 7, in {name}' for path, name in frames]
    return "\n".join(["Traceback (most recent call last):", *lines, message, ""])


def card_of(total=39.52):
    return (
        "(WorkerDict pid=520) After init, memory allocated (GB): 1.44, memory reserved (GB): 3.20, "
        f"device memory used/total (GB): 4.10/{total}\n"
    )


def resumed(log):
    scanner = scan([log.encode()])
    found = scanner.diagnosis(1)
    assert found.kind == "gpu_memory"
    return resume_after(found.code, scanner.situation(found, 1), [log.encode()])


def case_of(start, card, overrides=()):
    """The case as `predict` reads it from the log, with overrides on top."""
    reader = RunReader()
    reader.feed(start.encode())
    run = reader.run()
    settings = read_run(run, overrides, {"accelerator": card})
    return launch_case("log", settings, LocalModels(run.models))


class Truth(NamedTuple):
    """How a simulated run differs from the memory model."""

    activation_factor: float
    training_mib: float  # in every training pass
    engine_mib: float  # wherever the engine holds its budget

    def first_lack(self, case, prompt, response, steps, only=None):
        """The first place that passes the GPU's capacity, and by how many MiB."""
        case = case.with_columns(
            mean_prompt_tokens=prompt, mean_response_tokens=response, total_training_steps=steps
        )
        for place, need in needs(case, apart=Place).items():
            mib = need.mib + (self.activation_factor - 1) * need.activations_mib
            if place == Place.CACHE:
                mib += case.capacity_mib - case.margin_limit_mib
            elif place in (Place.FREE_CHECK, Place.START, Place.WAKE, Place.ROLLOUT):
                mib += self.engine_mib
            elif place.name.startswith(("ACTOR", "CRITIC", "REFERENCE")):
                mib += self.training_mib
            if mib > case.capacity_mib and only in (None, place):
                return place, mib - case.capacity_mib
        return None


def _drawn_settings(rng):
    cap, size = rng.choice([2048, 4096, 8192]), rng.choice([2, 4, 8, 16])
    scoring = rng.choice([size, 2 * size, 4 * size])
    settings = SETTINGS | {
        MICRO: size,
        LOGPROB: scoring,
        REFERENCE: rng.choice([scoring, 2 * scoring]),
        SHARE: rng.choice([0.4, 0.5, 0.6, 0.7, 0.8]),
        "data.max_response_length": cap,
        "trainer.n_gpus_per_node": rng.choice([2, 4, 8]),
        "trainer.use_v1": True,
        f"{A}.model.lora_rank": rng.choice([0, 0, 32]),
        f"{A}.actor.fsdp_config.param_offload": rng.random() < 0.4,
        f"{A}.actor.fsdp_config.optimizer_offload": rng.random() < 0.4,
    }
    if rng.random() < 0.3:
        settings |= {f"{A}.actor.use_dynamic_bsz": True, BUDGET: rng.choice([2, 3, 4, 8]) * cap}
    if rng.random() < 0.2:
        settings |= {"algorithm.adv_estimator": "gae", "critic.model.path": "/models/not-here"}
    return settings


def simulated_crashes(seed):
    """Endless (place, step, log, log without the model's config, test of overrides)."""
    rng = random.Random(seed)
    while True:
        config, card = nested(_drawn_settings(rng)), rng.choice(list(CARDS_GIB))
        start, total = start_of(config, rng.choice(list(MODELS))), CARDS_GIB[card]
        case, cap = case_of(start, card), config["data"]["max_response_length"]
        extras = (rng.uniform(-0.02, 0.1) * case.capacity_mib for _ in range(2))
        truth, means = Truth(rng.uniform(0.8, 1.4), *extras), []
        for step in range(1, 41):
            mean = cap * (0.08 + 0.02 * step)
            if lack := truth.first_lack(case, 120, mean, min(step, 2)):
                break
            means.append(mean)
        else:
            continue
        # A pass fails at the first tensor that does not fit, which may be long before its peak.
        place, excess_gib = lack[0], lack[1] / 1024
        shown = (
            excess_gib
            if place in (Place.FREE_CHECK, Place.CACHE)
            else rng.random() * min(4, excess_gib)
        )
        free = rng.random()
        if place == Place.FREE_CHECK:
            free = max(0, case.row.vllm_gpu_memory_utilization * total - shown)
        end = card_of(total) + steps_of(means) + error_of(place, total, free + shown, free)

        def holds(overrides, only=None, start=start, card=card, truth=truth, cap=cap):
            return not truth.first_lack(case_of(start, card, overrides), 512, cap, 2, only)

        yield place, step, start + end, start_of(config, None) + end, holds


def scores(count, seed=0):
    """Count the crashes by what their log had, what the overrides claim, and whether that held."""
    counts = Counter()
    for place, step, *logs, holds in islice(simulated_crashes(seed), count):
        for basis, log in zip(("with the model", "without it"), logs, strict=True):
            found, outcome = resumed(log), "none"
            if found.overrides:
                only = place if found.overrides_cover == "failed_stage" else None
                has_held = holds(found.overrides, only)
                outcome = f"{found.overrides_cover} {'held' if has_held else 'failed'}"
            counts[basis, "after step 2" if step > 2 else "earlier", outcome] += 1
    return counts


if __name__ == "__main__":
    for key, number in sorted(scores(int(sys.argv[1]) if sys.argv[1:] else 500, seed=1).items()):
        print(*key, number, sep="\t")
