"""The host memory of real processes that share pages."""

import math
import os
import subprocess
import sys
import threading
from contextlib import ExitStack

import psutil
import pytest
from support.campaigns import outcomes, rlvram_json, wait_for, write_protocol

from rlvram.monitors import process_tree, tree_memory
from rlvram.monitors.tree_memory import TreeMemory

BLOCK_MIB = 128
HELPERS = f"""
import ctypes, mmap, os, sys, threading, time
SIZE = {BLOCK_MIB} * 2**20

def block():
    return bytearray(b"x") * SIZE

def shared():
    return touch(mmap.mmap(-1, SIZE))

def touch(pages):
    for offset in range(0, SIZE, mmap.PAGESIZE):
        pages[offset] = 1
    return pages

class Fork:
    def __init__(self):
        (orders, self.orders), (self.answers, answers) = os.pipe(), os.pipe()
        self.pid = os.fork()
        if not self.pid:
            os.close(self.orders)
            while order := os.read(orders, 999):
                exec(order, globals())
                os.write(answers, b".")
            os._exit(0)
        os.close(answers)
        self.run("pass")

    def run(self, code):
        os.write(self.orders, code.encode())
        os.read(self.answers, 1)

    def end(self):
        self.run("os._exit(0)")
        os.waitpid(self.pid, 0)
"""
OBEY = "for line in sys.stdin: exec(line); print(flush=True)"
SHELL = '"$@"; :'  # it stays, as the root of the tree


def blocks(count):
    """That many blocks, beside a few interpreters."""
    return pytest.approx((count + 0.2) * BLOCK_MIB, abs=0.2 * BLOCK_MIB)


class Tree:
    """An interpreter that runs what it is told. Surveys happen only when a test asks for one."""

    def __init__(self, root):
        self.root = root
        self.memory = TreeMemory(root.pid, math.inf)
        self.run("pass")

    def run(self, code):
        self.root.stdin.write(f"{code}\n".encode())
        assert self.root.stdout.readline()

    def after(self, code):
        self.run(code)
        return self.memory.read_mib()

    def surveyed(self):
        self.memory.survey()
        return self.memory.read_mib()


@pytest.fixture
def tree():
    argv = ["sh", "-c", SHELL, "sh", sys.executable, "-S", "-c", HELPERS + OBEY]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as root:
        yield Tree(root)


def test_one_process_reads_as_its_resident_size(tree):
    tree.run("held = block(), shared()")
    (process,) = psutil.Process(tree.root.pid).children()
    assert tree.memory.read_mib() == tree.surveyed() == process.memory_info().rss / 2**20


def test_a_block_counts_once_as_forks_come_and_go(tree):
    assert tree.after("held = block()") == blocks(1)
    assert tree.after("forks = [Fork() for _ in range(3)]") == blocks(1)
    assert tree.surveyed() == blocks(1)
    assert tree.after("del held") == blocks(1)
    assert tree.after("forks.pop().end(); forks.pop().end()") == blocks(1)
    assert tree.after("forks.pop().end()") == blocks(0)


def test_a_spike_and_an_exit_show_with_no_survey(tree):
    tree.run("held = block(); one, two = Fork(), Fork()")
    assert tree.surveyed() == blocks(1)
    assert tree.after("one.run('own = block()'); two.run('own = block()')") == blocks(3)
    assert tree.after("one.run('del own')") == blocks(2)
    assert tree.after("one.run('own = shared()')") == blocks(3)
    assert tree.after("one.end(); two.end()") == blocks(1)


def test_shared_memory_counts_once_however_many_map_it(tree):
    assert tree.after("held = shared(); forks = [Fork() for _ in range(3)]") == blocks(1)
    assert tree.surveyed() == blocks(1)
    assert tree.after("[fork.run('touch(held)') for fork in forks]") == blocks(1)
    assert tree.surveyed() == blocks(1)
    tree.run("[fork.run('own = shared()') for fork in forks[:2]]")
    assert tree.surveyed() == blocks(3)


def test_memory_that_is_mapped_during_a_survey_counts_once(tree, monkeypatch):
    tree.run("held = shared(); fork = Fork()")
    (parent,) = psutil.Process(tree.root.pid).children()
    monkeypatch.setattr(tree.memory._tree, "members", lambda: [parent.pid, fork.pid])
    (fork,) = parent.children()
    proportional = tree_memory._proportional

    def map_first(pid):
        if pid == fork.pid:
            tree.run("fork.run('touch(held)')")
        return proportional(pid)

    monkeypatch.setattr(tree_memory, "_proportional", map_first)
    assert tree.surveyed() == blocks(1)


