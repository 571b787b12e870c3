"""Choose a trial's settings and output paths from the config that the script composed.

A project's copy of verl can differ from its version number, so only the keys decide.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

STEPS = "trainer.total_training_steps"
SAVE_FREQ = "trainer.save_freq"
TEST_FREQ = "trainer.test_freq"
_ROLLOUT = "actor_rollout_ref.rollout"
# Every release has these. A trainer without one of them saves or reports by unknown keys.
_NEEDED = (
    *("actor_rollout_ref", "trainer.default_local_dir", SAVE_FREQ),
    *("trainer.logger", "trainer.total_epochs"),
)
_NEVER = 10**9
ABSENT: Any = object()
MODEL = "actor_rollout_ref.model.path"
# The name of a key that says where to write, such as save_path, or a fork's rollout_dump_dir.
_OUTPUT_NAME = re.compile(
    r"(\w+_)?(save|dump|output|logs?(?!_prob)|logging|record|tensorboard)_(\w+_)?(dir|folder|path|file)"
)
# A key that says what to read. Any other may be an output, so it follows into the scratch folder.
_INPUT_KEY = re.compile(
    r"(model|function|cls|module|sampler|datagen|tokenizer)\.path$"
    r"|\.((\w+_)?(train|val|test|eval)_files?|data_(files?|path)|(model|local)_(name_or_)?path)$"
    r"|[._](input_tokenizer|(tokenizer|adapter|config|template|pretrained|input|load|init|ref|base"
    r"|sft|teacher|reward|dist_checkpointing|tool|corpus|index|dataset|prompt)"
    r"(_model|_checkpoint|_ckpt)?_(path|file|dir|folder)s?)$"
)


def select(config: Any, key: str) -> Any:
    """The value of a dotted key, or ABSENT."""
    for name in key.split("."):
        config = config.get(name, ABSENT) if isinstance(config, dict) else ABSENT
    return config


def is_for_training(config: dict[str, Any]) -> bool:
    """Whether a config is a trainer's. Other programs, as for preparing data, run unchanged."""
    return any(select(config, key) is not ABSENT for key in _NEEDED if key != "trainer.logger")


def config_file_overrides(overrides: list[str]) -> list[str]:
    """Keep the overrides that choose config files. The keys that others add hide the release."""

    def chooses(key: str, _: str, value: str) -> bool:
        return "@" in key or key == "hydra.searchpath" or not ("." in key or value.startswith("{"))

    return [each for each in overrides if chooses(*each.lstrip("+~").partition("="))]


def has_old_loop(release: dict[str, Any]) -> bool:
    """Whether verl is before 0.3, which stops a step early or never, and always validates last."""
    return select(release, "trainer.max_actor_ckpt_to_keep") is ABSENT


def run_settings(
    orders: dict[str, Any], config: dict[str, Any], release: dict[str, Any]
) -> dict[str, Any]:
    """Choose the seeds and the settings that keep the run short. Raises ValueError if it cannot.

    `release` is the config without the keys that the script's overrides add.
    """
    if missing := [key for key in _NEEDED if select(config, key) is ABSENT]:
        raise ValueError(
            f"The script's config has no {' or '.join(missing)}, so its trainer cannot be kept "
            "from your checkpoints. Use verl's PPO trainer, or `rlvram measure` on the real job."
        )
    seeds = {key: orders["seed"] for key in orders["seeds"] if select(config, key) is not ABSENT}
    seeds |= dict.fromkeys(_rollout_seeds(config), orders["seed"])
    settings = seeds | orders["settings"]
    if has_old_loop(release):
        settings[STEPS] += 1  # the guard's logger ends the run after its last step
    if has_old_loop(release) and select(release, STEPS) is ABSENT:  # verl 0.1
        if settings[SAVE_FREQ] > 0:
            raise ValueError("This verl saves only together with HDFS. Leave save_freq out.")
        if settings[TEST_FREQ] <= 0:
            settings[TEST_FREQ] = _NEVER  # it would validate whenever step % -1 is 0
    return {key: value for key, value in settings.items() if key not in orders["replaced"]}


