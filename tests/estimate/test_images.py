"""What a vision encoder adds to the bounds."""

import json

import pytest
from support.engines import words
from support.field_runs import FOLDER

from rlvram.estimate.memory.case import Outlook
from rlvram.estimate.memory.volumes import volumes
from rlvram.estimate.predict import prepare_cases

CONFIG = json.loads((FOLDER / "models.json").read_text())["ByteDance-Seed/UI-TARS-1.5-7B"]["config"]
LAUNCH = """algorithm.adv_estimator=gae trainer.n_gpus_per_node=8 data.max_prompt_length=3000
data.max_response_length=1000 A.actor.use_dynamic_bsz=True A.actor.ppo_max_token_len_per_gpu=8192
critic.ppo_max_token_len_per_gpu=8192 A.model.use_remove_padding=True A.rollout.max_num_seqs=16"""


@pytest.fixture
def sized(tmp_path):
    def of(outlook, overrides="", has_encoder=True):
        config = {k: v for k, v in CONFIG.items() if has_encoder or k != "vision_config"}
        (tmp_path / "config.json").write_text(json.dumps(config))
        given = words(f"{LAUNCH} A.model.path={tmp_path} {overrides}")
        [case], _ = prepare_cases(overrides=given, accelerator="H100", verl_version="0.9.1")
        return volumes(case, outlook)

    return of


@pytest.mark.parametrize("split", [1, 2])
def test_the_ceiling_keeps_the_input_of_each_encoder_layer_for_every_patch(sized, split):
    def kept_mib(outlook, has_encoder):
        actor = sized(outlook, f"A.actor.ulysses_sequence_parallel_size={split}", has_encoder).actor
        return actor.update["logits"].activations

    patches = 4 * 0.75 * 8192 * split
    added = kept_mib(Outlook.HIGH, True) - kept_mib(Outlook.HIGH, False)
    assert added == pytest.approx(patches * 32 * 1280 * 2 / 2**20, rel=0.15)
    assert kept_mib(Outlook.LOW, True) == kept_mib(Outlook.LOW, False)


def test_a_critic_with_an_encoder_may_compute_the_vocabularys_logits(sized):
    critic = sized(Outlook.HIGH, "critic.ppo_infer_max_token_len_per_gpu=8192").critic
    assert critic.forward["logits"].activations == pytest.approx(6 * 8192 * 152064 / 2**20)
    assert sized(Outlook.LOW).critic.forward["logits"].activations == 0


def test_the_least_cache_allows_for_the_engines_trial_image(sized):
    engine = sized(Outlook.LOW).engine
    assert engine.budget - engine.weights - engine.kv_cache >= 4096
