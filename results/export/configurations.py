"""The table of configurations. It has the published table's columns, so the two can be joined."""

import json
from collections import Counter
from collections.abc import Iterator
from statistics import fmean

from ...protocols.configuration import Configuration, Row
from ...protocols.schema import Protocol
from ...protocols.secrets import hidden_words
from ...protocols.vocabulary import Label
from ..audit.audited_folder import AuditedFolder
from ..audit.slots import LabelledConfiguration, Slot

_PUBLISHED_COLUMNS = """
    model_name workload_name gpu_count total_training_steps configuration_level
    actor_micro_batch vllm_gpu_memory_utilization observed_state eligible_processes
    completed_eligible_processes within_margin_processes max_completed_run_peak_mib
    margin_limit_mib recorded_attempts configuration_id case_id study model_family model_id
    workload_id legacy_dataset_id algorithm adaptation condition rollout_tp_size
    rollout_logprob_micro_batch ref_logprob_micro_batch parameter_offload optimizer_offload
    free_cache_engine max_prompt_length max_response_length max_model_len max_num_seqs rollout_n
    train_batch_size train_max_samples val_max_samples gpu_monitor_interval_ms
    allocator_trace_enabled allocator_trace_sync save_freq test_freq val_before_train
    resume_mode max_actor_ckpt_to_keep accelerator device_capacity_mib peak_measurement
    distinct_seeds above_margin_processes memory_failure_processes mean_completed_run_peak_mib
    documented_completed_attempts excluded_attempts label_scope used_in_transfer_tasks
"""
_OWN_COLUMNS = """
    partial_peak_mib planned_seeds trainer model_revision verl_overrides protocol_sha256
    follows_protocol_sha256 script
"""
_SPEED_COLUMNS = ("tokens_per_second", "step_seconds")


def configuration_columns(audited: AuditedFolder) -> list[str]:
    rows = audited.summary.plan.configurations.values() if audited.summary else ()
    users = [_users_column(name) for row in rows for name in row.model_extra or {}]
    columns = [*_PUBLISHED_COLUMNS.split(), *Configuration.model_fields, *users]
    nodes = ["allocation_nodes"] if audited.node_count > 1 else []
    return list(dict.fromkeys([*columns, *_OWN_COLUMNS.split(), *_SPEED_COLUMNS, *nodes]))


def _users_column(name: str) -> str:
    """Rename a user's own column if a result has the same name, so that both are kept."""
    return f"given_{name}" if name in _SPEED_COLUMNS else name


def configuration_rows(audited: AuditedFolder) -> Iterator[dict[str, object]]:
    if audited.summary is None:
        return
    plan, slots = audited.summary.plan, audited.summary.slots_of
    overrides = plan.protocol.verl_overrides
    script = plan.protocol.script
    # What was measured goes in published columns, as a join may drop the others.
    scope = "eligible_resource_outcomes"
    how = f"maximum externally sampled {'host' if audited.on_host else 'per-device'} memory"
    if audited.simulated:
        scope, how = "simulated_rehearsal", "simulated, not measured"
    for labelled in audited.summary.configurations:
        row = as_run(plan.configurations[labelled.configuration_id], plan.protocol)
        own_slots = slots[labelled.configuration_id]
        named = None if row.accelerator == plan.protocol.vendor.generic_name else row.accelerator
        if not named and not audited.simulated:  # name the GPUs that the runs were on
            launches = (launch for slot in own_slots for launch in audited.node_launches(slot))
            named = " / ".join(sorted({d["name"] for each in launches for d in each["devices"]}))
        adaptation = "LoRA" if row.lora_rank else "full"
        yield {
            **{_users_column(name): value for name, value in row.model_dump().items()},
            **_results(labelled, own_slots),
            **({"allocation_nodes": audited.node_count} if audited.node_count > 1 else {}),
            "label_scope": scope,
            "peak_measurement": how,
            "model_name": row.model_name or (row.model_id or "").rstrip("/").rpartition("/")[2],
            "workload_name": row.workload_name or row.workload_id,
            "study": row.study or plan.name,
            "algorithm": row.algorithm and row.algorithm.upper(),  # a script's row may leave it out
            "adaptation": None if script and row.lora_rank is None else adaptation,
            "accelerator": named or row.accelerator,
            "used_in_transfer_tasks": 0,
            "trainer": plan.protocol.trainer_name,
            "model_revision": plan.protocol.model_revision,
            "verl_overrides": json.dumps(hidden_words(overrides)) if overrides else None,
            "script": json.dumps(hidden_words(script)) if script else None,
            "protocol_sha256": plan.protocol_sha256,
            "follows_protocol_sha256": plan.protocol.follows_protocol_sha256,
        }


def as_run(row: Row, protocol: Protocol) -> Row:
    """The configuration as it ran, with the protocol's overrides applied."""
    apply_overrides = protocol.framework.apply_overrides
    return apply_overrides(row, protocol.verl_overrides) if apply_overrides else row


def _results(labelled: LabelledConfiguration, slots: list[Slot]) -> dict[str, object]:
    states = Counter(slot.state for slot in slots)
    peaks = [slot.peak_mib for slot in slots if slot.peak_mib is not None]
    launched = [slot.state for slot in slots if slot.folder]
    return {
        "observed_state": labelled.label,
        "planned_seeds": labelled.seeds,
        "distinct_seeds": labelled.eligible_seeds,
        "eligible_processes": len(slots) - states[Label.UNRESOLVED],
        "completed_eligible_processes": len(peaks),
        "documented_completed_attempts": len(peaks),
        "within_margin_processes": states[Label.WITHIN_MARGIN],
        "above_margin_processes": states[Label.ABOVE_MARGIN],
        "memory_failure_processes": states[Label.MEMORY_FAILURE],
        "recorded_attempts": len(launched),
        "excluded_attempts": launched.count(Label.UNRESOLVED),
        "max_completed_run_peak_mib": labelled.peak_mib,
        "mean_completed_run_peak_mib": None if labelled.peak_mib is None else fmean(peaks),
        "partial_peak_mib": labelled.partial_peak_mib,
        "tokens_per_second": labelled.tokens_per_second,
        "step_seconds": labelled.step_seconds,
    }
