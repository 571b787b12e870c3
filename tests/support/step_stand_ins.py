"""What whole_step.py puts in place of a GPU, a checkpoint, and the values of tensors."""

from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._python_dispatch import _disable_current_modes
from transformers.initialization import no_init_weights
from verl.models.transformers import monkey_patch
from verl.utils import fsdp_utils, torch_functional
from verl.utils import model as model_utils
from verl.utils.experimental import torch_functional as fused_functional
from verl.workers.engine.fsdp import transformer_impl
from verl.workers.engine.fsdp import utils as engine_utils

from support import torch_accounting

CPU = torch.device("cpu")
MAKE_MESH = transformer_impl.FSDPEngine._init_device_mesh
PROPAGATE = ShardingPropagator._propagate_tensor_meta_non_cached


class FlashAttention(torch.autograd.Function):
    """Allocates as flash-attn 2 does. Its tensors are (1, tokens, heads, head size)."""

    @staticmethod
    def forward(ctx, query, key, value):
        result = query.new_empty(query.shape)
        log_sum = query.new_empty(query.shape[:-1], dtype=torch.float32)
        ctx.save_for_backward(query, key, value, result, log_sum)
        return result

    @staticmethod
    def backward(ctx, _):
        query, key, value, _, log_sum = ctx.saved_tensors
        gradients = tuple(each.new_empty(each.shape) for each in (query, key, value))
        workspace = [torch.empty_like(log_sum), torch.empty_like(query, dtype=torch.float32)]
        if key.shape != query.shape:  # the gradients of shared keys and values, for every head
            workspace += [torch.empty_like(query), torch.empty_like(query)]
        return gradients


class CompiledEntropy(torch.autograd.Function):
    """Allocates as the compiled entropy does, which test_activations.py runs on real tensors."""

    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return torch.empty(len(logits))

    @staticmethod
    def backward(ctx, _):
        return torch.empty_like(*ctx.saved_tensors)


def uncounted(function):
    def outside_the_tracker(*arguments):
        with _disable_current_modes():
            return function(*arguments)

    return outside_the_tracker


def address(tensor):
    """Fake tensors all lie at 0, so that FSDP1 would take a gathered unit for its own shard."""
    return tensor.untyped_storage()._cdata + tensor.storage_offset()


def sum_as_on_cuda(tensor, *arguments, **keywords):
    """CUDA's autocast, unlike the CPU's, sums in fp32. The experts' outputs are summed."""
    if tensor.dtype == torch.bfloat16 and torch.is_autocast_enabled("cpu"):
        keywords.setdefault("dtype", torch.float32)
    return torch.sum(tensor, *arguments, **keywords)


def attention(module, query, key, value, attention_mask, position_ids=None, **_):
    """As transformers calls flash-attn, through verl's exchange for sequence parallelism."""
    states = (each.transpose(1, 2) for each in (query, key, value))
    forward = monkey_patch._ulysses_flash_attention_forward
    return forward(*states, attention_mask, query.shape[2], position_ids=position_ids), None


def stand_ins(step):
    """Patches for what needs a GPU, a checkpoint, or the values of tensors."""

    def build(auto, torch_dtype, config):
        with no_init_weights():
            model = auto.from_config(config, dtype=torch_dtype, attn_implementation="stand_in")
        model.tie_weights()
        return model

    def language_model(torch_dtype, config, **_):
        return build(transformers.AutoModelForCausalLM, torch_dtype, config)

    def value_model(torch_dtype, model_config, **_):
        return build(transformers.AutoModelForTokenClassification, torch_dtype, model_config)

    def micro_batches(data, **_):
        return [data] * (step.micro_batches if torch.is_grad_enabled() else 1), None

    transformers.AttentionInterface.register("stand_in", attention)
    cross_entropy = torch_accounting.cross_entropy_loss
    engine = {
        "get_device_id": lambda: CPU,
        "get_device_name": lambda: "cpu",
        "device_name": "cpu",
        "log_gpu_memory_usage": lambda *_, **__: None,
        "fsdp2_load_full_state_dict": lambda *_: None,
        "prepare_micro_batches": micro_batches,
        "postprocess_batch_func": lambda **_: None,
    }
    if step.division == "in_place":
        engine["_scale_logits_by_temperature"] = torch_accounting.divide_in_place
    patches = {
        transformer_impl: engine,
        engine_utils: {"get_device_name": lambda: "cpu"},
        fsdp_utils: {"get_device_id": lambda: CPU},
        model_utils: {
            "get_hf_auto_model_class": lambda **_: SimpleNamespace(from_pretrained=language_model),
            "load_valuehead_model": value_model,
        },
        monkey_patch: {
            "_flash_attention_forward": lambda *x, **_: FlashAttention.apply(*x[:3]),
            "is_trl_available": lambda: False,
        },
        torch_functional: {
            "cross_entropy_loss": cross_entropy,
            "FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE": True,
        },
        fused_functional: {
            "cross_entropy_loss": cross_entropy,
            "_FLASH_ATTN_CROSS_ENTROPY_AVAILABLE": True,
        },
        # DTensor works out each result's shape on whole tensors, which no GPU allocates.
        ShardingPropagator: {"_propagate_tensor_meta_non_cached": uncounted(PROPAGATE)},
        # A device mesh reads its own tensor of ranks, so it is made of real ones.
        transformer_impl.FSDPEngine: {"_init_device_mesh": uncounted(MAKE_MESH)},
        FakeTensor: {"data_ptr": address},
        torch.Tensor: {"sum": sum_as_on_cuda},
        torch.nested: {"nested_tensor_from_jagged": lambda values, _: values},
        # Every tensor is already where it belongs, and fake parameters cannot be swapped.
        torch.nn.Module: {"to": lambda module, *_, **__: module},
        torch.distributed.fsdp._init_utils: {
            "_sync_module_params_and_buffers": lambda *_, **__: None
        },
    }
    return [mock.patch.multiple(each, create=True, **names) for each, names in patches.items()]
