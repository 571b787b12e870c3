"""The fixed words of results. Released records and JSON hold them, so they never change."""

from enum import Enum

SCRIPT_LINE = b"[rlvram, script] "  # in a trial's log, marks script output that is not diagnosed


class Word(str, Enum):
    """An enum whose members equal their text and print as it. The public API returns the text."""

    __str__ = str.__str__
    __repr__ = str.__repr__


class Label(Word):
    """What is known of a slot, or of a configuration over all its seeds."""

    WITHIN_MARGIN = "within_margin"
    ABOVE_MARGIN = "above_margin"
    MEMORY_FAILURE = "memory_failure"
    UNRESOLVED = "unresolved"


class Reason(Word):
    """Why a slot has its label, or why an allocation ended. docs/outcomes.md explains each."""

    COMPLETED = "completed"
    OVER_CAPACITY = "over_capacity"
    # What a log can show.
    GPU_MEMORY = "gpu_memory"
    HOST_MEMORY = "host_memory"
    TIMEOUT = "timeout"
    PREEMPTED = "preempted"
    NODE_FAILURE = "node_failure"
    HARDWARE = "hardware"
    DISK = "disk"
    COMMUNICATION = "communication"
    CONFIGURATION = "configuration"
    UNKNOWN = "unknown"
    NONE = "none"
    # The run took place, but proves nothing.
    PROBED = "probed"
    INTERRUPTED = "interrupted"
    NO_STEP_EVIDENCE = "no_step_evidence"
    FAILED_ROLLOUTS = "failed_rollouts"
    UNCLEAN_EXIT = "unclean_exit"
    INVALID_TRACE = "invalid_trace"
    CONTAMINATED = "contaminated"
    GPU_UNUSED = "gpu_unused"
    WRONG_GPU = "wrong_gpu"
    MISSING_NODE = "missing_node"
    WRONG_SETTINGS = "wrong_settings"
    PIN_CHANGED = "pin_changed"
    CLEANUP_FAILED = "cleanup_failed"
    EVIDENCE_CHANGED = "evidence_changed"
    RAN_TWICE = "ran_twice"
    # It has not taken place, or not yet.
    NOT_STARTED = "not_started"
    NOT_NEEDED = "not_needed"
    RUNNING = "running"
    STOPPED = "stopped"
    NOT_IDLE = "not_idle"
    NO_TIME_LEFT = "no_time_left"
    OVER_CAP = "over_cap"
    # These say why an allocation ended, and never describe a slot.
    ALREADY_TAKEN = "already_taken"
    OTHER_SUBMISSION = "other_submission"
    NO_TURN = "no_turn"
    WRONG_NODE = "wrong_node"


class Stage(Word):
    """The parts of a run, in their usual order. A user's own command may report others."""

    INITIALIZING = "initializing"
    ROLLOUT = "rollout"
    REWARD = "reward"
    ACTOR_LOGPROB = "actor_logprob"
    REFERENCE_LOGPROB = "reference_logprob"
    CRITIC_VALUES = "critic_values"
    ADVANTAGE = "advantage"
    CRITIC_UPDATE = "critic_update"
    ACTOR_UPDATE = "actor_update"
    CHECKPOINT = "checkpoint"
    WEIGHT_SYNC = "weight_sync"
    VALIDATION = "validation"
