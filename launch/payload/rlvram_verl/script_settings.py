"""Choose a trial's settings from the config that the script composed.

A project's copy of verl can differ from its version number, so only the keys decide.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from rlvram_verl.script_paths import outputs

STEPS, SAVE_FREQ, TEST_FREQ = (
    "trainer.total_training_steps",
    "trainer.save_freq",
    "trainer.test_freq",
)
_ROLLOUT = "actor_rollout_ref.rollout"
# Every release has these. A trainer without one of them saves or reports by unknown keys.
_NEEDED = (
    *("actor_rollout_ref", "trainer.default_local_dir", SAVE_FREQ),
    *("trainer.logger", "trainer.total_epochs"),
)
_NEVER = 10**9
ABSENT: Any = object()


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
