"""Why a launch cannot be told `fits`, however little memory it needs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..frameworks.verl.batch_rules import VLLM_LORA_RANKS, release_problems
from ..frameworks.verl.keys import ACTOR, COLUMN_KEYS, CRITIC, MICRO_BATCHES, REF, ROLLOUT
from ..frameworks.verl.stack import token_caps
from ..protocols.batch_rules import divisors
from ..protocols.counts import counted
from .memory.case import Case
from .unmodelled import LONGER_CONTEXT

_UPDATE, _LOGPROB, _REFERENCE = MICRO_BATCHES


class Objection(NamedTuple):
    """A setting that verl would refuse, or that the prediction could not take into account."""

    sentences: str  # the cause and the fix
    is_refusal: bool  # verl surely refuses it, so the verdict is `no`; otherwise at best `measure`


class _Rule(NamedTuple):
    """A rule of verl's that the settings break."""

    cause: str
    fix: str
    always_fails: bool = True  # False if it depends on the data, or on another library's release


def objections(case: Case) -> list[Objection]:
    """A refusal needs a verl that is known to be a plain release, since forks drop its checks."""
    found = []
    checks = () if case.stack.has_trained else (_batch_rules, _budget_rules, _other_rules)
    for cause, fix, always_fails in (rule for check in checks for rule in check(case)):
        is_refusal = always_fails and not case.stack.may_be_fork
        verb = "will" if is_refusal else "may"
        found.append(Objection(f"verl {verb} reject this: {cause} Fix: {fix}", is_refusal))
    return found + [Objection(each, is_refusal=False) for each in case.stack.objections]


def sequences_on_a_gpu(case: Case, column: str) -> int:
    """The sequences that this micro batch must divide. 0 if any size will do."""
    row, release = case.row, case.release
    _, logprob_budget, reference_budget = token_caps(row, case.stack)
    has_reference = row.use_kl_loss or case.stack.kl_in_reward
    must_divide = {
        _UPDATE: not (row.use_dynamic_bsz or release.has_only_global_batches),
        _LOGPROB: release.has_engine_workers and not logprob_budget,
        _REFERENCE: release.has_engine_workers and has_reference and not reference_budget,
    }
    if not must_divide[column]:
        return 0
    prompts = (column == _UPDATE and case.stack.mini_batch_size) or row.train_batch_size
    return prompts * row.rollout_n * row.sequence_parallel_size // row.gpu_count


def fused_kernels_fail_under_fsdp2(case: Case) -> bool:
    """FSDP2 shards an untied head on its own, and the kernels read its weight while sharded."""
    is_untied = not case.model.tie_word_embeddings
    return case.row.use_fused_kernels and is_untied and case.release.has_engine_workers


def prefill_is_too_short(case: Case) -> bool:
    stack = case.stack
    is_checked = stack.engine == "vllm" and case.release.needs_whole_prefill
    is_short = stack.max_num_batched_tokens < case.row.max_model_len
    return is_checked and stack.chunked_prefill and is_short


def _mini_batch_rules(case: Case) -> Iterator[_Rule]:
    """The older workers round a GPU's share down, and the newer ones need it to be whole."""
    row, is_strict = case.row, case.release.has_engine_workers
    if not (prompts := case.stack.mini_batch_size):
        return
    sequences, groups = prompts * row.rollout_n, row.gpu_count // row.sequence_parallel_size
    if sequences < groups or (is_strict and sequences % groups):
        cause = f"ppo_mini_batch_size × rollout_n = {sequences} is not divisible by {groups}."
        yield _Rule(cause, f"make ppo_mini_batch_size a multiple of {groups}.")
    elif is_strict and case.uses_legacy_trainer and row.train_batch_size % prompts:
        cause = (
            f"ppo_mini_batch_size {prompts} does not divide the batch of {row.train_batch_size}."
        )
        yield _Rule(cause, f"use one of {divisors(row.train_batch_size)}.", always_fails=False)


def _batch_rules(case: Case) -> Iterator[_Rule]:
    row = case.row
    if (sequences := row.train_batch_size * row.rollout_n) % row.gpu_count:
        yield _Rule(
            f"train_batch_size × rollout_n = {sequences} is not divisible by "
            f"{counted(row.gpu_count, 'GPU')}.",
            f"make train_batch_size a multiple of {row.gpu_count}.",
            always_fails=not row.use_dynamic_bsz,
        )
        return
    yield from _mini_batch_rules(case)
    for column in MICRO_BATCHES:
        size, sequences = getattr(row, column), sequences_on_a_gpu(case, column)
        if sequences % size:
            cause = f"{column} {size} does not divide the {sequences} sequences of each GPU."
            yield _Rule(cause, f"use one of {divisors(sequences)}.")
    if 0 <= row.train_max_samples < row.train_batch_size:
        cause = f"train_max_samples {row.train_max_samples} is less than one batch."
        yield _Rule(cause, f"set it to {row.train_batch_size} or more, or -1.", always_fails=False)


