"""In a container, the trainer's paths lead to the same files as outside."""

import os
from pathlib import Path

import pytest
from support.verl import make_run, write_protocol

from rlvram.launch.linked_folders import folders_to_bind
from rlvram.launch.trainer import trainer_for
from rlvram.protocols.planning.load import load_plan
from rlvram.slurm.site import Site


def lay_out(top, *lines):
    """Each is a file or `link -> target`. A target's leading / stands for `top`."""
    for line in lines:
        name, _, target = line.partition(" -> ")
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        if target:
            (top / name).symlink_to(f"{top}{target}" if target.startswith("/") else target)
        else:
            (top / name).touch()


def inside(binds, path):
    """The file that a path leads to in an image with only these binds, or None."""
    here, parts = Path("/"), list(path.parts)
    while parts:
        here = Path(os.path.normpath(here / parts.pop(0)))
        if any(bind in here.parents for bind in binds):
            if here.is_symlink():
                here, parts = here.parent, [*here.readlink().parts, *parts]
            elif not here.exists():
                return None
        elif not any(bind.is_relative_to(here) for bind in binds):
            return None
    return here.resolve()


def binds_of(folder, **keys):
    site = Site(container={"image": "i.sif"}, model_cache=str(folder.parent / "hub"))
    trainer = trainer_for(load_plan(write_protocol(folder, **keys)), site)
    argv = trainer.invocation(make_run(trainer, folder)).argv
    return [Path(argv[n + 1]) for n, word in enumerate(argv) if word == "--bind"]


LAYOUTS = {
    "a chain": ["a/d/file -> /b/one", "b/one -> ../c/two", "c/two -> /e/real", "e/real"],
    "a linked parent": ["a -> /big/a", "big/a/d/file"],
    "a chain of parents": ["a/d -> /x/b/d", "x/b -> c/b", "x/c/b/d -> ../../e", "x/e/file"],
    "a target with a linked parent": ["a/d/file -> /b/c/real", "b -> big", "big/c/real"],
    "dots inside a linked folder": ["a -> big/a", "big/a/d/file -> ../e/real", "big/a/e/real"],
    "dots out of a linked folder": ["a/d -> /big/d", "big/d/file -> ../e/real", "big/e/real"],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("searched", [False, True])
@pytest.mark.parametrize("bound_by_site", [[], ["a"]])
def test_a_file_is_reached_through_any_links(tmp_path, layout, searched, bound_by_site):
    lay_out(tmp_path, *LAYOUTS[layout], "unrelated/file")
    file = tmp_path / "a/d/file"
    binds = folders_to_bind([file.parent], [file.parent]) if searched else folders_to_bind([file])
    binds += [tmp_path / name for name in bound_by_site]
    assert inside(binds, file) == file.resolve(strict=True)
    assert inside(binds, tmp_path / "unrelated/file") is None


def test_a_path_with_dots_finds_the_folder_that_it_leaves(tmp_path):
    lay_out(tmp_path, "protocols/p.yaml", "data/file")
    file = tmp_path / "protocols/../data/file"
    assert inside(folders_to_bind([file]), file) == file.resolve()


@pytest.mark.parametrize("trainer", ["verl", "trl"])
@pytest.mark.parametrize("model", ["org/name", "../hub/models--org--name/snapshots/main", "./own"])
def test_hundreds_of_shards_in_the_caches_own_blobs_take_few_binds(tmp_path, trainer, model):
    lay_out(tmp_path, "study/train.parquet -> ../b/one", "b/one -> /c/two", "c/two")
    for n in range(200):
        lay_out(
            tmp_path,
            f"hub/blobs/{n:02x}/hash",
            f"hub/models--org--name/blobs/{n} -> ../../blobs/{n:02x}/hash",
            f"hub/models--org--name/snapshots/main/{n} -> ../../blobs/{n}",
            f"study/own/{n} -> /hub/models--org--name/snapshots/main/{n}",
        )
    keys = {"workloads": {"own": {"train": "train.parquet"}}, "rows": [{"workload_id": "own"}]}
    binds = binds_of(tmp_path / "study", trainer=trainer, model=model, **keys)
    folder = tmp_path / (
        "study/own" if model == "./own" else "hub/models--org--name/snapshots/main"
    )
    for file in (tmp_path / "study/train.parquet", *folder.iterdir()):
        assert inside(binds, file) == file.resolve()
    assert len(binds) < 12


def test_a_command_reaches_what_its_folder_links_to(tmp_path):
    lay_out(tmp_path, "study/train.py -> ../code/train.py", "code/train.py")
    lay_out(tmp_path, "study/inputs/model -> /snapshot", "snapshot/w -> ../blobs/w", "blobs/w")
    binds = binds_of(tmp_path / "study", trainer={"command": ["python3", "train.py"]}, model=None)
    for name in ("train.py", "inputs/model/w"):
        assert inside(binds, tmp_path / "study" / name) == (tmp_path / "study" / name).resolve()


def test_the_images_own_programs_stay_and_broken_links_are_passed_over(tmp_path):
    lay_out(tmp_path, "s/env/pyvenv.cfg", "s/env/bin/python -> /conda/python", "conda/python")
    lay_out(tmp_path, "s/gone -> /nowhere/file", "s/loop -> loop", "s/again -> .")
    for target in ("/bin/sh", "/usr/lib", "/dev/null", "/"):
        (tmp_path / "s" / f"to-{Path(target).name}").symlink_to(target)
    assert folders_to_bind([tmp_path / "s", tmp_path / "absent"], [tmp_path / "s"]) == [
        tmp_path / "s"
    ]
