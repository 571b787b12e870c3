"""What one line means on its own: a failure, part of a traceback, generated text, or nothing."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, lru_cache

from ...protocols.vocabulary import Reason, Stage
from .rules import OTHER_EXCEPTION, RULES, LogRule, Weight

MAX_LINE_BYTES = 4096
_KEPT_END_BYTES = MAX_LINE_BYTES // 2 - 2

_UNPRINTABLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff\ufffd]")
_SOURCE = re.compile(r"\([^()]{0,80}pid=\d+[^()]{0,40}\)|\[rank\d+\]")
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
      | (?:[Rr]ank|[Ww]orker)\ \d+: | stderr: | [\w.-]+\ +\|
    )*""",
    re.VERBOSE,
)

# Functions in a traceback. Earlier stages call later ones, so the first listed wins.
_STAGE_FUNCTIONS = {
    Stage.INITIALIZING: r"init_model|init_workers|init_device|load_model|from_pretrained"
    r"|launch_server|_build_rollout|_build_model_optimizer|_initialize_kv_caches"
    r"|determine_available_memory|capture_model|profile_run|create_rl_dataset",
    Stage.CHECKPOINT: r"save_checkpoint|load_checkpoint",
    Stage.WEIGHT_SYNC: r"update_weights|sync_model_weights|wake_up|rollout_mode|collect_lora_params"
    r"|layered_summon_lora_params|get_per_tensor_param|update_params",
    Stage.VALIDATION: r"\b_validate",
    Stage.REFERENCE_LOGPROB: r"compute_ref_log_prob",
    Stage.ACTOR_LOGPROB: r"compute_log_prob|compute_old_log_prob",
    Stage.ROLLOUT: r"generate_sequences|execute_model|generate|_generate_and_score_completions",
    Stage.ACTOR_UPDATE: r"update_actor|update_policy|train_mini_batch|train_batch|backward"
    r"|optimizer_step|training_step",
}

_ERROR_LEVEL = re.compile(r"\b(?:ERROR|CRITICAL|FATAL|[EF]\d{3,4})\b|\d [EFC] \d")
_WARNING_OR_BELOW = re.compile(r"(?i:\b(?:warning|warn|info|debug)\b)|\b[WI]\d{3,4}\b|\d [WI] \d")
_EXCEPTION = re.compile(
    r"(?:[\w.]|::)*(?:Error|Exception|Interrupt|NotFound|Timeout|Expired)(?:\(\w+\))?(?::|$)"
    r"|what\(\):"
)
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
    """The part that a line plays in the log, if it reports no failure."""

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
    """A line has a mark or matches a rule. Either may also show the stage."""

    mark: Mark | None = None
    rule: LogRule | None = None
    stage: Stage | None = None


def printable(raw: bytes) -> str:
    """The line without colours, control characters and invalid bytes."""
    return _UNPRINTABLE.sub("", shortened(raw).decode(errors="ignore")).strip()


def source_of(text: str) -> str:
    """Which process printed the line, as far as Ray, vLLM or torch marked it."""
    return "".join(_SOURCE.findall(text, 0, 160)[:1])


def shortened(raw: bytes) -> bytes:
    if len(raw) <= MAX_LINE_BYTES:
        return raw
    return raw[:_KEPT_END_BYTES] + b"..." + raw[-_KEPT_END_BYTES:]


def meanings_of(lines: Iterable[bytes], cues: Iterable[bytes]) -> dict[bytes, Meaning]:
    """Of the lines with a cue. One search through them all is far quicker than one in each."""
    text = b"\n".join(lines) + b"\n"
    lowered, cued = text.lower(), set()
    for cue in cues:
        end = 0
        while (found := lowered.find(cue, end)) >= 0:
            end = text.find(b"\n", found)
            cued.add(text[text.rfind(b"\n", 0, found) + 1 : end])
    return {line: meaning for line in cued if (meaning := meaning_of(shortened(line)))}


@lru_cache(maxsize=1024)
def meaning_of(raw: bytes) -> Meaning | None:
    text = printable(raw)
    prefix = found[0] if (found := _PREFIXES.match(text)) else ""
    message = text[len(prefix) :]
    if _SAMPLE_START.search(prefix):
        return Meaning(Mark.SAMPLE_START)
    if _SAMPLE_END.search(prefix):
        return Meaning(Mark.SAMPLE_END)
    if _STEP.match(message):
        return Meaning(Mark.STEP)
    if _QUOTED.match(message) or _SAMPLE_TAG.search(prefix):
        return None
    if message.startswith(("Exception ignored", "Logging error ---")):
        return Meaning(Mark.IGNORED_TRACEBACK)
    if message.startswith("Traceback (most recent call"):
        return Meaning(Mark.TRACEBACK)
    function = _FUNCTION.search(message)
    stage = _stage_of(function[1] or function[2]) if function else None
    if not message.startswith('File "') and (rule := _rule_for(prefix, message)):
        return Meaning(rule=rule, stage=stage)
    if _WARNING_OR_BELOW.search(prefix):
        return None
    if _PINNING.search(message):
        return Meaning(Mark.PINNING)
    if _SETTINGS_CHECK.match(message):
        return Meaning(Mark.SETTINGS_CHECK)
    return Meaning(Mark.FRAME, stage=stage) if function else None


def outer_stage(*stages: Stage | None) -> Stage | None:
    """Of the stages in one call stack, the one that the run was in."""
    return next((stage for stage in _STAGE_FUNCTIONS if stage in stages), None)


def _stage_of(function: str) -> Stage | None:
    found = (s for s, names in _STAGE_FUNCTIONS.items() if re.search(f"(?:{names})$", function))
    return next(found, None)


def _rule_for(prefix: str, full_message: str) -> LogRule | None:
    message = _OVERRIDES.sub("", full_message)
    whole = prefix + message
    is_exception = _EXCEPTION.match(full_message)
    is_report = is_exception or _ERROR_LEVEL.search(prefix) or _ERROR_REPORT.match(message)
    survived = _WARNING_OR_BELOW.search(prefix) or _SURVIVED.search(message)
    for rule, pattern in _patterns():
        if rule.at_any_level:
            found = pattern.search(whole)
            if found and not _OPEN_QUOTE.search(whole, 0, found.start()):
                return rule
        elif not survived and (is_exception or rule.weight is not Weight.EXCEPTION):
            # Prose may mention a message anywhere; only an error report is searched throughout.
            found = pattern.search(message) if is_report else pattern.match(message)
            is_general_oom = found and rule.kind == Reason.GPU_MEMORY and not rule.stage
            if found and not (is_general_oom and _HEARSAY.search(message, 0, found.start())):
                return rule
    return OTHER_EXCEPTION if is_exception and not survived else None


@cache
def _patterns() -> list[tuple[LogRule, re.Pattern[str]]]:
    return [(rule, re.compile(rule.pattern)) for rule in RULES]
