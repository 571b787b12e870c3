"""What one line means on its own: a failure, part of a traceback, generated text, or nothing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, lru_cache

from ...frameworks.log_format import PROCESS_MARK, cues_in, log_formats, step_line_pattern
from ...protocols.vocabulary import Reason, Stage
from .log_rule import ORIGIN, LogRule, Weight, Work
from .rules import OTHER_EXCEPTION, RULES

# The supervisor writes this line when step files prove progress after a fatal error.
WENT_ON_LINE = "[rlvram: training went on after the errors above]"
_MAX_LINE_BYTES = 4096
_KEPT_END_BYTES = _MAX_LINE_BYTES // 2 - 2

_UNPRINTABLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff\ufffd]")
# What launchers and loggers put before a message.
_PREFIXES = re.compile(
    r"""(?: [\s|+:,-]+
      | [^|"']{0,80}\d%\|[^|]*\|[^\[]{0,40}\[[^\]]*\]  # a progress bar that left its line open
      | \([^()]{0,120}\)                               # (WorkerDict pid=7)
      | \[[^\[\]]{0,160}\]                             # [rank0], [core.py:708]
      | (?:ERROR|CRITICAL|FATAL|WARNING|WARN|INFO|DEBUG)\b(?::[\w./-]+:)?
      | (?:Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|UTC)\b
      | (?![\w.:]*(?:Error|Exception))[A-Za-z_./<>-]*\d[\w./:,+<>-]*\]?(?=\s)  # times, hosts
      | [\w.]+(?=\s+[-|]\s+(?:ERROR|CRITICAL|WARNING|INFO|DEBUG)\b)         # a logger's name
      | \w+\.py:\d+(?=\ -\ )                            # slime's logger
      | (?:[Rr]ank|[Ww]orker)\ \d+: | stderr: | [\w.-]+\ +\|
    )*""",
    re.VERBOSE,
)

_ERROR_LEVEL = re.compile(r"\b(?:ERROR|CRITICAL|FATAL|[EF]\d{3,4})\b|\d [EFC] \d")
_WARNING_OR_BELOW = re.compile(r"(?i:\b(?:warning|warn|info|debug)\b)|\b[WI]\d{3,4}\b|\d [WI] \d")
_EXCEPTION = re.compile(
    r"(?:[\w.]|::)*(?:Error|Exception|Interrupt|NotFound|Timeout|Expired)(?:\(\w+\))?(?::|$)"
    r"|what\(\):"
)
# An exception of any name. Only its place below a frame tells it from other text.
_ANY_EXCEPTION = re.compile(
    r"(?!\S*Warning)(?:(?:\w+\.)+[A-Z][a-z]\w*(?:: |$)|(?:[A-Z]+[a-z]+){2,}: |StopIteration$)"
    r"(?<!SystemExit: )"
)
_SAMPLE_START = re.compile(r"\[(?:prompt|response)\]")
_SAMPLE_END = re.compile(r"\[(?:ground_truth|score)\]")
_QUOTED = re.compile(
    r"""["'{#>`│]|(?:raise|except|assert|if|print|logger)\b"""
    r"|(?i:prompt|response|completion|output|answer|question|assistant|user|sample)s?\b[^:]{0,9}:"
)
_SAMPLE_TAG = re.compile(r"(?i)\[(?:completion|output|answer|question|generated|sample|input)\b")
_SURVIVED = re.compile(
    r"(?i)\b(?:retrying|will retry|trying again|fall(?:ing|s)? back|skipping|recovered|ignoring"
    r"|continuing|(?:retry|attempt) \d+)\b|warning: "
)
_ERROR_REPORT = re.compile(
    r"(?i)error\b|terminate called"
    r"|[^:]{0,60}\b(?:failed|fatal|crashed|(?<!CUDA )error|exception)\b[^:]{0,40}:"
)
# Before the words of an out-of-memory error, these make it a guess or a quotation.
_GUESS_OR_QUOTE = re.compile(
    r"(?i)\b(?:if|may|might|possibly|likely|could be|such as|avoid\w*|prevent\w*|not an?"
    r"|would (?:cause|lead)|can (?:cause|lead)|risks?|unless|instead of|rather than|like)\b"
    r"""|(?<!error) ["'`](?!c\d)"""
)
# No library reports a failed allocation as one of these, unless it quotes torch's whole message.
_NEVER_OUT_OF_MEMORY = re.compile(
    r"(?:Assertion|Attribute|FileNotFound|Import|Index|Key|ModuleNotFound|Name|NotImplemented|OS"
    r"|Permission|Syntax|Timeout|Type|Value)Error: (?!.*Tried to allocate)"
)
_ASIDE = (
    "During handling of the above exception",
    "The above exception was the direct cause",
    "Exception in thread",
    "Error in atexit",
)
_OPEN_QUOTE = re.compile(r"""[\s=:]["'`][^"'`]*$""")
_SETTINGS_CHECK = re.compile(
    r'File "[^"]*/(?:verl/\w+/config|vllm/config|trl/[\w/]+_config|transformers/training_args'
    r"|(?:slime/[\w/]+|megatron/training)/arguments|srt/server_args|deepspeed/runtime/config)[/.]"
    r'|File "[^"]*/trl/(?:trainer|generation)/\w+\.py", line \d+, in (?:__init__|_init_vllm)$'
)
_OVERRIDES = re.compile(r"(?<=with overrides): .*")  # the user's own text, in Hydra's banner
_FUNCTION = re.compile(r'^File "([^"]*)", line \d+(?:,? in (\S+)|$)|\bray::([\w.]+)\(')
_PINNING = re.compile(r"pin_memory(?:\(|=(?!False)|_loop|$)")
_STEP = re.compile(step_line_pattern())
_FINISH = re.compile("|".join(f.finish_line for f in log_formats().values() if f.finish_line))
_FULL_BAR = "Training Progress: 000%|"
_UNFINISHED_BAR = re.compile(r"%\|[^|]*\| *(\d+)/(?!\1\b)")  # 999 of 1,000 is shown as 100%
# Patterns for the end of a frame, written as `path in function`. The functions of a stage may call
# those of a stage further down, so the first one listed wins.
STAGE_FUNCTIONS = {
    Stage.INITIALIZING: r"init_model|init_workers|init_device|load_model|from_pretrained"
    r"|launch_server|_build_rollout|_build_model_optimizer|_initialize_kv_caches"
    r"|determine_available_memory|capture_model|profile_run|create_rl_dataset"
    r"|init_memory_pool|init_(?:cuda|device)_graphs|_build_module|_build_fsdp_module"
    r"|fsdp\d_load_full_state_dict|_init_vllm|/trl/trainer/\w+\.py in __init__"
    r"|/accelerate/accelerator\.py in prepare|/deepspeed/__init__\.py in initialize"
    r"|create_training_models|(?:initialize|setup)_model_and_optimizer|TrainRayActor\.init",
    Stage.CHECKPOINT: r"save_checkpoint|load_(?:from_)?checkpoint|save_(?:model|pretrained|ckpt)"
    r"|_(?:save|load)_optimizer_and_scheduler|/torch/serialization\.py in save",
    Stage.WEIGHT_SYNC: r"update_weights|sync_model_weights|wake_up|rollout_mode|collect_lora_params"
    r"|layered_summon_lora_params|get_per_tensor_param|update_params|resume_memory_occupation"
    r"|sync_weights|_move_model_to_vllm|broadcast_to_vllm|onload_(?:weights|kv)"
    # Older verl syncs the weights inside generate_sequences.
    r"|/sharding_manager/\w+_(?:vllm|sglang)\.py in __enter__",
    Stage.VALIDATION: r"\b_validate|evaluation_loop|prediction_step"
    r"|/transformers/trainer\.py in evaluate",
    Stage.REFERENCE_LOGPROB: r"compute_ref_log_prob",
    Stage.ACTOR_LOGPROB: r"compute_log_prob|compute_old_log_prob",
    Stage.ROLLOUT: r"generate_sequences|execute_model|generate|_generate_and_score_completions"
    r"|forward_batch_generation",
    Stage.ACTOR_UPDATE: r"update_actor|update_policy|train_mini_batch|train_batch|backward"
    r"|optimizer_step|training_step|compute_loss|train_one_step|train_actor|ppo_train",
}
# The innermost frame that matches tells the work.
_WORK_FRAMES = {
    Work.OFFLOADING: r" in (?:offload(?:_\w+)?|release_memory_occupation)$|/cpu_adam\.py "
    r"|/cpu_offloading/|/device_allocator/cumem\.py in sleep$",
    Work.OPTIMIZER: r"/(?:torch|bitsandbytes|torchao)/optim/|/optimizers?/"
    r"| in (?:_?optimizer_step|load_(?:fsdp|megatron)_optimizer)$",
    Work.RELOADING: r" in load_(?:fsdp\d?|megatron)_model_to_gpu$",
    Work.CRITIC_UPDATE: r"(?:update_critic|critic_train_(?:mini_)?batch)$",
    Work.CRITIC_VALUES: r"(?:compute_values|critic_infer_batch)$",
    Work.REWARD_MODEL: r"(?:compute_rm_score|_calculate_rewards)$",
    Work.PROFILING: r"/vllm/.* in profile_run$",
    Work.GRAPH_CAPTURE: r"cuda_graph_runner\.py in capture| in capture_model$",
    Work.LOADING_ENGINE: r"/(?:vllm|sglang)/.* in load_model$",
    Work.BUILDING_ACTOR: r" in _build_(?:(?:critic_)?model_optimizer|(?:fsdp_)?module)$",
    Work.BROADCASTING_STATE: r" in fsdp\d_load_full_state_dict$",
    Work.LOGITS: r" in (?:_get_per_token_logps\w*|selective_log_softmax|\w+_from_logits\w*"
    r"|calculate_log_probs_and_entropy|ForCausalLMLoss|\w*cross_entropy)$",
    Work.GENERATING_WITHOUT_ENGINE: r"/transformers/generation/",
    Work.READING_DATA: r"/torch/utils/data/|/torchdata/|/datasets/arrow_|/verl/utils/dataset/",
    Work.RECEIVING_OBJECTS: r" in (?:(?:all_)?gather_object|\w+_object_list|broadcast_pyobj)$",
}


