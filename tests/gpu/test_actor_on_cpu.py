"""The GPU tests' actor, at a tiny size. These need no GPU, and keep it working until one comes."""

import pytest

from rlvram.estimate.metadata.from_config import describe
from rlvram.estimate.metadata.model_metadata import ModelMetadata
from rlvram.protocols.probing.loss import TOLERANCE

pytestmark = pytest.mark.lengthy

TINY = {
    "model_type": "qwen2",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 100,
    "tie_word_embeddings": True,
}


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def test_the_actor_has_the_estimators_sizes_and_learns(torch):
    from gpu.actor import Actor, updates

    actor = Actor(TINY, rank=8)
    model = ModelMetadata(model_id="tiny", **describe(TINY, None, "config"))
    frozen = sum(p.numel() for p in actor.parameters() if not p.requires_grad)
    trained = sum(p.numel() for p in actor.parameters() if p.requires_grad)
    assert (frozen, trained) == (model.parameter_count, model.adapter_elements(8))
    first, *_, last = updates(actor, torch.randint(100, (2, 40)), 10)
    assert last < first


def test_log_probabilities_have_the_gradient_of_cross_entropy(torch):
    from gpu.actor import LogProbabilities

    logits, labels = torch.randn(150, 20, requires_grad=True), torch.randint(20, (150,))
    expected = -torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    found = LogProbabilities.apply(logits.clone(), labels)
    gradients = [torch.autograd.grad(each.exp().sum(), logits) for each in (found, expected)]
    torch.testing.assert_close((found, gradients[0]), (expected, gradients[1]))


@pytest.mark.usefixtures("torch")
def test_a_sketch_tells_dr_grpo_from_bf16s_noise_as_the_whole_gradient_does():
    from gpu.probed_actor import ProbedActor

    probed = ProbedActor("cpu", TINY)
    same, dr_grpo = probed.differences(as_dr_grpo=False), probed.differences(as_dr_grpo=True)
    assert 0 < same[0] < TOLERANCE < dr_grpo[0]
    assert [same[0], dr_grpo[0]] == pytest.approx([same[1], dr_grpo[1]], rel=0.05)


@pytest.mark.usefixtures("torch")
def test_a_small_probe_after_a_large_one_has_its_own_peak():
    from gpu.probed_actor import ProbedActor

    probed = ProbedActor("cpu", TINY | {"vocab_size": 40_000})
    large, small = (probed.worst_case(size, 64) for size in (16, 1))
    logits_mib = 16 * 64 * 40_000 * 2 / 2**20
    assert large["worker_peak_mib"] - small["worker_peak_mib"] > logits_mib / 2
