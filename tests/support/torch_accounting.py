"""What torch's own allocator holds while verl's FSDP engine runs a tiny model on the CPU.

Run with a release of verl on PYTHONPATH. It reads a JSON list of passes, and writes their peaks.
The engine's forward step, transformers, peft, FSDP and torch.compile are real.
These stand in for the GPU: flash-attn's cross entropy, CUDA's rules for autocast and fusion, the
copies of activation offload, and the other ranks.
"""

import bisect
import contextlib
import functools
import gc
import json
import sys
from pathlib import Path
from unittest import mock

import peft
import torch
import transformers
from tensordict import TensorDict
from torch._inductor import config as inductor_config
from torch._inductor import ir
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from verl.models.transformers import dense_common
from verl.utils import activation_offload, fsdp_utils, tensordict_utils, torch_functional
from verl.utils.experimental import torch_functional as fused_functional
from verl.workers.engine.fsdp import transformer_impl

# On a CPU these convert or pack their operands first. Their CUDA kernels need no such copies.
KERNELS = {"mm", "addmm", "bmm", "mul", "add", "add_", "sub", "div", "div_", "sum", "mean"}
KERNELS |= {"_scaled_dot_product_flash_attention_for_cpu" + end for end in ("", "_backward")}

WARM_UP_TOKENS = 24
DIVIDE = transformer_impl._scale_logits_by_temperature


def peak_bytes(work):
    """The most that torch's allocator held during `work`, above what it held before."""
    gc.disable()  # or an earlier pass's tensors may be freed now, and be taken off this one's peak
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    gc.enable()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    starts, ends = [0], [0]
    for event in events:
        if event.name().removeprefix("aten::") in KERNELS and event.start_ns() > ends[-1]:
            starts.append(event.start_ns())
            ends.append(event.end_ns())
    held = peak = 0
    changes = [event for event in events if event.name() == "[memory]"]
    for event, following in zip(changes, [*changes[1:], None], strict=True):
        held += event.nbytes()
        kernel_end = ends[bisect.bisect(starts, event.start_ns()) - 1]
        if following is None or following.start_ns() > kernel_end:
            peak = max(peak, held)
    return peak


class FlashCrossEntropy(torch.autograd.Function):
    """Allocates as flash-attn's kernel does: the logits are kept, and may become the gradient."""

    @staticmethod
    def forward(ctx, logits, inplace_backward):
        ctx.save_for_backward(logits)
        ctx.inplace_backward = inplace_backward
        return torch.zeros(len(logits))

    @staticmethod
    def backward(ctx, _):
        (logits,) = ctx.saved_tensors
        return logits if ctx.inplace_backward else torch.zeros_like(logits), None


def cross_entropy_loss(logits, labels, inplace_backward=False):
    return FlashCrossEntropy.apply(logits, inplace_backward), None


def in_fp32(function):
    """CUDA's autocast, unlike the CPU's, runs softmax and logsumexp in fp32."""
    return lambda tensor, dim, **_: function(tensor.float(), dim=dim)


@contextlib.contextmanager
def cuda_autocast_rules():
    with contextlib.ExitStack() as stack:
        for module, name in [
            (torch.nn.functional, "softmax"),
            (torch.nn.functional, "log_softmax"),
            (torch, "logsumexp"),
        ]:
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, in_fp32(getattr(module, name)))
        yield


def divide_in_place(logits, temperature, **_):
    """As verl 0.7 and 0.8 apply the temperature."""
    return logits.div_(temperature.to(logits.dtype))


def stand_in_for_host_copies():
    """Pinned host memory comes from the same allocator here, so only the shape is kept."""
    handler = activation_offload.SynchronizedGroupOffloadHandler
    handler.offload = staticmethod(lambda tensor: (tensor.shape, tensor.dtype))
    handler.reload = staticmethod(lambda state: torch.zeros(state[0], dtype=state[1]))
    activation_offload.get_torch_device = lambda: torch.cpu


def fuse_as_for_a_gpu():
    """Only for a CPU does torch.compile store the result of an exp that is used twice."""
    decide = ir.StorageBox.should_realize_on_reuse

    def decide_as_for_a_gpu(*arguments, **keywords):
        with mock.patch.object(ir, "is_cpu", return_value=False):
            return decide(*arguments, **keywords)

    ir.StorageBox.should_realize_on_reuse = decide_as_for_a_gpu


def build_model(case):
    options = case["options"]
    config = transformers.AutoConfig.for_model(**case["config"], num_labels=1)
    config.classifier_dropout = 0.0
    auto = "TokenClassification" if options["value_head"] else "CausalLM"
    dtype = torch.bfloat16
    model = getattr(transformers, f"AutoModelFor{auto}").from_config(config, dtype=dtype)
    if options["fused_kernels"]:
        model.forward = functools.partial(dense_common.forward_with_torch_backend, model)
    if options["gradient_checkpointing"]:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if options["lora"]:
        model.enable_input_require_grads()
        adapters = peft.LoraConfig(r=2, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters).to(dtype)
    return model.train()


