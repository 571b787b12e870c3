"""Scripts in the styles that people write are read, and never run."""

import subprocess
import sys

import pytest
from support.damage import outcomes_of_damage
from support.launches import read_script, wrappers_of

from rlvram.protocols.errors import InputError
from rlvram.shell.unknown import UNKNOWN, shown, unknown_source

RUN = "python3 -m verl.trainer.main_ppo"
KEY = "actor_rollout_ref.rollout.n"
BRANCHING = r"""#!/usr/bin/env bash
set -xeuo pipefail
HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
DEVICE=${DEVICE:-$(python3 -c 'import torch_npu' 2>/dev/null && echo npu || echo gpu)}
ENGINE=${ENGINE:-vllm}
prompt=$((1024 * 2)); name=grpo_${ENGINE}_$(date +%Y%m%d_%H%M)
case "${DEVICE}" in
    gpu) gpus=${GPUS:-8}; share=0.6 ;;
    npu) export HCCL_TIMEOUT=1500; gpus=16; share=0.3 ;;
    *) echo "no such device: ${DEVICE}" >&2; exit 1 ;;
esac
DATA=(
    data.max_prompt_length=${prompt}  # it's (short)
    "data.train_files=['$HOME/a b.parquet']"
)
EXTRA=()
if [[ "${ENGINE}" == sglang && -n "${FAST:-}" ]]; then EXTRA+=(fast=True); fi
LAUNCH=(python3)
if [ "${USE_UV:-1}" != 0 ] && { [ "${ENGINE}" = vllm ] || [ "${ENGINE}" = sglang ]; }; then
    LAUNCH=(uv run --frozen --extra "${ENGINE}" --with ray python3)
fi
mkdir -p "${HERE}/logs"
"${LAUNCH[@]}" -m verl.trainer.main_ppo \
    "${DATA[@]}" ${EXTRA[@]+"${EXTRA[@]}"} \
    rollout.share=${share} trainer.logger='["console"]' \
    trainer.name="${name}" trainer.gpus=${gpus} \
    "$@" 2>&1 | tee "${HERE}/logs/${name}.log"
"""


@pytest.fixture
def launch(tmp_path):
    def read(text, *arguments, files=None, **environment):
        for name, content in {"run.sh": text, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content.encode())
        return read_script(tmp_path / "run.sh", environment, arguments)

    return read


def words(launch):
    return " ".join(map(shown, launch.arguments))


@pytest.mark.parametrize("saved", [BRANCHING, "\ufeff" + BRANCHING.replace("\n", "\r\n")])
def test_a_script_that_probes_for_its_device_takes_the_gpu_branch(launch, saved, tmp_path):
    found = launch(saved, "more=1", HOME="/h", GPUS="4")
    assert list(map(shown, found.arguments)) == [
        "data.max_prompt_length=2048",
        "data.train_files=['/h/a b.parquet']",
        "rollout.share=0.6",
        'trainer.logger=["console"]',
        "trainer.name=grpo_vllm_?",
        "trainer.gpus=4",
        "more=1",
    ]
    wrappers = wrappers_of(tmp_path / "run.sh", {"HOME": "/h", "GPUS": "4"})
    assert (found.entry, wrappers) == ("verl.trainer.main_ppo", ["uv run"])
    assert found.assumptions == [
        "The probe at line 4 of run.sh is taken to find a GPU, not an NPU."
    ]
    assert (found.variables, found.unset) == ({}, [])


