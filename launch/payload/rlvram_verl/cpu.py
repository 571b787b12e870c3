"""A verl platform that trains on the CPU. The hook loads it when VERL_PLATFORM names it."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any

import psutil
import torch
from torch.distributed.fsdp import _flat_param, _init_utils
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry


def _do_nothing(*_: Any, **__: Any) -> None:
    return None


class _CpuId(str):
    """A device id that is "cpu" for `tensor.to(id)`, and 0 when verl formats "cpu:{id}"."""

    def __format__(self, _: str) -> str:
        return "0"


class CpuModule(ModuleType):
    """What verl expects of `torch.cuda`. The device's memory is this process's resident memory."""

    _largest_reading = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cpu, name)

    def is_initialized(self) -> bool:
        return True

    def current_device(self) -> str:
        return _CpuId("cpu")

    def get_device_name(self, *_: Any) -> str:
        return "CPU"

    def memory_allocated(self, *_: Any) -> int:
        resident = psutil.Process().memory_info().rss
        self._largest_reading = max(self._largest_reading, resident)
        return resident

    def max_memory_allocated(self, *_: Any) -> int:
        # The kernel's peak is approximate: it can be below a size that was already read.
        peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return max(peak_kib * 1024, self.memory_allocated(), self._largest_reading)

    def mem_get_info(self, *_: Any) -> tuple[int, int]:
        memory = psutil.virtual_memory()
        return memory.available, memory.total

    memory_reserved = memory_allocated
    max_memory_reserved = max_memory_allocated
    empty_cache = ipc_collect = reset_peak_memory_stats = set_device = synchronize = _do_nothing
    manual_seed = staticmethod(torch.manual_seed)
    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)


class CpuPlatform(PlatformCUDA):  # type: ignore[misc]
    """Inherits CUDA's Ray resources: to Ray, a GPU is only a count, with one rank for each."""

    device_name = vendor_name = "cpu"
    device_module = CpuModule("cpu")
    set_device = synchronize = set_allocator_settings = empty_cache = _do_nothing
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)

    def is_available(self) -> bool:
        return True

    def is_platform_available(self, use_smi_check: bool = False) -> bool:
        return True

    def current_device(self) -> str:
        return self.device_module.current_device()

    def device_count(self) -> int:
        return 1

    def communication_backend_name(self) -> str:
        return "gloo"

    def is_ipc_supported(self) -> bool:
        return False  # so weights reach vLLM through shared memory

    @contextmanager
    def nvtx_range(self, _: str) -> Iterator[None]:
        yield


def load_critic_without_flash_attention(_: ModuleType) -> None:
    """Load the critic with SDPA. verl asks for flash-attn, whatever its config says."""
    from transformers import AutoModelForTokenClassification

    loader: Any = AutoModelForTokenClassification
    load = loader.from_pretrained

    def load_with_sdpa(*args: Any, **options: Any) -> Any:
        return load(*args, **options | {"attn_implementation": "sdpa"})

    loader.from_pretrained = load_with_sdpa


def keep_weights_replaceable(layer_utils: Any) -> None:
    """Stop vLLM's CPU code from packing weights into copies that no weight sync can reach."""

    def use_plain_linear(layer: Any, remove_weight: bool) -> None:
        layer.cpu_linear = torch.nn.functional.linear

    layer_utils.dispatch_cpu_unquantized_gemm = use_plain_linear


def adapt_torch() -> None:
    start_group = torch.distributed.init_process_group

    def start_gloo_group(backend: Any = None, *args: Any, **options: Any) -> None:
        start_group("gloo", *args, **options)

    # verl names one backend for the CPU and one for the device, and torch refuses the CPU twice.
    torch.distributed.init_process_group = start_gloo_group
    # FSDP refuses to broadcast weights that are on the CPU, though Gloo can.
    _init_utils._check_module_states_for_sync_module_states = _do_nothing
    # It also frees weights after copying them to the CPU, where the copy is the same memory.
    _flat_param.FlatParamHandle.to_cpu = lambda _: nullcontext()
    # It pins a separate reference model's weights, which takes a GPU's driver.
    torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor


PlatformRegistry.register(platform="rlvram_cpu")(CpuPlatform)
adapt_torch()
