"""Decide which release of verl a launch is for, and say why."""

from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from typing import Any, NamedTuple

from ...protocols.reading.field_types import release_of
from .keys import MICRO_BATCHES, ROLLOUT, SETTINGS, STACK_KEYS, USE_V1
from .release_keys import LISTED, all_keys, keys_of, listed_release
from .releases import (
    ENGINE_WORKERS,
    LEGACY_WORKERS,
    NEWEST,
    last_release,
    verl_release,
)

NOTHING_TELLS = "it is the newest, and nothing shows another"
_WHOLE_CONFIG_SHARE = 0.75  # of a release's keys; with fewer, a key's absence tells nothing
_PER_GPU_BATCHES = {SETTINGS[column].key for column in MICRO_BATCHES}
_GLOBAL_BATCHES = [SETTINGS[column].key_for_all_gpus for column in MICRO_BATCHES[:2]]
_KL_SWITCH, _DEFERS = STACK_KEYS["kl_in_reward"], STACK_KEYS["defer_gradient_reduction"]
# A key and a value of it -> the last release that takes the value.
_OLD_VALUES = {
    (f"{ROLLOUT}.mode", "sync"): "0.6.1",
    (STACK_KEYS["load_format"], "dummy_dtensor"): "0.5.0",
    (STACK_KEYS["load_format"], "dummy_hf"): "0.5.0",
}


class Found(NamedTuple):
    """What shows the release, apart from the user's word and the launch's keys."""

    own: str | None = None  # the version that the project's own copy of verl states
    own_config: Mapping[str, str] = {}  # the keys and defaults of that copy
    logged: str | None = None
    installed: str | None = None
    installed_vllm: str | None = None


class ReleaseChoice(NamedTuple):
    """The release that a prediction models."""

    version: str | None = None  # None: nothing tells
    why: str = ""  # the end of a sentence; empty if the user named this very release
    named: str | None = None  # the version that the user, a copy, a log or an installation gave
    changes: tuple[tuple[str, Any], ...] = ()  # fields of `Release` that the keys contradict
    is_rough: bool = False  # it may as well be a neighbouring release
    others: tuple[str, ...] = ()  # the other releases that it may be; the bounds cover them too


class Keys(NamedTuple):
    """A launch's keys."""

    given: Mapping[str, str]  # with their values, but without the keys that a + adds
    is_config: bool = False  # they include all of a composed config


