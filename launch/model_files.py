"""A model's files on disk: a folder, or a snapshot in a hub cache at a pinned revision."""

import json
from dataclasses import dataclass
from pathlib import Path

from ..protocols.errors import InputError, Problem, first_line, refuse
from ..protocols.planning.plan import Plan
from ..protocols.reading.field_types import HUB_ID
from ..slurm.site import Site

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "*.tiktoken")
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py")


@dataclass(frozen=True)
class Model:
    """A model as a protocol names it, and where its files belong."""

    name: str
    revision: str | None
    location: Path  # the folder itself, or the model's place in a hub cache
    on_hub: bool

    @property
    def root(self) -> Path:
        """The model's own folder: a snapshot's files are links into ../../blobs, or beyond."""
        in_cache = self.location.parent.name == "snapshots"
        return self.location.parents[1] if in_cache else self.location

    @property
    def folder(self) -> Path:
        """Where the files are, or will be once downloaded. Uses no network."""
        if not self.on_hub:
            return self.location
        revision = self.revision or "main"
        reference = self.location / "refs" / revision
        commit = reference.read_text().strip() if reference.is_file() else revision
        return self.location / "snapshots" / commit

    def missing(self) -> list[Problem]:
        """What a trainer with no network would not find."""
        folder = self.folder
        if not folder.is_dir():
            cause = f"is not at {folder}."
        elif absent := _absent_files(folder):
            cause = f"lacks {', '.join(absent[:4])} in {folder}."
        else:
            return []
        fix = (
            "run `rlvram prepare PROTOCOL` on a machine with a network, with the same site file."
            if self.on_hub
            else "point model at a folder with a config, a tokenizer and safetensors weights."
        )
        return [Problem(f"model {self.name}", cause, fix)]

    def download(self, weights: bool = True) -> Path:
        """Fetch what is missing, or all but the weights, and return the folder."""
        if self.on_hub and self.missing() and (weights or not _has_tokenizer(self.folder)):
            from huggingface_hub import snapshot_download

            try:
                snapshot_download(
                    self.name,
                    revision=self.revision,
                    cache_dir=self.location.parent,
                    allow_patterns=[*_SMALL_FILES, "*.safetensors"] if weights else [*_SMALL_FILES],
                    ignore_patterns=["*/*"],  # subfolders hold the same weights in other formats
                )
            except Exception as error:  # the hub and its HTTP library share no base class
                cause = f"could not be downloaded: {first_line(error)}"
                fix = "check the id, model_revision and the network; a gated model needs HF_TOKEN."
                raise InputError(Problem(f"model {self.name}", cause, fix)) from None
        if weights or not _has_tokenizer(self.folder):
            refuse(self.missing())
        return self.folder


def find_model(site: Site, name: str, revision: str | None = None, base: Path = Path()) -> Model:
    """`name` is a folder, perhaps relative to `base`, or else a hub id."""
    folder = base / Path(name).expanduser()
    if (folder / "config.json").is_file() or not HUB_ID.fullmatch(name):
        return Model(name, None, folder.resolve(), on_hub=False)
    if site.model_cache:
        cache = Path(site.model_cache)
    else:
        from huggingface_hub.constants import HF_HUB_CACHE

        cache = Path(HF_HUB_CACHE).absolute()
    return Model(name, revision, cache / f"models--{name.replace('/', '--')}", on_hub=True)


def plan_models(plan: Plan, site: Site) -> dict[str, Model]:
    """The plan's models, by model_id."""
    names = dict.fromkeys(row.model_id for row in plan.configurations.values())
    revision = plan.protocol.model_revision
    return {name: find_model(site, name, revision, plan.path.parent) for name in names if name}


def _has_tokenizer(folder: Path) -> bool:
    has_vocabulary = any(path.is_file() for name in _VOCABULARIES for path in folder.glob(name))
    return has_vocabulary and (folder / "tokenizer_config.json").is_file()


def _absent_files(folder: Path) -> list[str]:
    needed = {"config.json"}
    index = folder / "model.safetensors.index.json"
    if index.is_file():
        try:
            needed |= set(json.loads(index.read_bytes())["weight_map"].values())
        except (ValueError, LookupError, TypeError, AttributeError):
            return [f"a readable {index.name}"]
    else:
        needed.add("model.safetensors")
    absent = sorted(name for name in needed if not (folder / name).is_file())
    return absent if _has_tokenizer(folder) else [*absent, "a tokenizer"]
