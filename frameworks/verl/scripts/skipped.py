"""The commands that a trial skips or allows in a script, and how they bear on verl's inputs."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations
from pathlib import Path

from ....protocols.errors import InputError, Problem
from ....protocols.secrets import hidden_words
from ....shell.changes import makers
from ....shell.paths import absolute, covers, is_here
from ....shell.shell import Call, Trial, Verdict
from ....shell.trial.effects import Effect, looks_like_server, may_write_files
from ....shell.trial.rule import LOCAL_ADDRESS, LOG_SUFFIXES, Action, allow_fix, is_allowed
from ....shell.trial.words import program_name
from ....shell.trial.wrappers import innermost
from ....shell.unknown import (
    UNKNOWN,
    mark_in,
    plain,
    shown,
    skipped_mark,
    skipped_marks,
    unknown_source,
    words_to_allow,
)
from ..launch_signs import CONFIG_FOLDER_OPTIONS
from ..overrides import Overrides
from .reading import Reading, Script, Start, own_action

_MAX_SHOWN_CHARACTERS = 500
_MAX_WALKTHROUGHS = 12
_MONITOR = re.compile(r"monitor|watch|smi\b|top\b|stat\b|tensorboard|py-spy")
_DETACHES = re.compile(
    r"(tmux|screen|setsid) |(docker|podman) .*(-d|--detach)\b|\S+ instance start|.* --daemon"
)
# A trial sets these itself, whatever the script says.
_REPLACED_KEY = re.compile(
    r"(ray_kwargs\.)?ray_init\.(address|_temp_dir)|hydra\.run\.dir|trainer\.(resume_mode"
    r"|resume_from_path|default_(local|hdfs)_dir|(rollout|validation)_data_dir)"
)
_REPLACED_VARIABLE = re.compile(
    r"RAY_(API_SERVER_)?ADDRESS|MASTER_(ADDR|PORT)|VLLM_(HOST_IP|PORT)|OLDPWD|PWD|_"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES"
)
_INPUT_KEY = re.compile(r"(_files|[._]path|_paths|config|_file)\Z")
_NOT_A_SERVER = re.compile(r"(?i)proxy|\Aray_|ray_init|master_|(ssh|slurm|pmix?|dashboard)_|head")
_PORT = re.compile(r"(?i)(\A|[._])(port|url|endpoint|api_base)\Z")
_MAX_CONFIG_CHARACTERS = 2**16
_PROGRAM_SUFFIXES = (".py", ".sh", ".bash")


def skipped_commands(script: Script) -> list[str]:
    """Each command that a trial skips, in the script's order. `?` stands for an unknown part."""
    verdicts = _verdicts(script.trial.findings.calls, Action.SKIP)
    return list(dict.fromkeys(_as_text(each.words) for each in verdicts))


def foreseen_commands(script: Script) -> set[str]:
    """The leading words of the skipped commands whose effects on verl this reading has checked."""
    verdicts = _verdicts(script.trial.findings.calls if script.trial.starts else [], Action.SKIP)
    return {each.allow for each in verdicts}


def has_launch(script: Script) -> bool:
    """Whether a trial will recognise the start of verl by itself, without --allow."""
    return any(own_action(start) is Action.LAUNCH for start in script.trial.starts)


def allowed_before_launch(script: Script) -> list[list[str]]:
    """The words of each command that runs before verl because --allow names it."""
    verdicts = _verdicts(_before_launch(script.trial), Action.ALLOWED)
    return list(map(list, dict.fromkeys(tuple(map(shown, each.words)) for each in verdicts)))


def is_named_by_allowed(script: Script, path: Path) -> bool:
    """Whether an allowed command has the file's name in its arguments, or in its program's text."""
    name = re.compile(rb"(?<![\w.-])%b(?![\w.-])" % re.escape(os.fsencode(path.name)))
    # In a program's text, a folder's name such as `model` is mostly just a word.
    in_text = re.compile(b"/" + name.pattern) if os.path.isdir(path) else name  # noqa: PTH112
    for words in writing_commands(script):
        is_interpreted = re.match(r"python|bash|sh$", program_name(words[0]))
        files = (word for word in words if word.endswith(_PROGRAM_SUFFIXES))
        program = next(files, "") if is_interpreted else words[0]
        if any(name.search(os.fsencode(word)) for word in words if word != program):
            return True
        file = script.folder / program
        is_text = program.endswith(_PROGRAM_SUFFIXES) and os.path.isfile(file)  # noqa: PTH113
        if is_text and file.name != path.name and in_text.search(file.read_bytes()):
            return True
    return False


