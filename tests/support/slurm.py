"""A real Slurm on one machine: private folder, loopback ports, no cgroups, 12 pretend GPUs.

To use it by hand, as root:  python tests/support/slurm.py FOLDER
"""

import itertools
import os
import re
import secrets
import shlex
import shutil
import signal
import socket
import stat
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

GPU_COUNT = 12
NODE = "node0"
PARTITION = "gpu"
FAR = "far"
LIMITED_QOS = "four"  # on that cluster, it lets a user have four jobs in the queue
START_SECONDS = 90
SEARCH_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin"
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
ACCOUNTING_PROGRAMS = ("slurmdbd", "mariadbd", "mariadb-install-db")

COMMON_CONF = """\
ClusterName={cluster}
SlurmctldPort={controller_port}
SlurmdPort={node_port}
SlurmUser=root
AuthInfo=socket={shared}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/linux
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1024
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
GresTypes=gpu
MaxArraySize=12
KillWait=30
MessageTimeout=30
ReturnToService=2
"""
ONE_NODE_CONF = """\
SlurmctldHost={host}(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmdSpoolDir={folder}/spool
SlurmdPidFile={folder}/slurmd.pid
NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 CPUs=192 RealMemory=1200000 Gres=gpu:{gpus}
PartitionName={partition} Nodes={node} Default=YES MaxTime=INFINITE State=UP
"""
ACCOUNTING_CONF = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort={accounting_port}
AccountingStoragePass={shared}/munge.socket
AccountingStorageTRES=gres/gpu
"""
SLURMDBD_CONF = """\
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoInAddrAny
DbdHost=localhost
DbdAddr=127.0.0.1
DbdPort={accounting_port}
SlurmUser=root
PidFile={folder}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort={database_port}
StorageUser=slurm
StoragePass={password}
"""
DATABASE_USER = """\
CREATE OR REPLACE USER slurm@'127.0.0.1' IDENTIFIED BY '{password}';
GRANT ALL ON slurm_acct_db.* TO slurm@'127.0.0.1';
"""


@dataclass(frozen=True)
class Slurm:
    folder: Path
    prefix: tuple[str, ...] = ()  # the words that run a command where the controller is reachable

    @property
    def variables(self):
        return {"SLURM_CONF": str(self.folder / "slurm.conf")}

    @property
    def env(self):
        """A whole environment for subprocesses: the present one, pointed at this Slurm."""
        return {**os.environ, **self.variables}

    def run(self, *argv, check=True, **options):
        """Run a command against this Slurm and return what it printed."""
        argv = (*self.prefix, *argv)
        done = subprocess.run(argv, env=self.env, capture_output=True, text=True, **options)
        if check and done.returncode:
            raise RuntimeError(f"{argv} exited with {done.returncode}: {done.stderr}")
        return done.stdout.strip()

    def jobs(self):
        """The state of each queued, running or completing job, by its id."""
        rows = self.run("squeue", "--noheader", "--array", "--format=%i %T").splitlines()
        return dict(row.split() for row in rows)

    def accounts(self, jobs, *fields):
        """sacct's rows for these jobs, once it knows that they have ended."""
        query = ("env", "SLURM_TIME_FORMAT=%s", "sacct", "-XnP", "--duplicates", f"--jobs={jobs}")

        def settled():
            # A task that sacct has not heard of yet has no row, so ask the controller too.
            ended = ("squeue", "-hro%i", "--states=COMPLETED,FAILED,TIMEOUT", f"--jobs={jobs}")
            expected = set(self.run(*ended, check=False).split())
            words = self.run(*query, "--format=JobID,End").replace("|", " ").split()
            return words and "Unknown" not in words and expected <= set(words)

        _wait(settled, 120, lambda: f"sacct has no end for {jobs}")
        rows = self.run(*query, f"--format={','.join(fields)}").splitlines()
        return [row.split("|") for row in rows]

    def wait_until_empty(self, timeout_seconds=120):
        _wait(lambda: not self.jobs(), timeout_seconds, lambda: f"jobs remain: {self.jobs()}")

    def cancel_all(self):
        """Cancel every job, and kill its processes rather than sit out KillWait."""

        def ended():
            if jobs := self.jobs():
                self.run("scancel", *jobs, check=False)
            for process in psutil.process_iter():
                with suppress(psutil.Error):
                    env = process.environ()
                    ours = env.get("SLURM_CONF") == self.variables["SLURM_CONF"]
                    if ours and "SLURM_JOB_ID" in env and process.name() != "slurmstepd":
                        process.kill()
            return not jobs

        _wait(ended, 120, lambda: f"jobs outlive scancel: {self.jobs()}")


