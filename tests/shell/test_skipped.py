"""What a trial would skip in a script, and when verl would miss it. Nothing here runs a script."""

import re
import shlex

import pytest

from rlvram.frameworks.verl.scripts.checks import command_problems
from rlvram.frameworks.verl.scripts.reading import read_command
from rlvram.frameworks.verl.scripts.skipped import (
    allowed_before_launch,
    foreseen_commands,
    possible_writers,
    skipped_commands,
)

RUN = "python3 -m verl.trainer.main_ppo data.train_files=data/train.parquet"
FILES = {
    "data/train.parquet": "",
    "model/config.json": "{}",
    "conf/mine.yaml": "a: 1\n",
    "reward.py": "",
    "verl/__init__.py": "",
    "sizes.sh": "V=2\n",
    "count.txt": "2\n",
    "ckpt/global_step_5/x": "",
    "other.py": "print('hello')\n",
    "recount.py": "open('count.txt', 'w').write('3')\n",
    "split.py": "for s in ('train', 'test'): save(join('./data', f'{s}.parquet'))\n",
    "score.py": "for s in ('train', 'test'): save(join('scores', f'{s}.parquet'))\n",
    "tidy.sh": "rm -rf old\n",
}


@pytest.fixture
def read(tmp_path):
    def script_of(text, *allow, **files):
        for name, content in {**FILES, "run.sh": text.replace("RUN", RUN), **files}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
            (tmp_path / name).write_text(content)
        return read_command(["bash", "run.sh"], tmp_path, {"HOME": str(tmp_path)}, allow)

    return script_of