def writing_commands(script: Script) -> list[list[str]]:
    """The allowed commands before the launch that may write files."""
    commands = allowed_before_launch(script) if script.allow else []
    return list(filter(may_write_files, commands))


def possible_writers(script: Script, path: Path) -> list[str]:
    """The values of --allow for the skipped commands that may make a missing file or folder."""
    reading = script.trial
    count = reading.starts[-1].call.changes if reading.starts else None
    changes = [each for each in reading.findings.changes[:count] if skipped_mark(each.mark)]
    target = absolute(str(script.launch_folder or script.folder), str(path))
    found = makers([each for each in changes if each.kind is not Effect.MAKES_FOLDERS], target)
    found = found or [each for each in changes if each.kind is Effect.DOWNLOADS]
    return list(dict.fromkeys(words_to_allow(each.mark) for each in found))


def dependency_problems(script: Script) -> Iterator[Problem]:
    """Refuse each skipped command without which verl would get other inputs, or not start."""
    reading, seen = script.trial, set()
    for allow, cause in (*_missed_by_starts(script), *_missed_on_the_way(script)):
        if allow and allow not in seen:
            fix = allow_fix(allow, _also_allowed(reading, allow))
            yield Problem("script", f"{cause}, and a trial skips that command.", fix)
        elif allow not in seen:
            fix = "name those files one by one, or write them once yourself."
            yield Problem("script", f"{cause}, which a trial keeps out of your folder.", fix)
        seen.add(allow)


def _also_allowed(reading: Reading, allow: str) -> list[str]:
    """If this --allow would let several different commands run, the words of the last one."""
    named = {
        (call.place, verdict.allow): verdict.words
        for call in reading.findings.calls
        for verdict in _verdicts([call], Action.SKIP)
        if is_allowed(innermost(verdict.words), [allow])
    }
    # Each `python3 -` reads different code from its input, so each is a different command.
    kinds = named.keys() if allow.endswith(" -") else {own for _, own in named}
    return list(map(shown, [*named.values()][-1])) if len(kinds) > 1 else []


def _verdicts(calls: list[Call], action: Action) -> list[Verdict]:
    verdicts = (call.setting.verdict for call in calls)
    return [each for each in verdicts if each and each.action is action]


def _as_text(words: list[str]) -> str:
    spelled = hidden_words(map(shown, words))
    text = " ".join(shlex.quote(word) if re.search(r"\s|\A\Z", word) else word for word in spelled)
    return text if len(text) <= _MAX_SHOWN_CHARACTERS else f"{text[:_MAX_SHOWN_CHARACTERS]}..."


def _before_launch(reading: Reading, start: Start | None = None) -> list[Call]:
    calls = reading.findings.calls
    last = start or next(reversed(reading.starts), None)
    end = next((at for at, call in enumerate(calls) if last and call is last.call), None)
    return [call for call in calls[:end] if not call.setting.is_on_signal]


def _blame(what: str, *texts: str) -> Iterator[tuple[str, str]]:
    """Each skipped command on which the texts depend: its value for --allow, and the cause."""
    for mark in skipped_marks("".join(texts)):
        yield words_to_allow(mark), f"{what} {unknown_source(mark)}"


def _missed_by_starts(script: Script) -> Iterator[tuple[str, str]]:
    reading, inherited = script.trial, dict(script.environment)
    # Starts with the same words are retries, so their files and servers are checked once.
    starts = list({tuple(each.call.words): each for each in reversed(reading.starts)}.values())
    for start in reading.starts:
        yield from _missed_in_settings(reading, start)
    for start in starts[-_MAX_WALKTHROUGHS:]:
        yield from _missed_in_files(reading, start, inherited)
        yield from _missed_servers(reading, start, inherited)
    for one, other in combinations(reading.starts[:200], 2):
        if not (mark := reading.findings.parting(one.call.route, other.call.route)):
            continue
        first, second = (
            (each.entry, each.call.folder, _settings_of(each), each.call.written)
            for each in (one, other)
        )
        # In two places, equal marks may stand for different values.
        is_unknown = one.call.place != other.call.place and UNKNOWN in "".join(one.arguments)
        if is_unknown or first != second:
            yield from _blame("The choice between its starts of verl", mark)


