"""Finding a model on disk, with no network."""

import json

import pytest

from rlvram.launch.model_files import find_model
from rlvram.protocols.errors import InputError
from rlvram.slurm.site import Site


@pytest.fixture
def snapshot(tmp_path):
    folder = tmp_path / "models--org--name" / "snapshots" / "abc123"
    folder.mkdir(parents=True)
    tokenizer = ("tokenizer.json", "tokenizer_config.json")
    for name in ("config.json", *tokenizer, "a.safetensors", "b.safetensors"):
        (folder / name).touch()
    index = {"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder.parents[1] / "refs").mkdir()
    (folder.parents[1] / "refs" / "main").write_text("abc123")
    return folder


@pytest.mark.parametrize("revision", [None, "main", "abc123"])
def test_a_whole_snapshot_is_found_and_not_fetched_again(tmp_path, snapshot, revision):
    model = find_model(Site(model_cache=str(tmp_path)), "org/name", revision)
    assert (model.download(), model.root) == (snapshot, snapshot.parents[1])


def test_another_revision_never_stands_in_for_the_pinned_one(tmp_path, snapshot):
    (problem,) = find_model(Site(model_cache=str(tmp_path)), "org/name", "def456").missing()
    assert "snapshots/def456" in problem.cause


def test_an_interrupted_download_names_its_missing_shard(tmp_path, snapshot):
    (snapshot / "b.safetensors").unlink()
    (problem,) = find_model(Site(model_cache=str(tmp_path)), "org/name").missing()
    assert "lacks b.safetensors" in problem.cause


def test_a_snapshot_named_as_a_folder_still_brings_its_blobs(snapshot):
    model = find_model(Site(), "snapshots/abc123", base=snapshot.parents[1])
    assert (model.folder, model.root) == (snapshot, snapshot.parents[1])


def test_a_missing_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(InputError, match="point model at a folder"):
        find_model(Site(), "./absent", base=tmp_path).download()
