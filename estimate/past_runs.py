"""What an earlier verl run left in its log or Hydra's output folder: settings, lengths and more."""

import re
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..frameworks.log_format import both_ends
from ..frameworks.verl.keys import REF, SETTINGS
from ..frameworks.verl.log_config import RecoveredConfig
from ..frameworks.verl.log_facts import LoggedFacts
from ..frameworks.verl.log_reader import EndedRun, LoggedSettings
from ..frameworks.verl.log_steps import LoggedSteps, Step
from ..frameworks.verl.overrides import Overrides, spell
from ..frameworks.verl.settings.values import Values, flattened
from ..protocols.errors import InputError, Problem
from ..protocols.reading.documents import read_document
from ..protocols.vocabulary import Reason
from ..results.logs.decoding import log_chunks
from ..results.logs.log_rule import Situation
from ..results.logs.scanner import LogScanner
from ..shell.unknown import unknown
from .metadata.from_log import ModelPaths, logged_models
from .metadata.model_metadata import ModelMetadata

MAX_BYTES_BEFORE_VERL = 32 * 2**20  # a file that shows nothing of verl by then is not read further
_LOG_SUFFIXES = (".log", ".out", ".err", ".gz")
_LINE_END_BYTES = 2**19
_NO_BREAK_SPACE = "\xa0".encode()  # in a log that was copied from a web page
_MAX_FOLDER_LOGS, _MAX_NAMED_KEYS, _MAX_EARLIER_FAILURES = 5, 3, 32
_LOST = unknown("cannot be read from the log, whose printed config is damaged or cut short there")
METRIC_BY_COLUMN = {
    "mean_prompt_tokens": "prompt_length/mean",
    "longest_prompt_tokens": "prompt_length/max",
    "mean_response_tokens": "response_length/mean",
}


class Failure(NamedTuple):
    """How a run ran out of GPU memory, as `diagnose` sees its part of the log."""

    code: str
    situation: Situation
    is_own: bool  # otherwise it stands before the last run, which may have the same settings


@dataclass(frozen=True)
class PastRun:
    """What a run left: verl's whole config, or else only the arguments of its command."""

    config: Mapping[str, Any] | None = None
    arguments: list[str] = field(default_factory=list)
    tokens: Mapping[str, float] = field(default_factory=dict)  # by column; the most of any step
    steps: tuple[Step, ...] = ()  # in the order printed
    models: Mapping[str, ModelMetadata] = field(default_factory=dict)  # by the settings' path
    gpu_name: str | None = None  # as NVML spells it
    gpu_total_mib: int | None = None  # CUDA's total, which is a little below NVML's
    verl_version: str | None = None
    vllm_version: str | None = None
    notes: tuple[str, ...] = ()  # what was lost or inferred, as sentences for the user
    failure: Failure | None = field(default=None, compare=False)
    follows_failure: bool = field(default=False, compare=False)  # of any earlier run in the log


class RunReader:
    """Reads the last run in a log that is fed to it as chunks of UTF-8, in bounded memory."""

    def __init__(self) -> None:
        self._settings = LoggedSettings(_LINE_END_BYTES)
        self._steps, self._facts = LoggedSteps(), LoggedFacts()
        self._unfinished_line, self._scanner = b"", LogScanner()
        # Each with its GPU's total.
        self._failures = deque[tuple[EndedRun, Failure, int | None]](maxlen=_MAX_EARLIER_FAILURES)

    def feed(self, chunk: bytes) -> None:
        text = (self._unfinished_line + chunk).replace(b"\r", b"\n").replace(_NO_BREAK_SPACE, b" ")
        block, _, rest = text.rpartition(b"\n")
        self._unfinished_line = both_ends(rest, _LINE_END_BYTES)
        self._settings.read(block, block)
        start = 0
        for ended in self._settings.ended_runs:
            self._facts.read(part := block[start : ended.end], has_trained=False)
            self._scanner.feed(part)
            if failure := self._failure(is_own=False):
                self._failures.append((ended, failure, self._facts.gpu_total_mib))
            self._steps, self._facts = LoggedSteps(), self._facts.of_next_run()
            self._scanner, start = LogScanner(), max(start, ended.end)
        block = block[start:]
        self._facts.read(block, self._steps.has_any)
        self._steps.read(block)
        if block:
            self._scanner.feed(block + b"\n")

    def _failure(self, is_own: bool) -> Failure | None:
        if (found := self._scanner.diagnosis()).kind != Reason.GPU_MEMORY:
            return None
        return Failure(found.code, self._scanner.situation(found), is_own)

    @property
    def shows_verl(self) -> bool:
        return self._steps.has_any or self._settings.shows_settings

    @property
    def shows_config(self) -> bool:
        return self._settings.config() is not None

    def run(self, config: Mapping[str, Any] | None = None) -> PastRun | None:
        """Call this at the log's end. `config` replaces the log's settings.

        None if the log is not verl's. If it lacks the settings, there are no config and arguments.
        """
        # A log that ends inside a line may end inside a figure.
        self._unfinished_line = re.sub(rb"(?<=[:(])\d{1,9}\Z", b"", self._unfinished_line)
        self.feed(b"\n")
        steps, most = self._steps.finish()
        if not (config or self.shows_verl):
            return None
        run = PastRun(config) if config else _settings_of(self._settings)
        models, notes = logged_models(self._facts, _model_paths(run))
        failure, total_mib = self._failure(is_own=True), self._facts.gpu_total_mib
        for ended, earlier, its_total_mib in reversed(self._failures):
            if not failure and self._settings.may_repeat(ended):
                failure, total_mib = earlier, total_mib or its_total_mib
        return replace(
            run,
            tokens={
                c: round(most[name], 1) for c, name in METRIC_BY_COLUMN.items() if most.get(name)
            },
            steps=steps,
            models=models,
            gpu_name=self._facts.gpu_name,
            gpu_total_mib=total_mib,
            verl_version=self._facts.verl_version,
            vllm_version=self._facts.vllm_version,
            notes=(*run.notes, *notes),
            failure=failure,
            follows_failure=bool(self._failures),
        )


