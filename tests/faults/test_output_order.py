"""A run's log keeps the order of events, and says when it could not."""

import os
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
from support.fake_gpu import OUT_OF_MEMORY

from rlvram.launch.supervisor.log_capture import LogCapture
from rlvram.launch.supervisor.relayed_log import RelayedLog
from rlvram.results.logs.scanner import scan
from rlvram.results.run.cause import checked_against_head
from rlvram.results.run.evidence import read_evidence
from rlvram.results.store.campaign import open_campaign

TWO_NODES = Path(__file__).parents[1] / "data/release-5871471/two-nodes/campaign"


@pytest.fixture
def relayed(tmp_path):
    log = RelayedLog(tmp_path / "log.txt", echo=False, on_fatal=lambda: None)
    with log.standby:
        yield log
        log.standby.kill()


def test_lines_from_elsewhere_follow_what_the_command_has_printed(relayed, tmp_path):
    for _ in range(10):
        os.write(relayed.write_end, b"printed\n")
        relayed.add_lines(b"added")
    relayed.close()
    assert (tmp_path / "log.txt").read_bytes() == b"printed\nadded\n" * 10


def test_output_that_is_no_longer_kept_is_unknown_and_not_cut(relayed):
    os.write(relayed.write_end, b"Terminated\n")
    assert relayed.lines_since(0).endswith(b"Terminated\n")
    os.write(relayed.write_end, (b"x" * 1023 + b"\n") * 5000)
    assert relayed.lines_since(0) is None
    relayed.close()


def test_an_error_behind_a_slow_disk_has_its_lag(tmp_path):
    path, seen = tmp_path / "log.txt", threading.Event()
    os.mkfifo(path)  # writing to it blocks, as to a disk that does not answer
    with os.fdopen(os.open(path, os.O_RDWR), "rb") as disk:
        log = LogCapture(path, echo=False, on_fatal=seen.set)
        filler = (b"x" * 1023 + b"\n") * 80
        os.write(log.write_end, filler)
        os.write(log.write_end, f"{OUT_OF_MEMORY}\n".encode())
        time.sleep(2)
        disk.read(len(filler))
        assert seen.wait(30)
        log.close()
    assert log.error_lag_seconds > 0.5


@pytest.mark.parametrize(
    ("lag_seconds", "expected"), [(0, "gpu_memory"), (4, "gpu_memory"), (6, "unknown")]
)
def test_the_heads_step_during_another_nodes_lag_leaves_its_error_in_doubt(lag_seconds, expected):
    head = read_evidence(open_campaign(TWO_NODES).store, "claims/00001/run-1")
    [node] = head.peers.values()
    stepped = max(step.seconds for _, step, _ in head.sampled_steps())
    shift_seconds = 100  # the node's clock began that much later
    fatal = stepped - shift_seconds + 5
    times = {"last_fatal_seconds": fatal, "end_seconds": fatal, "error_lag_seconds": lag_seconds}
    node = replace(node, ended=node.ended | times)
    found = scan([OUT_OF_MEMORY.encode()]).diagnosis(exit_code=1)
    assert checked_against_head(found, node, head, shift_seconds).kind == expected
