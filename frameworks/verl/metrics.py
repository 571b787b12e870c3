"""The names of verl's step metrics."""

from ...protocols.trainers import Metrics

METRICS = Metrics(
    step_seconds=("timing_s/step",),  # it leaves out validation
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
        # By default 0.9 pads over failed rollouts in silence, so rlvram's hook counts the padding.
        "rlvram/padded_sequences",
    ),
    loss=("actor/loss", "actor/pg_loss"),
    grad_norm=("actor/grad_norm",),
    learning_rate=("actor/lr",),
    epoch=("training/epoch",),
    global_step=("training/global_step",),
)
