"""Too many combinations are refused from their count. Building these would take hours."""

import itertools

import pytest
from support.campaigns import rlvram, write_protocol
from support.scripts import write_script

import rlvram as api


def values(count, scale=1):
    return ",".join(f"{n * scale:g}" for n in range(1, count + 1))


@pytest.mark.parametrize(
    ("varied", "expected"),
    [
        ({"lora_rank": 1000}, "60,000 candidates (3 of actor_micro_batch × "),
        ({"lora_rank": 20}, "1,200 candidates with the settings that `fit` varies"),
        (dict.fromkeys(("lora_rank", "lora_alpha", "rollout_n"), 1000), "1,000,000,000 candidates"),
    ],
)
def test_fit_counts_its_own_axes_too(tmp_path, varied, expected):
    write_script(tmp_path, more="trainer.use_v1=True")  # so the split does not change the loss
    options = [f"--vary={column}={values(count)}" for column, count in varied.items()]
    done = rlvram("fit", "run.sh", "--dry-run", *options, cwd=tmp_path, exit_code=2)
    assert expected in " ".join(done.stderr.split())


@pytest.mark.parametrize("script", [[], ["--script", "run.sh"]])
def test_init_counts_first(tmp_path, script):
    write_script(tmp_path)
    axes = "--gpus", values(10), "--micro-batch", values(9000), "--utilization", values(900, 0.001)
    assert "81,000,000" in rlvram("init", *script, *axes, cwd=tmp_path, exit_code=2).stderr


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"design": "search", "search": {"maximize": "a"}}, "90,000, over a search's limit"),
        ({"evaluation_seeds": [1, 2]}, "180,000 claims"),
    ],
)
def test_a_grid_is_refused_before_its_rows_are_made(tmp_path, monkeypatch, keys, expected):
    grid = {"a": list(range(300)), "b": list(range(300))}
    protocol, product = write_protocol(tmp_path, configurations=grid, **keys), itertools.product

    def small_product(*axes, **options):
        assert grid["a"] not in axes
        return product(*axes, **options)

    monkeypatch.setattr(itertools, "product", small_product)
    with pytest.raises(api.InputError, match=expected):
        api.plan(protocol)