def test_a_child_between_vfork_and_exec_adds_nothing(tree, tmp_path):
    gate = tmp_path / "gate"
    os.mkfifo(gate)
    # The child opens the pipe before its exec, and waits there for a writer.
    opening = f"[(os.POSIX_SPAWN_OPEN, 0, {str(gate)!r}, os.O_RDONLY, 0)]"
    tree.run("held = block()")
    tree.root.stdin.write(
        f"os.posix_spawnp('true', ['true'], {{}}, file_actions={opening})\n".encode()
    )
    with ExitStack() as stack:
        stack.callback(tree.root.stdout.readline)
        stack.callback(gate.write_bytes, b"")
        wait_for(lambda: len(psutil.Process(tree.root.pid).children(recursive=True)) == 2)
        assert tree.memory.read_mib() == blocks(1)
        assert tree.surveyed() == blocks(1)


def test_a_reading_above_the_limit_is_confirmed(tree):
    tree.run("held = shared(); fork = Fork(); fork.run('own = shared()')")
    assert tree.surveyed() == blocks(2)
    assert tree.memory.read_mib(confirm_above_mib=1.7 * BLOCK_MIB) == blocks(2)
    tree.run("fork.run('own.close(); touch(held)')")  # its counters end where they were
    assert tree.memory.read_mib(confirm_above_mib=1.7 * BLOCK_MIB) == blocks(1)


def test_a_spike_that_only_a_survey_saw_does_not_pass_the_limit_later(tree, monkeypatch):
    tree.run("held = block(), block(); fork = Fork()")
    proportional = tree_memory._proportional

    def during_a_spike(pid):
        tree.run("spike = block()")
        share = proportional(pid)
        tree.run("del spike")
        return share

    with monkeypatch.context() as patch:
        patch.setattr(tree_memory, "_proportional", during_a_spike)
        tree.memory.survey()
    assert tree.memory.read_mib(confirm_above_mib=2.7 * BLOCK_MIB) == blocks(2)


def test_readings_go_on_during_a_survey_which_then_finds_copied_pages(tree, monkeypatch):
    proceed, survey = threading.Event(), tree_memory._survey
    surveyors = []

    def held_up(pids):
        surveyors.append(threading.current_thread())
        proceed.wait(60)
        return survey(pids)

    monkeypatch.setattr(tree_memory, "_survey", held_up)
    tree.memory = TreeMemory(tree.root.pid, 0)
    assert tree.after("held = block(); fork = Fork(); fork.run('touch(held)')") == blocks(1)
    wait_for(lambda: surveyors)
    assert tree.after("more = block()") == blocks(2)
    (surveyor,) = surveyors
    proceed.set()
    surveyor.join()
    assert tree.memory.read_mib() == blocks(3)


def test_surveys_wait_while_nothing_changes_that_can_be_shared(tree, monkeypatch):
    tree.memory, surveys = TreeMemory(os.getpid(), 0, stable_pause_seconds=3600), []
    monkeypatch.setattr(tree.memory._tree, "members", lambda: {tree.root.pid, *below_the_root()})
    monkeypatch.setattr(tree.memory, "_start_survey", lambda: surveys.append(1))

    def below_the_root():
        return (each.pid for each in psutil.Process(tree.root.pid).children(recursive=True))

    def is_surveyed_after(code):
        surveys.clear()
        tree.after(code)
        return bool(surveys)

    tree.after("held = block()")
    assert not is_surveyed_after("more = block()")
    assert is_surveyed_after("pages = shared()")
    assert is_surveyed_after("fork = Fork()")
    assert is_surveyed_after("pass")  # a fork may copy a page at any time