@pytest.mark.parametrize(
    ("text", "allow"),
    [
        ("RUN n=$(tool)", "tool"),
        ("RUN $(tool --all)", "tool"),
        ("RUN n=$(( $(nproc) * $(python3 pick.py) ))", "python3 pick.py"),
        ("N=$(nproc); V=$(tool); RUN n=$((N ? V : 2))", "tool"),
        ("RUN n=$(tool | wc -l)", "tool"),
        ("RUN n=$(tool 2>&1 >/dev/null)", "tool"),
        ("RUN n=$(sudo echo 4)", "sudo"),
        ('RUN n=$(date -d "$(tool)" +%s)', "tool"),
        ("D=$(date); RUN n=${D/x/$(tool)}", "tool"),
        ("case $(tool) in a) V=1;; *) V=2;; esac; RUN n=$V", "tool"),
        ("V=$(nproc); tool && V=2; RUN n=$V", "tool"),
        ("N=$(nproc); if tool; then V=$((N * 2)); else V=$((N * 3)); fi; RUN n=$V", "tool"),
        ("f() { tool && return; pgrep x && :; V=2; }; V=1; f; RUN n=$V", "tool"),
        ("if tool; then f() { V=1; }; else f() { V=2; }; fi; pgrep x && :; f; RUN n=$V", "tool"),
        ("if tool; then RUN n=1; else RUN n=2; fi", "tool"),
        ("( tool && RUN n=1 ); RUN n=2", "tool"),
        ("tool; RUN n=$?", "tool"),
        ("tool | cat; RUN n=${PIPESTATUS[0]}", "tool"),
        ("tool & wait $! || V=2; RUN n=$V", "tool"),
        ("V=1; tool | grep -q big && V=2; RUN n=$V", "tool"),
        ("tool > f; RUN n=$(cat f)", "tool"),
        ("tool 2> f; RUN n=$(head -n 1 f)", "tool"),
        ("tool | tee f; RUN n=$(< f)", "tool"),
        ("tool > >(tee f); RUN n=$(< f)", "tool"),
        ("exec 3> f; tool >&3; RUN n=$(< f)", "tool"),
        ("read V < <(tool); RUN n=$V", "tool"),
        ("exec 3< <(tool); read -u 3 V; RUN n=$V", "tool"),
        ("source <(tool); RUN", "tool"),
        ('eval "$(tool)"; RUN', "tool"),
        ("tool | xargs RUN", "tool"),
        ("export KEY=$(tool); RUN", "tool"),
        ("env $(tool) RUN", "tool"),
        ("DEVICE=$(detect); V=1; [ $DEVICE = gpu ] && V=2; RUN n=$V", "detect"),
        ("cd $(tool); RUN", "tool"),
        ("$(tool) -m verl.trainer.main_ppo", "tool"),
        ("apptainer exec $(tool) RUN", "tool"),
        ('ray job submit --runtime-env-json="$(tool)" -- RUN', "tool"),
        ("rm -rf ckpt; V=1; [ -d ckpt ] && V=2; RUN n=$V", "rm -rf ckpt"),
        ("rm -rf ckpt/*; RUN n=$(ls ckpt | wc -l)", "rm -rf"),
        ("cp a data/b.parquet; RUN data.val_files=$(echo data/*.parquet)", "cp a data/b.parquet"),
        ("python3 other.py; RUN n=$(cat made.txt)", "python3 other.py"),
        ("python3 recount.py; RUN n=$(cat count.txt)", "python3 recount.py"),
        ("sed -i s/2/4/ sizes.sh; source sizes.sh; RUN n=$V", "sed -i s/2/4/ sizes.sh"),
        ("sed -i s/a/b/ tidy.sh; bash tidy.sh", "sed -i s/a/b/ tidy.sh"),
        ("python3 split.py; RUN", "python3 split.py"),
        ("mkdir -p out; cd out; RUN", "mkdir -p out"),
        ("git clone https://example.org/p.git; cd p; RUN", "git clone"),
        ('echo "n: $(tool)" > new.yaml; RUN --config-path=$PWD --config-name=new', "tool"),
        ("sed -i s/1/2/ conf/*.yaml; RUN --config-path=conf", "sed -i s/1/2/"),
        ("find conf -name '*.yaml' | xargs sed -i s/1/2/; RUN -cp conf", "sed -i s/1/2/"),
        ("find . -name '*.yaml' -exec sed -i s/1/2/ {} +; RUN -cp conf", "find"),
        ("cp /x/reward.py .; RUN custom_reward_function.path=reward.py", "cp /x/reward.py ."),
        ("cp t.json model/; RUN actor_rollout_ref.model.path=model", "cp t.json model/"),
        ("cp patch.py verl/; RUN", "cp patch.py verl/"),
        ("git checkout fix; RUN", "git checkout"),
        ("python3 other.py --to ~/data; RUN", "python3 other.py"),
        ("python3 tools/server.py & RUN", "python3 tools/server.py"),
        ("nohup python3 other.py & RUN tool.url=http://127.0.0.1:8000", "python3 other.py"),
        ("tmux new -d 'vllm serve judge'; RUN", "tmux new"),
        ("touch flag; V=1; [[ -e flag ]] && V=2; RUN n=$V", "touch flag"),
        ("V=1; bash -ec 'tool; true' || V=2; RUN n=$V", "tool"),
        ("pip install fast && V=1 || V=2; RUN n=$V", "pip install"),
        ("conda activate $(tool); RUN", "tool"),
        ("python3 -m venv env; source env/bin/activate; RUN", "python3 -m venv"),
        ("X=$(tool) ray start --head; ray job submit -- RUN", "tool"),
        ("rm x || exit 1; if tool; then exit; fi; RUN", "tool"),
        ('[ "$(tool)" = ready ] || exit 1; RUN', "tool"),
        ("until tool | grep -q ready; do sleep 1; done; RUN", "tool"),
    ],
)
def test_a_launch_that_depends_on_a_skipped_command_names_its_allow(read, text, allow):
    [problem] = command_problems(read(text))
    advised = shlex.split(re.search(r"--allow (.*) (\(in a protocol|would delete)", problem.fix)[1])
    assert advised[0].startswith(allow)
    assert "\0" not in str(problem)
    assert list(command_problems(read(text, *advised))) == []


