"""What a skipped command would have done, as far as its words tell."""

from __future__ import annotations

import re
from collections.abc import Sequence

from .words import all_options, has_option, is_python, program_name, python_call, values_of
from .wrappers import innermost

_DOWNLOAD = re.compile(
    r"(wget|curl|aria2c|git (lfs )?clone|(hf|huggingface-cli|modelscope) download"
    r"|hdfs dfs -(get|copyToLocal))( |\Z)"
)
_SERVER = re.compile(r"serve|uvicorn|gunicorn|sandbox|--port\b", re.IGNORECASE)
_NEVER_SERVE_VERL = ("ray", "tensorboard", "nvidia-smi", "nvitop", "watch", "sleep", "tail")
_WRITE_NO_FILE = (
    *("chmod", "chown", "kill", "killall", "pkill", "scancel", "sync", "mail", "sendmail"),
    *_NEVER_SERVE_VERL,
)
_UPLOAD = re.compile(r"((hf|huggingface-cli|modelscope) (upload|login|auth)|wandb|swanlab)\b")
COPIERS = ("cp", "install", "ln", "mv", "rsync", "scp")
_DELETERS = ("rm", "rmdir", "unlink", "shred")


def always_succeeds(words: Sequence[str]) -> bool:
    """Whether the command may be taken to succeed. The run's own Ray stands in for the script's."""
    name, *arguments = _plain(words)
    options = all_options(arguments)[0]
    if name in ("mkdir", "rm"):
        return has_option(options, "-p --parents" if name == "mkdir" else "-f --force")
    return name in ("ray", "sleep", "touch", "chmod", "sync")


def prints_nothing(words: Sequence[str]) -> bool:
    name, *arguments = _plain(words)
    is_quiet = name in (*_DELETERS, "cp", "gzip", "ln", "mkfifo", "mv", "truncate")
    return is_quiet and not has_option(all_options(arguments)[0], "-v --verbose -c --stdout")


def is_download(words: Sequence[str]) -> bool:
    return bool(_DOWNLOAD.match(" ".join(_plain(words)[:3])))


def only_deletes(words: Sequence[str]) -> bool:
    name, *arguments = _plain(words)
    return name in _DELETERS or (name == "find" and "-delete" in arguments)


def edits_files(words: Sequence[str]) -> bool:
    """Whether it surely changes the content of its `changed_paths`."""
    name, *arguments = _plain(words)
    is_in_place = any(re.match(r"-\w*i|--in-?place", word) for word in arguments)
    return name in (*COPIERS, "dd", "truncate") or (name in ("sed", "perl", "yq") and is_in_place)


def looks_like_server(words: Sequence[str]) -> bool:
    plain = _plain(words)
    return plain[0] not in _NEVER_SERVE_VERL and bool(_SERVER.search(" ".join(plain)))


def may_write_files(words: Sequence[str]) -> bool:
    """Whether the command may create or change any file. A new folder does not count."""
    plain = _plain(words)
    return plain[0] != "mkdir" and not _writes_nothing(plain)


def _writes_nothing(plain: Sequence[str]) -> bool:
    return plain[0] in _WRITE_NO_FILE or bool(_UPLOAD.match(" ".join(plain[:2])))


def changed_paths(words: Sequence[str]) -> list[str]:
    """The files and folders that it may change. For an unknown program, all that it names."""
    plain = _plain(words)
    name, *arguments = plain
    if _writes_nothing(plain):
        return []
    if name in COPIERS:
        return _copied_to(name, arguments)
    if name == "dd":
        return [word[3:] for word in arguments if word.startswith("of=")]
    if name in ("sed", "perl"):
        options, operands = all_options(arguments, "-e --expression")
        return operands if values_of(options, "-e --expression") else operands[1:]
    if name == "zip" or (name == "tar" and re.match("-?[a-z]*c", "".join(arguments[:1]))):
        return [word for word in arguments[name == "tar" :] if not word.startswith("-")][:1]
    if name == "mkdir":
        return all_options(arguments, "-m --mode")[1]
    if is_python(name):
        rest = python_call(plain)[1]
        arguments = rest[2:] if rest[:1] in (["-m"], ["-c"]) else rest[1:]
    values = (word.partition("=")[2] if "=" in word else word for word in arguments)
    return [value for value in values if value and not value.startswith("-")]


def _copied_to(name: str, arguments: Sequence[str]) -> list[str]:
    """The target, and what each source would be called if the target is a folder."""
    options, sources = all_options(arguments, "-t --target-directory -e -m --exclude --include")
    folders = [] if name == "rsync" else values_of(options, "-t --target-directory")
    target = folders[-1] if folders else sources.pop() if sources[1:] else "."
    inside = [f"{target}/{source.rstrip('/').rpartition('/')[2]}" for source in sources]
    return [target, *inside, *(sources if name == "mv" else ())]


def _plain(words: Sequence[str]) -> list[str]:
    first, *arguments = innermost(words)
    return [program_name(first), *arguments]
