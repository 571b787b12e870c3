"""What a verl log tells beside settings and steps: the GPU, the releases and the models."""

import re
from typing import Any

from ..printed_dict import LOST, PrintedDict, leaves
from ..printouts import Printouts

_MOST_KEPT, _MOST_MODEL_LINES, _START_BYTES = 8, 5000, 2**22
_GIB = rb"(\d{1,4}\.\d+)"
_NAME = rb"((?:NVIDIA|Tesla|AMD|Quadro)(?:[ _-][A-Za-z0-9]{1,12}){1,8})"
_VERSION = rb"v?(\d{1,2}\.\d{1,3}(?:\.\w{1,12}){0,3})(?![\w.])"


def _package_lines(name: bytes) -> tuple[bytes, ...]:
    """How pip lists a package, and how a script prints its version."""
    listed = rb"(?<![^\n]%b)(?:==| +)" % name
    printed = rb"(?<![\w/-]%b)(?:\.__version__| [Vv]ersion)[ :=]+" % name
    return (name + b"(?:%b|%b)" % (listed, printed) + _VERSION,)


# Each pattern begins with plain text, for which a search is quick.
_PATTERNS = {
    "total_gib": (
        rb"total capaci?ty of " + _GIB + rb" GiB",  # torch; 2.1 misspells it
        rb"; " + _GIB + rb" GiB total capacity",  # torch before 2.1
        rb"device memory used/total \(GB\): [\d.]+/(\d{1,4}\.\d\d+)",  # verl, whose GB are GiB
        rb"Free memory on device [\w: ]{0,12}\([\d.]+/" + _GIB + rb" GiB\)",  # vLLM
        rb"total_gpu_memory(?: \(|=)" + _GIB + rb" ?GiB",  # vLLM's first engine
    ),
    "gpu_name": (
        rb"\| +\d{1,2}  " + _NAME + rb" +O(?:n|ff) +\|",  # nvidia-smi
        rb"GPU \d{1,2}: " + _NAME + rb"(?= \(UUID|\n)",  # nvidia-smi -L, and torch's collect_env
    ),
    "engine_gpu_name": (rb"device_name=" + _NAME + rb"(?=[,.])",),  # in a tuned kernel's file name
    "ray_gpu_name": (rb"accelerator_type:([A-Z]{1,3}\d[\w-]{0,20})(?=['\":])",),
    "verl_version": _package_lines(b"verl"),
    "vllm_version": (
        rb"LLM engine \(" + _VERSION + rb"[^()\n]{0,40}\)",
        rb"vLLM (?:API )?server version " + _VERSION,
        *_package_lines(b"vllm"),
    ),
}
_PRINTED_BY_SCRIPTS = ("gpu_name", "ray_gpu_name", "verl_version", "vllm_version")
_COMPILED = {name: [*map(re.compile, patterns)] for name, patterns in _PATTERNS.items()}
_SIZE = re.compile(rb" contains (\d{1,4}\.\d\d)([BM]) parameters")
_CLASS = re.compile(rb"(\w+?)For(\w+)$")


class LoggedFacts:
    """Collects them from a log's lines. What the log does not say, or says two ways, is None."""

    def __init__(self) -> None:
        self._seen: dict[str, set[str]] = {name: set() for name in _PATTERNS}
        self._before_run: dict[str, set[str]] = {}  # what the run's script printed
        self._printouts = Printouts("Model config after override:")
        self._model: PrintedDict | None = None
        self._is_awaiting_model, self._bytes_read = False, 0
        self.model_configs: list[dict[str, Any]] = []  # those that are whole, in their order
        self.has_damaged_model = False
        # Such as ("Qwen2", "CausalLM", "1.54B"), for each model that a worker has built.
        self.model_sizes: set[tuple[str, str, str]] = set()

    def of_next_run(self) -> "LoggedFacts":
        """A script prints the GPU's name and the releases before its run starts."""
        facts = LoggedFacts()
        facts._before_run = {name: self._texts(name) for name in _PRINTED_BY_SCRIPTS}
        return facts

    def read(self, block: bytes, has_trained: bool) -> None:
        """Far into the training, only an error can add something, so a long log is read quickly."""
        self._bytes_read += len(block)
        if has_trained and self._bytes_read - len(block) > _START_BYTES:
            if b"GiB" in block:
                self._search("total_gib", block)
            return
        lined = b"\n%b\n" % block
        for name in _PATTERNS:
            self._search(name, lined)
        for size in _SIZE.finditer(block):
            word = block[max(0, size.start() - 100) : size.start()].rpartition(b" ")[2]
            if (named := _CLASS.search(word)) and len(self.model_sizes) < _MOST_KEPT:
                family, task, count = (x.decode() for x in (*named.groups(), size[1] + size[2]))
                self.model_sizes.add((family, task, count))
        self._read_models(block)

    def _search(self, name: str, block: bytes) -> None:
        found = {text.decode() for pattern in _COMPILED[name] for text in pattern.findall(block)}
        self._seen[name] = set(sorted(self._seen[name] | found)[:_MOST_KEPT])

    def _read_models(self, block: bytes) -> None:
        for text, is_first, _ in self._printouts.pieces(block, _MOST_MODEL_LINES):
            if is_first:
                self._model, self._is_awaiting_model = None, True
                self.has_damaged_model = True  # until it closes
            if self._is_awaiting_model and "{" in text:  # the class's name stands before it
                self._model = PrintedDict(bool(self._printouts.process), is_json=True)
                self._is_awaiting_model, text = False, text[text.index("{") :]
            if model := self._model:
                model.add(text)
                if model.is_finished:
                    self._printouts.close()
                    self._model = None
                    has_lost = any(value is LOST for _, value in leaves(model.value))
                    self.has_damaged_model = has_lost or bool(model.gaps)
                    if not self.has_damaged_model and len(self.model_configs) < _MOST_KEPT:
                        self.model_configs.append(model.value)

    @property
    def gpu_total_mib(self) -> int | None:
        """CUDA's total. If GPUs differ, the smallest decides what fits."""
        totals = [round(float(gib) * 1024) for gib in self._seen["total_gib"]]
        return min(filter(None, totals), default=None)

    @property
    def gpu_name(self) -> str | None:
        names = self._seen["engine_gpu_name"] or self._texts("gpu_name")
        name = _only(names or self._texts("ray_gpu_name"))
        return name and name.replace("_", " ")

    @property
    def verl_version(self) -> str | None:
        return _only(self._texts("verl_version"))

    @property
    def vllm_version(self) -> str | None:
        return _only(self._texts("vllm_version"))

    def _texts(self, name: str) -> set[str]:
        return self._seen[name] or self._before_run.get(name, set())


def _only(texts: set[str]) -> str | None:
    return next(iter(texts)) if len(texts) == 1 else None