@pytest.mark.parametrize(
    "text",
    [
        'echo "$(tool)"; V=$(tool); RUN',
        "python3 score.py; RUN",
        "set -e; ray stop || true; rm x || exit 1; RUN",
        "tool; if [ $? -ne 0 ]; then exit 1; fi; RUN",
        "mkdir -p d && V=1; RUN n=$V",
        "set -eo pipefail; pip install -e . | tail; RUN",
        "RUN; V=$(tool); sed -i s/a/b/ data/train.parquet; python3 server.py &",
        "export RAY_ADDRESS=$(tool) MASTER_ADDR=$(tool); RUN +ray_kwargs.ray_init.address=$(tool)",
        'srun -w "$(tool)" RUN',
        'ray job submit --address="$(tool)" -- RUN',
        "if tool; then RUN; else RUN; fi",
        "if tool; then V=1; else V=1; fi; RUN n=$V",
        "if pgrep x; then rm y || exit; V=1; else V=2; fi; RUN n=$V",
        "V=$(tool); V=2; RUN n=$V d=$(date +%s) g=$(nvidia-smi -L | wc -l)",
        "until [ $(ray status | grep -c node_) -ge 2 ]; do sleep 5; done; RUN",
        "until [ $(python3 -c 'import ray; ray.init(); print(2)') = 2 ]; do sleep 5; done; RUN",
        "until ray status; do sleep 1; done; RUN",
        "until curl -s example.org; do n=$((n + 1)); done; RUN",
        "rm -rf ckpt/* data/cache; find . -name '*.pyc' -delete; source sizes.sh; RUN n=$V",
        "mkdir -p data out; cp $0 sizes.sh out/; RUN trainer.default_local_dir=$(realpath out)",
        "mkdir -p out; D=$(cd out && pwd); [ -d out ] || exit 1; RUN dir=$D",
        "cd verl && pip install -e . && cd ..; RUN",
        "tar czf code.tgz verl; aws s3 sync data s3://bucket/data; RUN",
        "archive run.sh; RUN trainer.experiment_name=run.sh",
        "pushd verl; pip install -e .; popd; RUN",
        "rm -rf ckpt; RUN trainer.resume_from_path=$(ls ckpt)",
        "[ -f data/train.parquet ] || python3 other.py --to data; RUN",
        "python3 other.py --to new; RUN data.val_files=new/test.parquet",
        "python3 other.py; source sizes.sh; RUN n=$V m=$(cat count.txt)",
        "hf download a/b --local-dir model; RUN actor_rollout_ref.model.path=model",
        "wget -O data/train.parquet https://example.org/t; RUN",
        "cp -r data $SCRATCH_DIR/; cp run.sh .backup; RUN",
        "ray start --head --port=6379 & tensorboard --port 6006 & python3 other.py & RUN",
        "python3 monitor.py --port 9 & RUN tool.url=http://localhost:80",
        "cat > new.yaml <<END\nn: $(nproc)\nEND\nRUN --config-path=. --config-name=new",
        "tool > log; RUN 2>&1 | tee -a log",
        "docker ps; sudo rm x; ssh node ray stop; RUN",
        'RUN n=$(python3 -c "print($(nproc) * 2)")',
        "$(which ray) stop; $(which python3) -m verl.trainer.main_ppo",
        '#SBATCH -N1\nif [ -z "$SLURM_JOB_ID" ]; then sbatch $0; exit; fi; RUN',
        "trap 'bash $0' USR1; RUN",
        "mine-train actor_rollout_ref.rollout.n=4",
    ],
)
def test_nothing_is_refused_where_nothing_reaches_verl(read, text):
    script = read(text)
    assert script.trial.starts
    assert list(command_problems(script)) == []


def test_an_allowed_command_needs_those_that_it_depends_on(read):
    script = read("python3 other.py $(tool); RUN; python3 other.py after", "python3 other.py")
    assert ["--allow 'tool'" in each.fix for each in command_problems(script)] == [True]
    assert allowed_before_launch(script) == [["python3", "other.py", "?"]]