@pytest.mark.parametrize(
    "text",
    [
        "MB=32; f() { MB=2; }",
        "MB=32; (MB=2)",
        "MB=2; ((MB*=16))",
        "MB=32; echo | MB=2; MB=2 & MB=2 true",
        "MB=32; f() { local MB=2; g; }; g() { MB=4; }; f",
        "function f { MB=$1; return; MB=2; }; f 32",
        "declare -A size=([small]=2 [big]=32); MB=${size[big]}",
        "declare -i MB; MB=4*8; readonly MB",
        "set -- --mb 32; while [[ $# -gt 0 ]]; do case $1 in --mb) MB=$2; shift 2;; esac; done",
        'set -- -v -m 32; while getopts "vm:" o; do case $o in m) MB=$OPTARG;; esac; done',
        "G=0,1,2,3; MB=$(( $(echo $G | tr ',' '\\n' | wc -l) * 8 ))",
        "G=0,1; IFS=, read -ra each <<< $G; MB=$((${#each[@]} * 16))",
        "G=0,1; MB=$(($(echo $G | awk -F, '{print NF}') * 16))",
        "MB=2; [[ 7b =~ ^([0-9])(b|m)$ && ( -n a || -n b ) ]] && MB=$((BASH_REMATCH[1] + 25))",
        "MB=32; cat > notes <<'END'\nMB=2 ' \"\nEND",
        "MB=32; until curl -s localhost; do sleep 1; n=$((n + 1)); done",
        "MB=32; while true; do if probe; then break; fi; tries+=(x); done",
        "MB=32; if ! probe; then MB=2; exit 1; fi",
        "MB=32; if [ $UNSET = 1 ]; then MB=2; fi",
        'MB=32; source ~/.bashrc; eval "$(conda shell.bash hook)"; conda activate verl',
        'MB=32; source "$(conda info --base)/etc/profile.d/conda.sh"; . .venv/bin/activate',
        "MB=32; [ -f .env ] && source .env",
        "MB=32; if command -v npu-smi >/dev/null; then MB=2; fi",
        'DEVICE=$(detect); MB=2; if [ "$DEVICE" = gpu ]; then MB=32; fi',
        "DEVICE=$(detect); case $DEVICE in cuda) MB=32;; npu) MB=2;; esac",
        "#SBATCH --nodes=4\n#SBATCH --gres=gpu:a100:8\nMB=$((SLURM_NNODES * SLURM_GPUS_ON_NODE))",
        'MB=32; exec > >(tee log) 2>&1; trap "MB=2" EXIT',
        'large() { [ "$1" = 32B ]; }; MB=2; if ! large 3B; then MB=32; fi',
        "f() { return 1; }; MB=2; ! f && MB=32; until ! f; do MB=2; done",
        "MB=2; ! { ! ( true ); } && ! ! true && MB=32",
        "MB=16; let MB*=2",
        "MB=2; time MB=16; time -p let MB*=2",
        "echo MB=2 > sizes; echo MB=32 >> sizes; source ./sizes",
        "f() { cd /; echo 32; return; }; here=$PWD; f > size; MB=$(cat $here/size)",
        "(exit > log); MB=32",
        "source <(cat <(echo MB=2) <(echo 'let MB*=16'))",
        "set 32; for each do MB=$each; done",
        "exec {log}> log; MB=32",
    ],
)
def test_the_value_is_32(launch, text):
    assert launch(f"{text}\n{RUN} mb=$MB").arguments == ["mb=32"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("MB=$(nvidia-smi -L | wc -l)", "the output of `nvidia-smi -L` (line 1 of run.sh)"),
        ("MB=2; if probe; then MB=8; fi", "the success of `probe`"),
        ("MB=2; [ -d /scratch ] && MB=8", "the test `-d /scratch`"),
        ("MB=$((BATCH / 2))", "$BATCH, which is not set (export BATCH=VALUE first)"),
        ("MB=${BATCH:?}", "export BATCH=VALUE"),
        ('if [ -z "$MB" ]; then echo "set MB"; exit 1; fi', "export MB=VALUE"),
        ("f() { local MB; export MB=4; }; MB=2; MB=3 f", "an export of $MB"),
        ("MB=$1", "the script's argument $1"),
        ("[ $# -lt 2 ] && { echo usage; exit 1; }; MB=$2", "the script's argument $2"),
        ("MB=2; source sizes.sh", "sizes.sh, which line 1 of run.sh sources but is not here"),
        ('MB=2; eval "$(settings)"', "the output of `settings`"),
        ("MB=2; export $(settings)", "the output of `settings`"),
        ("MB=2; while probe; do MB=$((MB * 2)); done", "the success of `probe`"),
        ("MB=2; for f in *.txt; do ((MB++)); done", "the files `*.txt`"),
        ("#SBATCH -p gpu\nMB=${SLURM_NNODES:-1}", "$SLURM_NNODES, which Slurm sets"),
    ],
)
def test_an_unknown_value_names_its_source(launch, text, reason):
    known, value = launch(f"{text}\n{RUN} a=1 mb=$MB").arguments
    assert (known, shown(value)) == ("a=1", "mb=?")
    assert reason in unknown_source(value)


@pytest.mark.parametrize(
    "text",
    [
        f'A=(a=1 b=1); if probe; then A+=(b=2 c=3); fi; {RUN} "${{A[@]}}" d=4',
        f'A="a=1"; if probe; then A="$A b=2 c=3"; fi; {RUN} $A d=4',
        f"if probe; then {RUN} a=1 b=1 d=4; else {RUN} a=1 b=2 c=3 d=4; fi",
        f"for n in 1 2; do {RUN} a=1 b=$n c=$n d=4; done",
    ],
)
def test_only_the_overrides_that_differ_between_paths_are_unknown(launch, text):
    settings = dict(shown(word).split("=") for word in launch(text).arguments)
    assert settings == {"a": "1", "b": "?", "c": "?", "d": "4"}


