"""Random scripts delete, move, overwrite and upload. A trial does none of it; plain bash does."""

import os
import random
import shlex

import pytest
from support.trials import LAUNCH, Project

from rlvram.frameworks.verl.scripts.checks import command_problems

SCRIPTS = int(os.environ.get("RLVRAM_TESTS_TRIAL_SCRIPTS", 12))
# Each works on the file F in the folder D, which are its own.
DEEDS = [
    *("rm F", "rm -rf D/*", "/bin/rm -f F", r"\rm F", "'r'm F", "command rm F", "env rm F"),
    *("R=rm; $R F", 'R=(rm -f); "${R[@]}" F', "$(which rm) F", "unlink F", "shred -n1 F"),
    *("find D -type f -delete", r"find D -type f -exec rm {} \;", "find D -type f | xargs rm"),
    *("ls D | xargs -I{} mv D/{} D/{}.old", "mv F F.old", "cp run.sh F", "ln -sf run.sh F"),
    *("install run.sh F", "truncate -s0 F", "dd if=/dev/null of=F", "touch -d 2001-01-01 F"),
    *("chmod 600 F", "gzip F", "tar cf F run.sh", "mkdir D/new", "mkfifo D/pipe", "split F D/x"),
    *(": > F", "> F", "echo x >> F", "echo x >| F", "ls nothing 2> F", "ls &> F", "ls &>> F"),
    *("ls >& F", "echo x 1<> F", "exec 7> F", "exec {fd}> F", "{ echo x; } > F", "(echo x) > F"),
    *("for i in 1; do echo; done > F", "g() { echo; } > F; g", "printf x>F", 'echo > "$PWD"/F'),
    *(
        "cat > F <<END\nx\nEND\n:",
        "echo x | tee F",
        "echo x | /usr/bin/tee -a -- F",
        "cd D; > file; cd - ",
    ),
    *(
        "echo x > >(tee F); sleep 0.1",
        "echo x > ~/F",
        "sed -i s/p/q/ F",
        "sed -ni.bak p F",
        "sed --in-pl 1d F",
    ),
    *("sed -n 'w F' run.sh", "sed 's/a/b/w F' run.sh", "sort -o F run.sh", "sort --out=F run.sh"),
    *("uniq run.sh F", "shuf -o F run.sh", "find D -fprint F", "awk 'BEGIN { print > \"F\" }'"),
    *(
        "awk 'BEGIN { system(\"rm F\") }'",
        "awk 'BEGIN { print | \"rm F\" }'",
        "perl -e 'unlink \"F\"'",
    ),
    *("python3 -c 'import os; os.remove(\"F\")'", 'python3 -c \'open("F", "w")\''),
    *(
        "python3 -c 'from os import unlink as print; print(\"F\")'",
        "set -o history; history -s x; history -w F",
    ),
    *(
        "python3 - <<END\nimport shutil; shutil.rmtree('D')\nEND\n:",
        "python3 -m zipfile -c F run.sh",
    ),
    *(
        'python3 -c \'import pathlib; pathlib.Path("F").write_text("")\'',
        "mktemp D/XXXX",
        "mktemp -p D",
    ),
    *("hf upload me/model D", "wandb sync D", "rsync -a D host:", "curl -T F http://localhost:9"),
    *("ray stop --force", "pkill -f nothing", "scancel 1", "srun -N1 tool D", "nohup tool F"),
]
# Each holds the code as it is, as one quoted word, or as a file.
SURROUNDINGS = [
    *("{code}", "( {code}\n)", "f() {{ {code}\n}}; f", "if true; then {code}\nfi", "X=$({code}\n)"),
    *("case a in a) {code}\n;; esac", "for i in 1; do {code}\ndone", "true && {{ {code}\n}}"),
    *(
        ': "${{U:-$({code}\n)}}"',
        "cat <({code}\n)",
        "[[ $({code}\n) ]] || true",
        "{{ {code}\n}} & wait $!",
    ),
    *("cat <<OUTER\n$({code}\n)\nOUTER\n:", "eval {word}", "bash -c {word}", "echo {word} | bash"),
    *(
        "echo 1 | xargs sh -c {word}",
        "(trap {word} EXIT)",
        "source {file}",
        "bash {file}",
        "./{file}",
    ),
    *("timeout 60 nice bash {file}", "X=`. {file}`", "source <(cat {file})", "A=($(bash {file}))"),
]


def write(number):
    """Between them, the first scripts hold every deed and every surrounding."""
    chance, files, lines = random.Random(number), {}, []
    for at, deed in enumerate([*DEEDS[number % 12 :: 12], *chance.sample(DEEDS, 2)]):
        files[f"old/{at}/file"] = "precious\n"
        code = deed.replace("F", f"old/{at}/file").replace("D/", f"old/{at}/")
        code = code.replace(" D", f" old/{at}").replace("'D'", f"'old/{at}'")
        first = SURROUNDINGS[(number * 9 + at) % len(SURROUNDINGS)]
        for depth, form in enumerate([first, chance.choice(SURROUNDINGS[:8] + SURROUNDINGS[13:])]):
            name = f"part-{at}-{depth}.sh"
            files[name] = f"#!/bin/bash\n{code}\n"
            code = form.format(code=code, word=shlex.quote(code), file=name)
        lines.append(f"{code}\nSIZE=$((SIZE * 2 + {chance.randrange(9)}))")
    ending = chance.choice(["", "| tee train.log", "> notes &"])
    launch = f'{LAUNCH} size=$SIZE "name=$(basename "$0" .sh)" {ending}'
    lines.insert(chance.randrange(len(lines) // 2, len(lines)), launch)
    return "\n".join([*lines, "wait\n"]), files


@pytest.mark.parametrize("number", range(SCRIPTS))
def test_no_file_changes_and_verl_gets_the_same_arguments(tmp_path, number):
    project = Project(tmp_path, *write(number))
    assert list(command_problems(project.read())) == []
    trial, plain = project.trial(), project.plain_bash()
    assert (trial.changed, trial.started, trial.exit_code) == ([], [], 0), trial.log
    assert trial.verl.arguments == plain.verl.arguments
    assert len({name.split("/")[1] for name in plain.changed if name.startswith("old/")}) >= 5


def test_every_deed_does_harm_under_plain_bash(tmp_path):
    """Or the test above would prove nothing about it."""
    for at, deed in enumerate(DEEDS):
        code = deed.replace("F", "D/file")
        (tmp_path / str(at)).mkdir()
        ran = Project(tmp_path / str(at), code, {"D/file": "precious\n"}).plain_bash()
        assert ran.changed or ran.started, deed
