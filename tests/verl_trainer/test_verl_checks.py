"""What `doctor` and every allocation learn about verl's environment."""

import pytest
from support.verl import NEWEST, make_trainer, search_path

from rlvram.launch.trainers.verl.trainer import environment_problems
from rlvram.protocols.errors import InputError

pytestmark = pytest.mark.verl


def trainer_with(folder, path, verl_overrides=()):
    """Without layered summon, which an old verl may not use beside a new peft."""
    overrides = [*verl_overrides, "actor_rollout_ref.rollout.layered_summon=False"]
    return make_trainer(
        folder, site={"environment": {"PYTHONPATH": path}}, verl_overrides=overrides
    )


def test_probe_records_versions_and_an_old_verl_needs_no_transfer_queue(tmp_path):
    path = search_path(tmp_path, "0.7.1", ("vllm", "flash_attn"))
    versions = trainer_with(tmp_path, path).probe()
    assert versions["verl"] == "0.7.1"
    assert {"python", "torch", "vllm", "ray"} <= set(versions)


def test_probe_names_what_a_bare_install_lacks(tmp_path):
    with pytest.raises(InputError, match=r"(?s)TransferQueue.*flash-attn"):
        trainer_with(tmp_path, search_path(tmp_path, NEWEST, ("vllm",))).probe()


def test_a_failing_import_and_a_misspelt_override_are_both_named(tmp_path):
    path = search_path(tmp_path, "0.8.0", ("vllm", "flash_attn"))
    (tmp_path / "stand-ins/vllm/__init__.py").write_text("raise ImportError('undefined symbol')")
    trainer = trainer_with(tmp_path, path, verl_overrides=["data.shufle=True"])
    broken, misspelt = environment_problems(trainer)
    assert broken.cause == "cannot import vllm: ImportError: undefined symbol"
    assert misspelt.place == "configuration c0"
    assert "data.shufle" in misspelt.cause
