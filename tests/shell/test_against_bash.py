"""The reader is held to bash itself, on scripts that this test writes."""

import os
import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from rlvram.protocols.errors import InputError
from rlvram.protocols.shell.unknown import UNKNOWN
from rlvram.protocols.verl.launch_script import read_script

EXAMPLES = int(os.environ.get("RLVRAM_SHELL_EXAMPLES", "80"))
# Bash gets these as functions. To the reader they are programs, and so unknown.
STAND_INS = """
python3() { shift 2; printf '%s\\0' "$@" >&3; }
probe() { (( (SEED >> $1) & 1 )); }
ask() { echo $(( (SEED >> $1) & 3 )); }
"""
START = "A=1 B=2 C=30; S=a/b.c T='x y'; L=(k.a=1 'k.b=2 3'); g() { S=$A$B; export C=4; }\n"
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
        "{ read -r <t> <<END\n$<t> '$<n>'\nEND\n}",
    ],
    "block": [":", "<statement>", "<statement>; <statement>", "<statement>\n<statement>"],
    "inner": ["<n>=<digit>", "local <n>=<digit>", "<test> && return <digit>", "<statement>"],
}


@st.composite
def scripts(draw, has_unknowns):
    forms = FORMS | {
        "asked": ["$(ask <digit>)"] if has_unknowns else ["5"],
        "probed": ["probe <digit>"] if has_unknowns else ["true"],
    }
    if has_unknowns:
        forms["test"] = forms["test"] + ["<probed>"] * 6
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


def both(folder, script, seeds):
    """What the reader says, and what bash does with each answer of the unknown programs."""
    path = folder / "run.sh"
    path.write_text(script)
    (folder / "stand_ins").write_text(STAND_INS + "exec 3>&1 >/dev/null 2>&1")
    environment = {"PATH": os.environ["PATH"], "GIVEN": "6"}
    real = [
        subprocess.run(
            ["bash", path, "k.z=1", "k.y=2"],
            env=environment | {"BASH_ENV": str(folder / "stand_ins"), "SEED": str(seed)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=20,
            cwd=folder,
        )
        .stdout.decode()
        .split("\0")[:-1]
        for seed in seeds
    ]
    try:
        return read_script(path, environment, ["k.z=1", "k.y=2"]).arguments, real
    except InputError:
        if any(real):
            raise
        return [], real


@settings(max_examples=EXAMPLES, derandomize=True, deadline=None, database=None)
@given(script=scripts(has_unknowns=False))
def test_without_unknown_programs_the_arguments_are_those_of_bash(tmp_path_factory, script):
    read, [real] = both(tmp_path_factory.mktemp("exact"), script, [0])
    assert read == real


@settings(max_examples=EXAMPLES, derandomize=True, deadline=None, database=None)
@given(script=scripts(has_unknowns=True))
def test_with_unknown_programs_each_value_is_right_or_unknown(tmp_path_factory, script):
    read, runs = both(tmp_path_factory.mktemp("sound"), script, [0, 0b10000101, 0b1010, 511])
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
