"""A script's #SBATCH lines and its roles' GPUs reach the request to Slurm; a site file wins."""

import json

import pytest
from support.campaigns import rlvram, rlvram_json
from support.scripts import write_script, write_script_protocol, write_stand_in
from support.slurm import FAR, NODE

from rlvram.estimate.gpus import find_gpu, gpu_asked_for
from rlvram.orchestrator.authoring.fit.candidates import FitRequest
from rlvram.orchestrator.authoring.fit.search_protocol import checked_search, draft_search
from rlvram.orchestrator.authoring.script_protocol import script_protocol
from rlvram.orchestrator.preflight import script_warnings, try_request
from rlvram.protocols.errors import InputError
from rlvram.protocols.planning.load import load_plan
from rlvram.shell.sbatch_header import parse_header
from rlvram.slurm.request import header_lines, plan_request, slurm_choices, with_script_cluster
from rlvram.slurm.site import Site

HEADER = "-p big -A lab --qos=long\n#SBATCH -C 'ib&fast' --gres=gpu:h100:1"
CHOICES = {
    "partition": "big",
    "account": "lab",
    "qos": "long",
    "constraint": "ib&fast",
    "gpu_type": "h100",
}


def with_header(folder, header, **options):
    script = write_script(folder, **options)
    script.write_text(script.read_text().replace("\n", f"\n#SBATCH {header}\n", 1))
    return script


def plan_of(folder, header, **keys):
    with_header(folder, header)
    return load_plan(write_script_protocol(folder, **keys))


@pytest.mark.parametrize(
    ("lines", "partition"),
    [
        *((f"#SBATCH {o}", "a") for o in ("-p a", "-pa", "--partition=a", "--partition a")),
        ("#SBATCH --part=a", "a"),
        ('#SBATCH -J x --partition="a,b" # -p c', "a,b"),
        ("#SBATCH -p 'a#b'", "a#b"),
        ("#SBATCH -p b\n\n# a comment\n#SBATCH -p a", "a"),
        ("#SBATCH --comment='x -p b' -p a\n##SBATCH -p c\n #SBATCH -p d", "a"),
        ("#SBATCH -p a\nset -e\n#SBATCH -p b", "a"),
        ("#SBATCH -p a\n#SBATCH hetjob\n#SBATCH -p b", "a"),
        ("#SBATCH -p 'open", None),
        ("#SBATCH --partition=", None),
    ],
)
def test_it_reads_the_lines_as_sbatch_does(lines, partition):
    assert parse_header(f"#!/bin/bash\n{lines}\n").options.get("partition") == partition


@pytest.mark.parametrize(
    ("tasks", "cpus"),
    [
        ("", 8),
        ("--ntasks-per-node=8", 64),
        ("-N 2 -n 6", 24),
        ("-n 2 --ntasks-per-node=8", 16),
        ("--ntasks-per-gpu=2", 16),
    ],
)
def test_it_asks_for_the_cpus_and_memory_of_all_tasks_on_a_node(tmp_path, tasks, cpus):
    script = with_header(tmp_path, f"{tasks} --cpus-per-task=8 --mem-per-cpu=8G")
    protocol = script_protocol(script, tmp_path)
    assert (protocol["cpus_per_task"], protocol["host_memory_mib"]) == (cpus, cpus * 8192)


@pytest.mark.parametrize(
    ("options", "gpu_type", "per_node"),
    [
        ("--gres=gpu:4", None, 4),
        ("--gres=gpu", None, 1),
        ("--gres gpu:a100", "a100", 1),
        ("--gres=tmp:10G,gpu:4090:2 --gres-flags=enforce-binding", "4090", 2),
        ("--gres=gres/gpu:a100_3g.20gb:2", "a100_3g.20gb", 2),
        ("-N2 -G h100:8", "h100", 4),
        ("--gpus-per-node=h200:8", "h200", 8),
        ("--gpus-per-task=l40s:1 --ntasks-per-node=4", "l40s", 4),
        ("--gpus-per-task 2 -N 2 -n 4", None, 4),
    ],
)
def test_every_way_to_ask_for_gpus(options, gpu_type, per_node):
    assert parse_header(f"#SBATCH {options}").gpus[1:] == (gpu_type, per_node)


@pytest.mark.parametrize(
    ("gpu_type", "constraint", "name"),
    [
        ("a100", "ib&gpu80", "A100 80GB"),
        ("a100", "a100_80gb", "A100 80GB"),
        ("h100", "a100_80gb", "H100 80GB"),
        (None, "h200", "H200"),
        ("a100", "gpu40|gpu80", "A100 40GB"),
    ],
)
def test_a_constraint_may_tell_which_gpu_it_is(gpu_type, constraint, name):
    assert find_gpu(gpu_asked_for(gpu_type, constraint)).name == name


