"""PPO and full fine-tuning in stock verl, with real Ray, FSDP and vLLM on a CPU."""

from pathlib import Path

import pytest
from support.campaigns import outcomes
from support.ray_runs import lines, run_isolated, watched, write_study

pytestmark = [pytest.mark.ray, pytest.mark.verl, pytest.mark.slow]


def test_ppo_trains_all_weights_on_responses_of_full_length(tmp_path, tiny_model):
    row = {"algorithm": "ppo", "lora_rank": 0, "total_training_steps": 1}
    # Of 256 tokens one ends a response, so 8 unforced ones would hardly all reach 96.
    row |= {"force_response_length": True, "max_response_length": 96, "train_batch_size": 4}
    study = write_study(tmp_path, tiny_model, [row])
    with watched():
        (audit,) = run_isolated(study)
    assert outcomes(audit) == [("within_margin", "completed")]
    run = Path(study[-1], "claims/00000/run-1")
    stages = [event.get("stage") for event in lines(run / "events.jsonl")]
    assert stages[-6:] == [
        *("reference_logprob", "critic_values", "advantage"),
        *("critic_update", "actor_update", "weight_sync"),
    ]
    (step,) = lines(run / "metrics.jsonl")
    assert step["data"]["response_length/min"] == 96
    assert step["data"]["critic/grad_norm"] > 0