@pytest.mark.parametrize(
    ("command", "wrappers"),
    [
        ("ray job submit --no-wait --runtime-env=e.yaml \\\n -- RUN", ["ray job submit"]),
        ("X=1 srun --overlap -N 1 -w $(head_node) env Y=2 RUN &> log", ["srun", "env"]),
        ("nohup RUN > log 2>&1 &", ["nohup"]),
        ("exec RUN > log", ["exec"]),
        (
            'srun apptainer exec --nv x.sif bash -lc "cd /w && RUN"',
            ["srun", "apptainer exec", "bash -c"],
        ),
        ("docker run --rm -e A image bash -c 'RUN'", ["docker run", "bash -c"]),
        ('ssh -p 22 node "RUN"', ["ssh"]),
        ('sbatch --wrap="RUN"', ["sbatch"]),
        ("bash <<END\nRUN\nEND", []),
        ('CMD="RUN"; echo $CMD; eval $CMD', []),
        ('main() { time RUN; }; [[ "${BASH_SOURCE[0]}" == "$0" ]] && main "$@"', []),
        ("pkill -f verl.trainer.main_ppo; python3 prepare.py --to x; RUN", []),
        ("if command -v uv; then P=(uv run python); else P=(python); fi; ${P[@]} MODULE", []),
        ("torchrun --nproc_per_node 1 MODULE", ["torchrun"]),
        ("uv run MODULE", ["uv run"]),
    ],
)
def test_the_launch_is_found_inside_wrappers(launch, tmp_path, command, wrappers):
    text = command.replace("RUN", "python3 MODULE")
    found = launch(text.replace("MODULE", "-m verl.trainer.main_ppo a=1 b=2"))
    assert (found.arguments, wrappers_of(tmp_path / "run.sh", {})) == (["a=1", "b=2"], wrappers)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("echo b=2 c=3 | xargs RUN a=1", "a=1 b=2 c=3"),
        ("echo 2 | xargs -I{} RUN a=1 b={}", "a=1 b=2"),
        ("seq 2 | xargs -n 1 -I % RUN a=1 b=%", "a=1 b=?"),
        ("sizes | xargs -I{} RUN a=1 b={}", "a=1 b=?"),
        ("xargs -a more.txt RUN a=1", "a=1 ?"),
        ("echo \"'b=2 3'\" | xargs RUN a=1", "a=1 ?"),
        ("parallel RUN a=1 b={} ::: 2 3", "a=1 b=? ?"),
    ],
)
def test_a_launch_that_takes_words_from_its_input_is_right_or_unknown(launch, text, expected):
    assert words(launch(text.replace("RUN", RUN))) == expected


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ("sed -i s/2/8/ $F", "mb=?"),
        ("perl -pi -e s/2/8/ $F", "mb=?"),
        ("cp large.sh $F", "mb=?"),
        ("cp large/sizes.sh .", "mb=?"),
        ("ln -sf large.sh sizes.sh", "mb=?"),
        ("python3 resize.py $F", "mb=?"),
        ("find . -name '*.sh' -exec sed -i s/2/8/ {} +", "mb=?"),
        ("probe && echo MB=8 >> $F", "mb=?"),
        ("cd -; echo OTHER=8 >> $F", "mb=2"),
        ("cd -; sed -i s/2/8/ $F", "mb=?"),
        ("echo MB=8 | tee -a $F", "mb=8"),
        ("cp $F backup.sh; sed -i s/2/8/ other.sh; sed s/2/8/ $F", "mb=2"),
    ],
)
def test_a_sourced_file_that_the_script_edits_is_right_or_unknown(launch, edit, expected):
    text = f'cd "$(dirname "$0")"; F=sizes.sh; {edit}; source ./sizes.sh; {RUN} mb=$MB'
    assert words(launch(text, files={"sizes.sh": "MB=2\n"})) == expected


@pytest.mark.parametrize(
    ("command", "entry"),
    [
        ("python -u -m mine.main", "mine.main"),
        ("python tools/train.py", "tools/train.py"),
        ("python -m recipe.dapo.main_dapo", "recipe.dapo.main_dapo"),
        ("mine-train", "mine-train"),
    ],
)
def test_a_projects_own_entry_is_known_by_verls_keys(launch, command, entry):
    found = launch(f"python -m mine.prepare size=3\n{command} --config-name=x {KEY}=4")
    assert (found.entry, found.arguments) == (entry, ["--config-name=x", f"{KEY}=4"])


