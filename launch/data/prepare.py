"""Put data and models where runs will look for them, so that compute nodes need no network."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...protocols.configuration import Configuration
from ...protocols.errors import InputError, Problem, first_line, nearest, refuse
from ...protocols.hashing import sha256_of_file
from ...protocols.planning.plan import Plan
from ...protocols.workloads import WORKLOADS, canonical_workload
from ...slurm.site import Site
from ..model_files import Model, plan_models
from .public_datasets import SOURCES, Example, read_examples
from .workload_files import CODE_WORKLOADS, WorkloadFiles, built_in_files, plan_workloads

VERL_COLUMNS = ("data_source", "prompt", "reward_model")

Prompt = list[dict[str, str]]


@dataclass(frozen=True)
class PreparedFile:
    """A data file that `prepare` wrote or found."""

    workload_id: str
    split: str
    path: str
    action: str  # written or kept
    rows: int
    sha256: str


@dataclass
class Prepared:
    """All that `prepare` reports."""

    files: list[PreparedFile] = field(default_factory=list)
    models: dict[str, str] = field(default_factory=dict)  # model_id -> folder
    problems: list[Problem] = field(default_factory=list)  # why runs could not use the files


@dataclass
class Preparation:
    """Builds and checks data files, and fetches models, for one site."""

    site: Site
    local_sources: Mapping[str, Path]  # by workload_id; the others come from the hub
    force: bool  # replace files that exist, although a frozen protocol may pin them
    weights: bool
    progress: Callable[[str], None]
    _tokenizers: dict[Model, Any] = field(default_factory=dict, init=False)

    def for_plan(self, plan: Plan) -> Prepared:
        models, prepared = plan_models(plan, self.site), Prepared()
        framework = plan.protocol.framework
        workloads = plan_workloads(plan, self.site) if framework.needs_model else {}
        if not framework.needs_data:  # the checks of a protocol's own files follow verl's rules
            workloads = {name: files for name, files in workloads.items() if files.built_in}
        self._check_request([name for name, files in workloads.items() if files.built_in])
        for workload_id, files in workloads.items():
            rows = [row for row in plan.complete_rows if row.workload_id == workload_id]
            longest_first = sorted(rows, key=lambda row: -row.max_prompt_length)
            limits = {models[str(row.model_id)]: row.max_prompt_length for row in longest_first}
            prepared.files += self._files(workload_id, files, limits)
            if framework.needs_data:
                prepared.problems += self._shortages(files, rows, models)
        for name, model in models.items():
            prepared.models[name] = str(self._download(model))
        return prepared

    def for_workloads(self, workload_ids: Sequence[str], model: Model, fetch: bool) -> Prepared:
        """Prepare built-in workloads at their published prompt limits, and the model if `fetch`."""
        self._check_request(workload_ids)
        prepared = Prepared()
        for name in workload_ids:
            limits = {model: WORKLOADS[name].max_prompt_length}
            prepared.files += self._files(name, built_in_files(name, self.site), limits)
        if fetch:
            prepared.models[model.name] = str(self._download(model))
        return prepared

    def _check_request(self, workload_ids: Sequence[str]) -> None:
        problems = []
        for name, path in self.local_sources.items():
            if name not in workload_ids:
                cause = f"names {name}, which is not among the workloads being built."
                problems.append(Problem("--from", cause, "leave it out."))
            elif not path.exists():
                problems.append(Problem(str(path), "does not exist.", "correct --from."))
        refuse(problems)

    def _download(self, model: Model) -> Path:
        if self.weights and model.on_hub and model.missing():
            self.progress(f"Downloading {model.name}")
        return model.download(self.weights)

    def _files(
        self, workload_id: str, files: WorkloadFiles, limits: Mapping[Model, int]
    ) -> Iterator[PreparedFile]:
        absent = (name for name in ("datasets", "transformers") if find_spec(name) is None)
        refuse(Problem(name, "is not installed.", "pip install 'rlvram[data]'.") for name in absent)
        for split, file in (("train", files.train), ("test", files.test)):
            write = files.built_in and (self.force or not file.path.exists())
            if write:
                self.progress(f"Building {workload_id}, {split}")
                _write(file.path, self._rows(workload_id, split, limits))
            action, rows = "written" if write else "kept", len(_prompts(file.path))
            digest = sha256_of_file(file.path)
            yield PreparedFile(workload_id, split, str(file.path), action, rows, digest)

    def _rows(
        self, workload_id: str, split: str, limits: Mapping[Model, int]
    ) -> list[dict[str, Any]]:
        """Build rows in verl's format, keeping only the prompts that fit every model's limit."""
        source = SOURCES[workload_id]
        examples = read_examples(source, split, self.local_sources.get(workload_id))
        tokens: dict[Example, int] = {}
        for model, limit in limits.items():
            lengths = self._lengths(model, [_prompt(example) for example in examples])
            tokens = {e: n for e, n in zip(examples, lengths, strict=True) if n <= limit}
            examples = list(tokens)
        if not examples:
            cause = f"has no {split} prompt of at most {min(limits.values())} tokens."
            raise InputError(Problem(f"workload {workload_id}", cause, "raise max_prompt_length."))
        if workload_id in CODE_WORKLOADS:
            # Runs take the first rows, so those come first that have the published lengths.
            shape = WORKLOADS[workload_id]
            spread = shape.longest_prompt_tokens - shape.mean_prompt_tokens
            examples.sort(key=lambda e: max(spread, abs(tokens[e] - shape.mean_prompt_tokens)))
        return [
            {
                "data_source": source.data_source,
                "prompt": _prompt(example),
                "reward_model": {"style": "rule", "ground_truth": example.ground_truth},
                "extra_info": {"split": split, "index": example.index},
            }
            for example in examples
        ]

    def _shortages(
        self, files: WorkloadFiles, rows: Sequence[Configuration], models: Mapping[str, Model]
    ) -> Iterator[Problem]:
        for name in dict.fromkeys(str(row.model_id) for row in rows):
            own = [row for row in rows if row.model_id == name]
            train = self._usable_counts(models[name], files.train.path, own, "train_max_samples")
            test = self._usable_counts(models[name], files.test.path, own, "val_max_samples")
            for row, train_count, test_count in zip(own, train, test, strict=True):
                yield from files.shortages(row, train_count, test_count)

    def _usable_counts(
        self, model: Model, path: Path, rows: Sequence[Configuration], column: str
    ) -> Iterator[int]:
        """For each row, how many of the prompts that it takes are short enough."""
        samples = [getattr(row, column) for row in rows]
        most = max(samples) if min(samples) > 0 else -1
        lengths = self._lengths(model, _first(_prompts(path), most))
        for row, taken in zip(rows, samples, strict=True):
            yield sum(length <= row.max_prompt_length for length in _first(lengths, taken))

    def _lengths(self, model: Model, prompts: Sequence[Prompt]) -> list[int]:
        """Tokens of each prompt in the model's chat template, as verl counts them."""
        folder = model.download(weights=False)
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # a tokenizer needs no torch
        from transformers import AutoTokenizer

        try:
            if model not in self._tokenizers:
                self._tokenizers[model] = AutoTokenizer.from_pretrained(
                    folder, trust_remote_code=False
                )
            template = self._tokenizers[model].apply_chat_template
            return [
                len(template(prompt, add_generation_prompt=True, return_dict=True)["input_ids"])
                for prompt in prompts
            ]
        except Exception as error:  # tokenizers raises bare Exceptions, templates their own
            cause = f"cannot tokenize the prompts: {first_line(error)}"
            fix = "use a model with a chat template, such as its instruct version."
            raise InputError(Problem(f"model {model.name}", cause, fix)) from None


