"""Site files as people write them."""

from pathlib import Path

import pytest
from protocol_files import ENCODINGS, refusal

from rlvram.slurm.site import Site, load_site, with_default_cluster

CLEAN = """\
# Café cluster
partition: gpu
account: 0123
gpu_request: gres
cluster: far
memory_request: mem-per-cpu
max_submitted_jobs: 4
sbatch_options:
  mail-type: END
  exclusive: true
setup:
  - module load cuda
"""
EXPECTED = Site(
    partition="gpu",
    account="0123",
    gpu_request="gres",
    cluster="far",
    memory_request="mem-per-cpu",
    max_submitted_jobs=4,
    sbatch_options={"mail-type": "END", "exclusive": "true"},
    setup=["module load cuda"],
)


def read(folder, content):
    path = folder / "site.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_site(path)


@pytest.mark.parametrize("form", ENCODINGS)
def test_any_encoding_reads_like_the_clean_file(tmp_path, form):
    assert read(tmp_path, ENCODINGS[form](CLEAN)) == EXPECTED


def test_keys_options_and_lines_may_be_typed_loosely(tmp_path):
    loose = """
        Partition: " gpu "
        ACCOUNT: "0123"
        QOS:
        GPU Request: GRES
        Cluster: FAR
        memory request: --Mem_per_CPU
        max-submitted-jobs: "4"
        sbatch-options: [--mail_type = END, --exclusive]
        setup: |
          module load cuda
    """
    assert read(tmp_path, loose) == EXPECTED


@pytest.mark.parametrize("text", ["", "# nothing yet\n"])
def test_an_empty_file_gives_the_defaults(tmp_path, text):
    assert read(tmp_path, text) == Site()


def test_the_flag_comes_before_the_variable(tmp_path, monkeypatch):
    assert load_site() == Site()
    (tmp_path / "other.yaml").write_text("partition: other")
    monkeypatch.setenv("RLVRAM_SITE", str(tmp_path / "other.yaml"))
    assert load_site().partition == "other"
    assert read(tmp_path, CLEAN).partition == "gpu"


def test_paths_start_at_the_file_and_may_use_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("PROJECT", "/projects/rl")
    site = read(
        tmp_path,
        "data_root: 100% my, 'data'\nmodel_cache: ~/hub\ncampaign_root: ${PROJECT}/runs\n"
        "python: env/bin/python\nwrapper: [./inside.sh, ./untouched]\nscratch_root: $ONLY_IN_JOBS",
    )
    assert site.data_folder == tmp_path / "100% my, 'data'"
    assert site.model_cache == str(Path.home() / "hub")
    assert site.campaigns_folder == Path("/projects/rl/runs")
    assert site.python == str(tmp_path / "env/bin/python")
    assert site.wrapper == [str(tmp_path / "inside.sh"), "./untouched"]


def test_the_interpreter_in_a_container_is_not_a_path_here(tmp_path):
    site = read(tmp_path, "container: {image: verl.sif}\npython: env/bin/python")
    assert (site.container.image, site.python) == (str(tmp_path / "verl.sif"), "env/bin/python")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("partiton: gpu", "did you mean 'partition'"),
        ("container: {image: a.sif, bind: [/a]}", "did you mean 'binds'"),
        ("qos: a\nqos: b", "duplicate key 'qos'"),
        ("qos: a\nQOS: b", "duplicate key 'qos'"),
        ("sbatch_options: [--nice=1, --nice=2]", "duplicate option 'nice'"),
        ("sbatch_options: {mail-type: END, mail_type: ALL}", "duplicate option 'mail-type'"),
        ("sbatch_options: [--requeue]", "the protocol and rlvram decide"),
        ("sbatch_options: {time: 1:00:00}", "the protocol and rlvram decide"),
        ("sbatch_options: [-p gpu]", "long name"),
        ('partition: "gpu\\n#SBATCH --requeue"', "one line"),
        ("environment: {A B: 1}", "name of an environment variable"),
        ("gpu_request: all", "'gres'"),
        ("max_array_size: ''", "is blank"),
        ("cluster: a,b", "should name one cluster"),
        ("cluster: all", "should name one cluster"),
        ("cluster: --wrap=id", "should name one cluster"),
        ("sbatch_options: [--clusters=a]", "the site key `cluster`"),
        ("max_submitted_jobs: 1", "at least 2"),
        ("memory_request: mem-per-gpu", "'mem-per-cpu'"),
        ("data_root: $NOT_SET_ANYWHERE/data", "uses $NOT_SET_ANYWHERE, which is not set"),
        ("container: {image: a.sif}\nwrapper: [srun]", "both container and wrapper"),
        ("partition = gpu", "no keys and values"),
        ("setup: " + "[" * 30 + "]" * 30, "limit of 20 levels"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, words):
    assert words in refusal(read, tmp_path, text)


def test_the_cluster_may_stand_among_the_options(tmp_path):
    assert read(tmp_path, "sbatch_options: {cluster: far}") == read(tmp_path, "cluster: far")
    assert "two clusters" in refusal(read, tmp_path, "cluster: a\nsbatch_options: {cluster: b}")


@pytest.mark.parametrize(("value", "cluster"), [("far", "far"), ("all", None), ("a,b", None)])
def test_slurm_clusters_counts_only_if_it_names_one(monkeypatch, value, cluster):
    monkeypatch.setenv("SLURM_CLUSTERS", value)
    assert with_default_cluster(Site()).cluster == cluster


def test_a_missing_file_is_never_taken_for_the_defaults(tmp_path):
    assert "cannot be read" in refusal(load_site, tmp_path / "absent.yaml")
