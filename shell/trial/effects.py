"""Tell from a command's words which files it would change, and what else it would do."""

from __future__ import annotations

import re
from collections.abc import Sequence
from enum import Enum, auto

from .words import all_options, has_option, is_python, program_name, python_call, values_of
from .wrappers import innermost

_DOWNLOAD = re.compile(
    r"(wget|curl|aria2c|git (lfs )?clone|(hf|huggingface-cli|modelscope) download"
    r"|hdfs dfs -(get|copyToLocal))( |\Z)"
)
_SERVER = re.compile(r"serve|uvicorn|gunicorn|sandbox|--port\b", re.IGNORECASE)
_NEVER_SERVERS = ("ray", "tensorboard", "nvidia-smi", "nvitop", "watch", "sleep", "tail")
_WRITE_NO_FILE = (
    *("chmod", "chown", "kill", "killall", "pkill", "scancel", "sync", "mail", "sendmail"),
    *_NEVER_SERVERS,
)
_UPLOAD = re.compile(
    r"((hf|huggingface-cli|modelscope) (upload|login|auth)|swanlab"
    r"|wandb(?! (artifact get|pull|restore)))\b"
)
COPIERS = ("cp", "install", "ln", "mv", "rsync", "scp")
_DELETERS = ("rm", "rmdir", "unlink", "shred")
_INSTALLS = re.compile(
    r"(python\S* -m )?(pip[\d.]*|uv|conda|(micro)?mamba|apt(-get)?|yum|dnf|npm|poetry) "
    r"|python\S* setup\.py (install|develop)"
)
_ARCHIVES_OR_SENDS = re.compile(
    r"git (config|add|commit|diff|push|fetch|lfs install)|zip |tar (-?[a-z]*c[a-z]* |--create)"
    r"|hdfs dfs -put"
)
_COPIES_REMOTELY = re.compile(r"(aws s3|gsutil( -m)?|gcloud storage|rclone) (cp|copy|r?sync) ")
_EDITS_ITS_FOLDER = re.compile(
    r"git (checkout|switch|pull|apply|reset|restore|merge|stash)|patch\b"
)
_UNPACKS = re.compile(r"tar (-?[a-z]*x|--extract)|unzip ")


class Effect(Enum):
    """What a program does to the paths that it names."""

    MAKES_FOLDERS = auto()
    MAKES_FILES = auto()  # it leaves existing files as they are
    DOWNLOADS = auto()  # an existing file is assumed to match the download
    DELETES = auto()
    EDITS = auto()
    LINKS = auto()
    MOVES = auto()  # it edits its target, and deletes its sources
    UNKNOWN = auto()  # it may change anything, and most likely the paths that it names


def always_succeeds(words: Sequence[str]) -> bool:
    """Whether a skipped command counts as a success. The run's own Ray replaces the script's."""
    name, *arguments = _unwrapped(words)
    options = all_options(arguments)[0]
    if name in ("mkdir", "rm"):
        return has_option(options, "-p --parents" if name == "mkdir" else "-f --force")
    return name in ("ray", "sleep", "touch", "chmod", "sync")


def prints_nothing(words: Sequence[str]) -> bool:
    name, *arguments = _unwrapped(words)
    is_quiet = name in (*_DELETERS, "cp", "gzip", "ln", "mkfifo", "mv", "truncate")
    return is_quiet and not has_option(all_options(arguments)[0], "-v --verbose -c --stdout")


def only_deletes(words: Sequence[str]) -> bool:
    name, *arguments = _unwrapped(words)
    return name in _DELETERS or (name == "find" and "-delete" in arguments)


def edits_files(words: Sequence[str]) -> bool:
    """Whether the command is sure to change the content of its `changed_paths`."""
    name, *arguments = _unwrapped(words)
    is_in_place = any(re.match(r"-\w*i|--in-?place", word) for word in arguments)
    return name in (*COPIERS, "dd", "truncate") or (name in ("sed", "perl", "yq") and is_in_place)


def looks_like_server(words: Sequence[str]) -> bool:
    command = _unwrapped(words)
    return command[0] not in _NEVER_SERVERS and bool(_SERVER.search(" ".join(command)))


def may_write_files(words: Sequence[str]) -> bool:
    """Whether the command may create or change any file. A new folder does not count."""
    command = _unwrapped(words)
    return command[0] != "mkdir" and not _writes_nothing(command)