def built_in_workload(name: str) -> str:
    workload_id = canonical_workload(name.strip())
    if workload_id not in WORKLOADS:
        fix = f"did you mean {nearest(name, WORKLOADS)}? There are {', '.join(WORKLOADS)}."
        raise InputError(Problem(name, "is not a built-in workload.", fix))
    return workload_id


def _first(items: list[Any], max_samples: int) -> list[Any]:
    return items[:max_samples] if max_samples > 0 else items


def _prompt(example: Example) -> Prompt:
    return [{"role": "user", "content": example.prompt}]


def _prompts(path: Path) -> list[Prompt]:
    """The prompts of a file, which must be in verl's format."""
    from pyarrow.parquet import ParquetFile

    fix = (
        "give each row data_source, prompt (a list of role and content) and reward_model "
        "(with ground_truth)."
    )
    if not path.is_file():
        fix = "correct workloads in the protocol."
        raise InputError(Problem(str(path), "does not exist.", fix))
    try:
        file = ParquetFile(path)
        if absent := [name for name in VERL_COLUMNS if name not in file.schema_arrow.names]:
            raise InputError(Problem(str(path), f"has no column {', '.join(absent)}.", fix))
        rows = file.read(columns=list(VERL_COLUMNS)).to_pylist()
    except ValueError as error:
        cause = f"is not a parquet file: {first_line(error)}"
        raise InputError(Problem(str(path), cause, "write it again, or use --force.")) from None
    for number, row in enumerate(rows, 1):
        prompt, reward = row["prompt"], row["reward_model"]
        chat = isinstance(prompt, list) and prompt and all(isinstance(m, dict) for m in prompt)
        chat = chat and all({"role", "content"} <= message.keys() for message in prompt)
        if not (chat and isinstance(reward, dict) and "ground_truth" in reward):
            raise InputError(Problem(f"{path}, row {number}", "is not in verl's format.", fix))
    return [row["prompt"] for row in rows]


def _write(path: Path, rows: list[dict[str, Any]]) -> None:
    """Write a parquet file atomically, so that a run never reads a part of it."""
    import pyarrow
    from pyarrow.parquet import write_table

    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        write_table(pyarrow.Table.from_pylist(rows), draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