def unavailable(accounting=True):
    """Why Slurm cannot be started here, or None."""
    needed = PROGRAMS + (ACCOUNTING_PROGRAMS if accounting else ())
    if missing := [name for name in needed if not shutil.which(name, path=SEARCH_PATH)]:
        return f"a one-machine Slurm needs {', '.join(missing)}"
    return "a one-machine Slurm needs root" if os.geteuid() else None


@contextmanager
def one_machine_slurm(folder, accounting=True):
    """Start Slurm in `folder`: new or empty, with a short path, as it holds Unix sockets."""
    slurm = Slurm(Path(folder).resolve())
    folder = slurm.folder
    ports = configure(folder, accounting)
    with ExitStack() as running:

        def start(ready, *argv):
            running.enter_context(daemon(slurm, argv, ready))

        running.enter_context(munge(slurm))
        if accounting:
            database = ("--no-defaults", "--user=root", f"--datadir={folder}/database")
            database += ("--innodb-log-file-size=8M", "--innodb-flush-log-at-trx-commit=0")
            database += (f"--tmpdir={folder}",)  # a server that starts deletes others' files there
            slurm.run("mariadb-install-db", *database, "--skip-test-db")
            start(
                lambda: _listens(ports["database_port"]),
                *("mariadbd", *database, "--bind-address=127.0.0.1", "--skip-name-resolve"),
                *(f"--port={ports['database_port']}", f"--socket={folder}/database.socket"),
                f"--init-file={folder}/user.sql",
            )
            start(lambda: _listens(ports["accounting_port"]), "slurmdbd", "-D")
        running.enter_context(_controller_and_node(slurm, ports))
        yield slurm


@contextmanager
def far_cluster(near, folder, first_job_id=1):
    """A second cluster on the accounting database of `near`, which reaches it by --clusters.

    It enforces limits. Started again with the same first id, it reuses ids as after a reset.
    """
    far = Slurm(Path(folder).resolve())
    port = re.search(r"AccountingStoragePort=(\d+)", (near.folder / "slurm.conf").read_text())[1]
    ports = configure(far.folder, True, cluster=FAR, shared=near.folder, accounting_port=port)
    with (far.folder / "slurm.conf").open("a") as settings:
        settings.write(f"AccountingStorageEnforce=limits,qos\nFirstJobId={first_job_id}\n")
    if FAR not in near.run("sacctmgr", "-nP", "list", "clusters", "format=cluster").split():
        near.run("sacctmgr", "-i", "add", "qos", LIMITED_QOS, "MaxSubmitJobsPerUser=4")
        near.run("sacctmgr", "-i", "add", "cluster", FAR, f"qos=normal,{LIMITED_QOS}")
    with _controller_and_node(far, ports):
        yield far


def munge(slurm):
    argv = ("munged", "--foreground", "--force", f"--socket={slurm.folder}/munge.socket")
    argv += tuple(f"--{name}-file={slurm.folder}/munge.{name}" for name in ("key", "pid", "seed"))
    return daemon(slurm, argv, (slurm.folder / "munge.socket").exists)


@contextmanager
def _controller_and_node(slurm, ports):
    def idle():
        return slurm.run("sinfo", "-ho%T", check=False) == "idle"

    with (
        daemon(slurm, ("slurmctld", "-D"), lambda: _listens(ports["controller_port"])),
        daemon(slurm, ("slurmd", "-DN", NODE), idle),
    ):
        try:
            yield
        finally:
            slurm.cancel_all()


