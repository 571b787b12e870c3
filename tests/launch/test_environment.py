"""Commands in an interpreter, behind a wrapper, and in a container."""

import json
import subprocess
import sys

import pytest

from rlvram.launch.environment import (
    PAYLOAD,
    missing_programs,
    probe_packages,
    probe_program,
    process_environment,
    wrap,
)
from rlvram.protocols.errors import InputError
from rlvram.protocols.variables import JOB_VARIABLES, RUN_VARIABLES
from rlvram.slurm.site import Site

AWKWARD = 'it\'s $(id) "100%", a=b'
SHOW = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
# Apptainer's documented rules for variables under --cleanenv, with no image behind them.
RUNTIME = f"""#!{sys.executable}
import os, sys
inside = {{"PATH": os.defpath, "PYTHONPATH": "/image"}}
inside |= {{k[13:]: v for k, v in os.environ.items() if k.startswith("APPTAINERENV_")}}
command = sys.argv[sys.argv.index("image.sif") + 1:]
os.execvpe(command[0], command, inside)
"""


@pytest.fixture(params=["interpreter", "wrapper", "container"])
def site(request, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/image")
    runtime = tmp_path / "apptainer"
    runtime.write_text(RUNTIME)
    runtime.chmod(0o755)
    places = {
        "interpreter": {},
        "wrapper": {"wrapper": ["env", "-u", "RLVRAM_EVENTS"]},
        "container": {"container": {"image": "image.sif", "runtime": str(runtime)}},
    }
    return Site(environment={"HF_TOKEN": "hf_secret"}, **places[request.param])


def test_variables_arrive_as_text_and_secrets_stay_out_of_the_record(site, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "elsewhere")
    variables = {"RLVRAM_EVENTS": AWKWARD, "PYTHONPATH": AWKWARD}
    invocation = wrap(site, SHOW, cwd=tmp_path, variables=variables, unset=("RAY_*",))
    environment = process_environment(site, invocation)
    seen = json.loads(subprocess.check_output(invocation.argv, env=environment))
    assert (seen["RLVRAM_EVENTS"], seen["HF_TOKEN"]) == (AWKWARD, "hf_secret")
    assert list(dict.fromkeys(seen["PYTHONPATH"].split(":"))) == [AWKWARD, "/image"]
    assert "RAY_ADDRESS" not in seen
    assert "hf_secret" not in repr(invocation)


def test_the_variables_of_a_job_or_an_outer_run_never_arrive(site, tmp_path, monkeypatch):
    foreign = dict.fromkeys([*JOB_VARIABLES, *RUN_VARIABLES], "outer")
    for name, value in foreign.items():
        monkeypatch.setenv(name, value)
    site = site.model_copy(update={"environment": foreign})
    invocation = wrap(site, SHOW, cwd=tmp_path, variables={"RLVRAM_SEED": "7"})
    environment = process_environment(site, invocation)
    seen = json.loads(subprocess.check_output(invocation.argv, env=environment))
    assert {name: seen[name] for name in foreign if name in seen} == {"RLVRAM_SEED": "7"}


@pytest.mark.parametrize("site", ["container"], indirect=True)
@pytest.mark.parametrize(("environment", "ignored"), [({}, 1), ({"PYTHONNOUSERSITE": ""}, 0)])
def test_a_container_ignores_the_packages_in_home_unless_asked(site, environment, ignored):
    site = site.model_copy(update={"environment": environment})
    argv = [sys.executable, "-c", "import sys; print(sys.flags.no_user_site)"]
    invocation = wrap(site, argv, cwd=PAYLOAD, variables={})
    said = subprocess.check_output(invocation.argv, env=process_environment(site, invocation))
    assert int(said) == ignored


def test_a_program_is_looked_for_where_it_will_run(site, tmp_path):
    (tmp_path / AWKWARD).touch(0o755)
    probe_program(site, f"./{AWKWARD}", tmp_path)
    with pytest.raises(InputError, match=r"pythn.*is no program there"):
        probe_program(site, "pythn", tmp_path)


def test_a_container_gets_the_gpus_and_every_folder(tmp_path):
    site = Site(container={"image": "/i.sif", "binds": ["/a:/b"], "options": ["--no-home"]})
    argv = wrap(site, ["true"], cwd=tmp_path, variables={}, binds=[tmp_path / 'a,"b"']).argv
    assert " ".join(argv) == (
        f"apptainer exec --nv --cleanenv --bind /a:/b --bind {PAYLOAD} --bind {tmp_path} --mount "
        f'type=bind,"source={tmp_path}/a,""b""","destination={tmp_path}/a,""b""" '
        f"--pwd {tmp_path} --no-home /i.sif env true"
    )


def test_missing_runtime_and_image_are_both_named():
    site = Site(container={"image": "/absent.sif", "runtime": "absent-runtime"})
    places = [problem.place for problem in missing_programs(site)]
    assert places == ["site file, container.runtime", "site file, container.image"]


def install(folder, name, version, requires="", record=""):
    (folder / name).mkdir()
    (folder / name / "__init__.py").write_text("raise SystemExit('imported')")
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n{requires}")
    (info / "RECORD").write_text(record)


def test_probe_imports_nothing_and_reads_past_a_wrappers_banner(tmp_path):
    install(tmp_path, "heavy", "1.2")
    wrapper = ["sh", "-c", 'printf Welcome; "$@"; echo Goodbye', "sh"]
    site = Site(wrapper=wrapper, environment={"PYTHONPATH": str(tmp_path)})
    versions = probe_packages(site, ["heavy"], optional=["absent"])
    assert (versions["heavy"], set(versions)) == ("1.2", {"heavy", "python"})


def test_probe_names_every_missing_or_broken_package(tmp_path):
    install(tmp_path, "torch", "2.13.0+cpu")
    install(tmp_path, "vllm", "0.24.0", requires="Requires-Dist: torch==2.11.0\n")
    install(tmp_path, "purged", "1.0", record="purged/_C.so,sha256=x,1\n")
    site = Site(environment={"PYTHONPATH": str(tmp_path)})
    with pytest.raises(InputError) as raised:
        probe_packages(site, ["torch", "vllm", "purged", "absent"])
    assert [problem.cause for problem in raised.value.problems] == [
        "vllm was built for torch 2.11, but torch is 2.13.0+cpu.",
        "purged is damaged: its file purged/_C.so is gone.",
        "absent is not installed.",
    ]


def test_a_failing_wrapper_is_quoted():
    with pytest.raises(InputError, match="exited with 3 and no answer: no such image"):
        probe_packages(Site(wrapper=["sh", "-c", "echo no such image >&2; exit 3"]), ["json"])