class Mark(Enum):
    """What a line is, if it does not report a failure."""

    SAMPLE_START = auto()  # verl prints a prompt and the model's response
    SAMPLE_END = auto()
    TRACEBACK = auto()
    IGNORED_TRACEBACK = auto()  # Python's notice of an exception that it swallows
    ASIDE = auto()  # the next traceback is a chained one, or that of a thread or an exit handler
    ORIGIN = auto()  # restates the first exception of a chain
    FRAME = auto()
    PINNING = auto()  # a frame that allocates page-locked host memory
    SETTINGS_CHECK = auto()  # a frame in the code that validates a library's settings
    STEP = auto()
    FINISH = auto()  # training is over
    WENT_ON = auto()  # the supervisor saw progress in the run's files


@dataclass(frozen=True)
class Meaning:
    """What one line says: its mark or the rule that it matches, and any stage and work it shows."""

    mark: Mark | None = None
    rule: LogRule | None = None
    stage: Stage | None = None
    work: Work | None = None


def printable(raw: bytes) -> str:
    """The line without colours, control characters and invalid bytes."""
    text = shortened(raw).decode(errors="ignore")
    return (text if text.isascii() and text.isprintable() else _UNPRINTABLE.sub("", text)).strip()


def message_of(text: str) -> str:
    """The line without what launchers and loggers put before it."""
    return text[found.end() :] if (found := _PREFIXES.match(text)) else text