def shard(model, case):
    """Wraps the model as verl's engine does, as rank 0 of `gpus`."""
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    torch.distributed.init_process_group("fake", FakeStore(), rank=0, world_size=case["gpus"])
    mesh = init_device_mesh("cpu", (case["gpus"],))
    dtypes = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}
    if case["strategy"] == "fsdp2":
        policy = fsdp.MixedPrecisionPolicy(**dtypes)
        arguments = {"mesh": mesh, "mp_policy": policy, "reshard_after_forward": True}
        fsdp_utils.apply_fsdp2(model, arguments, {})
        return model
    return fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=fsdp_utils.get_fsdp_wrap_policy(model, is_lora=case["options"]["lora"]),
        device_id=torch.device("cpu"),
        mixed_precision=fsdp.MixedPrecision(**dtypes),
        device_mesh=mesh,
    )


def build_engine(model, options):
    """The engine with only what its forward step reads."""
    head = "Value" if options["value_head"] else "LM"
    engine = object.__new__(getattr(transformer_impl, f"FSDPEngineWith{head}Head"))
    chunking = options["entropy_chunking"]
    entropy = getattr(torch_functional, "entropy_from_logits" + "_with_chunking" * chunking)
    if options["compiled_entropy"]:
        entropy = torch.compile(entropy, dynamic=True)
    vars(engine).update(
        module=model,
        engine_config=transformer_impl.FSDPEngineConfig(entropy_from_logits_with_chunking=chunking),
        compute_entropy_from_logits=entropy,
        use_ulysses_sp=False,
        pad_to_length=False,
        get_data_parallel_group=lambda: None,
    )
    return engine


def build_batch(case, with_entropy):
    def packed(values):
        return torch.nested.as_nested_tensor([values], layout=torch.jagged)

    tokens, options = case["tokens"], case["options"]
    ids = torch.randint(case["config"]["vocab_size"], (tokens,))
    batch = TensorDict({"input_ids": packed(ids), "position_ids": packed(torch.arange(tokens))}, 1)
    tensordict_utils.assign_non_tensor(
        batch,
        temperature=1.0 if options["temperature_division"] == "none" else 0.7,
        use_fused_kernels=options["fused_kernels"],
        use_remove_padding=not options["padded"],
        calculate_entropy=with_entropy,
    )
    return batch


def loss_function(model_output, **_):
    return sum(output.values().float().sum() for output in model_output.values()), {}


def older_workers_loss(model, case, tokens, with_entropy):
    """How verl's workers before 0.8 treat a padded batch, here of two sequences."""
    ids = torch.zeros(2, tokens // 2, dtype=torch.long)
    response = round(ids.shape[1] * case["options"]["response_share"])
    logits = model(ids, use_cache=False).logits.div_(0.7)[:, -response - 1 : -1]
    loss = torch_functional.logprobs_from_logits(logits, ids[:, -response:]).sum()
    return loss + torch_functional.entropy_from_logits(logits).sum() if with_entropy else loss


def account(case):
    torch.manual_seed(0)
    options, training = case["options"], case["training"]
    torch_functional.FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE = options["flash_cross_entropy"]
    fused_functional._FLASH_ATTN_CROSS_ENTROPY_AVAILABLE = options["flash_cross_entropy"]
    in_place = options["temperature_division"] == "in_place"
    transformer_impl._scale_logits_by_temperature = divide_in_place if in_place else DIVIDE
    model = build_model(case)
    if "strategy" in case:
        model = shard(model, case)
    if options["activation_offload"]:
        checkpointing = options["gradient_checkpointing"]
        activation_offload.enable_activation_offloading(model, case["strategy"], checkpointing)
    engine = build_engine(model.train(training), options)
    with_entropy = options["entropy_in_loss"] if training else case["with_entropy"]
    compiled = with_entropy and options["compiled_entropy"]

    def micro_batch(tokens):
        rules = contextlib.nullcontext() if compiled else cuda_autocast_rules()
        with torch.set_grad_enabled(training), rules:
            if options["response_share"]:
                loss = older_workers_loss(model, case, tokens, with_entropy)
            else:
                batch = build_batch(case | {"tokens": tokens}, with_entropy)
                loss, _ = engine.forward_step(batch, loss_function, forward_only=not training)
        if training:
            loss.backward()

    # The first micro batch compiles, and allocates the gradients that later ones add to.
    micro_batch(WARM_UP_TOKENS)
    return peak_bytes(lambda: micro_batch(case["tokens"]))


def main(passes_file, peaks_file):
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    inductor_config.cpp.simdlen, inductor_config.cpp.vec_isa_ok = 1, False  # these compile faster
    inductor_config.cpp_cache_precompile_headers = False
    torch_functional.cross_entropy_loss = fused_functional.cross_entropy_loss = cross_entropy_loss
    transformer_impl.get_device_name = transformer_impl.get_device_id = lambda: "cpu"
    stand_in_for_host_copies()
    fuse_as_for_a_gpu()
    peaks = [account(case) for case in json.loads(Path(passes_file).read_text())]
    Path(peaks_file).write_text(json.dumps(peaks))


if __name__ == "__main__":
    main(*sys.argv[1:])
