"""Try verl's own imports, configuration checks, data set and reward, with no GPU and no Ray."""

import copy
import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # this folder's modules would hide the user's of the same names
    sys.path[0] = sys.path[0].removesuffix("/rlvram_verl")

from rlvram_evidence import answer


def compose(overrides: list[str]) -> Any:
    import hydra
    import verl

    folder = Path(verl.__file__).absolute().parent / "trainer" / "config"
    with hydra.initialize_config_dir(str(folder), version_base=None):
        return hydra.compose("ppo_trainer", overrides)


def try_import(name: str) -> None:
    importlib.import_module(name)


def validate(overrides: list[str]) -> None:
    from omegaconf import OmegaConf
    from verl.trainer.ppo.utils import need_critic, need_reference_policy
    from verl.utils.config import omega_conf_to_dataclass, validate_config

    config = compose(overrides)
    OmegaConf.to_container(config, resolve=True)
    # Skip verl's check of the LoRA rank, which needs a GPU. `plan` checks the rank itself.
    merged = copy.deepcopy(config)
    OmegaConf.update(merged, "actor_rollout_ref.model.lora.merge", True, force_add=True)
    validate_config(merged, need_reference_policy(config), need_critic(config))
    omega_conf_to_dataclass(config.actor_rollout_ref.rollout)  # a run checks it only in workers


def count_rows(overrides: list[str]) -> dict[str, int]:
    """Count the rows that pass verl's length filter. Fails if the reward cannot score them."""
    from verl.trainer.ppo.reward import get_custom_reward_fn
    from verl.utils import hf_tokenizer
    from verl.utils.dataset.rl_dataset import get_dataset_class
    from verl.utils.reward_score import default_compute_score

    config = compose(overrides)
    data = config.data
    data.filter_overlong_prompts_workers = None
    model = config.actor_rollout_ref.model.path
    tokenizer = hf_tokenizer(model, trust_remote_code=data.trust_remote_code)
    reward = get_custom_reward_fn(config) or default_compute_score
    counts = {}
    for split in ("train", "val"):
        rows = get_dataset_class(data)(
            data_files=data[f"{split}_files"],
            tokenizer=tokenizer,
            config=data,
            max_samples=data[f"{split}_max_samples"],
        )
        counts[split] = len(rows)
        if len(rows) and not config.reward.reward_model.enable:
            row = rows[0]
            reward(
                data_source=row[data.reward_fn_key],
                solution_str="",
                ground_truth=row["reward_model"]["ground_truth"],
                extra_info=row.get("extra_info"),
            )
    return counts


def main() -> None:
    checks: dict[str, Callable[[Any], Any]] = {
        "import": try_import,
        "validate": validate,
        "count_rows": count_rows,
    }
    outcomes: list[dict[str, Any]] = []
    for check, argument in json.loads(Path(json.loads(sys.argv[1])).read_bytes()):
        try:
            outcomes.append({"value": checks[check](argument)})
        except (Exception, SystemExit) as error:
            lines = [line for line in str(error).splitlines() if line.strip()]
            outcomes.append({"error": f"{type(error).__name__}: {' '.join(lines[:2])}"[:400]})
    answer(outcomes)


if __name__ == "__main__":
    main()