def configure(folder, accounting, nodes_conf=ONE_NODE_CONF, **changes):
    for name in ("state", "spool"):
        (folder / name).mkdir(parents=True)
    for index in range(GPU_COUNT):
        device = folder / f"gpu{index}"
        try:
            os.mknod(device, stat.S_IFCHR | 0o666, os.makedev(1, 3))
        except PermissionError:
            device.symlink_to(os.devnull)
    ports = _free_ports("controller_port", "node_port", "accounting_port", "database_port")
    files = {
        "slurm.conf": COMMON_CONF + nodes_conf + (ACCOUNTING_CONF if accounting else ""),
        "gres.conf": f"Name=gpu File={{folder}}/gpu[0-{GPU_COUNT - 1}]\n",
        "slurmdbd.conf": SLURMDBD_CONF,
        "user.sql": DATABASE_USER,
        "munge.key": secrets.token_hex(64),
    }
    values = {"folder": folder, "host": socket.gethostname().split(".")[0], "gpus": GPU_COUNT}
    values |= {"node": NODE, "partition": PARTITION, "password": secrets.token_hex(16), **ports}
    values |= {"cluster": "test", "shared": folder} | changes
    for name, template in files.items():
        (folder / name).touch(mode=0o600)
        (folder / name).write_text(template.format(**values))
    return ports


def _free_ports(*names):
    """Below the ephemeral range, so that no client socket takes one before its daemon does."""
    ports = []
    while len(ports) < len(names):
        port = 12000 + secrets.randbelow(20000)
        with socket.socket() as probe, socket.socket(socket.AF_UNIX) as lock, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            # Other workers choose ports before our daemons have bound these.
            lock.bind(f"\0rlvram-test-port-{port}")
            lock.detach()  # it stays open until this process ends
            ports.append(port)
    return dict(zip(names, ports, strict=True))


@contextmanager
def daemon(slurm, argv, ready, prefix=()):
    log = slurm.folder / f"{argv[0]}.log"
    with log.open("ab") as output:
        process = subprocess.Popen(
            [*prefix, shutil.which(argv[0], path=SEARCH_PATH), *argv[1:]],
            env=slurm.env,
            cwd=slurm.folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C must leave it up until the jobs are cancelled
        )

    def failure():
        return f"{argv[0]} did not start:\n{log.read_text()[-2000:]}"

    try:
        _wait(lambda: process.poll() is not None or ready(), START_SECONDS, failure)
        if process.poll() is not None:
            raise RuntimeError(failure())
        yield
    finally:
        _stop(process)


def _stop(process):
    children = psutil.Process(process.pid).children(True) if process.poll() is None else []
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(5)
    for leftover in (process, *children):
        with suppress(psutil.NoSuchProcess):
            leftover.kill()
    process.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _wait(condition, timeout_seconds, describe):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(describe())
        time.sleep(0.1)


@pytest.fixture(scope="session")
def slurm_cluster(tmp_path_factory):
    """Started once for the session, or for each xdist worker."""
    if reason := unavailable():
        pytest.skip(reason)
    with one_machine_slurm(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture
def slurm(slurm_cluster, monkeypatch):
    """The session's Slurm, named by SLURM_CONF during this test, and left with no job."""
    monkeypatch.setenv("SLURM_CONF", slurm_cluster.variables["SLURM_CONF"])
    yield slurm_cluster
    monkeypatch.undo()  # the test may have put a failing squeue on the PATH
    slurm_cluster.cancel_all()


_FIRST_JOB_IDS = itertools.count(10_000, 1000)


@pytest.fixture
def start_far(slurm, tmp_path_factory):
    """Each call starts the second cluster with no memory of its jobs, by default at the same id."""
    usual = next(_FIRST_JOB_IDS)
    return lambda first_id=usual: far_cluster(slurm, tmp_path_factory.mktemp(FAR), first_id)


@pytest.fixture
def far(start_far):
    with start_far() as cluster:
        yield cluster


if __name__ == "__main__":
    if len(sys.argv) != 2 or unavailable():
        sys.exit(unavailable() or __doc__)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), one_machine_slurm(sys.argv[1]) as started:
        print(f"export SLURM_CONF={shlex.quote(started.variables['SLURM_CONF'])}")
        print(f"# To stop it: Ctrl-C, or kill {os.getpid()}", flush=True)
        while True:
            signal.pause()
