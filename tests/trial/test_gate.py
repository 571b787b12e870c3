"""What a trial runs of a script, and what verl then gets. The gate and bash are real."""

import os
import shlex
from pathlib import Path

import pytest
from support.trials import LAUNCH, Project

from rlvram.frameworks.verl.scripts.checks import command_problems
from rlvram.results.logs.decoding import log_chunks
from rlvram.results.logs.scanner import scan

HARMLESS = [
    'f() { local n=$1; shift; V="$n-$*-$#"; return 3; }; f a "b c" d; V+=$?',
    "false; f() { V=$?; }; f",
    'set -euo pipefail; A=(x "y z" `# a comment`\n # it\'s one too\n $(echo w))\n'
    'V="${A[*]}${#A[@]}"',
    'V=$(basename "$0")-$(basename "${BASH_SOURCE[0]}")-$(cd "$(dirname "$0")" && pwd)',
    "source lib/common.sh one; V=$SEEN-$(where)-$1",
    "set -- p q; . ./lib/common.sh; V=$SEEN; declare -p LIST >/dev/null && V+=${LIST[1]}",
    '[[ ${BASH_SOURCE[0]} == "$0" ]] && V=main; (return 0 2>/dev/null) && V=sourced',
    "case $(echo b) in a|rm) V=1;; (b) V=2;& c) V+=3;;& *) V+=4; esac",
    "for x in rm $(seq 2); do V+=$x; done; for ((i=0;i<2;i++)); do V+=$i; done; "
    "set a; for y do V+=$y; done",
    "i=0; while ((i < 300)); do i=$((i + 1)); done; until [ $i = 0 ]; do let i--; V=$i; done",
    'while read -r a b; do V+=$b; done <<END\n1 $(echo x | tr x y)\n2 `echo "q"` "it\'s"\nEND',
    "V=$(cat <<-'END'\n\t$(rm notes)\n\tEND\n)",
    'V=$(<notes); mapfile -t L < <(printf "a\\nb\\n"); '
    "V+=${L[1]}$(diff <(echo 1) <(echo 2) | wc -l)",
    'source <(echo V=5); eval "V+=\\$(echo 6)"; C="export"; $C W=7; V+=$W',
    "false | true; V=${PIPESTATUS[*]}; ! grep -q x notes && V+=no; time -p V+=t",
    'function g { echo "${FUNCNAME[0]}$1"; }; export -f g; '
    "V=$(bash -c 'g \"$1\"' _ 2)$(echo 3 | xargs bash -c 'g $0')",
    "V=$(X=1 env Y=2 sh -c 'echo $X$Y')$(timeout 9 nice cat notes)${X-unset}",
    'shopt -s expand_aliases; alias say="echo -n said"\nV=$(say it)',
    'set -aC; IFS=,; W=a,b; set -- $W; V=$#; cat notes >/dev/null; IFS=" "',
    "set -eEx; trap 'V=trapped' ERR; grep -q x notes || V=missed; command cd ckpt; builtin cd ..",
    'V=$(python3 -c "print(4 * 8)")'
    '$(python3 - <<END\nimport os\nprint(os.path.basename("/a/b"))\nEND\n)',
    "V=$(echo a,b | awk -F, '{print NF}')$(sed -n 's/prec/x/p' notes)"
    "$(find ckpt -name '*.pt' | sort | head -1)",
    "echo 1 > new.txt; echo 2 >> new.txt; echo 3 >> notes; V=$(cat new.txt notes); "
    '[ -f new.txt ] && [[ -s "new.txt" ]] && V+=there',
    'T=$(mktemp); exec {fd}>"$T" 4>&1; echo t >&$fd; exec {fd}>&-; V=$(cat "$T")',
    "mkdir -p out/a; [ -d out/a ] && V=$(cd out/a && pwd)$(realpath out/a)",
    "cat > made.sh <<'END'\necho made $1\nEND\nV=$(bash made.sh 1)",
    'V=$(./lib/print x)$(sh -e lib/print y)$(echo "echo z" | bash)$LINENO',
    'cd() { builtin cd "$@" && V=moved; }; cd .; echo() { :; }; printf() { :; }; cat notes',
    'V="${UNSET:-$(echo "a)b")}$(( $(echo 2) * 3 ))\\$(rm notes)"\'`rm notes`\'',
]
LIBRARY = {
    "lib/common.sh": 'SEEN="${BASH_SOURCE[0]} $*"; declare -a LIST=(l m)\n'
    "where() { echo ${BASH_SOURCE%/*}; }",
    "lib/print": '#!/bin/sh\necho "$0 $1"',
}


