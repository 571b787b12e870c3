"""The families whose tensors follow from a config. Any other needs its checkpoint's headers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    """How a family's layers differ from Llama's, where its config does not say."""

    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys that configs leave out
    layer_norms: int = 2
    attention_norms: Literal["none", "head", "whole"] = "none"  # of queries and keys
    output_bias: bool = True  # attention_bias also applies to o_proj
    fused_attention: bool = False
    fused_mlp: bool = False
    gated_attention: bool = False  # q_proj also gives a gate
    split_linear_attention: bool = False
    sinks_and_expert_biases: bool = False
    scaled_logits: bool = False
    adapted_experts: bool = True  # peft's "all-linear" reaches the experts and their router


_TIED = {"tie_word_embeddings": True}
_GEMMA = _TIED | {"head_dim": 256}
_GEMMA_3 = _GEMMA | {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 262208}
_QWEN_2 = Family({"attention_bias": True}, output_bias=False)
_QWEN_3 = Family({"head_dim": 128}, attention_norms="head")
_QWEN_3_NEXT = Family({"head_dim": 256}, attention_norms="head", gated_attention=True)
_QWEN_3_5 = replace(_QWEN_3_NEXT, split_linear_attention=True, adapted_experts=False)
_GLM_4 = replace(_QWEN_2, layer_norms=4, fused_mlp=True)

# By model_type, without the suffix "_text" that it has inside a multimodal config.
FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "deepseek_v2", "deepseek_v3"), Family()),
    "granite": Family(scaled_logits=True),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl"), _QWEN_2),
    **dict.fromkeys(("minicpmo", "minicpmv"), _QWEN_2),
    **dict.fromkeys(("qwen3", "qwen3_vl"), _QWEN_3),
    "qwen3_moe": Family(attention_norms="head"),
    "qwen3_vl_moe": Family(attention_norms="head", adapted_experts=False),
    "qwen3_next": _QWEN_3_NEXT,
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _QWEN_3_5),
    "phi3": Family(fused_attention=True, fused_mlp=True),
    "smollm3": Family(_TIED),
    "gemma": Family(_GEMMA),
    "gemma2": Family(_GEMMA | {"final_logit_softcapping": 30}, layer_norms=4),
    "gemma3": Family(_GEMMA_3, layer_norms=4, attention_norms="head"),
    "glm": replace(_GLM_4, layer_norms=2),
    **dict.fromkeys(("glm4", "glm4v"), _GLM_4),
    "glm4_moe": Family(output_bias=False),
    "seed_oss": _QWEN_2,
    "gpt_oss": Family(
        {"attention_bias": True, "head_dim": 64},
        sinks_and_expert_biases=True,
        adapted_experts=False,
    ),
    **dict.fromkeys(("olmo2", "olmo3"), Family(attention_norms="whole")),
}


def family_of(model_type: str | None) -> Family | None:
    """Look up a model type's family. A config that names no type is read as Llama's."""
    return FAMILIES.get((model_type or "llama").removesuffix("_text"))