def _budget_rules(case: Case) -> Iterator[_Rule]:
    """A token budget must hold the longest sequence, which older releases count when padded."""
    row, critic = case.row, case.stack.critic
    keys = [
        f"{ACTOR}.ppo_max_token_len_per_gpu",
        *(f"{worker}.log_prob_max_token_len_per_gpu" for worker in (ROLLOUT, REF)),
    ]
    own = token_caps(row, case.stack)[: 3 if row.use_kl_loss or case.stack.kl_in_reward else 2]
    budgets = [
        (key, tokens, row.sequence_parallel_size)
        for key, tokens in zip(keys, own, strict=False)
        if key == keys[0] or tokens != own[0]
    ]
    if critic and row.algorithm == "ppo":
        for name, tokens in (("ppo", critic.token_cap), ("forward", critic.forward_token_cap)):
            key = f"{CRITIC}.{name}_max_token_len_per_gpu"
            budgets.append((key, tokens, critic.sequence_parallel_size))
    longest = row.max_prompt_length + row.max_response_length
    responses = row.max_response_length if row.force_response_length else row.mean_response_tokens
    counted_tokens = (row.mean_prompt_tokens or 0) + (responses or 0)
    if not case.release.has_engine_workers:
        counted_tokens = longest
    for key, tokens, gpus in budgets:
        if tokens and tokens * gpus < longest:
            yield _Rule(
                f"{key} is {tokens}, and cannot hold one sequence of {longest} tokens.",
                f"set it to {math.ceil(longest / gpus)} or more.",
                # The reference model may be spread over more GPUs than the actor.
                always_fails=tokens * gpus < counted_tokens and key != keys[2],
            )


def _other_rules(case: Case) -> Iterator[_Rule]:
    row, stack, release = case.row, case.stack, case.release
    for problem in release_problems(row, release):
        yield _Rule(f"it {problem.cause}", problem.fix, always_fails=False)
    if 0 < stack.fsdp_size < row.gpu_count and row.gpu_count % stack.fsdp_size:
        cause = f"fsdp_size {stack.fsdp_size} does not divide {row.gpu_count} GPUs."
        yield _Rule(cause, f"use -1, or one of {divisors(row.gpu_count)}.", always_fails=False)
    if row.sequence_parallel_size > 1 and not stack.remove_padding:
        yield _Rule("sequence parallelism needs use_remove_padding.", "turn that on.")
    longest = row.max_prompt_length + row.max_response_length
    context = case.model.max_position_embeddings
    # Engines only cut responses short at max_model_len, but rlvram's own launch refuses that too,
    # and so does the SGLang rollout of the releases that run engines in the trainer's process.
    is_refused = stack.engine == "sglang" and release.vllm_shares_process
    cuts_responses = stack.may_be_fork and not is_refused
    is_extended = LONGER_CONTEXT in stack.differences
    if context and max(longest, row.max_model_len) > context and not is_extended:
        cause = f"the model's context of {context} tokens is below max_model_len or the two caps."
        yield _Rule(cause, "lower them, or extend the model's context.", always_fails=False)
    elif row.max_model_len < (row.max_prompt_length + 1 if cuts_responses else longest):
        cause = f"max_model_len {row.max_model_len} is below prompt + response length."
        yield _Rule(cause, f"set it to {longest} or more.", always_fails=False)
    if release.refuses_graphs_with_free_cache and row.free_cache_engine and not row.enforce_eager:
        cause = "this release cannot free the cache of an engine that uses CUDA graphs."
        # verl's main branch dropped this check, and kept the release's number for weeks.
        yield _Rule(cause, f"set {COLUMN_KEYS['enforce_eager'][0]}=True.", always_fails=False)
    if row.strategy == "fsdp2" and fused_kernels_fail_under_fsdp2(case):
        cause = "with FSDP2, fused kernels fail on a model whose output head is not tied."
        yield _Rule(cause, "use the strategy fsdp, or no fused kernels.", always_fails=False)
    if stack.engine != "vllm":
        return
    if row.lora_rank > VLLM_LORA_RANKS[-1] and not stack.merge_adapters:
        cause = f"lora_rank {row.lora_rank} is more than vLLM serves."
        yield _Rule(cause, f"use {VLLM_LORA_RANKS[-1]} or less.")
    if prefill_is_too_short(case):
        cause = f"max_num_batched_tokens {stack.max_num_batched_tokens} is below max_model_len."
        yield _Rule(cause, f"set it to {row.max_model_len} or more.", always_fails=False)