def test_a_mapping_that_went_and_came_back_between_two_surveys_is_surveyed(monkeypatch):
    memory, surveys, shared_kib = TreeMemory(os.getpid(), 0, stable_pause_seconds=3600), [], 4096
    monkeypatch.setattr(memory._tree, "members", lambda: {os.getpid(), os.getppid()})
    monkeypatch.setattr(memory, "_start_survey", lambda: surveys.append(1))
    monkeypatch.setattr(tree_memory, "_mapped", lambda _: tree_memory._KiB(0, 0, shared_kib))
    account = tree_memory._Account(False, tree_memory._mapped(0), tree_memory._mapped(0))
    monkeypatch.setattr(tree_memory, "_new_account", lambda _: account)
    assert (memory.read_mib(), memory.read_mib(), surveys) == (8, 8, [1])
    due, memory._survey_due, shared_kib = memory._survey_due, float("inf"), 0
    assert memory.read_mib() == 0
    memory._survey_due, shared_kib = due, 4096
    assert (memory.read_mib(), surveys) == (4, [1, 1])  # only a survey can find the other 4 MiB


def test_a_hidden_process_is_found_once_it_shows_though_no_pid_is_given_out(monkeypatch):
    listdir, read = os.listdir, process_tree.read_kernel_file
    monkeypatch.setattr(
        process_tree, "read_kernel_file", lambda path: b"7" if "last" in path else read(path)
    )
    monkeypatch.setattr(process_tree, "_FORK_SECONDS", -1)
    processes = process_tree.ProcessTree(os.getpid())
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        monkeypatch.setattr(os, "listdir", lambda path: set(listdir(path)) - {str(child.pid)})
        assert child.pid not in processes.members()
        monkeypatch.setattr(os, "listdir", listdir)
        monkeypatch.setattr(process_tree, "_RELIST_SECONDS", 0)
        assert child.pid in processes.members()


def test_proc_is_listed_only_if_a_process_may_have_come_or_gone(monkeypatch):
    last_pid, listings, read, listdir = b"7", [], process_tree.read_kernel_file, os.listdir
    monkeypatch.setattr(
        process_tree, "read_kernel_file", lambda path: last_pid if "last" in path else read(path)
    )
    monkeypatch.setattr(os, "listdir", lambda path: listings.append(path) or listdir(path))
    monkeypatch.setattr(process_tree, "_RELIST_SECONDS", 3600)
    processes = process_tree.ProcessTree(os.getpid())
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as first:
        monkeypatch.setattr(process_tree, "_FORK_SECONDS", 3600)
        processes.members(), processes.members()
        assert len(listings) == 2  # the newest pid's process may not have been listed yet
        monkeypatch.setattr(process_tree, "_FORK_SECONDS", -1)
        processes.members()
        assert (first.pid in processes.members(), len(listings)) == (True, 3)
    assert first.pid not in processes.members()
    for last_pid in b"8", b"", b"":  # noqa: B007 - the last two are a kernel that does not say
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
            assert child.pid in processes.members()


def test_a_kernel_that_gives_only_the_sum_still_shows_copied_pages(tree, monkeypatch):
    read = tree_memory.read_kernel_file
    monkeypatch.setattr(
        tree_memory, "read_kernel_file", lambda *file: read(*file).replace(b"Pss_", b"_")
    )
    tree.run("held = block(), block(); fork = Fork(); fork.run('touch(held[0])')")
    assert 2.8 * BLOCK_MIB < tree.surveyed() < 3.4 * BLOCK_MIB


SHARING_TRAINER = f"""{HELPERS}
held = block(), shared()
forks = [Fork() for _ in range(3)]
for fork in forks:
    fork.run("touch(held[1])")
time.sleep(0.5)
for fork in forks * config.get("copies", 0):
    fork.run("touch(held[0])")
time.sleep(60 if config.get("copies") else 2.5)
step(1)
"""


def test_only_pages_that_are_really_held_pass_a_host_capacity(tmp_path):
    protocol = write_protocol(
        tmp_path,
        SHARING_TRAINER,
        device="host",
        device_capacity_mib=3 * BLOCK_MIB,
        memory_margin_limit_mib=3 * BLOCK_MIB - 1,
        configurations=[{"configuration_id": f"copies-{n}", "copies": n} for n in (0, 1)],
    )
    audit = rlvram_json("run", protocol, "--out", tmp_path / "out")
    assert sorted(outcomes(audit)) == [
        ("memory_failure", "over_capacity"),
        ("within_margin", "completed"),
    ]


@pytest.mark.nvml
def test_the_host_peak_of_a_gpu_run_counts_each_page_once(nvml, tmp_path):
    protocol = write_protocol(tmp_path, SHARING_TRAINER)
    (slot,) = rlvram_json("run", protocol, "--out", tmp_path / "out")["slots"]
    assert slot["host_peak_mib"] == blocks(2)
