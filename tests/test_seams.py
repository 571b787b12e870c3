"""A new trainer, vendor or design is one new module and one registration."""

import json
import subprocess
import sys

import pytest
from support.campaigns import outcomes, rlvram, rlvram_json, write_protocol
from support.changed_copy import PACKAGE, changed_copy

from rlvram.monitors.devices.base import DeviceError, SourceSpec, open_source
from rlvram.protocols.vocabulary import Reason, Stage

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


def test_a_toy_trainer_runs_a_campaign_and_gets_nothing_of_verls(tmp_path):
    entry = '"toy": TrainerDescription("rlvram.launch.trainers.toy:ToyTrainer")'
    edits = registered("protocols/trainers.py", "TRAINERS", entry)
    env = changed_copy(tmp_path, edits, {"launch/trainers/toy.py": TOY_TRAINER})
    rows = [{"configuration_id": "odd", "actor_micro_batch": 7}]  # verl would refuse it
    protocol = write_protocol(tmp_path, configurations=rows, **ON_HOST)
    protocol.write_text(json.dumps(json.loads(protocol.read_text()) | {"trainer": "toy"}))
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
from rlvram.protocols.trainers import TRAINERS
from rlvram.protocols.vendors import VENDORS

graph = grimp.build_graph("rlvram", cache_dir=None)
named = [t.launcher for t in TRAINERS.values()] + [v.source for v in VENDORS.values()]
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
    payload = {f"rlvram.launch.payload.{path.stem}" for path in PACKAGE.glob("launch/payload/*.py")}
    assert len(payload & modules) == len(payload) > 10


def test_the_wheel_lists_every_folder():
    listed = (PACKAGE / "pyproject.toml").read_text()
    for layer in PACKAGE.glob("*/__init__.py"):
        for path in layer.parent.rglob("__init__.py"):
            assert f'"rlvram.{".".join(path.parent.relative_to(PACKAGE).parts)}",' in listed


def test_the_payload_and_the_manual_use_the_cores_words():
    manual = (PACKAGE / "docs/outcomes.md").read_text() + (PACKAGE / "docs/failures.md").read_text()
    assert [reason for reason in Reason if f"`{reason}`" not in manual] == []
    program = "import rlvram_verl_stages as hook, rlvram_verl.allocator as allocator\n"
    program += "print(*hook.TIMER_STAGES.values(), *allocator.WORKER_STAGES.values())"
    said = subprocess.check_output([sys.executable, "-c", program], cwd=PACKAGE / "launch/payload")
    assert set(said.decode().split()) == set(Stage)