def is_exception(text: str) -> bool:
    return bool(_EXCEPTION.match(message_of(text)))


@lru_cache(maxsize=256)
def may_end_traceback(raw: bytes) -> bool:
    """Whether the line would name an exception if it stood below a frame."""
    return bool(_ANY_EXCEPTION.match(message_of(printable(raw))))


def source_of(text: str) -> str:
    """Which process printed the line, as far as Ray, vLLM or torch marked it."""
    mark = PROCESS_MARK.search(text[:160].partition(ORIGIN)[0])
    return mark[0] if mark else ""


def shortened(raw: bytes) -> bytes:
    """The line, with the middle of a long one left out."""
    if len(raw) <= _MAX_LINE_BYTES:
        return raw
    return raw[:_KEPT_END_BYTES] + b"..." + raw[-_KEPT_END_BYTES:]


def meanings_of(text: bytes, cues: Sequence[bytes]) -> dict[bytes, Meaning]:
    """Classify those lines of a text that hold a cue. The text must end with a newline."""
    lowered, cued = text.lower(), set()
    for cue in cues_in(lowered, cues):
        end = 0
        while (found := lowered.find(cue, end)) >= 0:
            end = text.find(b"\n", found)
            cued.add(text[text.rfind(b"\n", 0, found) + 1 : end])
    return {line: meaning for line in cued if (meaning := meaning_of(shortened(line)))}