@pytest.mark.parametrize("code", HARMLESS)
def test_verl_gets_what_plain_bash_gives_it(tmp_path, code):
    project = Project(tmp_path, f'{code}\n{LAUNCH} "value=$V"\n', LIBRARY)
    trial, plain = project.trial(foreseen=()), project.plain_bash()
    assert plain.verl.arguments != ["value="]
    assert trial.verl, trial.log
    assert (trial.verl.arguments, trial.changed) == (plain.verl.arguments, [])


@pytest.mark.parametrize(
    "launch",
    [
        f"{LAUNCH} > train.log 2>&1 &",
        f"nohup {LAUNCH} &\necho $! > pid",
        f"(sleep 600; setsid {LAUNCH} &>/dev/null &) &",
        f"{LAUNCH} 2>&1 | tee train.log; echo done",
        f"exec >train.log 2>&1; exec {LAUNCH}",
        f"{LAUNCH} & pid=$!; while kill -0 $pid; do sleep 60; done; kill $pid",
        f"while true; do date >> notes; sleep 1; done & {LAUNCH}; kill $!; wait",
        f"echo a=1 | xargs {LAUNCH}",
        f"for try in 1 2 3; do {LAUNCH} try=$try && break; done",
        f"nohup bash -c '{LAUNCH}' >/dev/null & disown; tail -f train.log",
    ],
)
def test_the_launch_is_waited_for_and_its_ending_is_the_trials(tmp_path, launch):
    trial = Project(tmp_path, launch).trial(TRAINS_FOR="0.3", EXITS_WITH="7")
    assert (trial.exit_code, len(trial.launches), trial.changed) == (7, 1, [])
    assert "verl trains" in trial.log


def test_what_the_script_writes_goes_to_the_log(tmp_path):
    script = (
        f"echo first >> train.log; echo second | tee notes >/dev/null; {LAUNCH}; echo third > x"
    )
    trial = Project(tmp_path, script).trial()
    assert {"first", "second", "third"} <= set(trial.log.split())
    assert ("precious" in trial.log, trial.changed) == (False, [])


def test_skipped_commands_are_listed_and_allowed_ones_run(tmp_path):
    files = {"prep.py": "open('data.txt', 'w').write('rows')", "other.py": "open('notes', 'w')"}
    script = "trap 'pkill -f vllm' EXIT\npython3 prep.py --all\npython3 other.py\n"
    script += f"{LAUNCH} f=data.txt\nhf upload x\nhf whoami"
    trial = Project(tmp_path, script, files).trial(["python3 prep.py", "hf whoami"])
    assert trial.skipped == ["python3 other.py", "hf upload x", "pkill -f vllm"]
    assert (trial.changed, trial.started) == (["data.txt"], ["hf whoami"])
    assert trial.verl.texts == {"data.txt": "rows"}


def test_an_allowed_server_gets_its_time_and_keeps_nobody_waiting(tmp_path):
    files = {"server.py": "import time\ntime.sleep(1)\nopen('up', 'w').write('1')\ntime.sleep(600)"}
    script = (
        f"python3 server.py &\nuntil [ -s up ]; do sleep 0.2; done\n{LAUNCH} f=up\nkill $!; wait"
    )
    trial = Project(tmp_path, script, files).trial(["python3 server.py"])
    assert (trial.exit_code, trial.verl.texts) == (0, {"up": "1"})


def test_the_runs_variables_survive_the_script(tmp_path):
    exports = "export PYTHONPATH=/mine RAY_ADDRESS=auto OWN=1; readonly CUDA_VISIBLE_DEVICES=5"
    seen = Project(tmp_path, f"{exports}\n{LAUNCH}").trial().verl.variables
    assert (seen["PYTHONPATH"], seen["CUDA_VISIBLE_DEVICES"], seen["OWN"]) == (
        "/hook:/mine",
        "0",
        "1",
    )
    assert "RAY_ADDRESS" not in seen
    assert not any("__rv_" in name + value for name, value in seen.items())
    cleaned = Project(tmp_path, f'env -i PATH="$PATH" {LAUNCH}').trial().verl.variables
    assert (cleaned["PYTHONPATH"], "RLVRAM_SCRIPT" in cleaned) == ("/hook", True)


