"""What verl prints, and how advice names and changes its settings."""

import re
from functools import cached_property

from ..log_format import LogFormat, Sign
from ..log_settings import Settings
from . import keys
from .keys import ACTOR, REF, ROLLOUT
from .log_reader import LoggedSettings
from .log_steps import STEP_LINE
from .split_loss import UPDATE_COLUMNS, loss_settings, split_effect
from .stage_keys import LEGACY_TRAINER, V1_TRAINER, is_unlisted, stage_keys

# Advice names any other setting by its key.
_WORDS = {
    "evaluation_batch": "",
    "generation_batch": "",
    "weight_bucket": "actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes",
    "data_files": "data.train_files and data.val_files",
    "data_workers": "data.dataloader_num_workers (and data.filter_overlong_prompts_workers)",
    "checkpoint_folder": "trainer.default_local_dir",
    "reward_function": "custom_reward_function.path and .name (under `reward.` in newer verl)",
    "target_modules": "actor_rollout_ref.model.target_modules",
    "chat_template": "actor_rollout_ref.model.custom_chat_template",
    "loggers": "trainer.logger",
    "critic_model": "critic.model.path",
    "model_parallel_sizes": "the tensor, pipeline and context parallel sizes (under "
    "actor_rollout_ref.actor.megatron)",
    "ray_cpus": "ray_kwargs.ray_init.num_cpus (ray_init.num_cpus in older verl)",
    "ray_object_store": "ray_kwargs.ray_init.object_store_memory",
    "ray_folder": "RAY_TMPDIR, or ray_kwargs.ray_init._temp_dir",
    "more_gpus": "raise {gpu_count}",
    "use_lora": "train with LoRA by setting {lora_rank}",
    "smaller_optimizer": "",
    "if_engine_shares": "",
    "save_less": "leave optimizer and hf_model out of "
    "actor_rollout_ref.actor.checkpoint.save_contents",
    "load_less": "load the weights in 16 bits (under FSDP, set {model_dtype} to bf16)",
    "in_16_bits": "set {model_dtype} to bf16",
    "use_fsdp_1": "set {strategy} to fsdp",
    "save_rarely": "set {save_freq} to -1",
    "correct_override": "Correct the Hydra override: keys differ between verl versions, and a new "
    "key needs a leading +. `rlvram doctor` composes the configuration without queueing.",
    "divide_batches": "Make {train_batch_size} × rollout_n divisible by {gpu_count}, and each "
    "GPU's share by {actor_micro_batch}. ppo_mini_batch_size must divide in the same way, and be "
    "no larger than the batch. `rlvram plan` checks this.",
    "never_sleep": "set both enable_sleep_mode and free_cache_engine (under "
    "actor_rollout_ref.rollout) to False",
    "start_server": "Read the rollout servers' output, and check that no proxy (http_proxy) "
    "stands between the nodes.",
    "other_budgets": ", and log_prob_max_token_len_per_gpu of the rollout and the reference where "
    "they are set,",
    "by_prepare": " with `rlvram prepare`",
    "whole_traceback": " HYDRA_FULL_ERROR=1 shows the whole traceback.",
}
# The keys of the names in advice that `keys.SETTINGS` lacks.
_OTHER_KEYS = {
    "node_count": keys.NODES,
    "data_workers": "data.dataloader_num_workers",
    "critic_micro_batch": "critic.ppo_micro_batch_size_per_gpu",
    "critic_forward_micro_batch": "critic.forward_micro_batch_size_per_gpu",
    "reward_micro_batch": "reward_model.micro_batch_size_per_gpu",
}
# For each micro batch: how its keys begin, and how the rest of its token budget's key begins.
_DYNAMIC_BATCHES = {
    "actor_micro_batch": (f"{ACTOR}.", "ppo_"),
    "rollout_logprob_micro_batch": (f"{ROLLOUT}.log_prob_", ""),
    "ref_logprob_micro_batch": (f"{REF}.log_prob_", ""),
    "critic_micro_batch": ("critic.", "ppo_"),
    "critic_forward_micro_batch": ("critic.", "forward_"),
    "reward_micro_batch": ("reward_model.", "forward_"),
}


