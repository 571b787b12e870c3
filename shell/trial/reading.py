"""The programs that a trial runs: they end by themselves, and they change no file."""

from __future__ import annotations

import ast
import builtins
import re
from collections.abc import Callable, Sequence

from .words import all_options, has_option, is_python, program_name, python_call, values_of

# These programs treat their operands as text, and never open them as files.
TEXT_PROGRAMS = ("basename", "dirname", "echo", "expr", "getopt", "printf", "seq", "tr", "date")
_ALWAYS_READ_ONLY = """
    [ arch base64 bc cat cksum cmp column comm cut df diff dircolors du egrep envsubst expand false
    fgrep fmt fold getconf getent grep groups head ibdev2netdev ibstat ibv_devices ibv_devinfo id
    join jq lesspipe locale logname ls lsb_release lscpu lsmod lsof lspci manpath md5sum mktemp
    mountpoint nl nproc numfmt od paste pgrep pidof printenv ps pwd readlink realpath rev rocminfo
    sacct sha1sum sha256sum stat tac tee test tput true tty uname uptime uuidgen wc whereis which
    whoami
"""
_OFTEN_SHELL_SCRIPTS = "egrep fgrep ibdev2netdev lesspipe lsb_release sacct sinfo squeue which yq"
# Program -> (options that take a value, options that write or never end, most operands allowed).
_READ_ONLY_UNLESS = {
    "file": ("-m -f", "-C --compile", None),
    "free": ("", "-s --seconds", 0),
    "hostname": ("", "-F --file -b --boot", 0),
    "ifconfig": ("", "", 1),
    "netstat": ("", "-c --continuous", 0),
    "shuf": ("-i -n", "-o --output -r --repeat", None),
    "sinfo": ("-o -O -p -n -t", "-i --iterate", None),
    "sort": ("-k -t -S -T", "-o --output --compress-program", None),
    "squeue": ("-o -O -j -u -p -n -t -w", "-i --iterate", None),
    "ss": ("", "-K --kill -D --diag -E --events", None),
    "tail": ("-n -c", "-f -F --follow", None),
    "tree": ("-L -I -P", "-o -R", None),
    "uniq": ("-f -s -w", "", 1),
    "yq": ("", "-i --inplace --in-place -s --split-exp", None),
}
_CONDA = r"shell\.\w+ (hook|(de|re)?activate)\b.*|shell (hook|(de|re)?activate)\b.*"
_CONDA += r"|info\b.*|(env )?list\b.*|(de)?activate\b.*"
_MODULES = r"(?!.*\b(save|saverm|s|disable|init(add|prepend|rm|switch|clear)|cachebuild)( |\Z)).*"
_PIP = r"(list|show|freeze|check)\b(?!.* --log).*"
# Program -> the pattern that its arguments, joined by spaces, must match.
_READ_ONLY_FORMS = {
    **dict.fromkeys(("conda", "mamba", "micromamba"), _CONDA),
    **dict.fromkeys(("lmod", "modulecmd", "modulecmd.tcl", "ml_cmd", "addto"), _MODULES),
    **dict.fromkeys(("pip", "pip3"), _PIP),
    "amd-smi": r"(list|static|version)( --?(?!file)\w+)*",
    "env": "|-0|--null",
    "git": (
        r"(-C \S+ |--no-pager )*(?!.* --(output|dirty|broken))"
        r"((rev-parse|rev-list|describe|log|show|status|ls-files)\b.*"
        r"|branch( --show-current| -[arv]+)*|config (--get )?[\w.]+|remote( -v| get-url \S+)?"
        r"|symbolic-ref( --?\w+)* HEAD)"
    ),
    "ip": r"(-\w+ )*(a|addr|address|l|link|r|route)( (show|list|get|s)\b.*)?",
    "ldconfig": "-p",
    "npu-smi": r"info(?! watch).*",
    "numactl": "-H|--hardware|-s|--show",
    "nvidia-smi": (
        r"(topo -m|-[Lqx]|--list-gpus|(-[id] ?|--id[= ]|--display=)\S+"
        r"|--(query-[\w-]+|format)[= ][\w., ]+| )*"
    ),
    "openssl": r"rand( -hex| -base64)? \d+",
    "poetry": r"env (info|activate)\b.*",
    "pyenv": r"(init( -| --path| bash| --no-rehash)+|virtualenv-init -|root|prefix|version\S*)",
    "ray": r"(status|list nodes|health-check)\b.*",  # the gate answers these itself
    "rocm-smi": r"(--show\w+( (vram|all))?|-[ial]|--csv|--json| )*",
    "scontrol": r"(-\w+ )*show .*",
    "spack": r"(location|find|(un)?load --sh|env (de)?activate --sh)\b.*",
    "tclsh": rf"\S*modulecmd\.tcl {_MODULES}",
    "uv": rf"pip {_PIP}|python (find|list)\b.*",
    "xargs": r"(-[0r]|-[nL] ?\d+| )*",  # without a command, xargs only prints
}
_PRINT_A_VERSION = ("apptainer", "g++", "gcc", "ldd", "nvcc", "singularity", *_READ_ONLY_FORMS)
_FIND_ACTIONS = re.compile(r"-(delete|exec|execdir|ok|okdir|fprint\w*|fls)")
# A print statement ends at ; or }, unless a slash in it may open a pattern that holds one.
_AWK_PRINT = r"""print(?:"(?:\\.|[^"\\])*"|[^;}"/])*(?:/.*)?"""
_AWK_ACTIONS = re.compile(rf"system|@|\|&?\s*getline|{_AWK_PRINT}(>|(?<!\|)\|(?!\|))", re.DOTALL)
_SED_TEXT = r"(?:\\.|[^\\\n])*?"
_SED_ADDRESS = r"(?:[\d$,!~+\s]|/(?:\\.|[^\\/\n])*/I?)*"
_SED_COMMAND = re.compile(
    rf"{_SED_ADDRESS}(?:[sy]([^\\\n])(?:\\.|\[[^]]*\]|(?!\1)[^\\[])*\1"
    r"(?:\\.|(?!\1)[^\\])*\1[gpiImM\d]*"
    rf"(?=\s*(?:[;}}\n]|\Z))|[aic]{_SED_TEXT}(?=\n|\Z)|[{{}}pdqnNDPGgHhx=;])\s*",
    re.DOTALL,
)
# All that inline Python may use, if it is to count as only computing and printing.
_PYTHON_MODULES = """
    datetime decimal flash_attn glob importlib json math megatron multiprocessing numpy nvidia os
    packaging pathlib platform random ray re sglang site socket sys sysconfig time torch torch_musa
    torch_npu transformer_engine transformers uuid verl vllm yaml
"""
_BUILTINS = """
    AttributeError Exception FileNotFoundError ImportError KeyError ModuleNotFoundError OSError
    RuntimeError SystemExit ValueError __name__ abs all any bool dict enumerate exit filter float
    hasattr int isinstance len list map max min print range repr round set sorted str sum tuple zip
"""
# Attributes must be listed even where they are not called, since map() could call them.
_ATTRIBUTES = """
    AF_INET Decimal Path SOCK_STREAM Version __file__ __path__ __version__ abspath absolute append
    argv basename bind ceil choice close count cpu_count cuda cudnn date datetime device_count
    dirname dumps endswith environ executable exists exit expanduser expandvars find_spec findall
    floor format get get_device_capability get_device_name get_device_properties get_path get_paths
    getcwd getenv gethostbyname gethostname getsitepackages getsockname glob group hex hip home
    is_available is_bf16_supported is_dir is_file isdir isfile items join keys lib listdir load
    loads log log2 lower machine major match metadata minor musa name nccl now npu origin parent
    parents parse path prefix python_version randint random read read_text readline readlines
    realpath resolve rsplit rstrip safe_load search socket split splitlines sqrt startswith stderr
    stdin stdout stem strftime strip sub submodule_search_locations time today total_memory upper
    util uuid4 values version version_info write xpu
    device is_cuda_available is_npu_available utils
"""


