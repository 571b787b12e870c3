"""Real verl, Ray and vLLM on a CPU, with a tiny model, in a network that has only loopback."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from rlvram.frameworks.verl import cpu
from rlvram.frameworks.verl.overrides import spell
from rlvram.protocols.planning.load import SHIPPED

from .campaigns import RLVRAM, rlvram_json
from .verl import write_model, write_protocol

AS_ROOT = [] if os.geteuid() == 0 else ["--map-root-user"]
LOOPBACK_ONLY = ["unshare", "--net", *AS_ROOT, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
SCRATCH = Path(f"/tmp/rv{os.getpid()}")  # short, for Ray's sockets
PROXY_PORT = 9
LEAST_FREE_MIB = 3000
ROW = {
    "workload_id": "sums",
    "gpu_count": 1,
    "train_batch_size": 2,
    "rollout_n": 2,
    "actor_micro_batch": 2,
    "rollout_logprob_micro_batch": 2,
    "ref_logprob_micro_batch": 2,
    "max_prompt_length": 32,
    "max_response_length": 4,
    "max_num_seqs": 4,
    "lora_rank": 8,
    "total_training_steps": 2,
    "allocator_trace_enabled": True,
}
WRITE_WEIGHTS = """
import sys, torch, transformers
torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=256, hidden_size=128, intermediate_size=128, num_hidden_layers=2,
    num_attention_heads=2, max_position_embeddings=128, bos_token_id=1, eos_token_id=1,
)
transformers.LlamaForCausalLM(config).save_pretrained(sys.argv[1])
"""


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A Llama with random weights. Whatever needs it also needs all that is checked here."""
    if not cpu.PYTHON.exists():
        pytest.skip("`python3 bootstrap test` builds the environment for verl on a CPU")
    if missing := [name for name in ("unshare", "ip", "strace") if not shutil.which(name)]:
        pytest.skip(f"a traced network of its own needs {', '.join(missing)}")
    if subprocess.run([*LOOPBACK_ONLY, "true"], check=False).returncode:
        pytest.skip("this user may not make a network namespace")
    folder = write_model(tmp_path_factory.mktemp("tiny") / "model", words=256)
    subprocess.run([cpu.PYTHON, "-c", WRITE_WEIGHTS, folder], check=True)
    yield folder
    shutil.rmtree(SCRATCH, ignore_errors=True)


def write_study(folder, model, rows=({},), overrides=(), fault=None, **keys):
    """The protocol, and the options that go with it. Runs on the host, unless `keys` say not."""
    on_host = {"device": "host", "allocation_gpus": 1, "device_capacity_mib": 16000}
    keys = on_host | {"memory_margin_limit_mib": 15000} | keys
    (folder / "modules").mkdir(parents=True)
    for name in ("verl_worker.py", "fake_gpu.py"):
        shutil.copy(Path(__file__).with_name(name), folder / "modules")
    environment = {"PYTHONPATH": str(folder / "modules")}
    site = {
        "scratch_root": str(SCRATCH),
        "environment": environment | ({"TEST_FAULT": fault} if fault else {}),
    }
    cap = {"payload_timeout_seconds": 900, "wall_minutes_per_allocation": 40}
    protocol = write_protocol(
        folder,
        [ROW | row for row in rows],
        model=str(model),
        workloads={"sums": {"train": str(SHIPPED / "sums.parquet")}},
        verl_overrides=["actor_rollout_ref.model.external_lib=verl_worker", *overrides],
        resource_cap=cap | {"maximum_reserved_gpu_hours": 10},
        **keys,
    )
    if keys["device"] == "nvidia":
        site["python"] = str(write_cpu_python(folder))
    (folder / "site.json").write_text(json.dumps(site))
    return [str(protocol), "--site", str(folder / "site.json"), "--out", str(folder / "campaign")]


def write_gpu_study(folder, model, rows, **keys):
    """For the stand-in GPUs. A GPU's command has no CPU settings, so the protocol adds them."""
    row = SimpleNamespace(gpu_count=max(row["gpu_count"] for row in rows), max_num_seqs=4)
    settings = cpu.settings(row)
    del settings["actor_rollout_ref.rollout.free_cache_engine"]  # it is a column
    return write_study(
        folder,
        model,
        [row | {"free_cache_engine": False} for row in rows],
        [f"{key}={spell(value)}" for key, value in settings.items()],
        device="nvidia",
        allocation_gpus=row.gpu_count,
        device_capacity_mib=40960,
        memory_margin_limit_mib=38912,
        **keys,
    )


