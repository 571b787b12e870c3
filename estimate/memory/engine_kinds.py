"""How each version of a rollout engine takes its memory, and which versions a run may have."""

from enum import Enum
from functools import cache
from typing import NamedTuple

from ...protocols.reading.field_types import release_of
from .case import Case, Outlook

Version = tuple[int, ...]


class Share(Enum):
    """What `gpu_memory_utilization` is a share of, and what has to fit into that share."""

    CACHE_OF_FREE = "the KV cache alone, of what is free once the weights are loaded"
    ENGINE_OF_FREE = "the weights and the KV cache, of what is free before they are loaded"
    ALL_OF_DEVICE = "all that is on the GPU, the trainer too, of the whole device"
    ENGINE_OF_DEVICE = "what the engine itself allocates, of the whole device"


class EngineKind(NamedTuple):
    """The behaviour of a range of versions. The defaults describe the newest vLLM."""

    share: Share = Share.ENGINE_OF_DEVICE
    checks_free_memory: bool = True  # it refuses to start unless its whole budget is free
    wakes_in_stages: bool = True  # the weights can wake without the KV cache
    warms_up_sampler: bool = True  # at its largest batch, after the KV cache is allocated
    sorts_logits: bool = False  # for top-p, which its profile of memory always turns on
    graphs_in_share: bool = True
    always_captures_most: bool = False  # its CUDA graphs ignore max_num_seqs
    default_sequences: tuple[int, int] = (256, 1024)  # on a GPU below 70 GiB, and on a larger one

    @property
    def is_patched(self) -> bool:
        """verl's own copy of vLLM, which builds its KV cache for each rollout and never sleeps."""
        return self.share == Share.CACHE_OF_FREE


_V1_0_18 = EngineKind(graphs_in_share=False)
_V1_0_10 = _V1_0_18._replace(sorts_logits=True)
_V1_0_9 = _V1_0_10._replace(always_captures_most=True)
_V1_0_8 = _V1_0_9._replace(share=Share.ALL_OF_DEVICE, checks_free_memory=False)
_FIRST_V1 = _V1_0_8._replace(wakes_in_stages=False, default_sequences=(1024, 1024))
_V0 = _V1_0_10._replace(
    checks_free_memory=False, warms_up_sampler=False, default_sequences=(256, 256)
)
_FIRST_V0 = _V0._replace(wakes_in_stages=False)
_PATCHED = _V0._replace(share=Share.CACHE_OF_FREE)
_SGLANG = _V0._replace(
    share=Share.ENGINE_OF_FREE, sorts_logits=False, default_sequences=(2048, 4096)
)

# By the first version of vLLM that has them, with the default first. Until 0.11 a variable such as
# VLLM_ATTENTION_BACKEND=XFORMERS selects the older V0 engine, and verl's settings do not show that.
_VLLM_KINDS: dict[Version, tuple[EngineKind, ...]] = {
    (0,): (_PATCHED,),
    (0, 7): (_FIRST_V0,),
    (0, 8): (_FIRST_V1, _FIRST_V0),
    (0, 8, 3): (_FIRST_V1._replace(wakes_in_stages=True), _V0),
    (0, 8, 4): (_V1_0_8, _V0),
    (0, 9, 1): (_V1_0_9, _V0),
    (0, 10): (_V1_0_10, _V0),
    (0, 11): (_V1_0_10,),
    (0, 18): (_V1_0_18,),
    (0, 20): (EngineKind(),),
}
# The first vLLM that can run a family, by the start of its model_type.
_FIRST_VLLM = {"qwen2_5_vl": (0, 7), "gemma3": (0, 8), "qwen3": (0, 8, 4), "qwen3_vl": (0, 11)}
_FIRST_VLLM_FOR_LORA = (0, 7, 3)


def engine_kinds(case: Case, outlook: Outlook) -> tuple[EngineKind, ...]:
    """The likeliest kind for an estimate, and for a bound every kind that the run may have."""
    kinds = (_sglang_kind(case),) if case.stack.engine == "sglang" else _vllm_kinds(case)
    return kinds[:1] if outlook == Outlook.EXPECTED else kinds


def _sglang_kind(case: Case) -> EngineKind:
    always_in_stages = case.release.sync_order in ("wake_first", "offload_first")
    return _SGLANG._replace(wakes_in_stages=always_in_stages or case.stack.multi_stage_wake_up)


def _vllm_kinds(case: Case) -> tuple[EngineKind, ...]:
    if given := release_of(case.row.vllm_version or ""):
        return _kinds_between(given, given, given)
    family = case.model.model_type or ""
    needs: list[Version] = [first for name, first in _FIRST_VLLM.items() if family.startswith(name)]
    oldest = max([*needs, _FIRST_VLLM_FOR_LORA if case.row.lora_rank else ()])
    return _kinds_between(*(max(oldest, each) for each in case.release.vllm_versions))


@cache
def _kinds_between(oldest: Version, usual: Version, newest: Version) -> tuple[EngineKind, ...]:
    versions = usual, oldest, *(first for first in _VLLM_KINDS if oldest < first <= newest)
    firsts = (max(first for first in _VLLM_KINDS if first <= each) for each in versions)
    return tuple(dict.fromkeys(kind for first in firsts for kind in _VLLM_KINDS[first]))
