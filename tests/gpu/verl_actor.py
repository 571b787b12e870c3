"""Runs verl's own FSDP engine on one GPU, without Ray: python verl_actor.py CASE_AS_JSON.

The weights and tokens are random. Each micro batch is one sequence, so that torch's own flash
kernel can take the place of flash-attn's attention. The cross entropy is flash-attn's.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import transformers
from on_cuda import MIB, event
from tensordict import TensorDict
from verl.trainer.config import CheckpointConfig
from verl.utils import tensordict_utils, torch_functional
from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig
from verl.workers.engine.fsdp import FSDPEngineWithLMHead

MICRO_BATCHES = 2  # so that one runs beside the gradients of another


def write_model(config, folder):
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**config)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


def build_engine(case):
    model = HFModelConfig(
        path=case["folder"],
        load_tokenizer=False,
        override_config={"attn_implementation": "sdpa"},
        lora_rank=case["lora_rank"],
        use_fused_kernels=case["use_fused_kernels"],
        fused_kernel_options={"impl_backend": "torch"},
    )
    engine = FSDPEngineWithLMHead(
        model,
        FSDPEngineConfig(strategy=case["strategy"], use_no_sync_for_gradient_accumulation=False),
        FSDPOptimizerConfig(lr=1e-6, total_training_steps=2),
        CheckpointConfig(),
    )
    engine.initialize()
    return engine


def build_batch(case, with_entropy):
    def packed(sequence):
        return torch.nested.as_nested_tensor([sequence] * MICRO_BATCHES, layout=torch.jagged)

    positions = torch.arange(case["tokens"])
    tensors = {
        "input_ids": packed(torch.randint_like(positions, 1000)),
        "position_ids": packed(positions),
        "loss_mask": packed(torch.ones_like(positions)),
    }
    batch = TensorDict(tensors, MICRO_BATCHES)
    tensordict_utils.assign_non_tensor(
        batch,
        temperature=1.0,
        use_dynamic_bsz=False,
        micro_batch_size_per_gpu=1,
        use_fused_kernels=case["use_fused_kernels"],
        calculate_entropy=with_entropy,
    )
    return batch


def loss_function(model_output, **_):
    return -model_output["log_probs"].values().mean(), {}


def two_steps(case):
    """Torch's peak in each stage of the second step, the first to meet Adam's state."""
    engine, allocated_mib = build_engine(case), {}
    stages = {
        "actor_logprob": (engine.eval_mode, lambda: engine.infer_batch(build_batch(case, True))),
        "actor_update": (
            engine.train_mode,
            lambda: engine.train_batch(build_batch(case, False), loss_function),
        ),
    }
    for step in (1, 2):
        for stage, (mode, work) in stages.items():
            event(stage=stage)
            torch.cuda.reset_peak_memory_stats()
            with mode():
                work()
            torch.cuda.synchronize()
            allocated_mib[stage] = torch.cuda.max_memory_allocated() / MIB
            time.sleep(0.3)  # torch keeps its blocks, so the sampler cannot miss their peak
        event(step=step)
        torch.cuda.empty_cache()  # as verl does before each rollout
    assert engine.optimizer.state, "the optimizer skipped its steps"
    return allocated_mib


if __name__ == "__main__":
    case = json.loads(sys.argv[1])
    if "config" in case:
        write_model(case["config"], case["folder"])
        sys.exit()
    assert torch_functional.FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE, "flash-attn is not installed"
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    Path(case["figures"]).write_text(json.dumps(two_steps(case)))
    torch.distributed.destroy_process_group()