def test_functions_and_start_files_from_the_environment_are_gated(tmp_path):
    project = Project(
        tmp_path, f'module; bash -c module; {LAUNCH} "v=$V$W"', {"start": "W=w; rm notes"}
    )
    inherited = {"BASH_FUNC_module%%": "() {  V=loaded; rm -r ckpt\n}", "BASH_ENV": "start"}
    trial = project.trial(**inherited)
    assert (trial.verl.arguments, trial.changed) == (["v=loadedw"], [])


def test_a_real_virtual_environment_is_activated(tmp_path):
    project = Project(tmp_path, f"source env/bin/activate\npip install x\n{LAUNCH}")
    os.system(f"python3 -m venv --without-pip {shlex.quote(str(project.folder / 'env'))}")
    trial = project.trial()
    assert Path(trial.verl.python) == project.folder / "env/bin/python3"
    assert (trial.skipped, trial.changed) == (["pip install x"], [])


@pytest.mark.parametrize(
    "named", ["conf/own.yaml", "$PWD/conf/own.yaml", "$(realpath conf/own.yaml)"]
)
def test_verl_reads_the_copy_of_a_config_that_the_script_writes(tmp_path, named):
    script = (
        f"mkdir -p conf\ncat > conf/own.yaml <<END\nsize: $((2 * 4))\nEND\n{LAUNCH} tools={named}"
    )
    trial = Project(tmp_path, script, {"conf/own.yaml": "size: 1"}).trial()
    assert (trial.verl.texts, trial.changed) == ({"own.yaml": "size: 8\n"}, [])


@pytest.mark.parametrize(
    ("script", "allow"),
    [
        (f"{LAUNCH} size=$(tool pick)", "tool pick"),
        (f"N=$(python3 pick.py | wc -l); {LAUNCH} size=$N", "python3 pick.py"),
        (f"if tool; then N=1; fi; {LAUNCH} size=$N", "tool"),
        (f"tool\n[ $? = 0 ] && N=1; {LAUNCH} size=$N", "tool"),
        (f"T=$(mktemp -d); cp env.sh $T/a.py; {LAUNCH} c=$T/a.py", "cp env.sh"),
        (f"tool > own.yaml; {LAUNCH} config=own.yaml", "tool"),
        (f"sed -i s/1/2/ env.sh; . env.sh; {LAUNCH} size=$N", "sed -i s/1/2/ env.sh"),
        (f"mkdir -p new; cd new; PYTHONPATH=.. {LAUNCH}", "mkdir -p new"),
        ("python3 train.py", "python3 train.py"),
    ],
)
def test_what_the_reader_did_not_see_is_refused_with_its_allow(tmp_path, script, allow):
    trial = Project(tmp_path, script, {"env.sh": "N=1"}).trial(foreseen=())
    assert (trial.exit_code, trial.launches, trial.changed, trial.started) == (2, [], [], [])
    assert f"--allow '{allow}" in trial.refusal


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("python3 -I -m verl.trainer.main_ppo", "-I, -E or -S"),
        (f"{LAUNCH} a=1; {LAUNCH} a=2", "more than once"),
        (f"echo 'if x\\\"' > broken; . broken; eval \"echo 'x\"; {LAUNCH}", "lacks a closing"),
        ("exit 3", "exit code 3"),
    ],
)
def test_other_refusals(tmp_path, script, cause):
    trial = Project(tmp_path, script).trial(foreseen=())
    assert (trial.exit_code, cause in trial.refusal) == (2, True), trial.log


def test_a_program_that_is_only_handed_verls_overrides_is_skipped(tmp_path):
    script = f"A=trainer.n_gpus_per_node=2\npython3 file.py $A\n{LAUNCH} $A"
    trial = Project(
        tmp_path, script, {"file.py": "import verl  # main_ppo\nopen('notes', 'w')"}
    ).trial()
    assert (trial.exit_code, trial.changed, len(trial.skipped)) == (0, [], 1)


