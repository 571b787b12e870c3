"""What the rule of probing and a probed trainer tell each other. All of it is plain JSON.

A start-up that probes appends to its probes.jsonl: one `job`, then `started` and `done` for each
probe, and last `ended`. Where the workers cannot be probed, it writes only `unavailable`.
"""

from __future__ import annotations

from typing import Any, TypedDict

Settings = dict[str, Any]  # by column
Lengths = list[tuple[int, list[int]]]  # the tokens of each prompt, and of each of its responses

REAL, WORST_CASE = "real", "worst_case"
UNEVEN = "uneven"  # a small batch of uneven lengths, on which two splits' gradients are compared
OK, OUT_OF_MEMORY, FAILED = "ok", "out_of_memory", "failed"


class _Padding(TypedDict, total=False):
    padded_stages: list[str]  # their micro batch costs its rows times its longest; by default none


class Job(_Padding):
    """What the running trainer shows of the user's job, at the script's own batch size."""

    own: Settings  # the script's values, with the columns that every run holds
    launched: Settings  # the same columns, as this start-up has them
    stages: list[str]  # the training stages that a step has
    switchable: list[str]  # the columns that these workers can change without a restart
    same_value: list[list[str]]  # groups of columns that verl requires to be equal
    followers: dict[str, list[str]]  # columns whose value the config copies from this one
    max_prompt_tokens: int
    max_response_tokens: int
    context_tokens: int | None  # the model's
    step_sequences: dict[str, int]  # what one GPU passes through each stage in a step
    divisible_sequences: dict[str, int]  # a stage's micro batch must divide this
    micro_batch_unit: int  # and be a multiple of this
    budget_gpus: dict[str, int]  # a stage's token budget times this must hold one sequence
    step_prompts: int  # of all GPUs together
    lengths: Lengths  # of the real batch that this start-up generated
    loss_settings: Settings  # by verl's key: those that decide whether a split changes the loss
    seconds_to_start: float  # from the launch until probing began


class Probe(TypedDict):
    """One stage at one setting. A column that `settings` leaves out is as it was launched."""

    stage: str
    settings: Settings
    batch: str  # REAL, WORST_CASE or UNEVEN
    sequences: int | None  # of a REAL batch: how many one GPU replays; for ROLLOUT, the prompts
    response_tokens: int | None  # of a WORST_CASE batch, if not the script's cap


class ProbeResult(Probe):
    """A probe, and what was measured of it."""

    outcome: str  # OK, OUT_OF_MEMORY or FAILED
    detail: str
    peak_mib: float | None  # of the fullest device, as the sampler counts it
    worker_peak_mib: float | None  # the part that the training worker itself held
    resting_mib: float | None  # of the fullest device, after the probe and an emptied cache
    seconds: float | None  # of the slowest rank
    moving_seconds: float  # the part of `seconds` that offload took; it does not grow with a batch
    gradient_difference: float | None  # of UNEVEN: from the own split's, as a share of its norm
    elapsed_seconds: float  # from the launch until the probe ended


class Errand(TypedDict, total=False):
    """What sets one start-up of a search apart. Without these it tunes the training stages."""

    aim_seconds: float  # probes that only look for more speed end within this time of the launch
    seconds_with_proof: float  # all that is left, where the proof's length was not yet known
    tune: bool  # False: the training stages are known from another start-up
    compare_rollout: bool  # time the generation well enough to compare it with other start-ups'
    compare_kernels: bool  # and the training stages, with those under the other kernels
    rollout_prompts: int  # as many as the other start-ups generated for
    rollout_to_beat_seconds: float  # a generation that is clearly slower needs no more timings


class ProbeOrders(Errand):
    """What one start-up is to find out. The trainer reads only `lengths`; the rule reads all."""

    goal: str  # tokens_per_second or max_response_length
    limit_mib: float
    capacity_mib: float
    on_gpus: bool
    seconds: float  # probing is to end within this time of the launch
    held: list[str]  # columns that must keep the script's own value
    values: dict[str, list[Any]]  # for a column that the user varies, the only values to try
    lengths: Lengths | None  # ROLLOUT generates these, in a cycle; by default the job's own
    earlier: list[ProbeResult]  # what earlier start-ups found, as far as it holds for this one


class ProbeLog(TypedDict):
    """One start-up's probes.jsonl, as it was read."""

    job: Job | None
    results: list[ProbeResult]
    unfinished: Probe | None  # it had started when the run ended
    ended: bool  # the rule wanted no more probes
    unavailable: str  # why the workers cannot be probed, if so
