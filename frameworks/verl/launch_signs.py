"""How to recognise the command that starts verl's trainer, and its Hydra options.

The gate of a trial imports this module, so it needs only the standard library of Python 3.9.
"""

import re
from collections.abc import Sequence

from ...shell.trial.rule import LaunchSigns

_HYDRA_WORD = re.compile(r"""["']?([+~]*[\w./@-]+=|~[\w.]+)""")
_DOTTED_KEY = re.compile(r"""["']?[+~]*\w+\.[\w.]+=""")


def _are_overrides(words: Sequence[str]) -> bool:
    return all(map(_HYDRA_WORD.match, words)) and any(map(_DOTTED_KEY.match, words))


VERL_SIGNS = LaunchSigns(
    entry=re.compile(r"(?:^|[./])(?:main_ppo\w*|recipe[./][\w./]*main\w*)(?:\.py)?$"),
    other_entry=re.compile(r"main_generation|main_eval|sft_trainer|model_merger"),
    key=re.compile(
        r"[+~]*(actor_rollout_ref\.[\w.]+|algorithm\.adv_estimator|trainer\.n_gpus_per_node"
        r"|data\.(train_batch_size|max_response_length))="
    ),
    trainer_code=re.compile(
        r"^[^#\n]*(hydra\.main|main_ppo|run_ppo|PPOTrainer|import [^#\n]*\bmain)", re.MULTILINE
    ),
    are_overrides=_are_overrides,
)
# Finds verl's trainer in the command line of a live process. It is stricter than VERL_SIGNS,
# because `measure` waits for such a process for as long as it runs.
RUNNING_TRAINER = re.compile(r"(^| )(verl\.trainer\.\w+( |$)|\+*actor_rollout_ref\.)")
ONLY_VALIDATES = re.compile(r"\+*trainer\.val_only=true", re.IGNORECASE)
CONFIG_FOLDER_OPTIONS = ("--config-path", "-cp", "--config-dir", "-cd")
CONFIG_NAME_OPTION = re.compile(r"(?:--config-name|-cn)[= ](\S+?)(?:\.yaml)?(?: |\Z)")