@pytest.mark.parametrize("key", CHOICES)
def test_a_site_file_wins_key_by_key(tmp_path, key):
    plan = plan_of(tmp_path, HEADER, script=["env", "bash", "-x", "run.sh"])
    assert slurm_choices(plan, Site()) == CHOICES
    assert slurm_choices(plan, Site(**{key: "own"})) == CHOICES | {key: "own"}


def test_what_is_shown_is_what_is_asked_for(tmp_path, monkeypatch):
    plan = plan_of(tmp_path, HEADER)
    assert plan_request(plan, Site())["gres"] == "gpu:h100:1"
    assert plan_request(plan, Site(gpu_request="gpus"))["gpus"] == "h100:1"
    site = Site(gpu_request="none", sbatch_options={"qos": "short"})
    assert slurm_choices(plan, site) == CHOICES | {"qos": "short", "gpu_type": None}
    monkeypatch.setenv("SBATCH_ACCOUNT", "mine")
    assert slurm_choices(plan, Site())["account"] == "mine"
    assert "account" not in plan_request(plan, Site())


@pytest.mark.parametrize(
    ("header", "is_named"),
    [("-p big", True), ("--gres=gpu:1", True), ("--job-name=mine", False), ("-t 10", False)],
)
def test_a_refusal_names_the_scripts_lines_only_if_they_set_a_site_key(
    tmp_path, monkeypatch, header, is_named
):
    monkeypatch.setattr("shutil.which", lambda name, **_: name)
    monkeypatch.setattr("rlvram.orchestrator.preflight.refusal", lambda _: "invalid account")
    problems, _ = try_request(plan_of(tmp_path, header), Site())
    assert ("#SBATCH" in problems[-1].fix) is is_named


def test_text_stays_text_in_our_own_header(tmp_path):
    plan = plan_of(tmp_path, """-A 'a "b" #c $(d) --wrap=e\\'""")
    ours = "\n".join(header_lines(plan_request(plan, Site())))
    assert parse_header(ours).options["account"] == 'a "b" #c $(d) --wrap=e\\'


def test_the_scripts_choice_of_nodes_is_kept_unless_the_site_has_its_own(tmp_path):
    plan = plan_of(tmp_path, "--reservation=mine -w n[1-2] -x n3 -M Far")
    expected = {"reservation": "mine", "nodelist": "n[1-2]", "exclude": "n3"}
    assert plan_request(plan, Site()).items() >= expected.items()
    request = plan_request(plan, Site(sbatch_options={"exclude": "n9", "nodelist": "false"}))
    assert [request.get(name) for name in expected] == ["mine", None, "n9"]
    assert with_script_cluster(plan, Site()).cluster == "far"
    assert with_script_cluster(plan, Site(cluster="near")).cluster == "near"
    with pytest.raises(InputError, match="should name one cluster"):
        with_script_cluster(plan_of(tmp_path, "-M near,far"), Site())


def test_it_warns_of_another_gpu(tmp_path):
    plan = plan_of(tmp_path, "--gpus=h100:1")
    warnings = " ".join(script_warnings(plan, Site()))
    assert "asked for h100 GPUs, but the runs are for GPUs of 40,960 MiB" in warnings
    site = Site(gpu_type="a100")
    assert not any("#SBATCH" in each or "GPUs" in each for each in script_warnings(plan, site))


def test_a_dry_run_takes_placeholders_and_a_real_search_needs_the_gpus_size(tmp_path, monkeypatch):
    script = with_header(tmp_path, "-p <your-partition> --gres=gpu:your-type:1")
    done = rlvram("fit", "run.sh", "--dry-run", "--json", "--executor", "slurm", cwd=tmp_path)
    shown = json.loads(done.stdout)["slurm"]
    assert (shown["partition"], shown["gpu_type"]) == ("<your-partition>", "your-type")
    assert "--capacity-mib" in done.stderr
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="whose memory is unknown"):
        checked_search(draft_search(FitRequest(script), Site()), Site(), None)
    draft = draft_search(FitRequest(script), Site(gpu_type="h200"))
    assert (draft.protocol.device_capacity_mib, draft.guesses) == (143771, [])


def test_a_dry_run_guesses_a_number_of_gpus_that_only_the_node_knows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    more = "trainer.n_gpus_per_node=$(nvidia-smi -L | wc -l) trainer.nnodes=2"
    more += " data.train_batch_size=32 actor_rollout_ref.actor.ppo_mini_batch_size=32"
    more += " actor_rollout_ref.actor.ppo_micro_batch_size=16"
    draft = draft_search(FitRequest(write_script(tmp_path, more=more)), Site())
    assert (draft.protocol.allocation_nodes, draft.protocol.allocation_gpus) == (2, 16)
    with pytest.raises(InputError, match="give --gpus"):
        checked_search(draft, Site(), None)


