"""Keep the two variables that list a run's AMD GPUs from disagreeing.

HIP obeys its own variable before CUDA's, and verl and vLLM both refuse two lists that differ. But
Ray writes only HIP's, and verl's servers write only CUDA's.
"""

from __future__ import annotations

import os
from typing import Any

from rlvram_patches import Patches, call_first

_HIP, _CUDA = "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
_OTHER = {_HIP: _CUDA, _CUDA: _HIP}


def let_servers_choose_gpus(patches: Patches) -> None:
    """From now on, setting one list also sets the other, if the process has it.

    The servers differ in each engine and release, and Ray sends some of them to its workers by
    value, past any patch of their modules. All of them set their share through os.environ.
    """
    if _HIP not in os.environ:
        return
    environ = type(os.environ)
    original = environ.__setitem__

    def set_variable(self: Any, name: Any, value: Any) -> None:
        original(self, name, value)
        if self is os.environ and name in _OTHER and _OTHER[name] in self:
            original(self, _OTHER[name], value)

    environ.__setitem__ = set_variable  # type: ignore[method-assign]
    loss = "verl's workers may refuse their GPUs"
    patches.add("ray", lambda ray: call_first(ray, "init", _drop_copy), loss)


def _drop_copy(*_: Any, **__: Any) -> None:
    """Drop CUDA's list before Ray starts. With LoRA, the driver's vLLM has copied HIP's to it.

    Workers would inherit the copy, and Ray narrows HIP's list before they load this hook.
    """
    if _HIP in os.environ:
        os.environ.pop(_CUDA, None)