def is_system_utility_name(word: str) -> bool:
    """Whether a word names one of the compiled programs that every system has."""
    names = {*TEXT_PROGRAMS, *_ALWAYS_READ_ONLY.split(), *_READ_ONLY_UNLESS, *_OWN_CHECKS}
    return program_name(word) in names - {*_OFTEN_SHELL_SCRIPTS.split()}


def only_reads(words: Sequence[str], stdin: str | None = None) -> bool:
    """Whether a command changes nothing. A trial sends `tee` and `mktemp` to its scratch folder."""
    name, arguments = program_name(words[0]), words[1:]
    if is_python(words[0]):
        return _python_only_reads(words, stdin)
    if name in _ALWAYS_READ_ONLY.split() or (name in TEXT_PROGRAMS and name != "date"):
        return True
    if name in _PRINT_A_VERSION and list(arguments) in (["--version"], ["-V"]):
        return True
    if name in _READ_ONLY_UNLESS:
        valued, forbidden, most_operands = _READ_ONLY_UNLESS[name]
        options, operands = all_options(arguments, valued)
        is_within = most_operands is None or len(operands) <= most_operands
        return is_within and not has_option(options, forbidden)
    if name in _READ_ONLY_FORMS:
        return bool(re.fullmatch(_READ_ONLY_FORMS[name], " ".join(arguments)))
    return name in _OWN_CHECKS and _OWN_CHECKS[name](arguments)