class VerlSettings(Settings):
    """A verl run's settings. A name may also be one of verl's keys."""

    def text(self, name: str) -> str:
        key = self._key(name)
        return self._given.get(key) or self._defaults.get(key, "")

    def words(self, name: str) -> str:
        is_setting = name in keys.SETTINGS or name in _OTHER_KEYS or "." in name
        return self._key(name) if is_setting and name not in self.own_words else super().words(name)

    def __getitem__(self, name: str) -> str:
        if name in keys.COLUMN_KEYS:
            return f"{name} ({self._key(name)})"
        return self.change(name)

    def smaller_batch(self, micro_batch: str) -> str:
        """With dynamic batches, a token budget takes the place of the micro batch."""
        section, prefix = _DYNAMIC_BATCHES[micro_batch]
        if section == "critic." and self._has_dynamic_critic:
            column = micro_batch.replace("micro_batch", "max_tokens")
            is_v1 = self._given.get(keys.USE_V1, self.columns.get("verl_trainer")) in ("true", "v1")
            [key, *_] = stage_keys(column, V1_TRAINER if is_v1 else LEGACY_TRAINER, "")
            if self.number(key) <= self.sequence_tokens:
                return ""
            spelt = f"++{key}" if is_unlisted(key, "") else key
            return f"lower {spelt} (it must still hold one prompt and response)"
        if (self.text(f"{section}use_dynamic_bsz") or self.text("use_dynamic_bsz")) != "true":
            is_per_gpu = self._key(micro_batch).endswith("_per_gpu")
            return self.lower(micro_batch, least=1 if is_per_gpu else self._all_gpus)
        budget = f"{section}{prefix}max_token_len_per_gpu"
        follows_actor = section.endswith("log_prob_") and not self.text(budget)
        tokens = self.number("max_tokens_per_gpu" if follows_actor else budget)
        if tokens * max(1, self.number("sequence_parallel_size")) <= self.sequence_tokens:
            return ""  # verl refuses a budget that is less than one sequence
        return f"lower {budget} (it must still hold one prompt and response)"

    def loss_warning(self, micro_batch: str) -> str:
        settings = loss_settings(lambda key: self._given.get(key, ""))
        effect = split_effect(UPDATE_COLUMNS.get(micro_batch, ""), settings, self._version)
        return effect.sentences() if effect else ""

    def split_sequences(self) -> str:
        change = super().split_sequences()
        if change and self.text("use_dynamic_bsz") == "true":  # verl multiplies the budget by it
            return f"{change} and divide each max_token_len_per_gpu by as much"
        return change

    def recompute_activations(self) -> str:
        return self.turn_back_on("gradient_checkpointing")

    def halve_weights(self) -> str:
        return "" if keys.strategy_of(self._given) == "megatron" else super().halve_weights()

    def keep_state_on_host(self) -> str:
        strategy, change = keys.strategy_of(self._given), self.turn_on("offload_policy")
        if strategy == "megatron" or not change:
            return ""
        return change if strategy == "fsdp2" else f"{change} with {self['strategy']}=fsdp2"

    def batches_below_gpu_count(self) -> list[str]:
        for_all_gpus = (_usual_key(name).removesuffix("_per_gpu") for name in _DYNAMIC_BATCHES)
        return [key for key in for_all_gpus if self.number(key) < self._all_gpus]

    @property
    def _version(self) -> str | None:
        """A log does not name its release, but a key may exist in only some."""
        if stated := self.columns.get("verl_version"):
            return str(stated)
        if keys.USE_V1 in self._given:
            return "0.9"
        return "0.8" if "critic.fsdp.offload_policy" in self._given else None

    @property
    def _has_dynamic_critic(self) -> bool:
        """From 0.8, verl ignores the critic's micro batch."""
        numbers = re.findall(r"\d+", self._version or "")[:2]
        return tuple(map(int, numbers)) >= (0, 8)

    @property
    def _all_gpus(self) -> float:
        return max(1, self.number("gpu_count")) * max(1, self.number("node_count"))

    def _key(self, name: str) -> str:
        return keys.winning_key(_OTHER_KEYS.get(name, name), self._given)

    @cached_property
    def _given(self) -> dict[str, str]:
        columns = {_usual_key(name): str(v) for name, v in self.columns.items() if v is not None}
        logged = {key: text for key, text in (self.overrides or {}).items() if key not in columns}
        given = (logged | columns).items()
        return {key: text.lower() for key, text in given if text not in ("None", "null")}

    @cached_property
    def _defaults(self) -> dict[str, str]:
        """A default can be assumed only where a log or campaign would have shown another value."""
        if self.overrides is not None:
            return keys.VERL_DEFAULTS
        fixed = keys.FIXED_OVERRIDES if self.columns else {}
        return {key: str(value).lower() for key, value in fixed.items()}


def _usual_key(name: str) -> str:
    return keys.SETTINGS[name].key if name in keys.SETTINGS else _OTHER_KEYS.get(name, name)


LOG = LogFormat(
    signs={
        Sign.OWN: "actor_rollout_ref|WorkerDict|TaskRunner|/verl/trainer/|/verl/workers/"
        "|verl.trainer.|/verl/single_controller/|/verl/experimental/|vLLMHttpServer"
        "|SGLangHttpServer|main_ppo",
        Sign.HELPER: "/verl/utils/|/verl/models/|/verl/protocol|0 - actor/|0 - critic/"
        "|algorithm.adv_estimator|trainer.n_gpus_per_node",
    },
    words=_WORDS,
    step_line=STEP_LINE,
    finish_line=r"""\(?["']?Final validation metrics""",
    step_cue=b"step:",
    finish_cue=b"final validation",
    host_memory_metric="cpu_memory_used_gb:",
    saving_cues=(b"local_global_step_folder: ",),
    loading_cues=(b"Load from checkpoint folder",),
    settings_reader=LoggedSettings,
    settings=VerlSettings,
)