def own_duties(config: dict[str, Any]) -> dict[str, bool]:
    """Whether the script's own config validates and saves, which a trial's settings then hide."""

    def is_on(key: str) -> bool:
        value = select(config, key)
        return isinstance(value, (int, float)) and value > 0

    before_training = select(config, "trainer.val_before_train")  # verl's default is to do it
    return {"validates": is_on(TEST_FREQ) or bool(before_training), "saves": is_on(SAVE_FREQ)}


def protections(orders: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Choose the changes that keep this config from the user's files, and from skipping work."""
    ours = (orders["settings"]["trainer.default_local_dir"], orders["outputs"])
    changes = {
        key: f"{orders['outputs']}/{key}"
        for key, path in outputs(config)
        if not any(map(Path(path).is_relative_to, ours))
    }
    for key, off in orders["turned_off"].items():
        if select(config, key) not in (ABSENT, None, False, off):
            changes[key] = off
    return {key: value for key, value in changes.items() if key not in orders["replaced"]}


def _rollout_seeds(config: dict[str, Any]) -> list[str]:
    rollout = select(config, _ROLLOUT)
    if not isinstance(rollout, dict):
        return []
    if "seed" in rollout or "_target_" not in rollout:  # a section with a class takes no new key
        return [f"{_ROLLOUT}.seed"]
    if rollout.get("mode") == "sync":  # vLLM would get a seed twice, and fail
        return []
    return [f"{_ROLLOUT}.engine_kwargs.vllm.seed"]


def outputs(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the keys that name an output, with their paths."""
    for key, value in _leaves(config):
        if value and isinstance(value, str) and _OUTPUT_NAME.fullmatch(key.rpartition(".")[2]):
            yield key, value


def hydra_outputs(hydra: dict[str, Any], folder: str) -> dict[str, Any]:
    """Map each key by which Hydra itself writes a file to a place in `folder`."""
    keys = [key for key, _ in outputs({"hydra": {"callbacks": hydra.get("callbacks")}})]
    for key, value in _leaves({"hydra": hydra}):
        is_log = re.fullmatch(r"hydra\.\w+_logging\.handlers\.[^.]+\.filename", key)
        if is_log and value not in ("/dev/stdout", "/dev/stderr", "/dev/null"):
            keys.append(key)
    return {key: f"{folder}/{key}" for key in ("hydra.run.dir", *keys)} | {
        "hydra.output_subdir": ".hydra"
    }


def kept_inputs(config: Any, changes: dict[str, Any]) -> dict[str, Any]:
    """Apply `changes` to `config`, and return the old values of input paths that moved too."""
    from omegaconf import OmegaConf

    def values() -> dict[str, Any]:
        found = {
            key: OmegaConf.select(config, key, throw_on_resolution_failure=False) for key in keys
        }
        return {key: _paths(value) for key, value in found.items()}

    keys = [
        key
        for key, written in _leaves(OmegaConf.to_container(config))
        if "${" in str(written) and _INPUT_KEY.search(f".{key}") and key not in changes
    ]
    if MODEL in changes:  # the tokenizer and the critic should follow the run's own model
        OmegaConf.update(config, MODEL, changes[MODEL], force_add=True)
    before = values()
    for key, value in changes.items():
        OmegaConf.update(config, key, value, force_add=True)
    return {key: before[key] for key, now in values().items() if before[key] not in (None, now)}


def _paths(value: Any) -> str | list[str] | None:
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        if OmegaConf.is_list(value) and all(isinstance(each, str) for each in value):
            return list(value)
    except OmegaConfBaseException:
        return None
    return value if isinstance(value, str) else None


def _leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if re.fullmatch(r"[\w-]+", str(name)):  # no override can spell another name
            if isinstance(value, dict):
                yield from _leaves(value, f"{prefix}{name}.")
            else:
                yield f"{prefix}{name}", value
