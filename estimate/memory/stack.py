"""What decides memory in verl beyond a configuration's columns. Defaults are as measured."""

from dataclasses import dataclass, replace

MEASURED_STACK = "verl 0.10.0.dev0 (FSDP), vLLM 0.18 and torch 2.10 on A100-SXM4-40GB"
_MEASURED_RELEASES = {"verl": (("0", "9"), ("0", "10")), "vLLM": (("0", "18"),)}


@dataclass(frozen=True)
class Stack:
    actor_element_bytes: int = 4
    gradient_checkpointing: bool = True
    remove_padding: bool = True
    entropy_in_loss: bool = False
    actor_token_cap: int | None = None  # dynamic batching, in place of the micro batch
    logprob_token_cap: int | None = None
    max_num_batched_tokens: int = 8192
    bucket_mib: int = 2048
    summons_whole_model: bool = False  # layered_summon is off
    differences: tuple[str, ...] = ()  # how it departs from the measured stack, in words

    def differing(self, *differences: str) -> "Stack":
        return replace(self, differences=(*self.differences, *differences))


def version_differences(verl: str | None, vllm: str | None) -> tuple[str, ...]:
    """verl 0.9 syncs weights in the way that the measurements show; earlier releases do not."""
    return tuple(
        f"{package} {version}"
        for package, version in (("verl", verl), ("vLLM", vllm))
        if version and tuple(version.lstrip("v").split(".")[:2]) not in _MEASURED_RELEASES[package]
    )
