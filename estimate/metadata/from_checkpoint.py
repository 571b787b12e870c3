"""Find a model by name, and read its config and safetensors headers. No weights are fetched."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from ...protocols.errors import InputError, Problem, first_line
from ...protocols.hashing import sha256_of_bytes
from ...protocols.reading.documents import parse_document, read_document
from ...protocols.reading.encoding import expand_home, read_bytes
from ...protocols.reading.field_types import HUB_ID
from ...protocols.reading.validation import validate
from .from_config import Tensor, describe
from .model_metadata import ModelMetadata, known_models

_INDEX, _SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_LENGTH_BYTES = 8  # a safetensors file starts with the length of its JSON header
_MAX_HEADER_BYTES = 25 * 2**20
_FLOAT_TYPE = re.compile(r"B?F(\d+)")

ReadStart = Callable[[str, int], bytes]  # reads the first N bytes of a named file


class ModelFinder:
    """Looks each model up once, first among those whose metadata the user gave."""

    def __init__(self, given: Mapping[str, ModelMetadata], revision: str | None = None) -> None:
        self._given = given
        self._revision = revision
        self._found: dict[tuple[str, str | None], ModelMetadata | InputError] = {}

    def knowing(self, logged: Mapping[str, ModelMetadata]) -> "ModelFinder":
        """A finder that also has a log's models. Only the user's own metadata wins over them."""
        return ModelFinder({**logged, **self._given}, self._revision)

    def __call__(self, name: str, revision: str | None = None) -> ModelMetadata:
        key = name, revision or self._revision
        if key not in self._found:
            try:
                self._found[key] = self._given.get(name) or find_metadata(*key)
            except InputError as error:
                self._found[key] = error
        if isinstance(found := self._found[key], InputError):
            raise InputError(*found.problems)
        return found


def find_metadata(name: str, revision: str | None = None) -> ModelMetadata:
    """Read a model's sizes. `name` is a folder, a config.json, a measured model or a hub id."""
    path = expand_home(name)
    if path.is_file() or (path / "config.json").is_file():
        return _from_disk(path, str(path), None)
    for known in known_models().values():
        same_revision = revision in (None, "main") or str(known.revision).startswith(str(revision))
        if known.model_id.lower() == name.lower() and same_revision:
            return known
    if path.is_dir() or not HUB_ID.fullmatch(name):
        fix = "name a hub id, a folder with a config.json, or the file itself."
        raise InputError(Problem(f"model {name}", "is no hub id and has no config.json.", fix))
    return _from_hub(name, revision)


def _from_disk(path: Path, model_id: str, revision: str | None) -> ModelMetadata:
    def read_start(file_name: str, size: int) -> bytes:
        with (path / file_name).open("rb") as file:
            return file.read(size)

    if path.is_file():
        return _assemble(model_id, revision, path, [], read_start)
    shards = sorted(file.name for file in path.glob("model*.safetensors"))
    if (path / _INDEX).is_file():
        shards = _indexed_shards(path / _INDEX)
    if not all((path / shard).is_file() for shard in shards):
        shards = []  # the download is unfinished, so only its config is read
    return _assemble(model_id, revision, path / "config.json", shards, read_start)


def _from_hub(model_id: str, revision: str | None) -> ModelMetadata:
    from huggingface_hub import constants, hf_hub_download, hf_hub_url
    from huggingface_hub.errors import EntryNotFoundError
    from huggingface_hub.utils import (  # type: ignore[attr-defined]
        build_hf_headers,
        get_session,
        hf_raise_for_status,
    )

    def read_start(file_name: str, size: int) -> bytes:
        response = get_session().get(
            hf_hub_url(model_id, file_name, revision=commit),
            headers=build_hf_headers() | {"Range": f"bytes=0-{size - 1}"},
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        )
        hf_raise_for_status(response)
        return response.content[:size]

    try:
        config = Path(hf_hub_download(model_id, "config.json", revision=revision))
        commit = config.parent.name
        if constants.HF_HUB_OFFLINE or any(config.parent.glob("model*.safetensors")):
            return _from_disk(config.parent, model_id, commit)
        with suppress(EntryNotFoundError):
            return _assemble(model_id, commit, config, [_SINGLE_FILE], read_start)
        shards = []
        with suppress(EntryNotFoundError):
            shards = _indexed_shards(Path(hf_hub_download(model_id, _INDEX, revision=commit)))
        return _assemble(model_id, commit, config, shards, read_start)
    except InputError:
        raise
    except Exception as error:  # the hub's errors share no base class with its HTTP library's
        cause = f"could not be read: {first_line(error)}"
        fix = (
            "check the id and the network (a gated model needs HF_TOKEN), or give the model's "
            "folder, its config.json, or --model-metadata."
        )
        raise InputError(Problem(f"model {model_id}", cause, fix)) from None


def _indexed_shards(index: Path) -> list[str]:
    weight_map = read_document(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise InputError(Problem(str(index), "has no weight_map.", "download the model again."))
    return sorted(set(map(str, weight_map.values())))


def _assemble(
    model_id: str, revision: str | None, config_file: Path, shards: list[str], read: ReadStart
) -> ModelMetadata:
    content = read_bytes(config_file)
    config = parse_document(content, config_file)
    tensors: dict[str, Tensor] = {}
    header_sha256 = {}
    for shard in shards:
        try:
            size = int.from_bytes(read(shard, _LENGTH_BYTES), "little")
            if size > _MAX_HEADER_BYTES:
                raise ValueError("the header is too long")
            header = read(shard, _LENGTH_BYTES + size)[_LENGTH_BYTES:]
            for name, entry in json.loads(header).items():
                if name != "__metadata__" and (bits := _FLOAT_TYPE.match(entry["dtype"])):
                    tensors[name] = Tensor(tuple(map(int, entry["shape"])), int(bits[1]) // 8)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            fix = "download it again (with Git, run `git lfs pull`), or give config.json alone."
            cause = "is not a safetensors file."
            raise InputError(Problem(f"model {model_id}, {shard}", cause, fix)) from None
        header_sha256[shard] = sha256_of_bytes(header)
    metadata = describe(config, tensors if shards else None, str(config_file)) | {
        "model_id": model_id,
        "revision": revision,
        "config_sha256": sha256_of_bytes(content),
        "shard_header_sha256": header_sha256,
    }
    return validate(ModelMetadata, metadata, f"model {model_id}")
