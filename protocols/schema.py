"""The keys of a protocol. Their docstrings are the descriptions in the JSON Schema."""

import shlex
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, field_validator

from .configuration import DESCRIPTION, Configuration, settings_with
from .designs import DESIGNS
from .reading.field_types import (
    AnyCase,
    Count,
    Digest,
    Flag,
    Integer,
    Line,
    Mib,
    Name,
    Positive,
    Verbatim,
)
from .reading.validation import UserModel
from .trainers import FRAMEWORKS, OWN_COMMAND, Framework, framework_named
from .vendors import DEFAULT_IDLE_MIB, DEFAULT_MAX_GAP_MS, VENDORS, Vendor
from .vocabulary import Label

if TYPE_CHECKING:
    TrainerName = str
    DeviceName = str
    DesignName = str
    LabelName = str
else:  # so that errors and the JSON Schema list the choices
    TrainerName, DeviceName = Literal[FRAMEWORKS], Literal[tuple(VENDORS)]
    DesignName, LabelName = Literal[tuple(DESIGNS)], Literal[tuple(map(str, Label))]

MAX_NODES, MAX_GPUS_PER_NODE = 128, 16

_Prose = Annotated[Verbatim | None, DESCRIPTION]  # hashed and shown, and never interpreted


def _no_retry(value: int) -> int:
    if value:
        raise ValueError("should be 0 or false: a claim runs once, with no retries and no requeue")
    return value


def _distinct(seeds: list[int]) -> list[int]:
    if len(set(seeds)) < len(seeds):
        raise ValueError("should name each seed once")
    return seeds


def checked_allow(entry: str) -> str:
    """Check an entry of --allow or script_allow, and strip it. Raises ValueError."""
    try:
        has_words = bool(shlex.split(entry))
    except ValueError:
        has_words = False
    if not has_words:
        raise ValueError("should be the first words of a command, such as 'python3 prep.py'")
    return entry.strip()


class ResourceCap(UserModel):
    """The limits on a campaign's time and cost."""

    wall_minutes_per_allocation: Count
    """Time limit of each allocation."""
    payload_timeout_seconds: Positive
    """Time limit of each run."""
    maximum_reserved_gpu_hours: Positive
    """The most that all allocations together may reserve."""
    max_concurrent_allocations: Count = 1
    """The most allocations that run at once."""
    idle_timeout_seconds: Positive = 180
    """How long to wait for the GPUs to go idle."""
    gpus_per_allocation: Count | None = None
    """If stated, it must equal allocation_gpus."""
    initial_allocations: Count | None = None
    """If stated, it must equal the number of claims."""
    retries: Annotated[Integer, AfterValidator(_no_retry)] = 0
    """Always 0."""
    requeue: Annotated[Flag, AfterValidator(_no_retry)] = False
    """Always false."""


class OwnCommand(UserModel):
    """Any command as the trainer."""

    command: Annotated[list[Verbatim], Field(min_length=1)]
    """The program and its arguments. It runs in the protocol's folder, with no shell."""


class OwnWorkload(UserModel):
    """A data set of your own."""

    train: Line
    """A parquet file in verl's format, under the site's data root or beside the protocol."""
    test: Line | None = None
    """The validation file; by default the training file."""
    reward: Line | None = None
    """A Python file with compute_score, for data sources that verl has no reward for."""


class Probing(UserModel):
    """What a search may try inside its trainer, around the baseline's settings."""

    starts: Annotated[list[dict[Name, Any]], Field(min_length=1)]
    """Columns with which to start the trainer for probing. Each needs less memory than the last."""
    held: list[Name] = Field(default_factory=list)
    """Columns that must keep the baseline's value."""
    values: dict[Name, list[Any]] = Field(default_factory=dict)
    """By column, the only values to try. A loss that depends on the split does not hold these."""
    restarts: dict[Name, list[Any]] = Field(default_factory=dict)
    """By column, the values that the trainer would accept in another start-up."""


class Search(UserModel):
    """What a search looks for, and how long."""

    maximize: Line
    """A numeric column, taken never to lower the peak as it grows; or tokens_per_second."""
    max_runs: Count | None = None
    """The most runs; by default as many as the GPU-hour cap allows."""
    baseline: Name | None = None
    """With tokens_per_second: a configuration to time first, as the one to compare with."""
    one_allocation: Flag = False
    """Each submission is one allocation, and the search plans to end within its time limit."""
    least_seeds: Count | None = None
    """How many seeds an answer must pass; by default all. Near the limit, the others run too."""
    spare_runs: Annotated[Integer, Field(ge=0, le=2)] = 2
    """How many slots may follow faults that are not a candidate's. They count in max_runs."""
    worst_case: Flag = False
    """With a script: runs also pass the worst-case batch, and a proof validates and saves."""
    probes: Probing | None = None
    """With a script: try settings inside one start-up. The configurations are the fallback."""
    loss_changes: dict[Name, Line] = Field(default_factory=dict)
    """By configuration, how it changes the training, in words. An answer states its own."""
    last_resorts: list[Name] = Field(default_factory=list)
    """Configurations that run only if all the others are too large."""
    left_alone: Line | None = None
    """Which setting the other configurations hold because it changes the loss, in words."""