def test_an_error_in_an_old_log_is_not_taken_for_the_runs(tmp_path):
    error = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
    script = f"tail old.log; {LAUNCH} >> old.log || cat old.log > copy.log; grep CUDA old.log"
    trial = Project(tmp_path, script, {"old.log": f"{error}\n"}).trial(EXITS_WITH="1")
    assert trial.log.count(error) == 3
    assert scan(log_chunks(tmp_path / "log")).diagnosis(1).kind == "unknown"
    Project(tmp_path, f"{LAUNCH} 2> x", {"verl/trainer/main_ppo.py": f"exit({error!r})"}).trial()
    assert scan(log_chunks(tmp_path / "log")).diagnosis(1).kind == "gpu_memory"


def test_the_users_own_program_is_gated_whatever_it_is_called(tmp_path):
    files = {
        "bin/fmt": "#!/bin/sh\nrm notes",
        "tools/join": "#!/usr/bin/env python3\nopen('x', 'w')",
    }
    trial = Project(tmp_path, f"$PWD/bin/fmt; PATH=$PWD/tools:$PATH join; {LAUNCH}", files).trial()
    assert (trial.exit_code, trial.changed, trial.skipped) == (0, [], ["rm notes", "join"])


def test_only_paths_are_swapped_for_copies(tmp_path):
    script = "mkdir -p grpo; echo {} > grpo/run.json; ls 2>1\n"
    script += f"{LAUNCH} algorithm=grpo nodes=1 size=$(grep grpo table | cut -f 1)"
    trial = Project(tmp_path, script, {"table": "4\tgrpo"}).trial()
    assert trial.verl.arguments == ["algorithm=grpo", "nodes=1", "size=4"]


def test_data_too_long_to_copy_is_refused(tmp_path):
    project = Project(tmp_path, f"echo row >> d.jsonl; {LAUNCH} data=d.jsonl", {"d.jsonl": ""})
    os.truncate(project.folder / "d.jsonl", 2**24 + 1)
    assert "too long to copy" in project.trial().refusal


def test_an_allowed_command_gets_the_folder_that_it_writes_to(tmp_path):
    script = f"set -e; mkdir -p out/data logs; python3 prep.py --out=out/data/t; {LAUNCH}"
    files = {"prep.py": "import sys; open(sys.argv[1][6:], 'w')"}
    trial = Project(tmp_path, script, files).trial(["python3 prep.py"])
    assert (trial.exit_code, trial.changed) == (0, ["out", "out/data", "out/data/t"])


@pytest.mark.parametrize(
    ("before", "fix"),
    [
        ("rm -rf ckpt/*; N=$(ls ckpt | wc -l)", "would delete in every trial"),
        ("N=$(tool $RANDOM)\ntool --delete ckpt", "would also run `tool --delete ckpt`"),
        ("N=$(python3 - <<<'import a')\npython3 - <<<'import b'", "would also run `python3 -`"),
        ("N=$(tool pick)\ntool --delete ckpt", "add --allow 'tool pick'"),
        ("echo > ckpt/new.jsonl; N=$(ls ckpt/*.jsonl)", "name those files"),
        ("tar xzf configs.tar", "add --allow 'tar xzf configs.tar'"),
    ],
)
def test_advice_lets_nothing_else_run(tmp_path, before, fix):
    [problem] = command_problems(Project(tmp_path, f"{before}\n{LAUNCH} n=$N").read())
    assert fix in problem.fix


def test_a_launch_that_does_not_show_itself_needs_its_allow(tmp_path):
    project = Project(tmp_path, "python3 go.py trainer.n_gpus_per_node=1", {"go.py": "import own"})
    [problem] = command_problems(project.read())
    assert "--allow 'python3 go.py'" in problem.fix
    assert list(command_problems(project.read(["python3 go.py"]))) == []


def test_a_config_that_is_removed_and_then_appended_to_starts_empty(tmp_path):
    script = f"rm -f own.yaml; echo 'a: 1' >> own.yaml; {LAUNCH} config=own.yaml"
    project = Project(tmp_path, script, {"own.yaml": "old: 9\n"})
    assert list(command_problems(project.read())) == []
    assert project.trial().verl.texts == {"own.yaml": "a: 1\n"}


def test_a_called_scripts_first_line_sets_its_options_and_an_evaluation_is_skipped(tmp_path):
    files = {"inner": f"#!/bin/bash -a\nOWN=1\n{LAUNCH}\n{LAUNCH} trainer.val_only=True"}
    trial = Project(tmp_path, "./inner", files).trial()
    assert (trial.exit_code, len(trial.launches), trial.verl.variables["OWN"]) == (0, 1, "1")
