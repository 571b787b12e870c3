"""Scripts for each of verl's engines, their searches, and what real Hydra composes of them."""

import os
import shlex

import pytest

from rlvram.frameworks.verl.scripts.reading import read_command
from rlvram.orchestrator.authoring.fit.candidates import FitRequest
from rlvram.orchestrator.authoring.fit.search_protocol import draft_search
from rlvram.slurm.site import Site

from .verl import NEWEST, verl_folder

A = "actor_rollout_ref"


def words(text):
    """Overrides, with `A.` for actor_rollout_ref."""
    return [word.replace("A.", f"{A}.", 1) for word in text.split()]


def write_launch(folder, arguments, version=None, entry="verl.trainer.main_ppo", before=""):
    """With a version, the project carries that copy of verl."""
    folder.mkdir(parents=True, exist_ok=True)
    if version and not (folder / "verl").exists():
        (folder / "verl").symlink_to(verl_folder(version) / "verl")
    (folder / "run.sh").write_text(f"{before}\npython3 -m {entry} {shlex.join(arguments)}\n")
    return read_command(["bash", "run.sh"], folder, {"PATH": os.environ["PATH"]})


def search(folder, **options):
    """The plan of `fit run.sh` in the folder. Without its own verl, it has the newest."""
    if not (folder / "verl").exists():
        options.setdefault("verl_version", NEWEST)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return draft_search(FitRequest(folder / "run.sh", **options), Site())


def values_of(plan, column):
    return {getattr(row, column) for row in plan.configurations.values()}


def composed(config_folder, name, arguments, resolve=False):
    """By dotted key, and as a tree."""
    hydra = pytest.importorskip("hydra")
    from omegaconf import OmegaConf

    with hydra.initialize_config_dir(str(config_folder), version_base=None):
        tree = OmegaConf.to_container(hydra.compose(name, list(arguments)), resolve=resolve)
    return dict(_leaves(tree)), tree


def _leaves(tree, prefix=""):
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
