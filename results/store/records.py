"""The records of a campaign folder, format version 1. Times named `_at` are Unix seconds."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

from ...monitors.devices.base import Device
from ...monitors.idle import IdleCheck

if TYPE_CHECKING:
    from typing_extensions import NotRequired

    from ...protocols.probing.records import ProbeOrders
    from ...protocols.search.runs import Coverage

FORMAT_VERSION = 1

# In a run's folder.
LAUNCH, EXIT, IDLE_AFTER, RESULT = "launch.json", "exit.json", "idle-after.json", "result.json"
CONFIG, LOG, EVENTS, METRICS = "config.json", "log.txt", "events.jsonl", "metrics.jsonl"
SETTINGS = "settings.jsonl"  # in a run with a `script`: the settings that were composed
SKIPPED = "skipped.jsonl"  # in such a run: the commands that it left out
PROBE_ORDERS, PROBES = "probe-orders.json", "probes.jsonl"  # in a start-up that probes
PROOF = "proof.jsonl"  # in a run that is to pass the worst case: what it ran beside its steps
SCRIPT_ORDERS = "RLVRAM_SCRIPT"  # the variable that tells the hook what such a run changes

RELEASED = "released"  # an exit's detail: the node was ended because the other nodes had ended

MEASURED_RUN = "run"  # the run's folder inside the folder of a `measure`

# In the campaign's folder.
SUBMISSIONS, ALLOCATIONS, STOPS, ACCOUNTING = "submissions", "allocations", "stops", "accounting"
CLAIMS, LOGS, WORK, CHOICES = "claims", "logs", "work", "choices"
INPUTS = "inputs"


def claim_folder(index: int) -> str:
    return f"{CLAIMS}/{index:05d}"


def claim_record(index: int) -> str:
    return f"{claim_folder(index)}/claim.json"


def run_folder(index: int, position: int) -> str:
    """`position` counts from 0, the folders from 1."""
    return f"{claim_folder(index)}/run-{position + 1}"


def work_folder(index: int, position: int) -> str:
    """Where a run may write checkpoints. It is no evidence."""
    return f"{WORK}/{index:05d}-{position + 1}"


def finish_order(submission: int) -> str:
    """An empty file that tells a submission's search to start no more runs."""
    return f"{LOGS}/finish-{submission}"


def node_folder(run: str, rank: int) -> str:
    """The head's evidence is the run's folder itself, and each other node's lies beside it."""
    return f"{run}.node-{rank + 1}" if rank else run


class ProcessId(TypedDict):
    """Identifies one process for good, which a pid alone does not, as pids are reused."""

    host: str
    boot: str
    pid: int
    start_ticks: int


class Header(TypedDict):
    """campaign.json: what the campaign is, and the hashes of the files that define it."""

    format_version: int
    campaign_id: str
    name: str
    rehearsal: bool
    protocol_file: str
    protocol_origin: str  # where the protocol's relative paths start
    protocol_sha256: str
    configurations_sha256: str
    plan_sha256: str
    rlvram_version: str
    created_at: float
    default_max_gap_ms: NotRequired[int]  # the limit on gaps, if the protocol states none
    protocol_copy_sha256: NotRequired[str]  # the campaign's copy has placeholders for secrets
    skips_commands: NotRequired[bool]  # if absent, each run of a `script` ran the whole script


class Submission(TypedDict):
    """The intent to run some claims, written before anything is submitted."""

    executor: str  # slurm, local, or sbatch for a script that the user submitted
    job_name: str
    first_job_id: str | None  # of a script that the user submitted
    claims: list[int]  # for a search, only the numbers of its turns
    uid: int
    submitter: ProcessId | None
    created_at: float
    # Earlier releases wrote none of the rest, so read them with `get`.
    cluster: str | None  # None for the one that Slurm's commands reach by default
    submitted_at: int | None  # of `first_job_id`, by Slurm's clock, since ids are reused
    array_size: int | None  # the most tasks in one of its arrays
    chain: int | None  # if each array queues the next, the submission that began the chain
    follows: int | None  # the submission whose job made this one
    wrong_request: str  # how the user's environment changed the script's request, and the fix
    wall_minutes: NotRequired[int]  # its allocation's time limit, in place of the protocol's
    inside_job: NotRequired[str]  # the user's own Slurm job, in which a local submission runs


class SubmittedJobs(TypedDict):
    """What came of a submission: Slurm's jobs, a local scheduler, or an error."""

    job_ids: list[str]
    dispatcher: ProcessId | None
    error: str
    submitted_at: dict[str, int]  # by job id, on Slurm's clock; absent in earlier releases


class Allocation(TypedDict):
    """The start of an allocation, written before it tries to take its claim."""

    claim: int  # in a search, the one that was wanted when it began; it may go on to others
    submission: int | None
    job_id: str | None  # Slurm's, if Slurm made this allocation
    cluster: str | None  # that job's; absent in earlier releases
    process: ProcessId
    gpu_uuids: list[str]
    started_at: float
    started_monotonic: float  # comparable between allocations of one boot
    wall_seconds: NotRequired[float]  # its time limit, if not the protocol's


class AllocationEnd(TypedDict):
    """What an allocation did, and why it ended."""

    took_claim: bool
    records: list[str]  # what it wrote for its claims
    reason: str  # why it ran nothing, or nothing more; `completed` if it ran every run
    detail: str
    seconds: float
    # The rest are only in a search.
    claims: NotRequired[list[int]]  # those that it took, in order
    last_wanted: NotRequired[int]  # the claim that it took last, or was about to take
    time_note: NotRequired[str]  # how long a run needed that lacked time, and what to raise