def read_hydra_folder(folder: Path) -> PastRun:
    """Read a run from the folder that holds `.hydra`, or from `.hydra` itself."""
    hydra = folder / ".hydra" if (folder / ".hydra").is_dir() else folder
    if not (hydra / "config.yaml").is_file():
        fix = "give one run's folder, such as outputs/DATE/TIME, or a script or a log."
        raise InputError(Problem(str(folder), "is a folder with no .hydra/config.yaml.", fix))
    config = read_document(hydra / "config.yaml")  # Hydra has applied overrides.yaml to it
    if "actor_rollout_ref" not in config:
        cause = "has no actor_rollout_ref, so it is no config of verl's RL trainer."
        raise InputError(Problem(str(hydra / "config.yaml"), cause, "give another run's folder."))
    logs = sorted(filter(Path.is_file, hydra.absolute().parent.glob("*.log")))[:_MAX_FOLDER_LOGS]
    reader = RunReader()
    for log in logs:
        _feed(reader, log_chunks(log))
        reader.feed(b"\n")
    return reader.run(config) or PastRun(config)


def read_log(path: Path) -> PastRun | None:
    """Read the last run in a log. None if neither the file's name nor its text is a log's."""
    if next(log_chunks(path), b"").startswith(b"#!"):
        return None
    reader = RunReader()
    _feed(reader, log_chunks(path))
    run = reader.run()
    if run and (run.config or run.arguments):
        return run
    if run is None and path.suffix.lower() not in _LOG_SUFFIXES:
        return None
    cause = "shows verl's settings only in part."
    cause = cause if reader.shows_config else "shows no settings of verl's."
    fix = "give the whole log with its standard output, Hydra's output folder, or the script."
    raise InputError(Problem(str(path), cause, fix))


def _feed(reader: RunReader, chunks: Iterable[bytes]) -> None:
    seen_bytes = 0
    for chunk in chunks:
        reader.feed(chunk)
        seen_bytes += len(chunk)
        if seen_bytes > MAX_BYTES_BEFORE_VERL and not reader.shows_verl:
            return


def _settings_of(logged: LoggedSettings) -> PastRun:
    """The printed config. What it has lost comes from the run's command, or else is unknown."""
    config, arguments = logged.config(), logged.arguments()
    if not config:
        return PastRun(arguments=arguments)
    if arguments and config.is_unfinished:
        note = "The printed config is cut short. The rest is from the command and verl's defaults."
        return PastRun(arguments=[*_as_arguments(config), *arguments], notes=(note,))
    if config.is_cut_short:
        return PastRun()
    given, tree = Overrides(arguments).texts, dict(config.tree)
    for key in config.lost_keys:
        *sections, leaf = key.split(".")
        node = tree
        for section in sections:
            inner = node.get(section)
            node[section] = dict(inner) if isinstance(inner, dict) else {}
            node = node[section]
        node[leaf] = given.get(key, _LOST)
    if not (lost := [key for key in config.lost_keys if key not in given]):
        places = [".".join(gap.after) for gap in config.gaps[:1]]
        notes = (f"The printed config is damaged after {place}." for place in places)
        return PastRun(tree, notes=tuple(notes))
    named = ", ".join(lost[:_MAX_NAMED_KEYS]) + (" and more" if len(lost) > _MAX_NAMED_KEYS else "")
    return PastRun(tree, notes=(f"The printed config is damaged, and has lost {named}.",))


def _as_arguments(config: RecoveredConfig) -> list[str]:
    """The settings that were read. A project's own defaults are in no command."""
    keys = [key for each in SETTINGS.values() for key in (each.key, each.key_for_all_gpus)]
    values = {key: config.values.get(key) for key in keys}
    return [
        f"++{key}={spell(value)}"
        for key, value in values.items()
        if isinstance(value, int | float | str) and "${" not in str(value)
    ]


def _model_paths(run: PastRun) -> ModelPaths:
    values = Values(flattened(run.config or {}), {}).overridden_by(Overrides(run.arguments))
    keys = (SETTINGS["model_id"].key, f"{REF}.model.path", "critic.model.path")
    reward = values.peek("reward_model.model.path") or values.peek("reward.reward_model.model_path")
    actor, reference, critic = (values.peek(key) or "" for key in keys)
    return ModelPaths(actor, reference, critic, reward or "")
