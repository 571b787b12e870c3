"""Cleanup ends all that a run left and nothing else, with work in proportion."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from rlvram.launch.supervisor import descendants
from rlvram.monitors.process_tree import process_status

# A subreaper needs a process of its own. All that it starts ends by itself within a minute.
PRELUDE = """
import json, os, signal, subprocess, sys, time
from collections import Counter
from rlvram.launch.supervisor import descendants

descendants._KILL_WAIT_SECONDS = 10
tree, opened = descendants.Descendants(), Counter()
sys.addaudithook(lambda event, details: event == "open" and opened.update([str(details[0])]))

def start(*argv):
    process = subprocess.Popen(argv, stdout=subprocess.PIPE, start_new_session=True)
    process.stdout.readline()
    return process

def end(*arguments, **options):
    survivors = tree.end(*arguments, **options)
    try:
        childless = not os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        childless = True
    most_reads = max(count for path, count in opened.items() if path.startswith("/proc/"))
    codes = Counter(tree.exit_codes.values())
    print(json.dumps([survivors, childless, most_reads, codes]))
"""
SHAPES = {
    "orphans": "for n in $(seq 100); do sleep 60 & done; echo",
    "chain": "f() { if (($1)); then f $(($1 - 1)) & else echo; fi; exec sleep 60; }; f 100",
    "forking as they die": """
        for n in $(seq 50); do (trap 'sleep 60 & exit' TERM; sleep 60 & echo; wait) & done |
        (head -50 >/dev/null; echo)""",
}
# Forks and exits at once, faster than /proc can be read.
RUNAWAY = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(flush=True)
until = time.monotonic() + 20
while time.monotonic() < until and not os.fork():
    time.sleep(0.005)
os._exit(0)
"""
TRACKER = """
# from multiprocessing.resource_tracker import main
import signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(flush=True)
time.sleep(1)
"""


def supervise(code):
    program = PRELUDE + textwrap.dedent(code)
    return json.loads(subprocess.check_output([sys.executable, "-c", program]))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_process_is_read_a_few_times_however_many_there_are(shape):
    code = f"start('bash', '-c', {SHAPES[shape]!r}); end(grace_seconds=1)"
    survivors, childless, most_reads, _ = supervise(code)
    assert (survivors, childless) == ([], True)
    assert most_reads < 30


def test_a_process_that_outruns_every_listing_is_ended():
    code = f"""
        descendants._TRACKER_GRACE_SECONDS, descendants._KILL_WAIT_SECONDS = 0, 3
        read = descendants._all_processes
        descendants._all_processes = lambda: (read(), time.sleep(0.1))[0]  # a crowded machine
        start(sys.executable, "-c", {RUNAWAY!r})
        end(grace_seconds=0)
    """
    assert supervise(code)[:2] == [[], True]


def test_the_resource_tracker_outlives_those_that_are_killed():
    code = f"""
        start("sh", "-c", "trap '' TERM; echo; exec sleep 60")
        start(sys.executable, "-c", {TRACKER!r})
        end(grace_seconds=0)
    """
    assert supervise(code)[3] == {"-9": 1, "0": 1}


def test_a_spared_subtree_lives_on_even_in_the_same_group():
    code = """
        descendants._TRACKER_GRACE_SECONDS = 0
        os.setsid()
        script = "exec 3<&0; (echo; read line; echo 7) <&3 & wait"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        spared = subprocess.Popen(["sh", "-c", script], **pipes)
        spared.stdout.readline()
        other = subprocess.Popen(["sleep", "60"])
        survivors = tree.end([spared.pid], grace_seconds=0)
        print([survivors, int(spared.communicate()[0]), tree.exit_codes[other.pid]])
    """
    assert supervise(code) == [[], 7, -signal.SIGKILL]


def test_a_child_that_hidepid_hides_is_ended_with_all_below_it():
    code = """
        runtime, read = start("sh", "-c", "sleep 60 & echo; wait"), descendants.process_status
        descendants.process_status = lambda pid: None if pid == runtime.pid else read(pid)
        end(grace_seconds=5)
    """
    survivors, childless, _, codes = supervise(code)
    assert (survivors, childless) == ([], True)
    assert set(codes) == {str(-signal.SIGTERM)}


def test_a_pid_that_was_used_again_is_not_ours(monkeypatch):
    we, sent = process_status(os.getpid()), []
    monkeypatch.setattr(os, "kill", lambda *arguments: sent.append(arguments))
    descendants._send(os.getpid(), we._replace(start_ticks=we.start_ticks - 1), signal.SIGKILL)
    assert sent == []
    child = we._replace(parent=os.getpid(), start_ticks=we.start_ticks + 9)
    stranger = we._replace(parent=-1)  # its parent had the pid before our child did
    assert list(descendants._below_us({os.getpid(): we, -1: child, -2: stranger}, set())) == [-1]