def write_cpu_python(folder):
    """A Python that trains on the CPU, in a network of its own, where it was given GPUs."""
    variables = cpu.variables(SimpleNamespace(gpu_count=2))
    command = ["env", *(f"{k}={v}" for k, v in variables.items()), *LOOPBACK_ONLY, cpu.PYTHON]
    path = folder / "python"
    path.write_text(
        '#!/bin/sh\nexport TEST_GPU_UUIDS="$RLVRAM_GPU_UUIDS"\nunset RLVRAM_GPU_UUIDS\n'
        f'exec {shlex.join(map(str, command))} "$@"\n'
    )
    path.chmod(0o755)
    return path


def run_isolated(*studies, trace=None):
    """Run these campaigns at once, all in one loopback-only network. Returns their audits."""
    runs = " & ".join(shlex.join([*RLVRAM, "run", *study]) for study in studies)
    proxy = f"http://127.0.0.1:{PROXY_PORT}"
    subprocess.run(
        [*LOOPBACK_ONLY, *(strace(trace) if trace else ()), "sh", "-c", f"{runs} & wait"],
        env=os.environ | {"http_proxy": proxy, "https_proxy": proxy},
        timeout=1800,
        check=True,
    )
    return [rlvram_json("audit", study[-1], exit_code=None) for study in studies]


def strace(path, calls="connect,sendto,sendmsg,sendmmsg"):
    """The words that add to this file whatever a command connects or sends to."""
    calls = f"trace={calls}"
    return [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "signal=none",
        "-e",
        calls,
        "-Ao",
        str(path),
    ]


def destinations(trace_text):
    """Every (address, port) that strace saw a process connect or send to."""
    pattern = r'sin6?_port=htons\((\d+)\)[^"]*"([^"]+)"'
    return {(plain_address(host), int(port)) for port, host in re.findall(pattern, trace_text)}


def plain_address(text):
    address = ip_address(text)
    return getattr(address, "ipv4_mapped", None) or address


def own_processes():
    """Those that this test's commands started, even as orphans: they inherit its name."""
    test = os.environ["PYTEST_CURRENT_TEST"], os.environ["HOME"]
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found = process.environ()
            same = (found.get("PYTEST_CURRENT_TEST"), found.get("HOME")) == test
            if same and process.pid != os.getpid():
                yield process, found


def listeners(pid):
    """The addresses that TCP sockets listen on, in the network of this process."""
    for table in ("tcp", "tcp6"):
        for line in Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]:
            _, local, _, state, *_ = line.split()
            words = re.findall(".{8}", local.partition(":")[0])
            if state == "0A":
                yield plain_address(b"".join(int(w, 16).to_bytes(4, sys.byteorder) for w in words))


def shared_files():
    return {
        *Path("/dev/shm").iterdir(),
        *Path("/tmp").glob("rl-colocate-*"),
        *SCRATCH.glob("*"),
    }


@contextmanager
def watched(cancel=None):
    """Looks at Ray while the block runs, and fails if a process, socket or segment outlives it."""
    seen = SimpleNamespace(tokens=set(), modes=set(), listeners=set(), least_free_mib=float("inf"))
    seen.raylets = {}  # the variables of each, which its workers inherit
    before, done = shared_files(), threading.Event()

    def look():
        while not done.wait(2):
            free_mib = psutil.virtual_memory().available >> 20
            seen.least_free_mib = min(seen.least_free_mib, free_mib)
            if free_mib < LEAST_FREE_MIB:  # with no swap, the machine would hang
                (cancel or kill_own_processes)()
            for process, environment in own_processes():
                with suppress(psutil.Error, OSError):
                    if process.name() == "raylet":
                        seen.tokens.add(environment.get("RAY_AUTH_TOKEN"))
                        seen.raylets[process.pid] = environment
                        seen.modes.add(environment.get("RAY_AUTH_MODE"))
                        seen.listeners.update(listeners(process.pid))

    watcher = threading.Thread(target=look)
    watcher.start()
    try:
        yield seen
    finally:
        done.set()
        watcher.join()
        survivors = kill_own_processes()
    print(f"Least free memory: {seen.least_free_mib:,} MiB")
    assert seen.least_free_mib >= LEAST_FREE_MIB
    assert survivors == []
    assert shared_files() - before == set()


def kill_own_processes():
    killed = []
    for process, _ in own_processes():
        with suppress(psutil.Error):
            killed.append(process.cmdline())
            process.kill()
    return killed


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
