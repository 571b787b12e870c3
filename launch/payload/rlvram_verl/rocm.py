"""Keep the list of a run's AMD GPUs from clashing with the one that verl gives each vLLM server."""

import os
from types import ModuleType

from rlvram_patches import Patches, call_first

_VARIABLE = "HIP_VISIBLE_DEVICES"
_SERVER = "verl.workers.rollout.vllm_rollout.vllm_async_server"


def let_servers_choose_gpus(patches: Patches) -> None:
    if _VARIABLE in os.environ:
        patches.add(_SERVER, _drop_inherited_list, "vLLM may refuse its list of GPUs")


def _drop_inherited_list(server: ModuleType) -> None:
    """A server asks for this name as it writes its own share of the GPUs into CUDA's variable."""
    call_first(server, "get_visible_devices_keyword", lambda: os.environ.pop(_VARIABLE, None))
