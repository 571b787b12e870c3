"""Asks one release of real verl what it does with a setting, in one process and with no Ray.

Prints a JSON object: for each question, its result or the name of the error.
"""

import asyncio
import json
import sys
import types
from pathlib import Path

import torch
import verl.workers.rollout
from peft import LoraConfig, get_peft_model
from torch.distributed import fsdp
from transformers import Qwen2Config, Qwen2ForCausalLM
from verl import DataProto
from verl.models.transformers import monkey_patch
from verl.trainer.ppo.core_algos import kl_penalty
from verl.utils import fsdp_utils
from verl.utils.seqlen_balancing import rearrange_micro_batches
from verl.workers.config import RolloutConfig

NO_DEVICE = types.SimpleNamespace(empty_cache=lambda: None, synchronize=lambda: None)


def tiny_model(heads=2, kv_heads=2):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "num_hidden_layers": 2}
    return Qwen2ForCausalLM(
        Qwen2Config(vocab_size=32, hidden_size=heads * 8, intermediate_size=16, **sizes)
    )


def one_gpu_actor():
    model = get_peft_model(tiny_model(), LoraConfig(target_modules="all-linear"))
    actor = fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=fsdp_utils.get_fsdp_wrap_policy(model, is_lora=True),
        mixed_precision=fsdp.MixedPrecision(param_dtype=torch.bfloat16),
        device_id=torch.device("cpu"),
    )
    return model, actor


def adapters_sent(layered, preloaded=True):
    """How many tensors the second weight sync sends, after offload, a reference pass and a step."""
    model, actor = one_gpu_actor()
    tokens = torch.arange(8).unsqueeze(0)
    optimizer = torch.optim.AdamW(actor.parameters())
    fsdp_utils.offload_fsdp_model_to_cpu(actor)
    fsdp_utils.collect_lora_params(actor, layered, preloaded)
    with torch.autocast("cpu", torch.bfloat16):
        with torch.no_grad(), model.disable_adapter():
            actor(tokens)
        loss = actor(tokens).logits.sum()
    loss.backward()
    optimizer.step()
    fsdp_utils.offload_fsdp_optimizer(optimizer)
    fsdp_utils.offload_fsdp_model_to_cpu(actor)
    sent = fsdp_utils.collect_lora_params(actor, layered, preloaded)
    return sum(bool(tensor.any()) for tensor in sent.values())  # lora_B is 0 until it is trained


def base_weights_sent(bucket_bytes):
    """Sends the base weights, of which the largest is an embedding of 32 × 16."""
    package = types.ModuleType("verl.workers.rollout.vllm_rollout")  # its __init__ needs vLLM
    package.__path__ = [str(Path(verl.workers.rollout.__path__[0]) / "vllm_rollout")]
    sys.modules[package.__name__] = package
    sys.modules["zmq"] = types.SimpleNamespace(Context=types.SimpleNamespace(instance=object))
    sys.modules["verl.workers.rollout.utils"] = types.SimpleNamespace(ensure_async_iterator=each)
    from verl.workers.rollout.vllm_rollout import bucketed_weight_transfer as transfer

    transfer.get_torch_device = lambda: NO_DEVICE
    sender, names = transfer.BucketedWeightSender(""), []
    sender._init_socket = sender._init_buffer = sender._cleanup = lambda: None
    sender.bucket_size, sender.buffer = bucket_bytes, torch.empty(bucket_bytes, dtype=torch.uint8)
    sender.socket = types.SimpleNamespace(
        send_pyobj=lambda message: names.extend(message["bucket_meta"]), recv=bytes
    )
    weights = fsdp_utils.collect_lora_params(one_gpu_actor()[1], False, False)
    asyncio.run(sender.async_send_weights(weights.items()))
    return names == list(weights)


async def each(items):
    for item in items:
        yield item


def sequences(count, length=10):
    ones = torch.ones(count, length, dtype=torch.long)
    return DataProto.from_dict({"input_ids": ones, "attention_mask": ones})


def sequence_parallel(heads, kv_heads, size):
    monkey_patch.is_trl_available = lambda: False  # verl wants a class that our trl has dropped
    monkey_patch.apply_monkey_patch(tiny_model(heads, kv_heads), size, use_remove_padding=False)
    return True


QUESTIONS = {
    "adapters_sent": adapters_sent,
    "base_weights_sent": base_weights_sent,
    "agent_shares": lambda count, workers: len(sequences(count).chunk(workers)),
    "dynamic_batches": lambda budget: len(rearrange_micro_batches(sequences(2).batch, budget)[0]),
    "kl": lambda name: kl_penalty(torch.zeros(1), torch.zeros(1), name).item(),
    "rollout": lambda settings: RolloutConfig(name="vllm", **settings).name,
    "sequence_parallel": sequence_parallel,
}


def main():
    fsdp_utils.get_torch_device = lambda: NO_DEVICE
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    answers = {}
    for label, (question, *arguments) in json.loads(sys.argv[1]).items():
        try:
            answers[label] = QUESTIONS[question](*arguments)
        except Exception as error:
            answers[label] = type(error).__name__
    print(json.dumps(answers))


if __name__ == "__main__":
    main()
