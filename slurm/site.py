"""The site file: everything about one cluster, kept out of the protocol and its hash."""

import os
import re
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ..protocols.errors import InputError, Problem, refuse
from ..protocols.reading.documents import read_document
from ..protocols.reading.encoding import expand_home
from ..protocols.reading.field_types import AnyCase, Count, Line, Name, Verbatim
from ..protocols.reading.validation import UserModel, validate
from ..protocols.secrets import remember
from ..protocols.vendors import VENDORS

# A site may not set these: they follow from the protocol, or keep a slot from running twice.
_RESERVED_OPTIONS = re.compile(
    r"array|time|time-min|nodes|ntasks.*|cpus-per-.*|mem|mem-per-.*|gpus.*|requeue|no-requeue"
    r"|signal|job-name|output|error|hold|wrap|wait|test-only|parsable|quiet"
)
_PATH_KEYS = ("data_root", "model_cache", "campaign_root", "scratch_root")
_LONGEST_TEMP_FOLDER = 20  # Ray puts sockets, whose paths are limited, under a run's scratch
_SYSTEM_FOLDERS = ("/tmp", "/var/tmp")


def _options(given: Any) -> Any:
    """Accept `["--exclusive", "--mail-type=END"]` as well as a mapping."""
    if isinstance(given, list):
        words = [re.split(r"\s*=\s*|\s+", str(option).strip(), maxsplit=1) for option in given]
        pairs = [(pair[0], pair[1] if len(pair) > 1 else True) for pair in words]
    elif isinstance(given, dict):
        pairs = list(given.items())
    else:
        return given
    for name, count in Counter(_plain_option(name) for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"should not have the duplicate option {name!r}")
    return dict(pairs)


def _plain_option(given: str) -> str:
    return given.strip().removeprefix("--").replace("_", "-").lower()


def _option_name(given: str) -> str:
    name = _plain_option(given)
    if not re.fullmatch("[a-z][a-z-]+", name):
        raise ValueError("should be the long name of an sbatch option, such as mail-type")
    if name == "clusters":
        raise ValueError("should be left out: give the site key `cluster` instead")
    if _RESERVED_OPTIONS.fullmatch(name):
        raise ValueError("should be left out: the protocol and rlvram decide this option")
    return name


def cluster_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII) or name.lower() == "all":
        raise ValueError("should name one cluster, as `sacctmgr list clusters` does")
    return name.lower()  # as Slurm keeps it


def _room_for_a_chain(jobs: int) -> int:
    if jobs < 2:
        raise ValueError("should be at least 2, so that a running job can queue the next")
    return jobs


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError("should be the name of an environment variable")
    return name


def _option_word(given: Any) -> Any:
    return _plain_option(given).replace(" ", "-") if isinstance(given, str) else given


def _lines(given: Any) -> Any:
    return given.splitlines() if isinstance(given, str) else given


class Container(UserModel):
    """The Apptainer or Singularity image that the trainer runs in."""

    image: Line
    """A .sif file or a sandbox folder."""
    runtime: Line = "apptainer"
    """apptainer, singularity, or the path of either."""
    binds: list[Line] = Field(default_factory=list)
    """Extra binds. The run's folder, data, model and scratch are always bound."""
    options: list[Verbatim] = Field(default_factory=list)
    """Extra arguments of `exec`."""
    _gpu_flags: tuple[str, ...] = VENDORS["nvidia"].container_flags

    @property
    def gpu_flags(self) -> tuple[str, ...]:
        return self._gpu_flags