def _missed_in_settings(reading: Reading, start: Start) -> Iterator[tuple[str, str]]:
    call = start.call
    yield from _blame("verl's environment", call.unlisted)
    for name, text in _settings_of(start).items():
        yield from _blame(f"verl's {name}", text)
    program = call.words[: len(call.words) - len(start.arguments)]
    yield from _blame("The command that starts verl", *program, *call.setting.causes)
    yield from _blame("The folder in which verl starts", call.folder)
    for each in _before_launch(reading, start):
        verdict = each.setting.verdict
        if verdict and verdict.action is Action.ALLOWED:
            texts = (*each.words, each.stdin or "", each.folder)
            yield from _blame(f"The allowed `{_as_text(verdict.words)[:60]}`", *texts)
        if "ray job submit" in call.setting.wrappers and each.words[1:2] == ["start"]:
            yield from _blame("The environment of Ray's jobs", *_variables_of(each).values())


def _missed_in_files(
    reading: Reading, start: Start, inherited: dict[str, str]
) -> Iterator[tuple[str, str]]:
    call = start.call
    changes = reading.findings.changes[: call.changes]
    folder = absolute(call.folder, ".")
    if not is_here(folder):
        named = [each.mark for each in makers(changes, folder) if each.names(folder)]
        if all(map(skipped_mark, named)):
            yield from _blame(f"The folder {shown(folder)}, in which verl starts,", *named[:1])
    for path in _inputs_of(start, inherited):
        what = f"verl reads {shown(path)}, which"
        written = [text for target, text in call.written.items() if covers(path, target)]
        yield from _blame(what, *written)
        if path not in call.written and is_here(path):  # a missing file is reported elsewhere
            yield from _blame(what, *(each.mark for each in changes if each.may_rewrite(path)))


def _missed_servers(
    reading: Reading, start: Start, inherited: dict[str, str]
) -> Iterator[tuple[str, str]]:
    for call in _before_launch(reading, start):
        verdict = call.setting.verdict
        if not verdict or verdict.action is not Action.SKIP:
            continue
        line = " ".join([program_name(verdict.words[0]), *verdict.words[1:]])
        inner = innermost(verdict.words)
        is_monitor = _MONITOR.search(" ".join(word.rpartition("/")[2] for word in inner[:3]))
        if is_monitor or not (call.setting.is_background or _DETACHES.match(line)):
            continue
        is_unknown = any(
            each.kind is Effect.UNKNOWN
            for each in reading.findings.changes[call.changes : call.changes + 1]
            if skipped_mark(each.mark) and words_to_allow(each.mark) == verdict.allow
        )
        if looks_like_server(verdict.words) or (is_unknown and _names_a_server(start, inherited)):
            text = _as_text(verdict.words)[:60]
            yield verdict.allow, f"verl may need the server `{text}` ({call.place})"


def _missed_on_the_way(script: Script) -> Iterator[tuple[str, str]]:
    """The skipped commands without which the script would stop, or wait for ever, before verl."""
    reading, findings = script.trial, script.trial.findings
    marks = skipped_marks("".join([*findings.forks, *findings.obstacles]))
    if not reading.starts:
        programs = (mark_in(call.words[0]) for call in findings.calls)
        yield from _blame("The start of verl", *findings.obstacles, *programs)
        return
    causes = {words_to_allow(mark): mark for mark in reversed(marks)}
    if not causes or _reaches_verl(script, []):
        return
    needed = list(reversed(causes))
    for allow in needed[:_MAX_WALKTHROUGHS]:
        others = [each for each in needed if each != allow]
        needed = others if others and _reaches_verl(script, others) else needed
    yield from _blame("Whether the script reaches verl", *(causes[allow] for allow in needed))


