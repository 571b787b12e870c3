"""Tell whether inline Python only computes and prints, as a probe for the device does."""

from __future__ import annotations

import ast
import builtins

_MODULES = """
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


def only_computes(code: str) -> bool:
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
        if isinstance(node, ast.Import) and not all(_is_listed(each.name) for each in node.names):
            return False
        if isinstance(node, ast.ImportFrom) and not all(
            _is_listed(f"{node.module}.{each.name}") for each in node.names
        ):
            return False
    return True


def _is_listed(dotted_name: str) -> bool:
    module, *attributes = dotted_name.split(".")
    return module in _MODULES.split() and {*attributes} <= {*_ATTRIBUTES.split()}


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
