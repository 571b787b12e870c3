"""A new framework, vendor or design is one new folder or module, and one registration."""

import json
import shutil
import subprocess
import sys
import zipfile
from dataclasses import asdict

import pytest
from support.campaigns import outcomes, rlvram, rlvram_json, write_protocol
from support.changed_copy import PACKAGE, changed_copy

from rlvram.monitors.devices.base import DeviceError, SourceSpec, open_source
from rlvram.protocols.trainers import FRAMEWORKS, OWN_COMMAND, framework_named
from rlvram.protocols.vocabulary import Reason, Stage

TOY_FRAMEWORK = """
from pathlib import Path
from ...protocols.trainers import Framework, Metrics
from ...protocols.tunables import Memory, Tunable

def command(request):
    row, program = request.configuration, Path(__file__).with_name("train.py")
    return [request.python, str(program), str(row.width), str(row.shards)]

FRAMEWORK = Framework(
    command=command,
    own_columns=("width", "shards"),
    tunables=(Tunable("width", Memory.RISES), Tunable("shards", Memory.FALLS)),
    metrics=Metrics(
        step_tokens=("toy/words",), step_seconds=("toy/took",), longest_response=("toy/longest",)
    ),
)
"""
TOY_PROGRAM = """
import json, os, sys, time
width, shards = map(int, sys.argv[1:])
held = b"x" * (360 * 2**20 * width // shards)
time.sleep(0.5)
with open(os.environ["RLVRAM_EVENTS"], "a") as events:
    for step in (1, 2):
        metrics = {"toy/words": 1200 * width, "toy/took": 50 * shards, "toy/longest": 77}
        print(json.dumps({"step": step, **metrics}), file=events)
"""
TOY_TRAINER = '''
import sys
from ..trainer import Invocation, Trainer

STEP = """
import os, time
time.sleep(0.5)
print('{"step": 1}', file=open(os.environ["RLVRAM_EVENTS"], "a"), flush=True)
"""

class ToyTrainer(Trainer):
    def invocation(self, run):
        return Invocation([sys.executable, "-c", STEP], dict(run.variables), run.scratch)
'''
TOY_VENDOR = """
import os
from pathlib import Path
from .base import Device, Source

class ToySource(Source):
    def devices(self):
        visible = os.environ.get("TOY_VISIBLE", "0,1").split(",")
        return [Device(uuid=f"TOY-{n}", name="Toyco T1", index=int(n), capacity_mib=40960,
                       reserved_mib=None, mig=False) for n in visible]

    def used_mib(self, uuid):
        return 39000 if Path(os.environ["TOY_STATE"], uuid).exists() else 0

    def processes(self, uuid):
        return []
"""
TOY_DESIGN = """
class FirstSeed(Design):
    def next_slots(self, records):
        return [record for record in super().next_slots(records) if record.seed == 1]

DESIGNS = {"first_seed": FirstSeed(), """
ON_HOST = {"device": "host", "device_capacity_mib": 500, "memory_margin_limit_mib": 400}


def registered(file, registry, entry):
    return [(file, f"\n{registry} = {{", f"\n{registry} = {{{entry},")]


def with_toy_framework(folder, files, **keys):
    """A protocol for the toy, and the environment of a copy of rlvram that has it registered."""
    edits = [("protocols/trainers.py", "\nFRAMEWORKS = (", '\nFRAMEWORKS = ("toy",')]
    env = changed_copy(folder, edits, {"frameworks/toy/__init__.py": "", **files})
    protocol = write_protocol(folder, **ON_HOST | keys)
    protocol.write_text(json.dumps(json.loads(protocol.read_text()) | {"trainer": "toy"}))
    return protocol, env


