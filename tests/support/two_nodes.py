"""A real Slurm of two nodes, each a network namespace with its own name and 12 pretend GPUs.

One veth pair joins them, and neither has a route to anything else. They share the file system,
the process table and the clocks. The controller is on the first node.
"""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from . import slurm as one_node
from .nvml import FakeNvml

ADDRESSES = {"node0": "10.99.0.1", "node1": "10.99.0.2"}
INTERFACE = "link0"
PROGRAMS = ("unshare", "nsenter", "ip", "hostname")
NODES_CONF = """\
SlurmctldHost=node0({addresses[node0]})
SlurmdSpoolDir={folder}/spool/%n
SlurmdPidFile={folder}/slurmd-%n.pid
TaskProlog={folder}/task-prolog
NodeName=DEFAULT {cpus} RealMemory=1200000 Gres=gpu:{gpus}
NodeName=node0 NodeAddr={addresses[node0]}
NodeName=node1 NodeAddr={addresses[node1]}
PartitionName={partition} Nodes=node[0-1] Default=YES MaxTime=INFINITE State=UP
"""
GPUS_BY_SOCKET = """\
Name=gpu File={folder}/gpu[0-5] Cores=0-95
Name=gpu File={folder}/gpu[6-11] Cores=96-191
"""
TASK_PROLOG = '#!/bin/sh\nexec /bin/cat "{folder}/$SLURMD_NODENAME.exports"\n'


@dataclass(frozen=True)
class TwoNodes(one_node.Slurm):
    prefixes: tuple[tuple[str, ...], ...] = ()  # for each node, the words that run a command there
    names = tuple(ADDRESSES)
    addresses = tuple(ADDRESSES.values())

    @property
    def variables(self):
        """The nodes' names do not resolve, and no name server is asked."""
        return super().variables | {"RES_OPTIONS": "attempts:0"}

    def export(self, name, variables):
        """Every task that starts on this node from now on gets these, and no earlier ones."""
        exports = "".join(f"export {key}={value}\n" for key, value in variables.items())
        (self.folder / f"{name}.exports").write_text(exports)


def unavailable():
    """Why the two nodes cannot be started here, or None."""
    if reason := one_node.unavailable(accounting=False):
        return reason
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        return f"two nodes need {', '.join(missing)}"
    trial = ["unshare", "--net", "--uts", "ip", "link", "add", "type", "veth"]
    if subprocess.run(trial, capture_output=True, check=False).returncode:
        return "two nodes need network namespaces and veth"
    return None


@contextmanager
def two_node_slurm(folder, two_sockets=False):
    """Start Slurm in `folder`: new or empty, with a short path, as it holds Unix sockets.

    With `two_sockets`, each node has two CPU sockets, and half of its GPUs are near each.
    """
    with ExitStack() as running:
        pids = [running.enter_context(_host(name)) for name in ADDRESSES]
        _join(pids)
        prefixes = tuple(map(_entering, pids))
        slurm = TwoNodes(Path(folder).resolve(), prefixes[0], prefixes)
        _configure(slurm, two_sockets)

        def start(argv, prefix, ready):
            running.enter_context(one_node.daemon(slurm, argv, ready, prefix))

        def state(name):
            return slurm.run("sinfo", "-hNo%T", f"--nodes={name}", check=False)

        running.enter_context(one_node.munge(slurm))
        start(("slurmctld", "-D"), slurm.prefix, lambda: state(slurm.names[0]))
        for name, prefix in zip(slurm.names, prefixes, strict=True):
            start(("slurmd", "-DN", name), prefix, lambda name=name: state(name) == "idle")
        running.callback(slurm.cancel_all)
        yield slurm


@contextmanager
def _host(name):
    """The pid of a process that holds new namespaces until its input closes."""
    script = 'hostname "$0" && ip link set lo up && echo up && exec cat'
    argv = ["unshare", "--net", "--uts", "sh", "-c", script, name]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, start_new_session=True, **pipes) as holder:
        if not holder.stdout.readline():
            raise RuntimeError(f"could not make the namespaces of {name}")
        yield holder.pid


def _entering(pid):
    return (shutil.which("nsenter"), f"--target={pid}", "--net", "--uts")


def _join(pids):
    def ip(pid, command):
        subprocess.run([*_entering(pid), "ip", *command.split()], check=True)

    ip(pids[0], f"link add {INTERFACE} type veth peer name {INTERFACE} netns {pids[1]}")
    for pid, address in zip(pids, ADDRESSES.values(), strict=True):
        ip(pid, f"link set {INTERFACE} addrgenmode none")
        ip(pid, f"address add {address}/30 dev {INTERFACE}")
        ip(pid, f"link set {INTERFACE} up")


def _configure(slurm, two_sockets):
    cpus = "Sockets=2 CoresPerSocket=96" if two_sockets else "CPUs=192"
    one_node.configure(slurm.folder, False, NODES_CONF, addresses=ADDRESSES, cpus=cpus)
    if two_sockets:
        (slurm.folder / "gres.conf").write_text(GPUS_BY_SOCKET.format(folder=slurm.folder))
    prolog = slurm.folder / "task-prolog"
    prolog.write_text(TASK_PROLOG.format(folder=slurm.folder))
    prolog.chmod(0o755)
    for name in slurm.names:
        (slurm.folder / "spool" / name).mkdir()
        slurm.export(name, {})


@pytest.fixture(scope="session")
def two_node_cluster(tmp_path_factory):
    """Started once for the session, or for each xdist worker."""
    if reason := unavailable():
        pytest.skip(reason)
    with two_node_slurm(tmp_path_factory.mktemp("nodes")) as cluster:
        yield cluster


@pytest.fixture
def two_nodes(two_node_cluster, monkeypatch):
    """The two nodes, left with no job. Only a command that starts with `prefix` reaches them."""
    for name, value in two_node_cluster.variables.items():
        monkeypatch.setenv(name, value)
    yield two_node_cluster
    monkeypatch.undo()
    two_node_cluster.cancel_all()
    for name in two_node_cluster.names:
        two_node_cluster.export(name, {})


@pytest.fixture
def node_gpus(two_nodes, nvml_library, tmp_path_factory):
    """Twelve idle A100s for each node, in the order of `names`. Only its tasks see them."""
    fakes = [FakeNvml(nvml_library, tmp_path_factory.mktemp(name)) for name in two_nodes.names]
    for rank, (name, fake) in enumerate(zip(two_nodes.names, fakes, strict=True)):
        for index, uuid in enumerate(fake.uuids):
            fake.set([index], uuid=uuid.replace("-0000-", f"-{rank:04x}-"))
        two_nodes.export(name, fake.variables)
    yield fakes
    for fake in fakes:
        fake.heal()
