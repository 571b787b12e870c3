"""Scripts that build their own Ray cluster, or start verl inside srun, a container or uv."""

import json
from pathlib import Path

import pytest
from support.trials import LAUNCH, Project

# It notes its words, cleans the environment, and runs the command after the image.
APPTAINER = """#!/bin/bash
echo "apptainer $*" >> "$(dirname "$0")/started"
until [[ $1 == *.sif ]]; do [[ $1 == --pwd ]] && cd "$2"; shift; done
exec 198>&- 199>&- env -i PATH="$PATH" IMAGE="$1" "${@:2}"
"""


def with_apptainer(root, script, files=()):
    project = Project(root, script, files)
    (root / "bin/apptainer").write_text(APPTAINER)
    (root / "bin/apptainer").chmod(0o755)
    return project


def test_a_ray_job_has_its_runtime_environment_and_working_folder(tmp_path):
    runtime = (
        "working_dir: ./\npy_modules: [lib/own]\npip: [tqdm]\nenv_vars: {A: '1', B: '${HOME}/b'}"
    )
    script = f"""set -euo pipefail
ray stop --force || true; pkill -9 python
FROM_START=1 srun -N1 -w "$(srun -N1 hostname)" ray start --head --block &
export LATE=1
sleep 600
until [ "$(ray status | grep -c node_)" = 1 ]; do sleep 5; ((++tries < 3)); done
until [ -f never ]; do sleep 5; done
cd ckpt
/opt/env/bin/ray job submit --no-wait --address http://head:8265 --runtime-env=../runtime.yaml \\
    --working-dir .. -- C=3 {LAUNCH} 'logger=["a b"]'
wait
"""
    project = Project(tmp_path, script, {"runtime.yaml": runtime})
    trial = project.trial()
    assert (trial.exit_code, trial.started, trial.changed) == (0, [], []), trial.log
    assert (trial.verl.arguments, trial.verl.folder) == (['logger=["a b"]'], str(project.folder))
    expected = {"A": "1", "B": f"{project.folder}/b", "C": "3", "FROM_START": "1"}
    assert trial.verl.variables.items() >= expected.items()
    assert "LATE" not in trial.verl.variables  # a job has what Ray had when it started
    assert {"ray stop --force", "pkill -9 python", "sleep 600"} <= set(trial.skipped)
    assert any("pip: ['tqdm']" in text for text in trial.skipped)


def test_srun_starts_its_command_once_on_this_node(tmp_path):
    inner = f'if [ $SLURM_PROCID = 0 ]; then rm ../notes; cd ..; {LAUNCH} "v=$V"; fi'
    script = f"srun --overlap -N 2 --export=ALL,V=1 -o out.log --chdir ckpt bash -uc '{inner}'"
    trial = Project(tmp_path, script).trial()
    assert (trial.verl.arguments, trial.started, trial.changed) == (["v=1"], [], [])


@pytest.mark.parametrize(
    "launch",
    [
        f"srun --overlap $IN {LAUNCH} 2>&1 | tee train.log",
        "$IN bash inner.sh > train.log",
        f"ray job submit -- {LAUNCH}",
    ],
)
def test_verl_runs_in_the_scripts_image_with_its_binds(tmp_path, launch):
    script = f"""IN="apptainer run --nv --bind /data:/mnt --overlay extra.img -w verl.sif"
srun $IN ray start --head &
sleep 10; $IN rm notes
{launch}"""
    trial = with_apptainer(tmp_path, script, {"inner.sh": f"rm -r ckpt; {LAUNCH}"}).trial()
    assert (trial.exit_code, trial.changed, "verl trains" in trial.log) == (0, [], True)
    [started] = trial.started
    assert "run --nv --bind /data:/mnt --overlay extra.img:ro --writable-tmpfs --mount" in started
    seen = trial.verl.variables
    assert (seen["IMAGE"], seen["PYTHONPATH"], seen["CUDA_VISIBLE_DEVICES"]) == (
        "verl.sif",
        "/hook",
        "0",
    )
    assert json.loads(seen["RLVRAM_CONTAINER"])[0][-1] == "verl.sif"


def test_a_written_config_is_found_under_its_name_in_the_container(tmp_path):
    script = (
        f"echo 'a: 1' > own.yaml; apptainer exec -B $PWD:/inside x.sif {LAUNCH} c=/inside/own.yaml"
    )
    assert with_apptainer(tmp_path, script).trial().verl.texts == {"own.yaml": "a: 1\n"}


def test_uv_run_activates_the_projects_environment_and_installs_nothing(tmp_path):
    script, files = f"uv run --frozen --extra vllm {LAUNCH}", {"pyproject.toml": ""}
    assert "--allow 'uv run'" in Project(tmp_path, script, files).trial().refusal
    files[".venv/bin/python3"] = f'#!/bin/sh\nOWN=1 exec {tmp_path}/bin/python3 "$@"'
    trial = Project(tmp_path, script, files).trial()
    assert (trial.verl.variables["OWN"], trial.changed) == ("1", [])


@pytest.mark.parametrize(
    "options",
    ["--config-path=$PWD/conf --config-name own", "--config-dir conf -cn own", "--config-name=own"],
)
def test_hydra_gets_the_config_folder_as_the_script_leaves_it(tmp_path, options):
    look = "import os, sys; [folder] = [w.split('=')[-1] for w in sys.argv[1:] if '/' in w]\n"
    look += "print({name: open(f'{folder}/{name}').read() for name in sorted(os.listdir(folder))})"
    files = {"conf/own.yaml": "old", "conf/base.yaml": "base", "verl/trainer/main_ppo.py": look}
    trial = Project(tmp_path, f"echo -n new > conf/own.yaml; {LAUNCH} {options}", files).trial()
    assert str({"base.yaml": "base", "own.yaml": "new"}) in trial.log
    assert Path(tmp_path, "user/conf/own.yaml").read_text() == "old"


@pytest.mark.parametrize(
    ("wrapper", "seen"),
    [
        ("srun --export=A,C=3", "1--3"),
        ("srun --export ALL,C=3", "1-2-3"),
        ("srun --export NONE", "--"),
        ("srun --export=all,C=3", "1-2-3"),
        ("srun --export=ALL$MORE", "1-2-"),
        (
            'ray job submit --runtime-env-json \'{"env_vars": {"B": "$A${NO}", "C": "$B$no"}}\' --',
            "1-1-1$no",
        ),
    ],
)
def test_the_reader_and_the_gate_agree_on_what_a_wrapper_passes_on(tmp_path, wrapper, seen):
    project = Project(tmp_path, f"export A=1 B=2; {wrapper} bash -c '{LAUNCH} \"v=$A-$B-$C\"'")
    assert project.read().launch.arguments == project.trial().verl.arguments == [f"v={seen}"]


def test_srun_passes_on_slurms_own_variables_whatever_it_exports(tmp_path):
    script = f"#SBATCH -N 2\nsrun --export=A bash -c '{LAUNCH} v=$SLURM_NNODES'"
    project = Project(tmp_path, script)
    assert project.read().launch.arguments == ["v=2"]
    assert project.trial(SLURM_NNODES="2").verl.arguments == ["v=2"]