def test_a_toy_framework_is_searched_by_its_own_metrics_and_tunables(tmp_path):
    files = {"frameworks/toy/framework.py": TOY_FRAMEWORK, "frameworks/toy/train.py": TOY_PROGRAM}
    shapes = {"light": (1, 3), "middle": (1, 2), "fewer-shards": (1, 1), "wider": (2, 2)}
    rows = [
        {"configuration_id": name, "width": width, "shards": shards, "total_training_steps": 2}
        for name, (width, shards) in shapes.items()
    ]
    search = {"design": "search", "search": {"maximize": "tokens_per_second"}}
    protocol, env = with_toy_framework(
        tmp_path, files, configurations=rows, memory_margin_limit_mib=160, **search
    )
    audit = rlvram_json("run", protocol, "--out", tmp_path / "out", env=env)
    ran = {slot["configuration_id"]: slot for slot in audit["slots"] if slot["peak_mib"]}
    # Only the toy's two directions rule out the last two candidates without running them.
    states = {name: slot["state"] for name, slot in ran.items()}
    assert states == {"middle": "above_margin", "light": "within_margin"}
    answer = audit["answer"]
    assert (answer["configuration_id"], answer["undecided"]) == ("light", [])
    # No clock could give this speed: a step reports 150 s, and takes under one.
    assert (answer["value"], ran["light"]["step_seconds"]) == (1200 / 150, 150)
    assert ran["light"]["longest_response_tokens"] == 77
    assert rlvram_json("audit", tmp_path / "out", env=env)["ok"]

    (tmp_path / "site.yaml").write_text("container: {image: toy.sif}")
    plan = rlvram_json("plan", protocol, "--site", tmp_path / "site.yaml", env=env)
    command = plan["claims"][0]["runs"][0]["command"]
    assert command[0] == "apptainer"
    assert str(tmp_path / "copy/rlvram/frameworks/toy") in command
    assert "does not use" not in json.dumps(plan)


def test_no_metric_means_one_thing_to_one_framework_and_another_to_the_next():
    """A run's steps are read by the names of all frameworks together."""
    meanings = {}
    for framework in map(framework_named, [*FRAMEWORKS, OWN_COMMAND]):
        for meaning, names in asdict(framework.metrics).items():
            for name in names:
                assert meanings.setdefault(name, meaning) == meaning, name


def test_a_toy_trainer_runs_a_campaign_and_gets_nothing_of_verls(tmp_path):
    record = "from ...protocols.trainers import Framework\n"
    record += 'FRAMEWORK = Framework(launcher="rlvram.launch.trainers.toy:ToyTrainer")'
    files = {"frameworks/toy/framework.py": record, "launch/trainers/toy.py": TOY_TRAINER}
    rows = [{"configuration_id": "odd", "actor_micro_batch": 7}]  # verl would refuse it
    protocol, env = with_toy_framework(tmp_path, files, configurations=rows)
    audit = rlvram_json("run", protocol, "--out", tmp_path / "out", env=env)
    assert (audit["ok"], outcomes(audit)) == (True, [("within_margin", "completed")])
    assert "only verl is modelled" in rlvram("predict", protocol, env=env, exit_code=2).stderr
    assert "should be" in rlvram("plan", protocol, exit_code=2).stderr


def test_a_toy_vendor_runs_a_campaign_and_checks_its_nodes(tmp_path):
    entry = (
        '"toy": Vendor("rlvram.monitors.devices.toy:ToySource", "TOY_VISIBLE", '
        'container_flags=("--toy",), brand_words=("toyco",))'
    )
    edits = registered("protocols/vendors.py", "VENDORS", entry)
    env = changed_copy(tmp_path, edits, {"monitors/devices/toy.py": TOY_VENDOR})
    env |= {"TOY_STATE": str(tmp_path), "TOY_VISIBLE": "1"}
    trainer = """
        held = os.path.join(os.environ["TOY_STATE"], "TOY-" + os.environ["TOY_VISIBLE"])
        open(held, "w").close()
        time.sleep(0.5)
        os.remove(held)
        step(1)
    """
    protocol = write_protocol(tmp_path, trainer, device="toy", accelerator="T1")
    audit = rlvram_json("run", protocol, "--out", tmp_path / "out", env=env)
    assert (audit["ok"], audit["device"]) == (True, "toy")
    assert audit["slots"][0]["devices"] == [{"uuid": "TOY-1", "peak_mib": 39000}]
    rlvram("export", tmp_path / "out", "--out", tmp_path / "tables", env=env)
    assert ",toy," in (tmp_path / "tables/attempts.csv").read_text()

    (tmp_path / "site.yaml").write_text("container: {image: toy.sif}")
    plan = rlvram_json("plan", protocol, "--site", tmp_path / "site.yaml", env=env)
    assert plan["claims"][0]["runs"][0]["command"][:4] == [
        "apptainer",
        "exec",
        "--toy",
        "--cleanenv",
    ]
    other = write_protocol(tmp_path / "other", device="toy", accelerator="T2")
    assert "has Toyco T1" in rlvram("run", other, env=env, exit_code=2).stderr


