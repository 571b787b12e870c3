"""The reader is held to bash itself, on scripts that this test writes."""

import os
import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st
from support.launches import read_script

from rlvram.frameworks.verl.scripts.reading import read_command
from rlvram.frameworks.verl.scripts.skipped import dependency_problems
from rlvram.protocols.errors import InputError
from rlvram.shell.unknown import UNKNOWN, skipped_mark

EXAMPLES = int(os.environ.get("RLVRAM_SHELL_EXAMPLES", "80"))
# Bash gets these as functions. To the reader they are programs, and so unknown.
STAND_INS = """
python3() { shift 2; printf '%s\\0' "$@" >&3; }
probe() { (( (SEED >> $1) & 1 )); }
ask() { echo $(( (SEED >> $1) & 3 )); }
tool() { ask $1; probe $1; }
nproc() { echo 3; }
pgrep() { (( $1 % 2 )); }
"""
START = "A=1 B=2 C=30; S=a/b.c T='x y'; L=(k.a=1 'k.b=2 3'); g() { S=$A$B; export C=4; }\n"
START += 'big() { [ "$1" -gt 2 ] || return; }\n'
LAUNCH = """
python3 -m verl.trainer.main_ppo "${L[@]}" n.a=$A n.b="$B" n.c=${C} "t.s=$S" t.t="$T" "$@"
"""
# In a form, <kind> stands for any form of that kind. The first of each kind holds no other.
FORMS = {
    "n": ["A", "B", "C"],
    "t": ["S", "T"],
    "digit": ["0", "1", "2", "3", "7"],
    "sum": [
        *("2", "<digit>", "<n>", "$<n>", "(<sum> + <sum>)", "<sum> * <digit>", "<sum> - <n>"),
        *("<sum> / 2", "<sum> % 3", "(<sum> > <sum>)", "(<sum> ? <sum> : <sum>)", "2 ** <digit>"),
        *("(<sum> && <n>++)", "(<sum> || (<n> = 5))", "${#S}", "-(<sum>)"),
    ],
    "number": [
        *("4", "<digit>", "$<n>", '"${<n>}"', "$((<sum>))", "${NONE:-<digit>}", "${GIVEN:-9}"),
        *("$(echo <number>)", "`expr $<n> + 1`", "${#L[@]}", "$#", "$(printf %d <number>)"),
        *("$(seq <digit> | wc -l)", "$(<test> && <n>=<number>; echo $<n>)", "<asked>"),
    ],
    "text": [
        *("p", "'q  r'", '"$<t>"', "$<t>", "<number>", "<text><text>", '"${<t>%.*}"', "a\\ b"),
        *("${<t>##*/}", '"${<t>/b/<digit>}"', "${<t>//[ax]/_}", "${<t>^^}", "${<t>:1:2}", "''"),
        *('"${<t>:+z}"', '"${<t>:-e f}"', '"$(basename "d/$<t>x")"', '"$(dirname "d/$<t>")"'),
        *('"${1:-none}"', '"$*"', '"${L[0]}"', '"$(echo "u$<t>" | tr a-z A-Z)"', '"$(f)"'),
        '"$(printf \'%s-%02d\' "$<t>" 3)"',
    ],
    "test": [
        *("true", "false", "[ <number> -gt <number> ]", '[ "$<t>" = "$<t>" ]', '[ -n "$<t>" ]'),
        *("[[ $<t> == a* ]]", '[[ -z $<t> || $<n> -lt 3 && ! $<t> != "x y" ]]', "((<sum>))"),
        *("! [ $<n> -eq 1 ]", "{ <test> && <test>; }", "{ <test> || <test>; }", "f", "<probed>"),
        *("test $<n> -le 2 -o $<n> -ne 2", "[[ $<t> =~ ^[a-z]/(b|c) ]]", "(exit <digit>)"),
        *("! f", "! big <number>", "big <number>", "! { <test>; }", "! ( <test> )", "! ! big 2"),
        *("! <n>=<digit>", "time ! big <digit>", "! echo | big <digit>", "[[ ${<n>:=1} -gt 2 ]]"),
    ],
    "override": ["k.a=5", "k.b=<number>", 'k.c="$<t>"', "k.d=<digit>", "k.{e,f}=1"],
    "statement": [
        *(":", "<n>=<number>", "<t>=<text>", "<t>+=<text>", "((<n> += <sum>))", "let <n>++"),
        *("L+=(<override>)", "L=(<override> <override>)", "set -- <override>", "shift"),
        *("export <n>=<number>", "declare <t>=<text>", "<block>", "( <block>\n)", "f", "f <text>"),
        *("<test> && <n>=<number>", "<test> || L+=(<override>)", "{ <block>; } | cat"),
        *("if <test>; then <block>; fi", "if <test>\nthen <block>; else <block>; fi"),
        "if <test>; then <block>; elif <test>; then <block>; else <block>; fi",
        "case <text> in a*|1) <block>;; 'x y') <block> ;& 2) <block>;; *) <block>;; esac",
        "case $<n> in [12]) <block> ;;& ?) <block>;; esac",
        "for <n> in 1 <number> 3; do <test> && continue; <block>; <test> && break; done",
        "for x in {1..3}; do <block>; done",
        "for ((i = 0; i < 2; i++)); do <n>=$((<sum> + i)); done",
        "while ((A > 0 && A < 6)); do A=$((A + 1)); <test> && break; ((A > 0)) || break; done",
        *("read -r <t> <t> <<< <text>", "IFS=/ read -r <t> <t> <<< <text>", "<n>=7 g"),
        *('eval "<n>=\\$<n>"', "printf -v <t> %s <text>", "echo <text>", "echo <text> >&2"),
        *("let <n>*=2", "let <n>=<n>*2 <n>+=1", "time <n>=<number>", "time -p g", "! f"),
        *("echo <digit> > count; <n>=$(cat count)", "echo <n>=<digit> > made; . ./made"),
        "{ read -r <t> <<END\n$<t> '$<n>'\nEND\n}",
    ],
    "block": [":", "<statement>", "<statement>; <statement>", "<statement>\n<statement>"],
    "inner": ["<n>=<digit>", "local <n>=<digit>", "<test> && return <digit>", "<statement>"],
}
KNOWN = {"asked": ["5"], "probed": ["true"]}
UNKNOWNS = {"asked": ["$(ask <digit>)"], "probed": ["probe <digit>"], "test": ["<probed>"] * 6}
# A trial skips `tool`. It runs nproc and pgrep, whose answers the reader does not know either.
SKIPPED = {
    "asked": ["$(nproc)", "$(tool <digit>)", "$(tool <digit> | cat)", "$(tool 1 | tr 0 5)"],
    "probed": ["pgrep <digit>", "tool <digit>", "tool <digit> | grep -q 1"],
    "test": ["<probed>"] * 16,
    "number": ["<asked>"] * 6,
    "sum": ["<asked>"] * 2,
    "statement": [
        *("<n>=<asked>", "<n>=$((<asked> * <asked>))", "<probed>; <n>=$?", "<n>=$(nproc)"),
        *("tool <digit> > count; <n>=$(head -n 1 count)", "read -r <n> < <(tool <digit>)"),
        *("echo 1 > count; <test> && echo 2 > count; <n>=$(< count)", "<t>=${<t>/a/<asked>}"),
        "for x in 1 2; do <probed> && break; <block>; <probed> || continue; <block>; done",
    ],
}


