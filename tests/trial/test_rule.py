"""Which commands a trial runs. test_nothing_is_touched.py tries the harmful ones for real."""

import shlex

import pytest

from rlvram.frameworks.verl.launch_signs import VERL_SIGNS
from rlvram.shell.trial import rule
from rlvram.shell.trial.effects import may_write_files
from rlvram.shell.trial.rule import Action, allow_words


def judge(words, allow):
    return rule.judge(words, VERL_SIGNS, allow, None, "")


READS = """
nvidia-smi --query-gpu=memory.total --format=csv,noheader -i 0
nvidia-smi -L
rocm-smi --showmeminfo vram
npu-smi info
python3 -c 'import torch_npu'
python -c 'import torch; print(torch.cuda.get_device_properties(0).total_memory)'
python3 -c 'import json; print(json.load(open("a.json"))["size"])'
python3 -m pip show verl
/opt/conda/bin/conda shell.posix activate verl
/usr/share/lmod/lmod/libexec/lmod bash load cuda
scontrol show hostnames node[1-2]
srun -N1 --ntasks 1 -w node1 hostname --ip-address
git -C repo rev-parse --short HEAD
date +%Y-%m-%d
sed 's/[^/]*$//'
awk '{ if ($1 < 2) print "a > b"; else if ($1 > 3) print 2 }'
python3 -c 'import os; print(os.getcwd().replace("a", "b"))'
srun --signal USR1@60 --mem-bind local hostname
sed -e 's|a/b|c|g' -n -e 2p file
awk -F: '$2 > 1 || $3 { print $1 }'
ip -4 addr show eth0
"""
SKIPS = """
nvidia-smi -l 1
nvidia-smi -pm 1
nvidia-smi -q -f report
tail -f train.log
date -s tomorrow
hostname other
ip link set eth0 down
git checkout main
git log --output=file
git config user.name me
pip install verl
conda install verl
/usr/share/lmod/lmod/libexec/lmod bash save
scontrol requeue 7
ray stop
awk '{ print "a;b" > "f" }'
awk '{ print gensub(/;/, "", 1) > "f" }'
python3 -c 'import os; os.replace("a", "b")'
python3 -c 'import pathlib; pathlib.Path("a").replace("b")'
ray job stop 7
python3 -c 'import own_module'
python3 -c 'import os; list(map(os.unlink, ["f"]))'
python3 -c 'eval("1")'
python3 -m verl.model_merger merge
python3 -m verl.trainer.main_generation trainer.n_gpus_per_node=8
./ls
env -S 'rm f'
apptainer exec image.sif rm f
curl -d trainer.n_gpus_per_node=8 localhost
"""


@pytest.mark.parametrize(("lines", "action"), [(READS, Action.READ), (SKIPS, Action.SKIP)])
def test_only_what_reads_and_ends_is_run(lines, action):
    found = {line: judge(shlex.split(line), []) for line in lines.strip().splitlines()}
    assert found == dict.fromkeys(found, action)


@pytest.mark.parametrize(
    ("command", "allow"),
    [
        ("/usr/bin/python3 -u prep.py --all", "python3 -u prep.py"),
        ("srun -N1 nohup python -m tools.serve --port 1", "python -m tools.serve"),
        ("hf download me/model", "hf download"),
        ("rsync -a src/ data/", "rsync -a src/ data/"),
        ("python3 -c 'import own' x", "python3 -c 'import own'"),
        ("cp 'a b' c", "cp 'a b' c"),
    ],
)
def test_the_allow_that_is_advised_lets_its_command_run(command, allow):
    assert allow_words(shlex.split(command)) == allow
    assert judge(shlex.split(command), [allow]) is Action.ALLOWED


def test_allow_names_whole_leading_words_and_never_frees_the_launch():
    assert judge(["python3", "prep.py.bak"], ["python3 prep.py"]) is Action.SKIP
    assert judge(["python3", "-m", "verl.trainer.main_ppo"], ["python3"]) is Action.LAUNCH


def test_one_list_says_which_commands_write_no_file():
    harmless = ["mkdir -p a", "chmod +x a", "hf auth login", "nohup tensorboard", "ray stop"]
    writers = ["cp a b", "python3 prep.py", "hf download a/b", "ray job submit -- python3 prep.py"]
    harmless += ["wandb login", "wandb artifact put data"]
    writers += ["wandb artifact get team/data --root data", "wandb pull run"]
    assert [line for line in harmless + writers if may_write_files(line.split())] == writers