class Site(UserModel):
    """One cluster: what to ask Slurm for, where files go, and where the trainer is."""

    cluster: Annotated[Line, AfterValidator(cluster_name)] | None = None
    """For --clusters; by default what SBATCH_CLUSTERS or SLURM_CLUSTERS names, if either does."""
    partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    constraint: Line | None = None
    gpu_request: Annotated[Literal["gpus", "gpus-per-node", "gres", "none"], AnyCase] = "gpus"
    """The sbatch option that asks for GPUs."""
    gpu_type: Name | None = None
    """Such as a100, for --gres=gpu:a100:4."""
    memory_request: Annotated[
        Literal["mem", "mem-per-cpu", "none"], BeforeValidator(_option_word)
    ] = "mem"
    """The sbatch option that asks for host memory."""
    sbatch_options: Annotated[
        dict[Annotated[Line, AfterValidator(_option_name)], Line], BeforeValidator(_options)
    ] = Field(default_factory=dict)
    """Extra options by long name; true for one that takes no value."""
    max_array_size: Count | None = None
    """Tasks in one array; by default what Slurm reports."""
    max_submitted_jobs: Annotated[Count, AfterValidator(_room_for_a_chain)] | None = None
    """The most jobs to have in the queue (MaxSubmitJobs); each array task counts."""
    setup: Annotated[list[Verbatim], BeforeValidator(_lines)] = Field(default_factory=list)
    """Shell lines that run first in each allocation, such as `module load`."""

    data_root: Line | None = None
    """The folder that holds data/; by default ~/rlvram-data."""
    model_cache: Line | None = None
    """A Hugging Face hub cache; by default the usual one."""
    campaign_root: Line | None = None
    """Where campaigns go without --out; by default ~/rlvram-campaigns."""
    scratch_root: Line | None = None
    """Node-local folder for each run's temporary files; keep its path short."""

    python: Line | None = None
    """The trainer's interpreter; by default rlvram's own, or python3 in a container."""
    container: Container | None = None
    """Run the trainer in Apptainer or Singularity."""
    wrapper: list[Verbatim] = Field(default_factory=list)
    """A command that the trainer's command is appended to."""
    environment: dict[Annotated[Line, AfterValidator(_variable_name)], Verbatim] = Field(
        default_factory=dict
    )
    """Extra variables for the trainer. Their values are never recorded."""

    @model_validator(mode="after")
    def _one_place_to_run(self) -> "Site":
        if self.container and self.wrapper:
            raise ValueError("has both container and wrapper; keep one of them")
        return self

    @model_validator(mode="after")
    def _cluster_among_options(self) -> "Site":
        """Treat the option --cluster as the key `cluster`, which every Slurm call follows."""
        if name := self.sbatch_options.pop("cluster", None):
            if self.cluster not in (None, cluster_name(name)):
                raise ValueError("names two clusters; take cluster out of sbatch_options")
            vars(self)["cluster"] = cluster_name(name)  # the model is frozen
        return self

    def with_gpu_flags(self, flags: tuple[str, ...]) -> "Site":
        """A copy whose container is started with one vendor's flags."""
        site = self.model_copy(deep=True)
        if site.container:
            site.container._gpu_flags = flags
        return site

    @property
    def data_folder(self) -> Path:
        return Path(self.data_root) if self.data_root else Path.home() / "rlvram-data"

    @property
    def campaigns_folder(self) -> Path:
        return Path(self.campaign_root) if self.campaign_root else Path.home() / "rlvram-campaigns"


def scratch_root(site: Site) -> Path:
    """Where a node keeps a run's temporary files: the site's choice, or else a usual folder.

    Triton loads the libraries that it compiles from there, and a trial starts its stand-in programs
    from there. Both fail on a file system that is mounted `noexec`.
    """
    if site.scratch_root:
        return Path(site.scratch_root)
    usual = (tempfile.gettempdir(), *_SYSTEM_FOLDERS)
    folders = [Path(name) for name in usual if len(name) <= _LONGEST_TEMP_FOLDER]
    usable = (each for each in folders if os.access(each, os.W_OK) and not is_noexec(each))
    return next(usable, folders[0])


def is_noexec(folder: Path) -> bool:
    return bool(os.statvfs(folder).f_flag & os.ST_NOEXEC)


def with_default_cluster(site: Site) -> Site:
    """The site, with the cluster that the user's environment names if the file names none."""
    if site.cluster:
        return site
    if name := os.environ.get("SBATCH_CLUSTERS"):
        try:
            return site.model_copy(update={"cluster": cluster_name(name.strip())})
        except ValueError as error:
            fix = "set cluster in the site file, or unset the variable."
            raise InputError(Problem("SBATCH_CLUSTERS", f"{error}.", fix)) from None
    with suppress(ValueError):  # people set this one to several clusters, for squeue's sake
        name = cluster_name(os.environ.get("SLURM_CLUSTERS", "").strip())
        return site.model_copy(update={"cluster": name})
    return site


def site_path(given: Path | str | None) -> Path | None:
    """The site file in force: the one given, else the one that RLVRAM_SITE names."""
    name = given or os.environ.get("RLVRAM_SITE")
    return expand_home(name).absolute() if name else None


def load_site(given: Path | str | None = None) -> Site:
    """Read the site file, with its paths made absolute from its own folder."""
    path = site_path(given)
    if path is None:
        return Site()
    document = read_document(path, allow_empty=True)
    remember(document)
    site = validate(Site, document, str(path))
    refuse(
        Problem(f"{path}, {key}", f"uses {unset[0]}, which is not set.", "set it, or spell it out.")
        for key in _PATH_KEYS
        if key != "scratch_root"  # such as $SLURM_TMPDIR, which only an allocation sets
        and (unset := re.search(r"\$\{?[A-Z_]\w*\}?", os.path.expandvars(getattr(site, key) or "")))
    )

    def absolute(text: str) -> str:
        return os.path.normpath(path.parent / expand_home(os.path.expandvars(text)))

    changes: dict[str, Any] = {
        key: absolute(value) for key in _PATH_KEYS if (value := getattr(site, key))
    }
    if "$" in changes.get("scratch_root", ""):
        changes["scratch_root"] = None  # not set here; each allocation reads the file anew
    if site.container:
        if "://" not in site.container.image:
            image = absolute(site.container.image)
            changes["container"] = site.container.model_copy(update={"image": image})
    elif site.python and "/" in site.python:
        changes["python"] = absolute(site.python)
    if site.wrapper and "/" in site.wrapper[0]:
        changes["wrapper"] = [absolute(site.wrapper[0]), *site.wrapper[1:]]
    return site.model_copy(update=changes)