class TakenClaim(TypedDict):
    """claim.json: the allocation that took the claim, and the devices that it had."""

    allocation: int
    devices: list[Device]
    host_memory_mib: float
    after_seconds: float  # since the allocation started
    seconds_left: NotRequired[float]  # in a search with a deadline, for its run


class Choice(TypedDict):
    """A search's next slot, written before its claim is taken."""

    rule_version: int
    claim: int
    configuration_id: str
    seed: int
    purpose: str
    previous: dict[str, Any] | None  # the SlotResult of the choice before it
    # Choices of rule version 1 have none of the rest. They are as in NextSlot.
    settings: NotRequired[dict[str, Any] | None]
    probe_orders: NotRequired[ProbeOrders | None]
    replaces: NotRequired[int | None]
    seconds_left: NotRequired[float | None]


class FoundInput(TypedDict):
    """Something that a campaign's runs load: verl, a model, data, code or a config."""

    kind: str
    paths: list[str]  # as the launch names them, so links are followed again at each check
    fingerprint: str  # of their content; empty once an allowed command was seen to rewrite them


class InputsSeen(TypedDict):
    """The inputs that a submission or an allocation found, and no earlier record has."""

    found: dict[str, FoundInput]


class RunLimits(TypedDict):
    """What the outcome rule needs beside the evidence."""

    required_steps: int
    limit_mib: float
    max_gap_ms: int
    enforced_capacity_mib: float | None


class Peer(TypedDict):
    """Another node of a run."""

    name: str
    clock_offset_seconds: float  # how far its clock is ahead of the head's
    fault: NotRequired[str]  # only under `measure`: why the command began without a sampler there


class Launch(TypedDict):
    """launch.json: what a run starts, on which devices, and under which limits."""

    configuration_id: str | None  # None for `measure`
    seed: int | None
    command: list[str]
    variables: dict[str, str]
    cwd: str
    source: str  # nvidia, host or simulated
    devices: list[Device]
    versions: dict[str, str]
    interval_ms: int
    rule: RunLimits
    idle_before: IdleCheck | None
    launched_at: float
    purpose: NotRequired[str]  # in a search, that of its choice
    deadline: NotRequired[str]  # no_time_left or over_cap, if that shortened its time limit
    # The rest are only in a run on several nodes.
    node: NotRequired[str]
    peers: NotRequired[list[Peer]]  # only on the head, by rank
    only_serves: NotRequired[bool]  # the commands on the other nodes are ended when the head's ends
    job_id: NotRequired[str]  # under `measure`: every process of this Slurm job is the run's own


class TrainerFailure(TypedDict):
    """A trainer under `measure` that did not end well, whatever its script exited with."""

    exit_code: int | None  # None if it is not known
    detail: str


class JobEnding(TypedDict, total=False):
    """Only under `measure`: what the command's exit code does not tell."""

    trainer_failure: TrainerFailure
    trainers_exited_with_0: bool  # if so, a helper's later error does not fail the job
    leftovers: list[str]  # the programs that were ended after the job


class Exit(JobEnding):
    """How a run ended. Times named `_seconds` count from `origin_at`, on a monotonic clock."""

    origin_at: float
    clock_step_seconds: float
    start_seconds: float
    end_seconds: float
    cleaned_seconds: float
    last_fatal_seconds: float | None  # when the log last reported a fatal error
    exit_code: int | None
    ended_by: str  # exit, timeout, hang, capacity, sampler_lost, interrupt or start_failure
    detail: str  # with `exit`, any signal that arrived at the same time
    survivors: list[int]
    host_memory_kills: int
    sampler_error: str
    write_error: str
    files: dict[str, str]  # name to SHA-256
    changed_pins: NotRequired[list[str]]  # pinned files that were written to during the run
    steps_printed_after_error: NotRequired[int]  # if too few to show that the run survived it
    error_lag_seconds: NotRequired[float]  # how long a slow disk or terminal held that error back


class DevicePeak(TypedDict):
    """The most memory that one device held during a run."""

    uuid: str
    peak_mib: float | None
    node: NotRequired[str]  # only in a run on several


class RunResult(TypedDict):
    """result.json: what the outcome rule makes of a run's evidence."""

    rule_version: int
    state: str
    reason: str
    detail: str
    peak_mib: float | None  # only of a completed run
    partial_peak_mib: float | None  # the highest sample of any other run
    exit_code: int | None
    seconds: float
    steps_done: int
    longest_gap_ms: int | None
    devices: list[DevicePeak]
    stages: dict[str, float]
    host_peak_mib: float | None
    diagnosis: dict[str, Any] | None
    notes: list[str]
    tokens_per_second: NotRequired[float | None]  # only of a completed run
    step_seconds: NotRequired[float | None]  # likewise
    longest_response_tokens: NotRequired[float | None]
    step_speeds: NotRequired[list[float] | None]  # these four are as in SlotResult
    stage_seconds: NotRequired[dict[str, float] | None]
    coverage: NotRequired[Coverage | None]
    failed_stage: NotRequired[str | None]


class Stop(TypedDict):
    """An order to start no more runs, or the lifting of one."""

    action: str  # stop or lift
    reason: str
    by: str
    ends_runs: bool
    at: float


class JobAccount(TypedDict):
    """What sacct says of one job."""

    job_id: str
    state: str
    gpus: int | None
    submitted_at: float | None
    started_at: float | None
    elapsed_seconds: float | None
    # Tells apart two jobs that Slurm gave the same id. Earlier releases did not write it.
    submission: NotRequired[int | None]
