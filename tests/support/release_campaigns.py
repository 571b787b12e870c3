"""Writes a release's other kinds of folder, and what that release made of them. See releases.py."""

import json
import shutil
import sys
from pathlib import Path

from .campaigns import RLVRAM, rlvram, rlvram_json
from .nvml import FakeNvml
from .releases import PROTOCOL
from .scripts import write_script, write_script_protocol, write_stand_in
from .two_nodes import two_node_slurm

SEARCH = """\
trainer: {command: [python3, sizes.py]}
design: search
search: {maximize: size, max_runs: 5}
evaluation_seeds: [1, 2]
configurations:
  - {configuration_id: s1, size: 1, total_training_steps: 2}
  - {configuration_id: s2, size: 2, total_training_steps: 2}
  - {configuration_id: s3, size: 3, total_training_steps: 2}
  - {configuration_id: s4, size: 4, total_training_steps: 2}
"""
NODES = """\
trainer: {command: [python3, sizes.py]}
design: single
allocation_nodes: 2
allocation_gpus: 2
evaluation_seeds: [1]
configurations:
  - {configuration_id: s2, size: 2, total_training_steps: 2}
  - {configuration_id: s3, size: 3, total_training_steps: 2}
"""
# Sizes up to 2 fit. On two nodes, the second decides.
SIZES = """\
import json, os, sys, time

import fake_gpu

size = json.load(open(os.environ["RLVRAM_CONFIG"]))["size"]
rank, nodes = int(os.getenv("RLVRAM_NODE_RANK", 0)), int(os.getenv("SLURM_NNODES", 1))
is_last = rank == nodes - 1
fake_gpu.stage("actor_update")
fake_gpu.hold(min(40000, 15000 * size) if is_last else 9000)
time.sleep(1)
if size > 2:
    sys.exit(fake_gpu.OUT_OF_MEMORY) if is_last else time.sleep(60)
for step in 1, 2:
    time.sleep(0.3)
    fake_gpu.step(step, tokens=100 * size)
"""
GROWING = """\
import time

import fake_gpu

for step in range(1, 13):
    for stage, mib in ("rollout", 20000), ("actor_update", 30000 + 200 * step):
        fake_gpu.stage(stage)
        fake_gpu.hold(mib)
        time.sleep(0.3)
    fake_gpu.step(step, tokens=1000)
"""
# A micro batch of 2 is faster than the script's own, and fits.
MEMORY_AND_SPEED = {
    '["hold"](20_000)': '["hold"](15_000 * size); __import__("time").sleep(1)',
    '{"timing_s/step": 1.0}': (
        '{"timing_s/step": 1 / size, "perf/total_num_tokens": 100, "response_length/max": 3}'
    ),
    "    fault, trainer =": (
        "    size = config.actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu\n"
        "    fault, trainer ="
    ),
}
FIT = (
    "run.sh --seeds 1 --vary actor_micro_batch=1,2 --set vllm_gpu_memory_utilization=0.4 "
    "--set parameter_offload=false --set optimizer_offload=false"
)
# Made-up secrets, all with this start. The error quotes one with no name beside it.
PLANTED = "Planted0"
WITH_SECRETS = (
    *("env", f"HF_TOKEN={PLANTED}variable", "sh", "-c", 'echo "ValueError: $2 is wrong"; exit 1'),
    *("sh", "--api-key", f"{PLANTED}option", f"+judge.url=https://me:{PLANTED}url@judge.example"),
)


def write_campaigns(work, library, out):
    """Each is run in a folder under `work`, and then moved to `out`."""
    gpus = {"CUDA_VISIBLE_DEVICES": "0", "HF_HUB_OFFLINE": "1"}
    env = FakeNvml(library, work).env | gpus
    writers = {"half-finished": _half_finished, "fit": _fit, "search": _search, "steps": _steps}
    for name, write in (writers | {"two-nodes": _two_nodes, "secrets": _secrets}).items():
        folder = work / name
        folder.mkdir()
        shutil.copy(Path(__file__).with_name("fake_gpu.py"), folder)
        write(folder, env | {"PWD": str(folder)}, library)
        if (folder / "campaign").exists():
            audit = rlvram("audit", "--json", "campaign", cwd=folder, exit_code=None)
            (folder / "audit.json").write_text(audit.stdout)
        left_out = "logs", "__pycache__", "environment.json", "fake_gpu.py", "site.json", "*.log"
        shutil.copytree(folder, out / name, ignore=shutil.ignore_patterns(*left_out))


def _write_study(folder, head):
    (folder / "sizes.py").write_text(SIZES)
    (folder / "study.yaml").write_text(head + PROTOCOL[PROTOCOL.index("accelerator:") :])


def _search(folder, env, _library):
    _write_study(folder, SEARCH)
    rlvram("run", "study.yaml", "--out", "campaign", cwd=folder, env=env)


def _steps(folder, env, _library):
    (folder / "growing.py").write_text(GROWING)
    rlvram("measure", "--out", "measured", "--", "python3", "growing.py", cwd=folder, env=env)
    (folder / "status.json").write_text(rlvram("status", "--json", "measured", cwd=folder).stdout)


def _secrets(folder, env, _library):
    rlvram("measure", "--out", "measured", "--", *WITH_SECRETS, cwd=folder, env=env, exit_code=1)
    keys = {"script": None, "trainer": {"command": WITH_SECRETS}}
    protocol = write_script_protocol(folder, **keys)
    rlvram("run", protocol, "--out", "campaign", cwd=folder, env=env, exit_code=None)


def _write_script(folder):
    write_script(folder, entry="entry")
    (folder / "site.json").write_text(json.dumps(write_stand_in(folder)))
    return "--site", "site.json", "--out", "campaign"


def _half_finished(folder, env, _library):
    options = _write_script(folder)
    write_script_protocol(folder, [{"actor_micro_batch": 1}, {"actor_micro_batch": 2}])
    rlvram("claim", "protocol.json", 0, *options, cwd=folder, env=env)


def _fit(folder, env, _library):
    options = _write_script(folder)
    entry = (folder / "entry.py").read_text()
    for old, new in MEMORY_AND_SPEED.items():
        entry = entry.replace(old, new)
    (folder / "entry.py").write_text(entry)
    found = rlvram_json("fit", *FIT.split(), *options, cwd=folder, env=env)
    (folder / "fit.json").write_text(json.dumps(found) + "\n")


def _two_nodes(folder, _env, library):
    _write_study(folder, NODES)
    (folder / "study.yaml").write_text(
        (folder / "study.yaml").read_text().replace("python3", sys.executable)
    )
    with two_node_slurm(folder.with_name("slurm")) as slurm:
        for rank, name in enumerate(slurm.names):
            (slurm.folder / name).mkdir()
            fake = FakeNvml(library, slurm.folder / name)
            for index, uuid in enumerate(fake.uuids):
                fake.set([index], uuid=uuid.replace("-0000-", f"-{rank:04x}-"))
            slurm.export(name, fake.variables)
        slurm.run(*RLVRAM, "run", "study.yaml", "--executor=slurm", "--out=campaign", cwd=folder)
