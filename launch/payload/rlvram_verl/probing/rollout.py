"""Probe the rollout engine: a generation of given lengths, and the weight sync that wakes it."""

from __future__ import annotations

import asyncio
import random
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import uuid4

from rlvram_verl.probing.training import InvalidProbe
from rlvram_verl.stages import enter_stage

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from rlvram_verl.probing.training import Runner

ROLLOUT, WEIGHT_SYNC = "rollout", "weight_sync"
_ENGINES_OWN_TOKENS = 2  # SGLang keeps this much of the context from a response


class Request(NamedTuple):
    """One response to generate."""

    prompt: list[int]
    response_tokens: int


def run(runner: Runner, probe: Mapping[str, Any], lengths: Sequence[Any]) -> Any:
    """Measure a probe of the rollout or the weight sync. The engine sleeps before and after it."""
    trainer, settings = runner.trainer, probe["settings"]
    if probe["stage"] == WEIGHT_SYNC:
        measured = runner.measure(lambda: sync_weights(trainer), settings)
    else:
        requests = seeded_requests(trainer.tokenizer, lengths, probe["sequences"] or len(lengths))
        # The sync runs under the probe's offload too, which may be what leaves the engine room.
        runner.measure(lambda: _wake_with_empty_cache(trainer), settings)
        try:
            enter_stage(ROLLOUT)
            measured = runner.measure(lambda: generate(trainer, requests), settings)
        except InvalidProbe:  # after any other error the engine may be dead, and would hide it
            sleep(trainer)
            raise
    sleep(trainer)
    return measured


def seeded_requests(tokenizer: Any, lengths: Sequence[Any], prompts: int) -> list[Request]:
    """Make up prompts of these lengths, the same in every start-up. A group shares its prompt."""
    special = {*tokenizer.all_special_ids, *getattr(tokenizer, "added_tokens_decoder", ())}
    words = [token for token in range(tokenizer.vocab_size) if token not in special]
    requests = []
    for number, (prompt_tokens, responses) in enumerate(islice(cycle(lengths), prompts)):
        prompt = random.Random(number).choices(words, k=max(1, prompt_tokens))
        requests += [Request(prompt, max(1, tokens)) for tokens in responses]
    return requests


def generate(trainer: Any, requests: Sequence[Request]) -> None:
    """Send all requests at once, as a step does. Raises InvalidProbe if a length is not met."""
    config, client = (
        trainer.config.actor_rollout_ref.rollout,
        trainer.llm_server_manager.get_client(),
    )
    # verl's own `ignore_eos` key reaches only vLLM, and only from 0.9. A request's reaches all.
    sampling = {name: config[name] for name in ("temperature", "top_p", "top_k")}
    sampling |= {"repetition_penalty": 1.0, "logprobs": config.calculate_log_probs}

    async def one(request: Request) -> int:
        forced = {"max_tokens": request.response_tokens, "ignore_eos": True}
        output = await client.generate(
            uuid4().hex, prompt_ids=request.prompt, sampling_params=sampling | forced
        )
        return len(output.token_ids)

    async def every() -> list[int]:
        return list(await asyncio.gather(*map(one, requests)))

    generated = asyncio.run(every())
    for position, (prompt, wanted) in enumerate(requests):
        tokens, context = generated[position], config.max_model_len
        fills_context = context and len(prompt) + tokens + _ENGINES_OWN_TOKENS >= context
        if tokens != wanted and not (tokens < wanted and fills_context):
            raise InvalidProbe(
                f"The engine gave {tokens:,} tokens where {wanted:,} were asked for, so its time "
                "cannot be compared."
            )


def sync_weights(trainer: Any) -> None:
    """Wake the sleeping engine with the actor's weights, as the end of a step does."""
    trainer.checkpoint_manager.update_weights(trainer.global_steps)


def sleep(trainer: Any) -> None:
    """Free the engine's memory, as a step does before its training stages."""
    trainer.checkpoint_manager.sleep_replicas()


def _wake_with_empty_cache(trainer: Any) -> None:
    """A repeated probe has the same prompts, which the prefix cache would make faster."""

    async def clear() -> None:
        await asyncio.gather(*(r.clear_kv_cache() for r in trainer.checkpoint_manager.replicas))

    sync_weights(trainer)
    asyncio.run(clear())
