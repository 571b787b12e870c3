"""Write and read Hydra overrides, and check those that a protocol adds."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from ...protocols.errors import InputError, Problem
from . import keys
from .keys import RAY_INIT, RAY_VARIABLES, ROLLOUT

_KEY = r"[A-Za-z_][\w./@-]*"
_WELL_FORMED = re.compile(rf"\+{{0,2}}{_KEY}=.*|~{_KEY}(=.*)?", re.ASCII)
_HYDRA_OPTIONS = ("--config-name", "-cn", "--config-path", "-cp", "--config-dir", "-cd")
_NEEDS_NO_QUOTES = re.compile(r"(?!(?i:null|true|false|inf|nan)\Z)[A-Za-z/][\w./-]*", re.ASCII)
_EVIDENCE_VARIABLES = (
    "PYTHONPATH",
    "RLVRAM_EVENTS",
    "VERL_FILE_LOGGER_PATH",
    "VERL_USE_EXTERNAL_MODULES",
)
# Key -> (what overriding it would do, the fix).
_RESERVED = {
    **{
        key: (f"would contradict the column {column}", f"set {column} in the configurations")
        for column, spellings in (*keys.COLUMN_KEYS.items(), *keys.COLUMN_ALIASES.items())
        if column not in keys.LATER_KEYS
        for key in spellings
    },
    **dict.fromkeys(
        (*keys.SEEDS, keys.ROLLOUT_SEED, keys.VLLM_SEED),
        ("would replace the run's seed", "use evaluation_seeds"),
    ),
    **dict.fromkeys(
        (
            "trainer.val_only",
            "trainer.critic_warmup",
            "skip",
            f"{ROLLOUT}.skip",
            f"{ROLLOUT}.skip_rollout",
        ),
        ("would let a step skip the work that is being measured", "remove it"),
    ),
    **dict.fromkeys(
        (
            "hydra",
            "trainer.nnodes",
            "trainer.default_local_dir",
            f"{RAY_INIT}.address",
            f"{RAY_INIT}._temp_dir",
            *(f"{RAY_VARIABLES}.{layer}_VISIBLE_DEVICES" for layer in ("CUDA", "HIP", "ROCR")),
        ),
        ("would let a run reach beyond its own GPUs and folders", "remove it"),
    ),
    **dict.fromkeys(
        (f"{RAY_VARIABLES}.{name}" for name in _EVIDENCE_VARIABLES),
        ("would lose the evidence of stages and steps", "remove it"),
    ),
    f"{ROLLOUT}.name": ("would replace vLLM, which the columns set", "remove it"),
}
_FLAGS = {"true": True, "false": False}


@lru_cache(maxsize=1024, typed=True)  # a plan repeats most values thousands of times
def spell(value: object) -> str:
    """Write a value so that Hydra reads it back unchanged. Text stays text, whatever it holds."""
    if value is None:
        return "null"
    if isinstance(value, int | float):
        return repr(value)
    if isinstance(value, tuple):
        return f"[{','.join(map(spell, value))}]"
    text = str(value)
    if _NEEDS_NO_QUOTES.fullmatch(text):
        return text
    if "${" in text:  # verl resolves its config repeatedly, which undoes any escape
        raise InputError(Problem(text, "holds ${, which verl would expand.", "use another name."))
    if "'" in text or text.endswith("\\"):
        # In Hydra's quotes, backslashes are special only before a quote.
        text = re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text)
    return f"'{text}'"


class Override(NamedTuple):
    """One argument of verl's command."""

    argument: str
    key: str
    value: str | None  # without its quotes; None if the argument has no `=`
    removes: bool  # it starts with `~`


def parse_override(argument: str) -> Override:
    key, equals, value = argument.strip().lstrip("+").partition("=")
    unquoted = re.sub(r"""^(['"])(.*)\1$""", r"\2", value.strip())
    removes = key.startswith("~")
    return Override(argument, key.removeprefix("~"), unquoted if equals else None, removes)


class Overrides:
    """A protocol's overrides or a script's arguments, parsed. A key's last value wins."""

    def __init__(self, arguments: Iterable[str]) -> None:
        self.entries: list[Override] = []
        words = iter(arguments)
        for each in map(parse_override, words):
            if each.key in _HYDRA_OPTIONS:  # its value may be the next word
                value = next(words, "") if each.value is None else each.value
                each = each._replace(key=each.key.replace("-cn", "--config-name"), value=value)
            self.entries.append(each)
        self.keys = {each.key for each in self.entries}  # set or removed
        self.texts = {each.key: each.value or "" for each in self.entries if not each.removes}

    def flag(self, key: str, default: bool = False) -> bool:
        return _FLAGS.get(self.texts[key].lower(), default) if key in self.texts else default

    def number(self, key: str, default: float = math.nan) -> float:
        """The key's number. Null or an interpolation gives NaN, so every comparison is false."""
        try:
            return float(self.texts.get(key, default))
        except ValueError:
            return math.nan


def override_problems(overrides: Sequence[str], list_place: str) -> Iterator[Problem]:
    """Overrides that are malformed or repeated, or that set a key which rlvram must set."""
    seen = set()
    for index, override in enumerate(overrides):
        place = f"{list_place}[{index}]"
        if not _WELL_FORMED.fullmatch(override):
            fix = (
                "write one key=value in each entry, such as actor_rollout_ref.actor.optim.lr=1e-6."
            )
            yield Problem(place, f"{override!r} is not a Hydra override.", fix)
            continue
        _, key, value, removes = parse_override(override)
        if key in seen:
            yield Problem(place, f"sets {key} a second time.", "keep one of them.")
        seen.add(key)
        keeps_file = not removes and re.search(r"\bfile\b", value or "")
        if reserved := next((other for other in _RESERVED if _overlap(key, other)), None):
            effect, fix = _RESERVED[reserved]
            fix = "set its keys one by one" if len(key) < len(reserved) else fix
            yield Problem(place, f"{key} {effect}.", f"{fix}.")
        elif _overlap(key, "trainer.logger") and not keeps_file:
            cause = "would drop the file logger, the only lasting evidence of steps."
            yield Problem(place, cause, "keep it in the list, as in [console,file,tensorboard].")


def _overlap(key: str, other: str) -> bool:
    """Whether the keys are equal, or one is a section that holds the other."""
    return f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.")
