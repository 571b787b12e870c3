"""What a release wrote and answered, kept so that every later one can be held to it.

A record is never written anew. To add one, run this with a Python that has that release installed
and verl unpacked as `bootstrap` does it, as root for the two nodes:

    python tests/support/releases.py tests/data/release-COMMIT
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "Qwen/Qwen2.5-3B-Instruct"
TRAINER = """\
import json, os, sys, time

import fake_gpu

row = json.load(open(os.environ["RLVRAM_CONFIG"]))
fake_gpu.stage("actor_update")
fake_gpu.hold(row["mib"])
time.sleep(0.5)
if row["mib"] > 40000:
    sys.exit(fake_gpu.OUT_OF_MEMORY)
fake_gpu.step(1)
"""
PROTOCOL = f"""\
group: kept
model: {MODEL}
trainer: {{command: [python3, train.py]}}
design: single
evaluation_seeds: [1]
configurations:
  - {{configuration_id: small, actor_micro_batch: 2, mib: 20000}}
  - {{configuration_id: large, actor_micro_batch: 16, mib: 39500}}
  - {{configuration_id: huge, actor_micro_batch: 32, mib: 40400}}
accelerator: NVIDIA A100-SXM4-40GB
device_capacity_mib: 40960
memory_margin_limit_mib: 38912
max_trace_gap_ms: 5000
resource_cap:
  wall_minutes_per_allocation: 10
  payload_timeout_seconds: 120
  maximum_reserved_gpu_hours: 1
"""
KEPT = ("study.yaml", "train.py", "study.frozen.json", "campaign", "measured")
# In this order, in one folder, on the stand-in GPUs.
COMMANDS = (
    "init new.yaml",
    f"model {MODEL}",
    f"predict --model {MODEL} --gpus 2",
    f"suggest --model {MODEL} --gpus 2",
    "prepare gsm8k --model model --from gsm8k=questions.csv --site paths.json",
    "freeze study.yaml",
    "plan study.frozen.json",
    "plan missing.yaml",
    "doctor study.frozen.json --executor local",
    "sbatch study.frozen.json",
    "run study.frozen.json --out campaign",
    "claim study.frozen.json 0 --out claimed",
    "status campaign",
    "stop claimed --reason enough",
    "audit campaign",
    "report campaign --out report.html",
    "export campaign --out tables",
    "measure --out measured -- python3 -m fake_gpu --mib 1000 --seconds 0.5",
    "report measured --out measured.html",
    "diagnose failed.log",
    "benchmark",
    "benchmark --export tasks",
    "score answers.csv",
    "schema",
)


def key_paths(value, path=""):
    """Each key of a JSON value with the kind of what it holds, such as `.slots[].seed: number`."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in key_paths(item, f"{path}.{key}")}
    if isinstance(value, list) and value:
        return {found for item in value for found in key_paths(item, f"{path}[]")}
    kinds = {bool: "flag", int: "number", float: "number", str: "text"}
    return {f"{path}: {kinds[type(value)]}" if type(value) in kinds else path}


def options():
    """The flags of every command."""
    import click

    from rlvram.cli.main import rlvram

    context = click.Context(rlvram)
    commands = {name: rlvram.get_command(context, name) for name in rlvram.list_commands(context)}
    return {
        name: sorted(o for p in command.params for o in p.opts + p.secondary_opts if o[0] == "-")
        for name, command in commands.items()
    }


def answers(folder, environment, write_model):
    """Run the commands in an empty folder. Returns each one's exit code and JSON keys."""
    (folder / "study.yaml").write_text(PROTOCOL)
    (folder / "train.py").write_text(TRAINER)
    (folder / "failed.log").write_text("torch.OutOfMemoryError: CUDA out of memory.\n")
    (folder / "questions.csv").write_text("question,answer\n" + "What is 1 + 1?,#### 2\n" * 40)
    (folder / "paths.json").write_text('{"data_root": "."}')
    shutil.copy(Path(__file__).with_name("fake_gpu.py"), folder)
    write_model(folder / "model")
    found = {}
    for line in COMMANDS:
        name, *arguments = line.split()
        if name == "score":
            queries = (folder / "tasks/holdout_queries.csv").read_text().splitlines()[1:]
            rows = [f"{query.partition(',')[0]},within_margin,1000\n" for query in queries]
            (folder / arguments[0]).write_text(
                "query_id,predicted_state,peak_mib\n" + "".join(rows)
            )
        done = subprocess.run(
            [sys.executable, "-m", "rlvram", name, "--json", *arguments],
            cwd=folder,
            env=environment | {"CUDA_VISIBLE_DEVICES": "0", "HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
        )
        answer = json.loads(done.stdout)
        keys = sorted(
            key_paths(dict.fromkeys(answer["properties"]) if name == "schema" else answer)
        )
        found[line] = {"exit_code": done.returncode, "keys": keys}
    return found


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])
    from support.nvml import FakeNvml, build_library
    from support.release_campaigns import write_campaigns
    from support.verl import write_model

    out = Path(sys.argv[1])
    out.mkdir()
    with tempfile.TemporaryDirectory(prefix="study-") as name:
        work = Path(name)
        library = build_library(work)
        write_campaigns(work, library, out)
        found = answers(work, FakeNvml(library, work).env, write_model)
        for kept in KEPT:
            shutil.move(work / kept, out)
    shutil.rmtree(out / "campaign/logs")
    record = {"options": options(), "answers": found}
    (out / "commands.json").write_text(json.dumps(record, indent=1) + "\n")