@lru_cache(maxsize=1024)
def meaning_of(raw: bytes) -> Meaning | None:
    text = printable(raw)
    message = message_of(text)
    prefix = text[: len(text) - len(message)]
    if ORIGIN in text:
        return Meaning(Mark.ORIGIN)
    if text.endswith(WENT_ON_LINE):
        return Meaning(Mark.WENT_ON)
    if mark := _mark_of(prefix, message):
        return Meaning(mark)
    if _QUOTED.match(message) or _SAMPLE_TAG.search(prefix):
        return None
    function = _FUNCTION.search(message)
    stage = work = None
    if function:
        path = (function[1] or "").replace("\\", "/")
        frame = f"{path} in {function[2] or function[3] or ''}"
        stages = (s for s, names in STAGE_FUNCTIONS.items() if re.search(f"(?:{names})$", frame))
        works = (each for each, frames in _WORK_FRAMES.items() if re.search(frames, frame))
        stage, work = next(stages, None), next(works, None)
    if not message.startswith('File "') and (rule := _rule_for(prefix, message)):
        return Meaning(rule=rule, stage=stage, work=work)
    if _WARNING_OR_BELOW.search(prefix):
        return None
    if _PINNING.search(message):
        return Meaning(Mark.PINNING)
    if _SETTINGS_CHECK.match(message):
        return Meaning(Mark.SETTINGS_CHECK)
    return Meaning(Mark.FRAME, stage=stage, work=work) if function else None


def is_unfinished_bar(line: str) -> bool:
    return bool(_UNFINISHED_BAR.search(line)) and not _FINISH.search(line)


def _mark_of(prefix: str, message: str) -> Mark | None:
    if _SAMPLE_START.search(prefix):
        return Mark.SAMPLE_START
    if _SAMPLE_END.search(prefix):
        return Mark.SAMPLE_END
    if _STEP.match(message):
        return Mark.STEP
    if _FINISH.match(message) or (_FULL_BAR in prefix and not message):
        return Mark.FINISH
    if _SAMPLE_TAG.search(prefix):
        return None
    if message.startswith(("Exception ignored", "Logging error ---")):
        return Mark.IGNORED_TRACEBACK
    if message.startswith("Traceback (most recent call"):
        return Mark.TRACEBACK
    return Mark.ASIDE if message.startswith(_ASIDE) else None


def _rule_for(prefix: str, full_message: str) -> LogRule | None:
    message = _OVERRIDES.sub("", full_message)
    whole = prefix + message
    is_raised = _EXCEPTION.match(full_message)
    is_report = is_raised or _ERROR_LEVEL.search(prefix) or _ERROR_REPORT.match(message)
    survived = _WARNING_OR_BELOW.search(prefix) or _SURVIVED.search(message)
    for rule, pattern in _patterns():
        if rule.weight is Weight.WAIT and is_raised and not message.startswith("Error: "):
            continue  # the process has stopped waiting
        if rule.at_any_level:
            found = pattern.search(whole)
            if found and not _OPEN_QUOTE.search(whole, 0, found.start()):
                return rule
        elif not survived and (is_raised or rule.weight is not Weight.EXCEPTION):
            # Prose may mention a message anywhere; only an error report is searched throughout.
            found = pattern.search(message) if is_report else pattern.match(message)
            if found and not _only_mentions_memory(rule, message, found.start()):
                return rule
    return OTHER_EXCEPTION if is_raised and not survived else None


def _only_mentions_memory(rule: LogRule, message: str, start: int) -> bool:
    if rule.kind != Reason.GPU_MEMORY or rule.stage:
        return False
    if _GUESS_OR_QUOTE.search(message, 0, start) or _NEVER_OUT_OF_MEMORY.match(message):
        return True
    # The line names another cause first, as in "No space left on device (after CUDA out of ...".
    causes = (p for r, p in _patterns() if r.kind in (Reason.DISK, Reason.CONFIGURATION))
    return any(pattern.search(message, 0, start) for pattern in causes)


@cache
def _patterns() -> list[tuple[LogRule, re.Pattern[str]]]:
    return [(rule, re.compile(rule.pattern)) for rule in RULES]