def test_set_up_lines_with_a_secret_stay_out_of_the_sbatch_script(tmp_path):
    token = "hf_" + "a1" * 17
    (tmp_path / "site.json").write_text(json.dumps({"setup": [f"export HF_TOKEN={token}"]}))
    script = rlvram("sbatch", "host_capacity", "--site", tmp_path / "site.json").stdout
    [private] = (tmp_path / ".rlvram-secrets").glob("rlvram-secret-*")
    assert token not in script
    assert f"source {private}" in script
    assert (token in private.read_text(), private.stat().st_mode & 0o077) == (True, 0)


def pool(section, nodes, gpus, *switches):
    keys = {"nnodes": nodes, "n_gpus_per_node": gpus} | dict.fromkeys(switches, True)
    return " ".join(f"{section}.{key}={value}" for key, value in keys.items())


@pytest.mark.parametrize(
    ("header", "trainer", "more", "expected"),
    [
        ("", (1, 4), pool("distillation", 1, 4, "enabled"), (1, 8)),
        ("", (1, 4), pool("distillation", 1, 4), (1, 4)),
        ("--gres=gpu:4", (1, 4), pool("distillation", 1, 4, "enabled"), (2, 8)),
        ("", (1, 8), pool("distillation", 1, 4, "enabled"), (2, 16)),
        ("", (2, 4), pool("reward.reward_model", 1, 4, "enable", "enable_resource_pool"), (3, 12)),
        ("", (1, 2), pool("reward_model", 1, 1, "enable", "enable_resource_pool"), (1, 3)),
        ("", (1, 2), pool("reward_model", 1, 1, "enable"), (1, 2)),
        ("", (1, 6), pool("rollout", 1, 2), (1, 8)),
    ],
)
def test_other_roles_gpus_are_counted(tmp_path, header, trainer, more, expected):
    script = with_header(tmp_path, header, more=f"{pool('trainer', *trainer)} {more}")
    document = script_protocol(script, tmp_path)
    assert (document.get("allocation_nodes", 1), document["allocation_gpus"]) == expected


def test_gpus_in_the_scripts_own_yaml_are_counted(tmp_path):
    (tmp_path / "own.yaml").write_text("trainer: {nnodes: 2, n_gpus_per_node: 4}")
    launch = "python3 -m verl.trainer.main_ppo --config-path $PWD --config-name own"
    (tmp_path / "run.sh").write_text(launch)
    document = script_protocol(tmp_path / "run.sh", tmp_path)
    assert (document["allocation_nodes"], document["allocation_gpus"]) == (2, 8)


@pytest.fixture
def second_partition(slurm):
    slurm.run("scontrol", "create", "PartitionName=second", f"Nodes={NODE}")
    yield
    slurm.cancel_all()
    slurm.run("scontrol", "delete", "PartitionName=second")


@pytest.mark.slurm
@pytest.mark.verl
@pytest.mark.xdist_group("slurm-4")
def test_real_slurm_gets_the_scripts_lines(tmp_path, slurm, second_partition):
    [problem], _ = try_request(plan_of(tmp_path, "-p absent"), Site())
    assert "to partition absent" in problem.cause
    assert "#SBATCH" in problem.fix
    with_header(tmp_path, "-p second -A 'my lab' -C absent --gres=gpu:1", entry="entry")
    held_back = {"begin": "now+1day", "constraint": "false"}
    (tmp_path / "site.json").write_text(
        json.dumps(write_stand_in(tmp_path) | {"sbatch_options": held_back})
    )
    (tmp_path / "sums.parquet").touch()
    options = "protocol.json", "--site", "site.json", "--out", "out"
    rlvram("run", *options, "--executor", "slurm", "--no-wait", cwd=tmp_path)
    script = rlvram_json("sbatch", *options, cwd=tmp_path)["script"]
    assert '#SBATCH --account="my lab"' in script
    slurm.run("sbatch", input=script, cwd=tmp_path)
    jobs = slurm.run("squeue", "--noheader", "--format=%P %b").splitlines()
    assert [job.replace("gres/", "gres:") for job in jobs] == ["second gres:gpu:1"] * 2


@pytest.mark.slurm
@pytest.mark.slow
@pytest.mark.xdist_group("slurm-4")
def test_the_jobs_go_to_the_scripts_cluster(tmp_path, slurm, far):
    plan_of(tmp_path, f"-M {FAR} -w {NODE}")
    (tmp_path / "site.json").write_text(json.dumps({"sbatch_options": {"begin": "now+1day"}}))
    options = "protocol.json", "--site", "site.json", "--out", "out", "--rehearse"
    rlvram("run", *options, "--executor", "slurm", "--no-wait", cwd=tmp_path)
    slurm.run("sbatch", input=rlvram_json("sbatch", *options, cwd=tmp_path)["script"], cwd=tmp_path)
    assert (slurm.jobs(), far.run("squeue", "-hro%n").split()) == ({}, [NODE] * 2)
