"""A search may not maximize a column that its runs would ignore."""

import json

import pytest
from support.campaigns import write_protocol
from support.scripts import write_script, write_script_protocol

from rlvram.launch.trainer import trainer_for
from rlvram.protocols.planning.load import load_plan
from rlvram.slurm.site import Site


def search(goal):
    return {"design": "search", "search": {"maximize": goal}}


@pytest.mark.parametrize("has_script", [False, True])
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("goal", ["actor_micro_batch", "max_tokens_per_gpu"])
def test_only_one_of_the_micro_batch_and_the_token_budget_counts(
    tmp_path, goal, is_dynamic, has_script
):
    sizes = [1, 2] if goal == "actor_micro_batch" else [8192, 16384]
    if has_script:
        write_script(tmp_path, more=f"actor_rollout_ref.actor.use_dynamic_bsz={is_dynamic}")
        protocol = write_script_protocol(tmp_path, [{goal: n} for n in sizes], **search(goal))
    else:
        grid = {goal: sizes, "use_dynamic_bsz": is_dynamic}
        protocol = write_protocol(tmp_path, configurations=grid, model="a/b", **search(goal))
        protocol.write_text(json.dumps(json.loads(protocol.read_text()) | {"trainer": "verl"}))
    problems = trainer_for(load_plan(protocol), Site()).plan_problems()
    causes = [each.cause for each in problems if each.place == "search.maximize"]
    is_idle = is_dynamic == (goal == "actor_micro_batch")
    cause = f"names {goal}, which has no effect with use_dynamic_bsz {is_dynamic}."
    assert causes == ([cause] if is_idle else [])