def test_an_unknown_vendor_is_an_error_and_never_the_simulator(tmp_path):
    spec = SourceSpec(kind="toy", folder=str(tmp_path), count=1, capacity_mib=1)
    with pytest.raises(DeviceError, match="no kind of device"):
        open_source(spec)
    for device in ("toy", "simulated"):
        refused = rlvram_json("plan", write_protocol(tmp_path, device=device), exit_code=2)
        assert "nvidia" in json.dumps(refused["problems"])


def test_a_design_decides_which_slots_are_submitted(tmp_path):
    env = changed_copy(tmp_path, [("protocols/designs.py", "\nDESIGNS = {", TOY_DESIGN)])
    trainer = "time.sleep(0.5); step(1)"
    keys = {"design": "first_seed", "evaluation_seeds": [1, 2], **ON_HOST}
    protocol = write_protocol(tmp_path, trainer, **keys)
    audit = rlvram_json("run", protocol, "--out", tmp_path / "out", env=env, exit_code=1)
    reasons = {slot["seed"]: slot["reason"] for slot in audit["slots"]}
    assert reasons == {1: "completed", 2: "not_started"}


def test_freeze_pins_all_the_code_that_a_run_and_its_label_can_reach(tmp_path):
    """Follows the imports from each process of a run and from the audit, late ones too."""
    program = """
import grimp, json
from rlvram.protocols.trainers import FRAMEWORKS, OWN_COMMAND, framework_named
from rlvram.protocols.vendors import VENDORS

graph = grimp.build_graph("rlvram", cache_dir=None)
records = [framework_named(name) for name in (*FRAMEWORKS, OWN_COMMAND)]
records += [each.script_variant for each in records if each.script_variant]
named = [each.launcher for each in records] + [v.source for v in VENDORS.values()]
named += [f"rlvram.frameworks.{name}.framework" for name in FRAMEWORKS]
starts = {name.partition(":")[0] for name in named}
starts |= {f"rlvram.{name}" for name in (
    "orchestrator.job", "orchestrator.campaign.submit", "orchestrator.campaign.audit",
    "orchestrator.campaign.local_scheduler", "launch.supervisor.main", "monitors.sampling.main",
)}
# A rehearsal replays published figures, and labels nothing real.
graph.remove_module("rlvram.launch.trainers.rehearsal")
print(json.dumps(sorted(starts.union(*map(graph.find_upstream_modules, starts)))))
"""
    env = changed_copy(tmp_path)  # the import graph needs a folder that is named rlvram
    reached = json.loads(subprocess.check_output([sys.executable, "-c", program], env=env))
    frozen = rlvram_json("freeze", write_protocol(tmp_path))["path"]
    pinned = json.loads((tmp_path / frozen).read_text())["implementation_sha256"]
    modules = {
        name.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for name in pinned
    }
    assert "rlvram.results.run.outcome" in reached
    assert set(reached) - modules == set()
    for folder in ("launch/payload", "frameworks", "shell"):
        files = {f"rlvram/{p.relative_to(PACKAGE)}" for p in (PACKAGE / folder).rglob("*.py")}
        assert len(files & pinned.keys()) == len(files) > 10
    assert "rlvram/launch/trial/gate.sh" in pinned


def test_the_wheel_holds_every_file_of_the_source(tmp_path):
    """The other tests use the checkout, so they would not miss a file that an install lacks."""
    changed_copy(tmp_path)
    copy = tmp_path / "copy/rlvram"
    files = (p for p in copy.rglob("*") if p.is_file() and "__pycache__" not in p.parts)
    source = {str(path.relative_to(copy.parent)) for path in files}
    for name in ("pyproject.toml", "README.md", "LICENSE", "NOTICE", "py.typed"):
        shutil.copy(PACKAGE / name, copy)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=copy, check=True, capture_output=True)
    (wheel,) = copy.parent.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if name.startswith("rlvram/")}
    assert packed == source | {"rlvram/py.typed"}


def test_the_payload_and_the_manual_use_the_cores_words():
    manual = (PACKAGE / "docs/outcomes.md").read_text() + (PACKAGE / "docs/failures.md").read_text()
    assert [reason for reason in Reason if f"`{reason}`" not in manual] == []
    program = "import rlvram_verl.stages as hook, rlvram_verl.allocator as allocator\n"
    program += "print(*hook.TIMER_STAGES.values(), *allocator.WORKER_STAGES.values())"
    said = subprocess.check_output([sys.executable, "-c", program], cwd=PACKAGE / "launch/payload")
    assert set(said.decode().split()) == set(Stage)
