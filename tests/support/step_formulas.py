"""The memory model's figures for a step that torch has counted."""

from dataclasses import replace

from rlvram.estimate.memory.case import MIB, Case
from rlvram.estimate.memory.fsdp import role_volumes
from rlvram.estimate.memory.lengths import expected_lengths
from rlvram.estimate.memory.roles import actor_role, critic_role
from rlvram.estimate.metadata.from_config import describe
from rlvram.estimate.metadata.model_metadata import ModelMetadata
from rlvram.frameworks.verl.stack import Critic, Stack, element_bytes
from rlvram.protocols.configuration import Configuration
from support.torch_steps import model_config


def most_mib(instants):
    """The most that is allocated at any point of a pass."""
    return max(each.state + each.units + each.activations for each in instants.values())


def case_of(step):
    sizes = describe(model_config(step), None, step.model)
    row = Configuration(
        configuration_id="step",
        verl_version="0.9.1",
        strategy=step.strategy,
        gpu_count=step.gpus,
        lora_rank=step.lora_rank,
        use_fused_kernels=step.fused,
        sequence_parallel_size=step.sequence_parallel,
        algorithm="ppo" if step.critic else "grpo",
        use_dynamic_bsz=False,
        # Each micro batch is one sequence of a known length.
        train_batch_size=step.micro_batches * step.gpus // step.sequence_parallel,
        rollout_n=1,
        actor_micro_batch=1,
        rollout_logprob_micro_batch=1,
        max_prompt_length=1,
        mean_prompt_tokens=1,
        max_response_length=step.tokens * step.sequence_parallel - 1,
        force_response_length=True,
    )
    shared = {"fsdp_size": step.fsdp_size, "gradient_checkpointing": not step.no_checkpointing}
    stack = Stack(
        model_dtype=step.dtype,
        entropy_coeff=float(step.entropy),
        reshard_after_forward=not step.no_reshard,
        critic=Critic(
            micro_batch=1,
            forward_micro_batch=1,
            sequence_parallel_size=step.sequence_parallel,
            element_bytes=element_bytes(step.dtype),
            **shared,
        ),
        **shared,
    )
    return Case(row, ModelMetadata(model_id=step.model, **sizes), stack)


def formula_bytes(step):
    """What the memory model allocates for the step, by the names of torch's counts."""
    case = case_of(step)
    role = actor_role(case)
    role = replace(role, options=replace(role.options, temperature_division=step.division))
    role = critic_role(case, role) or role
    own = role_volumes(case, role, expected_lengths(case.row), step.defer)
    added = {
        "resting": 0,
        "forward": most_mib(own.forward),
        "backward": most_mib({name: at for name, at in own.update.items() if name != "optimizer"}),
        "optimizer": own.update["optimizer"].state,
    }
    return {name: (own.shard + own.optimizer + mib) * MIB for name, mib in added.items()}