def _writes_nothing(command: Sequence[str]) -> bool:
    return command[0] in _WRITE_NO_FILE or bool(_UPLOAD.match(" ".join(command[:3])))


def changed_paths(words: Sequence[str]) -> list[str]:
    """List the paths that a command may change. For an unknown program, that is all it names."""
    command = _unwrapped(words)
    name, *arguments = command
    if _writes_nothing(command):
        return []
    if name in COPIERS:  # the target, and the name that each source would get if that is a folder
        options, sources = all_options(arguments, "-t --target-directory -e -m --exclude --include")
        folders = [] if name == "rsync" else values_of(options, "-t --target-directory")
        target = folders[-1] if folders else sources.pop() if sources[1:] else "."
        inside = [f"{target}/{source.rstrip('/').rpartition('/')[2]}" for source in sources]
        return [target, *inside, *(sources if name == "mv" else ())]
    if name == "dd":
        return [word[3:] for word in arguments if word.startswith("of=")]
    if name in ("sed", "perl"):
        options, operands = all_options(arguments, "-e --expression")
        return operands if values_of(options, "-e --expression") else operands[1:]
    if name == "zip" or (name == "tar" and re.match("-?[a-z]*c", "".join(arguments[:1]))):
        names = arguments[1:] if name == "tar" else arguments
        return [word for word in names if not word.startswith("-")][:1]
    if name == "mkdir":
        return all_options(arguments, "-m --mode")[1]
    if is_python(name):
        rest = python_call(command)[1]
        arguments = rest[2:] if rest[:1] in (["-m"], ["-c"]) else rest[1:]
    values = (word.partition("=")[2] if "=" in word else word for word in arguments)
    return [value for value in values if value and not value.startswith("-")]


def effect_of(words: Sequence[str]) -> tuple[Effect | None, list[str]]:
    """Say what a program does, and to which paths. None if no script or trainer could notice it."""
    name, line, paths = program_name(words[0]), _leading_words(words), changed_paths(words)
    writes_what_it_names = bool(changed_paths([*words, "FILE"]))
    if installs(words) or _ARCHIVES_OR_SENDS.match(line) or not (paths or writes_what_it_names):
        return None, []
    if name in ("mkdir", "touch"):
        return Effect.MAKES_FOLDERS if name == "mkdir" else Effect.MAKES_FILES, paths
    if only_deletes(words):
        return Effect.DELETES, found_by(words) if name == "find" else paths
    if _DOWNLOAD.match(" ".join(_unwrapped(words)[:3])):
        names = (url.rpartition("/")[2].partition("?")[0].removesuffix(".git") for url in paths)
        return Effect.DOWNLOADS, [*paths, *filter(None, names)]
    if _COPIES_REMOTELY.match(line):
        return Effect.DOWNLOADS, paths[-1:]
    if _EDITS_ITS_FOLDER.match(line):
        return Effect.EDITS, ["."]
    if _UNPACKS.match(line):
        folders = values_of(all_options(words[1:], "-C --directory -d")[0], "-C --directory -d")
        return Effect.EDITS, folders or ["."]
    if edits_files(words):
        return {"mv": Effect.MOVES, "ln": Effect.LINKS}.get(name, Effect.EDITS), paths
    return Effect.UNKNOWN, paths


def installs(words: Sequence[str]) -> bool:
    return bool(_INSTALLS.match(_leading_words(words)))


def _leading_words(words: Sequence[str]) -> str:
    return " ".join([program_name(words[0]), *(word[:100] for word in words[1:4])])


def found_by(words: Sequence[str]) -> list[str]:
    """Give glob patterns for the paths that a `find` command may list."""
    end = next((at for at, word in enumerate(words) if re.match(r"-..|[(!]", word)), len(words))
    roots = [word for word in words[1:end] if not word.startswith("-")] or ["."]
    names = [words[at + 1] for at, word in enumerate(words[:-1]) if word == "-name"]
    if not names or {"!", "-not", "-o", "-or"} & {*words}:
        names = ["*"]
    return [f"{root}/**/{names[0]}" for root in roots]


def _unwrapped(words: Sequence[str]) -> list[str]:
    first, *arguments = innermost(words)
    return [program_name(first), *arguments]
