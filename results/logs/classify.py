"""What one line means on its own: a failure, a place in a traceback, a sample, or nothing."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, lru_cache

from .advice import BY_STAGE
from .lines import Line, parse, printable
from .rule import LogRule, Weight
from .rules_program import OTHER_EXCEPTION, PROGRAM_RULES
from .rules_resources import RESOURCE_RULES

RULES = (*RESOURCE_RULES, *PROGRAM_RULES)  # the first that matches a line names it

# A line without one of these is never parsed. Every rule's lines must hold one, in any case.
CUES = (
    *(b"error", b"exception", b"traceback", b'", line ', b"ray::", b"fatal", b"interrupt"),
    *(b" memory", b"oom-kill", b"pin_memory", b"nccl ", b"nvrm", b"fallen off", b"gpu is lost"),
    *(b"watchdog", b"timed", b"time limit", b"preempted", b"cancelled", b"killed", b"died"),
    *(b"could not ", b" input '", b"missing equal", b"primary config", b"ambiguous value"),
    *(b"not found", b"no such file", b"no module", b"denied", b"no space", b"quota", b"terminate"),
    *(
        b"duplicate gpu",
        b"segmentation",
        b"marked dead",
        b"device handle",
        b"failed to cuda",
        b"_alloc_failed",
    ),
    *(b"[prompt]", b"[response]", b"[ground_truth]", b"[score]"),
)
STEP_CUES = (b"step:", b"'loss':", b"final validation")

# Functions in a traceback. Earlier stages call later ones, so the first listed wins.
_STAGE_FUNCTIONS = {
    "initializing": r"init_model|init_workers|init_device|load_model|from_pretrained|launch_server"
    r"|_build_rollout|_build_model_optimizer|_initialize_kv_caches|determine_available_memory"
    r"|capture_model|profile_run|create_rl_dataset",
    "checkpoint": r"save_checkpoint|load_checkpoint",
    "weight_sync": r"update_weights|sync_model_weights|wake_up|rollout_mode|collect_lora_params"
    r"|layered_summon_lora_params|get_per_tensor_param|update_params",
    "validation": r"\b_validate",
    "reference_logprob": r"compute_ref_log_prob",
    "actor_logprob": r"compute_log_prob|compute_old_log_prob",
    "rollout": r"generate_sequences|execute_model|generate|_generate_and_score_completions",
    "actor_update": r"update_actor|update_policy|train_mini_batch|train_batch|backward"
    r"|optimizer_step|training_step",
}

_SAMPLE_START = re.compile(r"\[(?:prompt|response)\]")
_SAMPLE_END = re.compile(r"\[(?:ground_truth|score)\]")
_QUOTED = re.compile(
    r"""["'{#>`]|(?:raise|except|assert|if|print|logger)\b"""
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
_HEARSAY = re.compile(
    r"(?i)\b(?:if|may|might|possibly|likely|could be|such as|avoid|prevent|not an?)\b"
    r"""|(?<!error) ["'`](?!c\d)"""
)
_OPEN_QUOTE = re.compile(r"""[\s=:]["'`][^"'`]*$""")
_SETTINGS_CHECK = re.compile(r'File "[^"]*/(?:verl/\w+/config|vllm/config)[/.]')
_OVERRIDES = re.compile(r"(?<=with overrides): .*")  # the user's own text, in Hydra's banner
_FUNCTION = re.compile(r'^File "[^"]*", line \d+,? in (\S+)|\bray::([\w.]+)\(')
_PINNING = re.compile(r"pin_memory(?:\(|=(?!False)|_loop|$)")
_STEP = re.compile(r"step:\d+ - |\{'loss': |\(?[\"']?Final validation metrics")


class Mark(Enum):
    SAMPLE_START = auto()  # verl prints a prompt and the model's response
    SAMPLE_END = auto()
    TRACEBACK = auto()
    IGNORED_TRACEBACK = auto()  # Python's notice of an exception that it swallows
    FRAME = auto()
    PINNING = auto()  # a frame that allocates page-locked host memory
    SETTINGS_CHECK = auto()  # a frame in the code that validates verl's or vLLM's settings
    STEP = auto()


@dataclass(frozen=True)
class Meaning:
    mark: Mark | None = None
    rule: LogRule | None = None
    stage: str | None = None


def cued(lines: Iterable[bytes], cues: Iterable[bytes]) -> Iterator[bytes]:
    """The lines that hold a cue. One search of them all is far quicker than one a line."""
    text = b"\n".join(lines) + b"\n"
    lowered = text.lower()
    for cue in cues:
        end = 0
        while (found := lowered.find(cue, end)) >= 0:
            end = text.find(b"\n", found)
            yield text[text.rfind(b"\n", 0, found) + 1 : end]


@lru_cache(maxsize=1024)
def meaning_of(raw: bytes) -> Meaning | None:
    line = parse(printable(raw))
    if _SAMPLE_START.search(line.prefix):
        return Meaning(Mark.SAMPLE_START)
    if _SAMPLE_END.search(line.prefix):
        return Meaning(Mark.SAMPLE_END)
    if _STEP.match(line.message):
        return Meaning(Mark.STEP)
    if _QUOTED.match(line.message) or _SAMPLE_TAG.search(line.prefix):
        return None
    if line.message.startswith(("Exception ignored", "Logging error ---")):
        return Meaning(Mark.IGNORED_TRACEBACK)
    if line.message.startswith("Traceback (most recent call"):
        return Meaning(Mark.TRACEBACK)
    function = _FUNCTION.search(line.message)
    stage = _stage_of(function[1] or function[2]) if function else None
    if not line.message.startswith('File "') and (rule := _rule_for(line)):
        return Meaning(rule=rule, stage=stage)
    if line.is_calm:
        return None
    if _PINNING.search(line.message):
        return Meaning(Mark.PINNING)
    if _SETTINGS_CHECK.match(line.message):
        return Meaning(Mark.SETTINGS_CHECK)
    return Meaning(Mark.FRAME, stage=stage) if function else None


def outer_stage(*stages: str | None) -> str | None:
    """Of the stages in one call stack, the one that the run was in."""
    return next((stage for stage in _STAGE_FUNCTIONS if stage in stages), None)


def _stage_of(function: str) -> str | None:
    for stage, names in _STAGE_FUNCTIONS.items():
        if re.search(f"(?:{names})$", function):
            return stage
    return None


def _rule_for(line: Line) -> LogRule | None:
    message = _OVERRIDES.sub("", line.message)
    whole = line.prefix + message
    is_exception = line.is_exception
    is_report = is_exception or line.is_logged_error or bool(_ERROR_REPORT.match(message))
    survived = line.is_calm or bool(_SURVIVED.search(message))
    for rule, pattern in _patterns():
        if rule.at_any_level:
            found = pattern.search(whole)
            if found and not _OPEN_QUOTE.search(whole, 0, found.start()):
                return rule
        elif not survived and (is_exception or rule.weight is not Weight.EXCEPTION):
            # Prose may mention a message anywhere; only an error report is searched throughout.
            found = pattern.search(message) if is_report else pattern.match(message)
            if found and not (
                rule.advice == BY_STAGE and _HEARSAY.search(message, 0, found.start())
            ):
                return rule
    return OTHER_EXCEPTION if is_exception and not survived else None


@cache
def _patterns() -> list[tuple[LogRule, re.Pattern[str]]]:
    return [(rule, re.compile(rule.pattern)) for rule in RULES]
