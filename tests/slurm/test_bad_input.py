"""Bad input exits with 2, before anything is submitted or written."""

import sys

import pytest

ON_SLURM = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-3")]


def refused(study, *options):
    before = sorted(study.folder.rglob("*"))
    said = study.run(*options, exit_code=2).stderr
    assert sorted(study.folder.rglob("*")) == before
    assert "fix: " in said
    return said


@pytest.mark.parametrize(
    ("site", "keys", "cause"),
    [
        pytest.param(*case, marks=ON_SLURM)
        for case in [
            ({"partition": "a100"}, {}, "to partition a100"),
            ({"constraint": "h100"}, {}, "sbatch: refuses the request"),
            ({"sbatch_options": {"no-such-option": "1"}}, {}, "no-such-option"),
            ({"partition": "gpu\n#SBATCH --requeue"}, {}, "partition"),
            ({}, {"cpus_per_task": 500}, "sbatch: refuses the request"),
            ({}, {"cap": {"payload_timeout_seconds": 540}}, "no time for a run on Slurm"),
        ]
    ],
)
def test_a_request_that_slurm_cannot_serve(study, slurm, site, keys, cause):
    study.write(**keys)
    assert cause in refused(study, "--executor=slurm", "--site", study.write_site(**site))
    assert slurm.jobs() == {}


def test_every_problem_is_listed_at_once(study):
    study.write(data_sha256={"train.parquet": "0" * 64})
    study.out = study.folder / "100%"
    study.variables["PATH"] = str(study.folder)
    said = refused(study, "--executor=slurm")
    for cause in ("has '%' in its path", "train.parquet: is pinned", "sbatch: is not on the PATH"):
        assert cause in said


def test_no_gpu(study, nvml):
    study.write()
    nvml.fail_init()
    assert "--rehearse" in refused(study)


def test_a_plan_over_its_cap(study):
    study.write(cap={"maximum_reserved_gpu_hours": 0.1})
    assert "maximum_reserved_gpu_hours" in refused(study)


def test_a_folder_that_holds_something_else(study):
    study.write()
    study.rlvram("claim", study.protocol, 0, "--out", study.out, "--rehearse")
    assert "holds a rehearsal" in refused(study)
    study.write(evaluation_seeds=[2])
    assert "holds another protocol" in refused(study, "--rehearse")
    assert not study.rlvram("sbatch", study.protocol, "--out", study.out, exit_code=2).stdout
    study.out = study.folder
    assert "is no campaign" in refused(study)


def test_a_claim_by_hand_with_a_missing_program(study):
    study.write()
    study.protocol.write_text(study.protocol.read_text().replace(sys.executable, "./absent"))
    assert "./absent is no program" in study.claim(exit_code=2)["problems"][0]["cause"]
    assert not study.out.exists()


@pytest.mark.parametrize(
    ("arguments", "cause"), [(["1"], "give 0 to 0"), (["0", "--protocol-sha256=0"], "has changed")]
)
def test_a_claim_that_is_not_in_the_plan(study, arguments, cause):
    study.write()
    done = study.rlvram("claim", study.protocol, *arguments, "--out", study.out, exit_code=2)
    assert cause in done.stderr
    assert not study.out.exists()
