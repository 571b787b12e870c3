"""A script is read as UTF-8, and real bash decides which other files are still scripts."""

import subprocess

import pytest
from support.campaigns import rlvram
from support.launches import read_script
from support.trials import LAUNCH, Project

from rlvram.frameworks.verl.scripts.checks import command_problems
from rlvram.protocols.errors import InputError
from rlvram.shell.sbatch_header import read_header
from rlvram.shell.unknown import shown, unknown_source

SCRIPT = f"#!/bin/bash\n# Größe\n#SBATCH -p big\n{LAUNCH} a.size=4\n"


def project_with(tmp_path, content, files=()):
    project = Project(tmp_path, "")
    for name, data in {"run.sh": content, **dict(files)}.items():
        (project.folder / name).write_bytes(data)
    return project


def arguments(project):
    return list(map(shown, read_script(project.folder / "run.sh", {}).arguments))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_script_that_bash_refuses_is_refused_with_a_fix(tmp_path, encoding):
    project = project_with(tmp_path, SCRIPT.encode(encoding))
    script = project.folder / "run.sh"
    assert subprocess.run(["bash", "-n", script], capture_output=True, check=False).returncode
    for read in (project.read, lambda: read_header(script)):
        with pytest.raises(InputError, match=r"(?s)run\.sh.*NUL bytes.*save it as UTF-8"):
            read()


@pytest.mark.parametrize("command", [["predict"], ["fit", "--dry-run"]])
def test_the_commands_refuse_a_utf16_script(tmp_path, command):
    (tmp_path / "run.sh").write_text(SCRIPT, encoding="utf-16")
    refused = rlvram(*command, "run.sh", "--accelerator=H100", exit_code=2, cwd=tmp_path)
    assert "save it as UTF-8" in refused.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1"])
def test_a_script_that_bash_runs_is_read_and_run_alike(tmp_path, encoding):
    project = project_with(tmp_path, SCRIPT.encode(encoding))
    assert list(command_problems(project.read())) == []
    assert arguments(project) == project.plain_bash().verl.arguments == ["a.size=4"]
    assert project.trial().launches[-1]["arguments"] == ["a.size=4"]
    assert read_header(project.folder / "run.sh").options == {"partition": "big"}


def test_a_value_with_a_latin1_byte_is_unknown_and_never_misread(tmp_path):
    project = project_with(tmp_path, f"{LAUNCH} a.name=größe a.size=4".encode("latin-1"))
    name, size = read_script(project.folder / "run.sh", {}).arguments
    assert (shown(name), size) == ("a.name=gr??e", "a.size=4")
    assert "not UTF-8" in unknown_source(name)


def test_a_lone_carriage_return_ends_no_line(tmp_path):
    project = project_with(tmp_path, f"N=1\n# old\rN=2\n{LAUNCH} a.size=$N\n".encode())
    assert arguments(project) == project.plain_bash().verl.arguments == ["a.size=1"]


def test_a_sourced_file_must_be_a_script_but_a_data_file_need_not(tmp_path):
    files = {"sizes": "N=4\n".encode("utf-16")}
    project = project_with(tmp_path, f'{LAUNCH} "a.size=$(cat sizes)"'.encode(), files)
    assert arguments(project) == ["a.size=?"]
    (project.folder / "run.sh").write_text(f". ./sizes; {LAUNCH} a.size=$N")
    with pytest.raises(InputError, match=r"(?s)sizes.*NUL bytes"):
        project.read()
