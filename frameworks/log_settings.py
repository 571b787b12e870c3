"""What is known of a failed run's settings, and how advice words a change to them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..protocols.trainers import FRAMEWORKS, framework_named

# What advice says for a framework that has no words of its own. In a framework's table, a setting's
# first word is its option's name, and an empty text means that it has no such setting.
GENERAL_WORDS = {
    # Settings.
    "actor_micro_batch": "the micro batch on each GPU",
    "rollout_logprob_micro_batch": "the micro batch for log-probabilities",
    "ref_logprob_micro_batch": "the micro batch for log-probabilities",
    "critic_micro_batch": "the critic's micro batch",
    "critic_forward_micro_batch": "the critic's micro batch",
    "reward_micro_batch": "the reward model's micro batch",
    "evaluation_batch": "the evaluation's batch",
    "generation_batch": "the number of sequences that are generated at once",
    "train_batch_size": "the batch size",
    "max_tokens_per_gpu": "the token budget of each GPU",
    "gpu_count": "the number of GPUs",
    "node_count": "the number of nodes",
    "max_prompt_length": "the prompts' length",
    "max_response_length": "the sequences' length",
    "gradient_checkpointing": "activation checkpointing",
    "remove_padding": "packing of sequences without padding",
    "use_fused_kernels": "a fused or chunked loss",
    "sequence_parallel_size": "the sequence parallel size",
    "lora_rank": "the adapter's rank",
    "model_dtype": "the weights' type",
    "strategy": "the kind of sharding",
    "parameter_offload": "offloading of the weights",
    "optimizer_offload": "offloading of the optimizer",
    "offload_policy": "",
    "layered_summon": "",
    "vllm_gpu_memory_utilization": "the rollout engine's share of the GPU (vLLM's "
    "gpu_memory_utilization, SGLang's mem_fraction_static)",
    "rollout_tp_size": "the rollout engine's tensor parallel size",
    "max_model_len": "the rollout engine's context length (max_model_len)",
    "max_num_seqs": "the rollout engine's number of running sequences (max_num_seqs)",
    "max_num_batched_tokens": "the rollout engine's tokens in a batch (max_num_batched_tokens)",
    "enforce_eager": "the rollout engine's eager mode (enforce_eager)",
    "free_cache_engine": "the rollout engine's sleep mode",
    "load_format": "the rollout engine's format of weights",
    "weight_bucket": "the size of the weight sync's bucket",
    "total_training_steps": "the number of steps",
    "save_freq": "the interval between checkpoints",
    "max_actor_ckpt_to_keep": "the number of checkpoints kept",
    "model_id": "the model's name or path",
    "data_files": "the data's paths",
    "data_workers": "the DataLoader's num_workers",
    "checkpoint_folder": "the checkpoints' folder",
    "reward_function": "the reward function's path and name",
    "target_modules": "target_modules",
    "chat_template": "the tokenizer's chat_template",
    "loggers": "the loggers",
    "critic_model": "critic",
    "model_parallel_sizes": "the tensor, pipeline and context parallel sizes",
    "ray_cpus": "Ray's num_cpus (`ray start --num-cpus`)",
    "ray_object_store": "object_store_memory, if the run uses Ray",
    "ray_folder": "RAY_TMPDIR",
    # Whole changes.
    "more_gpus": "shard the model over more GPUs (FSDP, or DeepSpeed's ZeRO stage 3)",
    "use_lora": "train with LoRA",
    "smaller_optimizer": "use an 8-bit or offloaded optimizer",
    "chunk_logits": "",
    "evaluate_in_parts": "",
    "sleep_engine": "",
    "if_engine_shares": " if an engine shares the GPU",
    "save_less": "leave the optimizer out of the checkpoint, or save it in shards",
    "load_less": "load the weights in 16 bits and in one process of each node",
    "in_16_bits": "load the weights in 16 bits",
    "use_fsdp_1": "use FSDP1",
    "save_rarely": "raise {save_freq}",
    # Sentences and their parts.
    "correct_override": "Correct the option that the line names: options differ between releases.",
    "divide_batches": "Make the batch divisible by the number of GPUs, and each GPU's share by "
    "the micro batch.",
    "never_sleep": "turn off {free_cache_engine}",
    "start_server": "Read the server's own output, and check its address and port.",
    "other_ray_gpus": "",
    "other_budgets": "",
    "by_prepare": "",
    "whole_traceback": "",
}


@dataclass(frozen=True)
class Settings:
    """A run's settings, by the names in `GENERAL_WORDS`.

    The methods that word a change return "" if the run has made that change already, or if its
    framework has no such setting.
    """

    framework: str = ""
    own_words: Mapping[str, str] = field(default_factory=dict)
    columns: Mapping[str, Any] = field(default_factory=dict)  # a campaign's; they beat the log's
    options: Mapping[str, str] = field(default_factory=dict)  # from a logged command line
    overrides: Mapping[str, str] | None = None  # from a framework's own reader of its log

    def text(self, name: str) -> str:
        """A setting's value in lower case, or "" if it is not known."""
        if column := self._column(name):
            return str(self.columns[column]).lower()
        return self.options.get(option_name(self.words(name)), "").lower()

    def number(self, name: str) -> float:
        """A setting's value, or NaN if it is not known, so that no comparison with it holds."""
        try:
            return float(self.text(name))
        except ValueError:
            return math.nan

    def words(self, name: str) -> str:
        return self.own_words.get(name, GENERAL_WORDS.get(name, ""))

    def __getitem__(self, name: str) -> str:
        """How advice spells a setting. With this, `str.format_map` can fill in a text."""
        if column := self._column(name):
            return f"{column} ({self.words(name).partition(' (')[0]})"
        return (self.words(name) or GENERAL_WORDS[name]).format_map(self)

    def change(self, name: str) -> str:
        """One of the whole changes in the table of words."""
        return self.words(name).format_map(self)

    def lower(self, name: str, least: float = 1) -> str:
        return "" if self.number(name) <= least else self._worded("lower", name)

    def raise_to(self, name: str, most: float) -> str:
        return "" if self.number(name) >= most else self._worded("raise", name)

    def turn_on(self, name: str) -> str:
        return "" if self.text(name) == "true" else self._worded("turn on", name)

    def turn_back_on(self, name: str) -> str:
        """Word the change only if the setting is known to be off, as it is usually on."""
        return self.turn_on(name) if self.text(name) == "false" else ""

    def turn_off(self, name: str) -> str:
        change = "" if self.text(name) == "false" else self._worded("turn off", name)
        return f"{change} if it is on" if change and self.text(name) != "true" else change

    @property
    def sequence_tokens(self) -> float:
        return self.number("max_prompt_length") + self.number("max_response_length")

    @property
    def empty_keys(self) -> list[str]:
        """The keys to which the logged command gives no value."""
        return [key for key, value in (self.overrides or {}).items() if not value]

    # A framework overrides the following where the change depends on its other settings.

    def smaller_batch(self, micro_batch: str) -> str:
        return self.lower(micro_batch)

    def loss_warning(self, micro_batch: str) -> str:
        """Sentences on how a smaller batch may change the training, or "" if it does not."""
        return ""

    def split_sequences(self) -> str:
        return self.raise_to("sequence_parallel_size", self.number("gpu_count"))

    def recompute_activations(self) -> str:
        name = "gradient_checkpointing"
        return self.turn_back_on(name) if self.text(name) else f"{self.turn_on(name)} if it is off"

    def halve_weights(self) -> str:
        return "" if "16" in self.text("model_dtype") else self.change("in_16_bits")

    def keep_state_on_host(self) -> str:
        return ""

    def batches_below_gpu_count(self) -> list[str]:
        """The keys of batch sizes that become 0 when they are divided among the GPUs."""
        return []

    def _worded(self, verb: str, name: str) -> str:
        return f"{verb} {self[name]}" if self.words(name) else ""

    def _column(self, name: str) -> str | None:
        """The campaign's column behind a setting. Several names may share one."""
        if not (self.columns and (words := self.words(name))):
            return None
        is_launched = self.framework in FRAMEWORKS
        unused = framework_named(self.framework).unused_columns if is_launched else ()
        used = (c for c in GENERAL_WORDS if self.columns.get(c) is not None and c not in unused)
        return next((column for column in used if self.words(column) == words), None)


def option_name(words: str) -> str:
    """The first word as an option's name, spelled alike for `--a-b` and `--a_b`."""
    return words.partition(" ")[0].lstrip("-").replace("-", "_")