def installed_here() -> Found:
    """What is installed beside rlvram."""
    from importlib import metadata

    versions = {}
    for package in ("verl", "vllm"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return Found(installed=versions.get("verl"), installed_vllm=versions.get("vllm"))


def choose_release(stated: str | None, found: Found, keys: Keys) -> ReleaseChoice:
    """The user's word, else the project's copy, the log, what is installed, or what keys show."""
    names = (keys.given.keys() | found.own_config.keys()) & all_keys()
    whole = _closest_to_whole_config(names)
    fitting = [whole] if whole else _accepting(names, keys)
    choice = _by_name(stated, found, fitting, bool(whole))
    if choice is None and (whole or found.own_config or (keys.is_config and NEWEST in fitting)):
        choice = _by_config(names, fitting, is_own=bool(found.own_config))
    elif choice is None and (NEWEST not in fitting or _looks_like_0_1(keys, fitting)):
        choice = _by_some_keys(names, keys, fitting)
    choice = choice or ReleaseChoice()
    changes = tuple(_changes(choice, names, keys, bool(whole)).items())
    return choice._replace(changes=changes, others=_others(choice, keys, fitting, bool(whole)))


def _others(
    choice: ReleaseChoice, keys: Keys, fitting: list[str], is_whole: bool
) -> tuple[str, ...]:
    """The releases beside the chosen one that the launch may be for."""
    if not choice.version:
        return ()
    own = listed_release(choice.version)
    place, possible = LISTED.index(own), {own}
    if not choice.named:
        possible.update(fitting)
        # A key is on verl's main branch, which people copy, before any release has it.
        if (first := LISTED.index(fitting[0])) > 1 and choice.why and not is_whole:
            possible.add(LISTED[first - 1])
    elif own not in fitting:  # a copy can be older or newer than its number
        possible.add(min(fitting, key=lambda each: abs(LISTED.index(each) - place)))
    if "dev" in (choice.named or "") and own != NEWEST:
        following = LISTED[place + 1]
        # No key came with the change to how the engine sleeps.
        sleeping = {verl_release(each).engine_always_sleeps for each in (own, following)}
        is_last_release = listed_release(last_release(str(choice.named))) == own
        if is_last_release and (len(sleeping) > 1 or (following in fitting and not is_whole)):
            possible.add(following)
    if LISTED[1] in possible and _looks_like_0_1(keys, fitting):
        possible.add(LISTED[0])
    return tuple(each for each in LISTED if each in possible - {own})


def vllm_beside(found: Found, choice: ReleaseChoice) -> str | None:
    """The installed vLLM's version, if it can be the one that the chosen verl runs with."""
    is_here = found.own_config or (found.installed and found.installed == choice.named)
    oldest, _, newest = verl_release(choice.version).vllm_versions
    is_usual = oldest[:2] <= release_of(found.installed_vllm or "")[:2] <= newest[:2]
    return found.installed_vllm if is_here and is_usual else None


def _by_name(
    stated: str | None, found: Found, fitting: list[str], is_whole: bool
) -> ReleaseChoice | None:
    """The first version that something names, unless the keys show that it is not this launch's."""
    for version, why, always_holds in (
        (stated, "", True),
        (found.own, "the project's own verl/ says {}", not is_whole),
        (found.logged, "the log says {}", True),
        (None if found.own_config else found.installed, "{} is installed", False),
    ):
        if not (version and release_of(version)):
            continue
        # A development version lies between the last release and the one that it is named for.
        earlier = last_release(version)
        options = (
            [earlier, version.partition("dev")[0].rstrip(".")] if earlier != version else [version]
        )
        agreeing = [each for each in options if listed_release(each) in fitting]
        if agreeing or always_holds:
            chosen = (agreeing or options)[0]
            if chosen != version and not why:
                why = "{} is a development version"
            is_rough = len(options) > 1 and not is_whole
            return ReleaseChoice(chosen, why.format(version), version, is_rough=is_rough)
    return None


def _by_config(names: Set[str], fitting: list[str], is_own: bool) -> ReleaseChoice:
    version = fitting[-1]
    if version == NEWEST and USE_V1 in names and _DEFERS not in names:
        version = "0.9.0"
    config = "the config of the project's own verl/" if is_own else "the run's config"
    why = f"{config} is most like that release's"
    return ReleaseChoice(version, why, is_rough=len(fitting) > 1)


def _by_some_keys(names: Set[str], keys: Keys, fitting: list[str]) -> ReleaseChoice:
    if _looks_like_0_1(keys, fitting):
        why = "the launch has only the micro batch keys that count all GPUs, as that release does"
        return ReleaseChoice(LISTED[0], why, is_rough=True)
    following = LISTED[LISTED.index(fitting[-1]) + 1]
    sign = next(_refused_by(following, names, keys), "these keys")
    why = f"no later release takes {sign}"
    return ReleaseChoice(fitting[-1], why, is_rough=len(fitting) > 1)


def is_whole_config(names: Set[str], version: str) -> bool:
    known = keys_of(version)
    return len(names & known) >= _WHOLE_CONFIG_SHARE * len(known)


def _closest_to_whole_config(names: Set[str]) -> str | None:
    """The release whose keys are most like these. None if they are too few to be a whole config."""
    has_per_gpu = bool(names & _PER_GPU_BATCHES)
    closest = min(reversed(LISTED), key=lambda version: len(names ^ keys_of(version)))
    if not is_whole_config(names, closest):
        return None
    if closest in LISTED[:2]:  # the copies between these two differ in how they count batches
        return LISTED[1] if has_per_gpu else LISTED[0]
    return closest


def _accepting(names: Set[str], keys: Keys) -> list[str]:
    """The releases that refuse the fewest of the keys, oldest first."""
    refused = {version: len(list(_refused_by(version, names, keys))) for version in LISTED}
    return [version for version in LISTED if refused[version] == min(refused.values())]


def _refused_by(version: str, names: Set[str], keys: Keys) -> Iterator[str]:
    """The keys, and the values of keys, with which that release would not start."""
    known, release = keys_of(version), verl_release(version)
    if release.has_only_global_batches:  # most copies of 0.1 have nearly all the keys of 0.2
        known |= keys_of(LISTED[1]) - _PER_GPU_BATCHES
    yield from sorted(names - known)
    for (key, value), last in _OLD_VALUES.items():
        if keys.given.get(key) == value and release_of(version) > release_of(last):
            yield f"{key}={value}"
    is_dynamic = keys.given.get(SETTINGS["use_dynamic_bsz"].key, "").lower() == "true"
    if release.has_engine_workers and not is_dynamic:
        yield from (key for key in _GLOBAL_BATCHES if _is_set(keys.given, key))
    if keys.is_config and release.has_v1_trainer and USE_V1 not in names:
        yield f"a config without {USE_V1}"


def _looks_like_0_1(keys: Keys, fitting: list[str]) -> bool:
    has_per_gpu = keys.given.keys() & _PER_GPU_BATCHES
    return LISTED[0] in fitting and _is_set(keys.given, _GLOBAL_BATCHES[0]) and not has_per_gpu


def _is_set(given: Mapping[str, str], key: str) -> bool:
    return given.get(key, "null").lower() not in ("null", "none")


def _changes(choice: ReleaseChoice, names: Set[str], keys: Keys, is_whole: bool) -> dict[str, Any]:
    """The behaviour that came with a key. A copy has it if it has the key, whatever its version."""
    shown: dict[str, Any] = {}
    if _KL_SWITCH in names or is_whole:
        is_older = _KL_SWITCH not in names
        shown |= {"always_has_reference": is_older, "always_computes_entropy": is_older}
    if keys.given.get(LEGACY_WORKERS) == "disable":
        shown |= ENGINE_WORKERS
    if keys.given.get(f"{ROLLOUT}.mode") == "sync":
        shown |= {"max_model_len_follows_lengths": True, "ignores_max_model_len": False}
    release = verl_release(choice.version or NEWEST)
    if _DEFERS in names and release.defers_gradient_reduction == "always":
        shown["defers_gradient_reduction"] = "if_asked"
    return {name: value for name, value in shown.items() if getattr(release, name) != value}