@pytest.mark.parametrize(
    ("text", "allow", "expected"),
    [
        ("docker run --gpus all image RUN", (), "name the image as `container`"),
        ("docker run image RUN", ("docker",), "name the image as `container`"),
        ("srun --container-image=x.sqsh RUN", (), "name the image as `container`"),
        ("sudo -E RUN", (), "without it"),
        ('ssh head "RUN"', (), "start python3 directly"),
        ("mpirun -n 1 RUN", (), "start python3 directly"),
        ("torchrun -m verl.trainer.main_ppo", (), "start python3 directly"),
        ("gdb --args RUN", (), "start python3 directly"),
        ('sbatch --wrap="RUN"', (), "the file that is submitted"),
        ('bash -c "rm x; RUN"', ("bash",), "allow only the commands in it"),
    ],
)
def test_a_launch_that_a_trial_cannot_start_is_refused(read, text, allow, expected):
    [problem] = command_problems(read(text, *allow))
    assert expected in problem.fix


def test_skipped_commands_are_listed_wherever_they_stand(read):
    script = read(
        """out=ckpt
trap 'rm -f lock' EXIT; trap 'scancel 7' TERM
module load cuda; ulimit -n 4096; nvidia-smi; rm -rf "$out"/global_step_* "a b"
echo "$(upload $out)" > >(logger -t run); cat <(touch seen)
ls | xargs rm; echo a | xargs -I{} sh -c 'mv {} b'
find $out -name '*.pt' -delete; find $out -exec gzip {} +
bash tidy.sh; . ./tidy.sh; python3 other.py
srun -N1 ray start --head &
srun ray job submit -- RUN | tee log; wait
wandb sync "run_$(date +%s)"
""",
        "python3 other.py",
    )
    assert skipped_commands(script) == [
        "rm -rf ckpt/global_step_* 'a b'",
        "upload ckpt",
        "logger -t run",
        "touch seen",
        "xargs rm",
        "mv a b",
        "find ckpt -name *.pt -delete",
        "find ckpt -exec gzip {} +",
        "rm -rf old",
        "srun -N1 ray start --head",
        "wandb sync run_?",
        "rm -f lock",
        "scancel 7",
    ]
    assert {words.split()[0] for words in foreseen_commands(script)} == {
        *("rm", "upload", "logger", "touch", "mv", "find", "ray", "wandb", "scancel")
    }


def test_no_program_is_foreseen_if_the_launch_was_not_found(read):
    assert foreseen_commands(read("V=$(tool); bash elsewhere.sh $V")) == set()


def test_a_secret_is_not_listed(read):
    script = read("HF_TOKEN=abcd1234efgh5678; publish $HF_TOKEN; RUN")
    assert skipped_commands(script) == ["publish ***"]


def test_the_writer_of_a_missing_file_is_one_that_names_it_or_else_any_unknown_one(read, tmp_path):
    script = read("ray stop; mkdir -p new; python3 other.py; fetch --to new; RUN; later new")
    assert possible_writers(script, tmp_path / "new/a.parquet") == ["fetch --to new"]
    assert possible_writers(script, tmp_path / "b.parquet") == [
        "python3 other.py",
        "fetch --to new",
    ]


def test_the_launch_has_its_folder_its_written_files_and_rays_variables(read, tmp_path):
    script = read(
        """cd $SLURM_SUBMIT_DIR/conf; N=4
cat > new.yaml <<END
n: $N
END
echo "b: 2" | tee -a mine.yaml
ray job submit --runtime-env=../env.yaml --working-dir .. -- RUN 'a=$N b'
echo late >> new.yaml
""",
        **{"env.yaml": "working_dir: /elsewhere\nenv_vars: {PYTHONPATH: '${HOME}/code'}\n"},
    )
    assert script.launch_folder == tmp_path
    assert script.written_text(tmp_path / "conf/new.yaml") == "n: 4\n"
    assert script.written_text(tmp_path / "conf/mine.yaml") == "a: 1\nb: 2\n"
    assert script.written_text(tmp_path / "count.txt") is None
    assert script.python_path == f"{tmp_path}/code"
    assert script.launch.arguments[-1] == "a=$N b"
    assert read("cd $(mktemp -d); RUN").launch_folder is None