def _python_only_reads(words: Sequence[str], stdin: str | None) -> bool:
    options, rest = python_call(words)
    if has_option(options, "-V --version"):
        return True
    if rest[:1] == ["-c"]:
        return only_computes(rest[1])
    if rest[:2] == ["-m", "pip"]:
        return only_reads(rest[1:])
    if rest[:1] in ([], ["-"]):
        return stdin is not None and only_computes(stdin)
    return bool(re.search(r"bin/conda\Z", rest[0])) and only_reads(rest)


def _date_only_reads(arguments: Sequence[str]) -> bool:
    dated = [word for word in arguments if not word.startswith("-I")]
    options, operands = all_options(dated, "-d --date -r --reference -f --file")
    return not has_option(options, "-s --set") and all(each[:1] in "+\0" for each in operands)


def _awk_only_reads(arguments: Sequence[str]) -> bool:
    options, operands = all_options(arguments, "-F -v")
    is_plain = all(name in ("-F", "-v") for name, _ in options)
    return is_plain and bool(operands) and not _AWK_ACTIONS.search(operands[0])


def _sed_only_reads(arguments: Sequence[str]) -> bool:
    options, operands = all_options(arguments, "-e --expression")
    if has_option(options, "-i --in-place -f --file"):
        return False
    script, position = "\n".join(values_of(options, "-e --expression") or operands[:1]), 0
    while position < len(script) and (command := _SED_COMMAND.match(script, position)):
        position = command.end()
    return position == len(script)


_OWN_CHECKS: dict[str, Callable[[Sequence[str]], bool]] = {
    **dict.fromkeys(("awk", "gawk", "mawk"), _awk_only_reads),
    "date": _date_only_reads,
    "find": lambda arguments: not any(map(_FIND_ACTIONS.fullmatch, arguments)),
    "sed": _sed_only_reads,
}


def only_computes(code: str) -> bool:
    """Whether inline Python only computes and prints, as a probe for the device does."""
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except (SyntaxError, ValueError, RecursionError):
        return False
    unlisted = {*dir(builtins), "__builtins__"} - {*_BUILTINS.split()}
    opens = [node.func for node in nodes if isinstance(node, ast.Call) and _opens_to_read(node)]
    modules = {(n.asname or n.name).split(".")[0] for n in nodes if isinstance(n, ast.alias)}
    replaces = [n.func for n in nodes if isinstance(n, ast.Call) and _replaces_text(n, modules)]
    for node in nodes:
        if node in replaces:
            continue
        if isinstance(node, ast.Name) and node.id in unlisted and node not in opens:
            return False
        if isinstance(node, ast.Attribute) and node.attr not in _ATTRIBUTES.split():
            return False
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for module, *attributes in ((package + each.name).split(".") for each in node.names):
                if module not in _PYTHON_MODULES.split() or {*attributes} - {*_ATTRIBUTES.split()}:
                    return False
    return True


def _replaces_text(call: ast.Call, modules: set[str]) -> bool:
    """Whether a call is str.replace. os.replace and Path.replace rename a file instead."""
    method = call.func
    if not (isinstance(method, ast.Attribute) and method.attr == "replace" and call.args[1:]):
        return False
    return not (isinstance(method.value, ast.Name) and method.value.id in {*modules, "Path"})


def _opens_to_read(call: ast.Call) -> bool:
    if not (isinstance(call.func, ast.Name) and call.func.id == "open"):
        return False
    modes = [*call.args[1:], *(each.value for each in call.keywords if each.arg != "encoding")]
    reads = all(isinstance(mode, ast.Constant) and mode.value in ("r", "rb") for mode in modes)
    return reads and not any(isinstance(each, ast.Starred) for each in call.args)