@st.composite
def scripts(draw, more_forms):
    forms = {kind: FORMS.get(kind, []) + more_forms.get(kind, []) for kind in FORMS | more_forms}
    random = draw(st.randoms(use_true_random=True))

    def written(kind, depth, may_call):
        choices = forms[kind] if depth or kind in ("n", "t", "digit") else forms[kind][:1]
        form = random.choice([each for each in choices if may_call or not calls_f(each)])
        for inner in forms:
            while f"<{inner}>" in form:
                form = form.replace(f"<{inner}>", written(inner, max(depth - 1, 0), may_call), 1)
        return form

    body = "\n".join(written("inner", 3, False) for _ in range(3))
    lines = "\n".join(written("statement", 4, True) for _ in range(draw(st.integers(1, 8))))
    return f"{START}f() {{\n{body}\necho 8\n}}\n{lines}{LAUNCH}"


def calls_f(form):
    return "f" in form.replace("$(f)", " f ").split()


ENVIRONMENT = {"PATH": os.environ["PATH"], "GIVEN": "6"}
ARGUMENTS = ["k.z=1", "k.y=2"]
SEEDS = [0, 0b10000101, 0b1010, 511]


def run_by_bash(folder, script, seeds):
    """verl's arguments, with each answer of the unknown programs."""
    path = folder / "run.sh"
    path.write_text(script)
    (folder / "stand_ins").write_text(STAND_INS + "exec 3>&1 >/dev/null 2>&1")
    return [
        subprocess.run(
            ["bash", path, *ARGUMENTS],
            env=ENVIRONMENT | {"BASH_ENV": str(folder / "stand_ins"), "SEED": str(seed)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=20,
            cwd=folder,
        )
        .stdout.decode()
        .split("\0")[:-1]
        for seed in seeds
    ]


def both(folder, script, seeds):
    """What the reader says, and what bash does."""
    real = run_by_bash(folder, script, seeds)
    try:
        return read_script(folder / "run.sh", ENVIRONMENT, ARGUMENTS).arguments, real
    except InputError:
        if any(real):
            raise
        return [], real


@settings(max_examples=EXAMPLES, derandomize=True, deadline=None, database=None)
@given(script=scripts(KNOWN))
def test_without_unknown_programs_the_arguments_are_those_of_bash(tmp_path_factory, script):
    read, [real] = both(tmp_path_factory.mktemp("exact"), script, [0])
    assert read == real


@settings(max_examples=EXAMPLES, derandomize=True, deadline=None, database=None)
@given(script=scripts(UNKNOWNS))
def test_with_unknown_programs_each_value_is_right_or_unknown(tmp_path_factory, script):
    read, runs = both(tmp_path_factory.mktemp("sound"), script, SEEDS)
    settings_read = dict(
        word.partition("=")[::2] for word in read if "=" in word or UNKNOWN in word
    )
    has_unknown_key = any(UNKNOWN in key for key in settings_read)
    for real in filter(None, runs):
        real_settings = dict(word.partition("=")[::2] for word in real if "=" in word)
        for key in real_settings.keys() | settings_read.keys():
            value = settings_read.get(key)
            is_unknown = UNKNOWN in key + (value or "")
            is_open = has_unknown_key and not key.startswith(("n.", "t."))
            assert is_unknown or is_open or value == real_settings.get(key), key


@settings(max_examples=EXAMPLES // 2, derandomize=True, deadline=None, database=None)
@given(script=scripts(SKIPPED))
def test_an_argument_that_varies_with_a_skipped_command_asks_for_it(tmp_path_factory, script):
    folder = tmp_path_factory.mktemp("skipped")
    runs = [
        dict(word.partition("=")[::2] for word in words)
        for words in filter(None, run_by_bash(folder, script, SEEDS))
    ]
    varying = {key for run in runs for key in run if len({each.get(key) for each in runs}) > 1}
    if varying:
        read = read_command(["bash", "run.sh", *ARGUMENTS], folder, ENVIRONMENT)
        assert {"--allow 'tool" in each.fix for each in dependency_problems(read)} == {True}
        words = [word for start in read.trial.starts for word in start.arguments]
        blamed = {word.partition("=")[0] for word in words if skipped_mark(word)}
        assert {key for key in varying if key.startswith(("n.", "t."))} <= blamed