def test_a_job_file_is_followed_into_the_files_that_it_calls(launch, tmp_path):
    job = """#!/bin/bash
#SBATCH -N2
cd $SLURM_SUBMIT_DIR
export PYTHONPATH=/code SHARED=3; PRIVATE=9; unset ROCR_VISIBLE_DEVICES
srun -N 1 ray start --head &
srun bash scripts/train.sh 5
ray stop
"""
    train = f'. "$(dirname "$0")/sizes.sh"\n{RUN} a=$1 b=$SHARED c=${{PRIVATE:-0}} d=$D'
    files = {"scripts/train.sh": train, "scripts/sizes.sh": "D=$SLURM_NNODES\r\n"}
    found = launch(job, files=files, PYTHONPATH="/code", OTHER="1")
    assert words(found) == "a=5 b=3 c=0 d=2"
    assert found.files == [tmp_path / name for name in ("run.sh", *files)]
    assert found.variables == {"PYTHONPATH": "/code", "SHARED": "3"}
    assert found.unset == ["ROCR_VISIBLE_DEVICES"]
    assert [each for each in found.commands if each[0] == "ray"] == [
        ["ray", "start", "--head"],
        ["ray", "stop"],
    ]


def test_an_exported_slurm_variable_beats_the_header_and_says_so(launch):
    found = launch(f"#SBATCH --nodes=2\n{RUN} n=$SLURM_NNODES", SLURM_NNODES="1")
    assert found.arguments == ["n=1"]
    assert found.assumptions == ["SLURM_NNODES is taken as 1, not as the job's own 2."]


def test_the_headers_export_line_reaches_verl_and_a_trial(launch):
    text = f"#SBATCH --export=ALL,MB=64,TP=4\n{RUN} mb=${{MB:-8}} tp=$TP"
    found = launch(text, TP="1")
    assert (found.arguments, found.slurm_variables) == (["mb=64", "tp=1"], {"MB": "64"})
    assert found.assumptions == ["TP is taken as 1, not as in #SBATCH --export."]


def test_a_variable_that_one_path_exports_is_listed_as_unknown(launch):
    found = launch(f"probe && export CUDA_VISIBLE_DEVICES=0\nA=1 env -u B {RUN}", B="1")
    assert {name: shown(value) for name, value in found.variables.items()} == {
        "CUDA_VISIBLE_DEVICES": "?",
        "A": "1",
    }
    assert found.unset == ["B"]


def test_a_file_of_overrides_is_its_own_launch(launch):
    found = launch("# sizes\na.b=1 \\\n  +c.d='x y'\nengine=dp\n~e.f\n", "g=2")
    assert (found.entry, found.arguments) == ("", ["a.b=1", "+c.d=x y", "engine=dp", "~e.f", "g=2"])


def test_nothing_is_run_or_written(launch, tmp_path):
    mark = tmp_path / "ran"
    found = launch(f"touch {mark}; echo > {mark}; tee {mark} <<< 1\n{RUN} a=`touch {mark}`")
    assert UNKNOWN in found.arguments[0]
    assert not mark.exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "does not start verl"),
        (f"echo {RUN}; f() {{ {RUN}; }}", "does not start verl"),
        (f"python -m verl.trainer.main_generation {KEY}=1", "not reinforcement learning"),
        (f"[ $# -lt 99 ] && {{ echo usage; exit 1; }}\n{RUN}", "stops at line 1 of run.sh"),
        (f"set -e\nfalse\n{RUN}", "stops at line 2"),
        ("bash train.sh", "train.sh is not here"),
        (f"\n{RUN} a='1", "line 2: lacks a closing '"),
        (f"if true; then\n{RUN}", "is not valid bash"),
        ("A=xx\n" + "A=$A$A\n" * 60, "expands to more than"),
        ("A=" + "${B:-" * 5000, "nests too deeply"),
        ("f() { f; }; f", "nests too deeply"),
        ("source run.sh", "nests too deeply"),
        ("echo {1..999999999999}", "takes more than"),
        ("for i in {1..9000}; do probe && A+=(k$i=1); done", "takes more than"),
        ("echo " + "$((" * 40 + "1" + ") )" * 40, "nests too deeply"),
        ("#" * 2**20 + "\n", "longer than the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_a_refusal_names_its_cause(launch, text, expected):
    with pytest.raises(InputError, match=expected):
        launch(text)


def test_damaged_scripts_are_read_or_refused(launch):
    outcomes = outcomes_of_damage(launch, BRANCHING, tries=200, most_edits=3)
    assert outcomes == {"read", "refused"}


def test_the_grammar_is_loaded_only_for_a_script():
    code = "import sys, rlvram.frameworks.verl.scripts.reading; print('tree_sitter' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
