"""verl's entry in the registry of frameworks, for rlvram's own command and for a user's script."""

from collections.abc import Sequence
from dataclasses import replace

from ...protocols.configuration import REQUIRED_SETTINGS, ScriptChanges
from ...protocols.trainers import Framework, LengthForcing, Metrics
from .batch_rules import verl_problems
from .keys import COLUMN_ALIASES, COLUMN_KEYS, ROLLOUT, STACK_KEYS, VERL_DEFAULTS
from .launched import as_launched, overridden_columns
from .overrides import Overrides
from .scripts.columns import script_changes, script_row_problems
from .stage_keys import STAGE_COLUMNS
from .tunables import STAGE_TUNABLES, TUNABLES

_SECTIONS = ("actor_rollout_ref", "algorithm", "critic", "data", "reward_model", "trainer")


def _fix_for_key_as_column(name: str) -> str:
    def is_named(key: str) -> bool:
        return key == name or ("_" in name and key.endswith(f".{name}"))

    columns = [
        column
        for column, keys in COLUMN_KEYS.items()
        if any(map(is_named, [*keys, *COLUMN_ALIASES[column]]))
    ]
    if columns:
        return f"use the column {' or '.join(columns)}."
    is_dotted = name.lstrip("+").startswith(tuple(f"{section}." for section in _SECTIONS))
    if is_dotted or any(map(is_named, [*STACK_KEYS.values(), *VERL_DEFAULTS])):
        return "set it for all rows in verl_overrides, or rename the column if it is a note."
    return ""


def _apply_overrides_to_script(row: ScriptChanges, overrides: Sequence[str]) -> ScriptChanges:
    """Unlike rlvram's own command, a script gets no workaround for LoRA on one GPU."""
    return row.model_copy(update=overridden_columns(Overrides(overrides)))


_OWN_COMMAND = Framework(
    launcher="rlvram.launch.trainers.verl.trainer:VerlTrainer",
    packages=("verl", "vllm", "torch", "ray", "hydra", "peft", "transformers"),
    # Left in a login shell, these would join another Ray, fix a port, or change memory unrecorded.
    unset_variables=(
        *("RAY_*", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),
        *("MASTER_ADDR", "MASTER_PORT", "VLLM_PORT", "PYTORCH_*ALLOC_CONF"),
    ),
    needs_model=True,
    needs_data=True,
    compiles_gpu_code=True,
    unsafe_in_paths={"${": "Hydra"},
    tunables=TUNABLES,
    required_columns=REQUIRED_SETTINGS,
    gpu_only_columns=("vllm_gpu_memory_utilization", "free_cache_engine"),
    row_problems=verl_problems,
    fix_for_key_as_column=_fix_for_key_as_column,
    apply_overrides=lambda row, overrides: as_launched(row, Overrides(overrides)),
    is_modelled=True,
    metrics=Metrics(
        step_seconds=("timing_s/step",),  # it leaves out validation
        stage_seconds=(
            *(("rollout", "timing_s/gen"), ("reward", "timing_s/reward")),
            *(("actor_logprob", "timing_s/old_log_prob"), ("reference_logprob", "timing_s/ref")),
            *(("critic_values", "timing_s/values"), ("advantage", "timing_s/adv")),
            ("critic_update", "timing_s/update_critic"),
            ("actor_update", "timing_s/update_actor"),
            ("weight_sync", "timing_s/update_weights"),
            *(("checkpoint", "timing_s/save_checkpoint"), ("validation", "timing_s/testing")),
        ),
        step_tokens=("perf/total_num_tokens",),
        # clip_ratio cannot serve here: verl 0.9 compares with the batch's longest response.
        shortest_response=("response_length/min", "response_length/mean"),
        longest_response=("response_length/max",),
        shortest_prompt=("prompt_length/min",),
        longest_prompt=("prompt_length/max",),
        failed_rollouts=(
            # Every release reports the share of responses that came back empty.
            "response/aborted_ratio",
            # Releases from 0.9 report these, but only when failed prompts are replaced by others.
            "training/rollout_failure/evicted_samples",
            "validation/rollout_failure/evicted_samples",
            # By default 0.9 silently pads over failed rollouts, so our hook counts the padding.
            "rlvram/padded_sequences",
        ),
        loss=("actor/loss", "actor/pg_loss"),
        grad_norm=("actor/grad_norm",),
        learning_rate=("actor/lr",),
        epoch=("training/epoch",),
        global_step=("training/global_step",),
    ),
    length_forcing=LengthForcing(
        marker_variable="VERL_FILE_LOGGER_PATH",
        is_turned_on_by=lambda given: Overrides(given).flag(
            COLUMN_KEYS["force_response_length"][0]
        ),
        cap_keys=(f"{ROLLOUT}.response_length", COLUMN_KEYS["max_response_length"][0]),
        context_keys=(COLUMN_KEYS["max_model_len"][0],),
        fix="Forcing needs verl 0.9 with vLLM. Use those, or leave out force_response_length.",
    ),
)
_SCRIPT = replace(
    _OWN_COMMAND,
    launcher="rlvram.launch.trainers.verl.script:ScriptTrainer",
    needs_model=False,
    needs_data=False,
    required_columns=(),
    own_columns=STAGE_COLUMNS,
    tunables=(*TUNABLES, *STAGE_TUNABLES),
    row_problems=script_row_problems,
    apply_overrides=_apply_overrides_to_script,
    planned_row=script_changes,
)
FRAMEWORK = replace(_OWN_COMMAND, script_variant=_SCRIPT)