class SealedPrediction(UserModel):
    """What one method expects of one configuration."""

    predicted_state: LabelName
    peak_mib: Mib | None = None
    upper_mib: Mib | None = None
    verdict: Line | None = None
    retrospective: Flag = False
    """The method had already seen a measurement of these settings."""


def _trainer(value: Any) -> Any:
    """Tell a name from a command first, so that pydantic reports a mistake only once."""
    if isinstance(value, dict):
        return OwnCommand.model_validate(value)
    if isinstance(value, str) and value.strip().lower() in FRAMEWORKS:
        return value.strip().lower()
    names = ", ".join(f'"{name}"' for name in FRAMEWORKS)
    raise ValueError(f'should be {names} or {{"command": ["program", "argument"]}}')


class Protocol(UserModel):
    """A preregistered campaign: what runs, on what, under which limits."""

    group: Name | None = None
    """The campaign's name; by default the file's."""
    protocol_version: Line | None = None
    """Your own version label."""
    specified_at_utc: Line | None = None
    """When the protocol was frozen."""

    model: Line | None = None
    """A Hugging Face model id, or a folder."""
    model_revision: Line | None = None
    """The model's commit."""
    trainer: Annotated[TrainerName | OwnCommand, BeforeValidator(_trainer)] = "verl"
    """What each run starts."""
    script: Annotated[list[Verbatim], Field(min_length=1)] | None = None
    """With verl: your own launch command, unedited. Only the columns you give override it."""
    script_allow: list[Annotated[Line, AfterValidator(checked_allow)]] = Field(default_factory=list)
    """With a script: the first words of its commands that a run must not skip."""
    verl_overrides: list[Line] = Field(default_factory=list)
    """Extra Hydra overrides for every verl run."""
    workloads: dict[Name, OwnWorkload] = Field(default_factory=dict)
    """Your own data sets, by workload_id."""
    configurations: str | list[dict[str, Any]] | dict[str, Any] | None = None
    """A CSV path relative to the protocol, a list of rows, or a grid."""
    design: Annotated[DesignName, AnyCase] = "paired"
    """Whether a claim holds two runs that differ only in gpu_count, or one run; or a search."""
    search: Search | None = None
    """With design "search": what to maximize, in how many runs."""
    evaluation_seeds: Annotated[
        list[Annotated[Integer, Field(ge=0, lt=2**32)]],
        Field(min_length=1),
        AfterValidator(_distinct),
    ]
    """Every configuration runs once with each seed."""
    skipped_seeds: dict[Name, list[Integer]] = Field(default_factory=dict)
    """By configuration_id, the evaluation_seeds that it does not run, as in a follow-up."""
    order_seed: Integer = 0
    """Decides which GPU count of a pair goes first."""
    subset_seed: Integer = 0
    """Decides which GPUs a smaller run gets."""
    acquisition_seed: Integer = 0
    """Decides the order of claims."""

    device: Annotated[DeviceName, AnyCase] = "nvidia"
    """What is measured: NVIDIA or AMD GPUs, or the run's own host memory."""
    accelerator: Line | None = None
    """The GPU's name as its driver gives it. A node with another model takes no claim."""
    device_capacity_mib: Count
    """Memory of one device."""
    memory_margin_limit_mib: Count
    """The highest peak that counts as within the margin."""
    allocation_nodes: Annotated[Count, Field(le=MAX_NODES)] = 1
    """Nodes in each allocation."""
    allocation_gpus: Count = 1
    """GPUs in each allocation, of all its nodes together; at most 16 on each."""
    cpus_per_task: Count = 1
    """CPUs on each node of an allocation."""
    host_memory_mib: Count | None = None
    """Host memory on each node of an allocation."""
    resource_cap: ResourceCap

    gpu_monitor_interval_ms: Count | None = None
    """Time between samples; by default the configurations' value, or 100."""
    max_trace_gap_ms: Count = DEFAULT_MAX_GAP_MS
    """The longest gap in a valid trace."""
    idle_memory_mib: Count = DEFAULT_IDLE_MIB
    """An idle GPU uses less memory than this."""
    idle_utilization_percent: Annotated[Integer, Field(ge=0, le=100)] = 0
    """Where a GPU does not list its processes, an idle one's utilisation is at most this."""
    hang_timeout_seconds: Positive = 60
    """How long a run may be idle after a fatal error before it counts as hung."""

    planned_pairs: Integer | None = None
    """If stated, it must equal the number of pairs."""
    planned_processes: Count | None = None
    """If stated, it must equal the number of runs."""
    target_configurations: Count | None = None
    """If stated, it must equal the number of configurations."""

    data_sha256: dict[Line, Digest] = Field(default_factory=dict)
    """Pinned data files, under the site's data root or beside the protocol."""
    implementation_sha256: dict[Line, Digest] = Field(default_factory=dict)
    """Pinned code: rlvram's own files as rlvram/..., others relative to the protocol."""
    configurations_sha256: Digest | None = None
    """Pins the resolved configurations."""
    parent_protocol_sha256: Digest | None = None
    """The protocol that this one was frozen from."""
    follows_protocol_sha256: Digest | None = None
    """The protocol whose unresolved slots this one runs."""
    predictions: dict[Name, dict[Name, SealedPrediction]] = Field(default_factory=dict)
    """Sealed predictions, by method and then configuration_id."""
    prediction_seal_sha256: Digest | None = None
    """Pins the predictions to the configurations."""
    prediction_origins: dict[Name, Name] = Field(default_factory=dict)
    """New configuration_id to the one whose settings and predictions it inherits."""
    original_protocol: Line | None = None
    """The frozen protocol that holds the origins, relative to this one."""
    original_protocol_sha256: Digest | None = None
    """Pins the original protocol."""
    original_prediction_seal_sha256: Digest | None = None
    """Pins the inherited predictions."""

    rationale: _Prose = None
    scope: _Prose = None
    comparison: _Prose = None
    randomization: _Prose = None
    outcome_rule: _Prose = None
    failure_policy: _Prose = None
    stopping: _Prose = None
    cost_scope: _Prose = None
    estimators: _Prose = None
    primary_reporting: _Prose = None
    numerical_reporting: _Prose = None
    json_schema: Line | None = Field(default=None, alias="$schema")
    """For editors; ignored."""

    @field_validator("configurations", mode="before")
    @classmethod
    def _one_of_three_forms(cls, value: Any) -> Any:
        rows = isinstance(value, list) and all(isinstance(row, dict) for row in value)
        if not value or not (rows or isinstance(value, str | dict)):
            raise ValueError("should be a CSV path, a list of rows, or a grid")
        return value

    @property
    def trainer_name(self) -> str:
        return self.trainer if isinstance(self.trainer, str) else OWN_COMMAND

    @property
    def framework(self) -> Framework:
        framework = framework_named(self.trainer_name)
        return (framework.script_variant or framework) if self.script else framework

    @property
    def vendor(self) -> Vendor:
        return VENDORS[self.device]

    @property
    def gpus_per_node(self) -> int:
        return self.allocation_gpus // self.allocation_nodes

    @property
    def one_allocation(self) -> bool:
        return self.search is not None and self.search.one_allocation

    @property
    def runs_per_claim(self) -> int:
        return DESIGNS[self.design].runs_per_claim


PROSE_KEYS = settings_with(DESCRIPTION, of=Protocol)
# These keys describe a whole plan, so a protocol that runs only a part of it drops them.
WHOLE_PLAN_KEYS = {
    *("planned_pairs", "planned_processes", "target_configurations", "configurations_sha256"),
    *("predictions", "prediction_seal_sha256", "prediction_origins", "original_protocol"),
    *("original_protocol_sha256", "search", "original_prediction_seal_sha256"),
}


def schema_of(model: type[BaseModel]) -> dict[str, Any]:
    """A JSON Schema, for editors to complete and check what users write."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | model.model_json_schema()


def protocol_schema() -> dict[str, Any]:
    """A protocol's JSON Schema. Every column is optional in it, as each has a default."""
    schema, columns = schema_of(Protocol), Configuration.model_json_schema()["properties"]
    axes = {
        name: {"anyOf": [column, {"type": "array", "items": column, "minItems": 1}]}
        for name, column in columns.items()
    }
    schema["properties"]["configurations"]["anyOf"] = [
        {"type": "string"},
        {"type": "array", "items": {"type": "object", "properties": columns}},
        {"type": "object", "properties": axes},
        {"type": "null"},
    ]
    return schema
