"""Print, for each of verl's losses, whether the split of a batch changes its gradient.

It runs with one release of verl on PYTHONPATH, and calls that release's own loss functions.
"""

import itertools
import json

import torch
from tensordict import TensorDict
from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY
from verl.utils import tensordict_utils
from verl.workers.config import ActorConfig, CriticConfig, PolicyLossConfig
from verl.workers.utils.losses import ppo_loss, value_loss

LENGTHS, WIDTH = (3, 40, 9, 21), 48
MODES = ("token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
FIELDS = ("old_log_probs", "advantages", "ref_log_prob", "values", "returns")
torch.manual_seed(0)
ROWS = [{name: torch.randn(length) / 10 for name in FIELDS} for length in LENGTHS]
OUTPUTS = [torch.randn(1 + length) / 10 for length in LENGTHS]  # the prompt has one token


def micro_batch(rows, is_v1):
    """The V1 trainer sends jagged responses, and the legacy one padded ones."""

    def stacked(tensors):
        jagged = torch.nested.as_nested_tensor(tensors, layout=torch.jagged)
        return jagged if is_v1 else jagged.to_padded_tensor(0, (len(rows), WIDTH))

    ones = [torch.ones(LENGTHS[row], dtype=torch.long) for row in rows]
    data = {name: stacked([ROWS[row][name] for row in rows]) for name in FIELDS}
    data |= {"responses": stacked(ones), "response_mask": stacked(ones)}
    prompts = torch.ones(len(rows), 1, dtype=torch.long)
    if is_v1:
        data["prompts"] = torch.nested.as_nested_tensor(list(prompts), layout=torch.jagged)
    else:
        data |= {"prompts": prompts, "attention_mask": torch.cat([prompts, stacked(ones)], 1)}
    batch = TensorDict(data, batch_size=[len(rows)])
    counts = {"dp_size": 1, "batch_num_tokens": sum(LENGTHS), "global_batch_size": len(LENGTHS)}
    tensordict_utils.assign_non_tensor(batch, **counts)
    return batch


def depends_on_split(loss, config, output, is_v1):
    gradients = []
    for split in ([[0, 1, 2, 3]], [[0], [1], [2], [3]]):
        outputs = [each.clone().requires_grad_() for each in OUTPUTS]
        for rows in split:
            flat = torch.cat([outputs[row] for row in rows])
            loss(config, {output: flat}, micro_batch(rows, is_v1))[0].backward()
        gradients.append(torch.cat([each.grad for each in outputs]))
    return bool((gradients[0] - gradients[1]).norm() > 1e-4 * gradients[0].norm())


def main():
    # bypass_mode needs a config of its own, and then calls vanilla or averages as it does.
    policies = sorted(set(POLICY_LOSS_REGISTRY) - {"bypass_mode"})
    for mode, scale, is_v1 in itertools.product(MODES, (None, WIDTH), (True, False)):
        shared = {"strategy": "fsdp", "use_dynamic_bsz": True, "loss_agg_mode": mode}
        for policy in policies:
            ratios = {"clip_cov_ratio": 0.1, "kl_cov_ratio": 0.1, "clip_cov_lb": 0.0}
            actor = ActorConfig(
                **shared,
                rollout_n=1,
                loss_scale_factor=scale,
                use_kl_loss=True,
                kl_loss_coef=0.1,
                policy_loss=PolicyLossConfig(loss_mode=policy, **ratios, **dro(policy)),
            )
            found = depends_on_split(ppo_loss, actor, "log_probs", is_v1)
            print("case", json.dumps(["actor_update", mode, scale, is_v1, policy, found]))
        if hasattr(CriticConfig, "loss_scale_factor"):
            shared["loss_scale_factor"] = scale
        found = depends_on_split(value_loss, CriticConfig(**shared), "values", is_v1)
        print("case", json.dumps(["critic_update", mode, scale, is_v1, "vanilla", found]))


def dro(policy):
    return {"dro_beta": 0.1} if policy == "dro" else {}


if __name__ == "__main__":
    main()
