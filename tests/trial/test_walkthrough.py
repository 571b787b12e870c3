"""What the user is told when a script does not reach its launch, or lacks its data there."""

import sys

import pytest
from support.scripts import write_script, write_script_protocol

from rlvram.launch.trainer import trainer_for
from rlvram.protocols.planning.load import load_plan
from rlvram.slurm.site import Site


def problems_in_allocation(folder, before, preparation):
    for name in ("verl/__init__.py", "verl/trainer/main_ppo.py"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    (folder / "ray.py").write_text("def is_initialized(): return False\ndef init(): pass")
    (folder / "prepare.py").write_text(preparation)
    write_script(folder, before)
    plan = load_plan(write_script_protocol(folder, script_allow=["python3 prepare.py"]))
    return trainer_for(plan, Site(python=sys.executable)).look_at_inputs(True).problems


@pytest.mark.parametrize("ending", ["|| exit 1", "2>/dev/null || true"])
def test_a_preparation_that_uses_ray_is_to_be_run_beforehand(tmp_path, ending):
    before = f"python3 prepare.py {ending}"
    [problem] = problems_in_allocation(tmp_path, before, "import ray; ray.init()")
    assert problem.cause.startswith("An allowed command starts verl or Ray")
    assert problem.fix == "run that command yourself beforehand, and leave out its --allow."


def test_the_last_output_holds_no_secret_that_the_script_exported(tmp_path):
    (tmp_path / "key").write_text("Zq81xw7Lp0aa55walked")
    before = "export JUDGE_API_KEY=$(cat key); python3 prepare.py || exit 1"
    preparation = "import os; exit('401 for ' + os.environ['JUDGE_API_KEY'])"
    [problem] = problems_in_allocation(tmp_path, before, preparation)
    assert problem.cause.endswith("401 for ***")