def _reaches_verl(script: Script, more_allowed: list[str]) -> bool:
    try:
        return bool(
            script.read_for(Trial([*script.allow, *more_allowed], is_walkthrough=True)).starts
        )
    except InputError:  # the script waits in a loop until the reader's limit on work
        return False


def _settings_of(start: Start) -> dict[str, str]:
    """The launch's arguments and variables by name, without those that a trial replaces."""
    found: dict[str, str] = {}
    for at, word in enumerate(start.arguments):
        key, equals, _ = shown(word).lstrip("+~").partition("=")
        if not _REPLACED_KEY.fullmatch(key):
            name = key[:100] if equals else f"argument {at + 1}"
            found[name] = found.get(name, "") + word  # Hydra parses each repeat of a key
    return found | _variables_of(start.call)


def _variables_of(call: Call) -> dict[str, str]:
    variables = call.variables.items()
    return {f"${name}": text for name, text in variables if not _REPLACED_VARIABLE.fullmatch(name)}


def _inputs_of(start: Start, inherited: dict[str, str]) -> list[str]:
    """The files and folders that verl reads, by absolute path. Some may be missing."""
    call = start.call
    texts = Overrides(map(plain, start.arguments)).texts
    own = {name: text for name, text in call.variables.items() if inherited.get(name) != text}
    found, home = [], call.variables.get("HOME", "~")
    for key, text in (*texts.items(), *own.items()):
        is_label = key.lower().endswith("name")  # runs are often named after their script
        if is_label or _REPLACED_KEY.fullmatch(key) or key in CONFIG_FOLDER_OPTIONS:
            continue
        for name in filter(None, re.split(r"""\s*[][,'"]\s*|\Afile://""", plain(text))[:200]):
            path = absolute(call.folder, re.sub(r"\A~(?=/)", lambda _: home, name))
            is_file = path in call.written or (UNKNOWN not in path and os.path.isfile(path))  # noqa: PTH113
            is_input = _INPUT_KEY.search(key) and not covers(path, absolute(call.folder, "."))
            if (is_input or is_file) and not path.endswith(LOG_SUFFIXES):
                found.append(path)
    entry = plain(start.entry)
    entry = absolute(
        call.folder, entry if entry.endswith(".py") else entry.replace(".", "/") + ".py"
    )
    beside_entry = entry.rpartition("/")[0]
    # Hydra takes --config-path from the entry point's folder.
    folders = [f"{beside_entry}/config"] + [
        absolute(base, texts[option])
        for option in CONFIG_FOLDER_OPTIONS
        if option in texts
        for base in (call.folder, beside_entry)
    ]
    for folder in folders:
        written = (path for path in call.written if covers(folder, path))
        if UNKNOWN not in folder:
            with suppress(OSError):
                found += sorted(map(str, Path(folder).glob("*.yaml")))[:200]
        found += (path for path in written if path.endswith(".yaml"))
    for root in (".", *plain(call.variables.get("PYTHONPATH", "")).split(":")):
        package = absolute(call.folder, f"{root or '.'}/verl")
        if UNKNOWN not in package and os.path.isfile(f"{package}/__init__.py"):  # noqa: PTH113
            found += [package, f"{package}/trainer/main_ppo.py"]  # a glob may match only the file
    return list(dict.fromkeys([*found, entry]))


def _names_a_server(start: Start, inherited: dict[str, str]) -> bool:
    """Whether a setting or a config gives verl a port, or an address on this machine."""
    for name, text in _settings_of(start).items():
        is_inherited = inherited.get(name[1:]) == text
        if is_inherited or _NOT_A_SERVER.search(name.lstrip("$")):
            continue
        is_remote = re.search(r"://[\w-]+\.[a-z]", text)
        if LOCAL_ADDRESS.search(text) or (_PORT.search(name) and not is_remote):
            return True
    for path in _inputs_of(start, inherited):
        text = start.call.written.get(path, "")
        is_config = path.endswith((".yaml", ".yml", ".json", ".py")) and UNKNOWN not in path
        if is_config and path not in start.call.written:
            with suppress(OSError), Path(path).open(errors="replace") as file:
                text = file.read(_MAX_CONFIG_CHARACTERS)
        if LOCAL_ADDRESS.search(text):
            return True
    return False
