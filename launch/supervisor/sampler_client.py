"""The supervisor's handle on the sampler."""

import json
import os
import re
import select
import subprocess
import sys
import time
from contextlib import suppress

from ...monitors.sampling.main import (
    ALIVE,
    CANNOT_WRITE,
    HEARTBEAT_SECONDS,
    ON_GPUS,
    OVER_CAPACITY,
    READY,
    SAMPLED,
    SamplerJob,
    answer_seconds,
)
from ...monitors.trace.format import RESTARTED

_GPU_PIDS = re.compile(ON_GPUS + rb"([ \d]*)\n")
_START_SECONDS = 60
_LONGEST_PAUSE_SECONDS = 60  # between two starts of a sampler that keeps failing
_WRITE_SECONDS = 180  # a shared file system can stall for minutes


class SamplerProcess:
    """Starts the sampler, and reads its one-word messages."""

    def __init__(self, job: SamplerJob) -> None:
        job_end, stop_end = os.pipe()
        output, output_end = os.pipe()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "rlvram.monitors.sampling.main"],
                stdin=job_end,
                stdout=output_end,
                stderr=output_end,
                cwd="/",  # the user's folder may hold modules that shadow ours
            )
        except OSError:
            os.close(stop_end)
            os.close(output)
            raise
        finally:
            os.close(job_end)
            os.close(output_end)
        self._stop_end, self.output = stop_end, output
        self._last_message_at = time.monotonic()
        self.pid = self._process.pid
        self.ended = False
        self._messages = b""
        self.gpu_pids: set[int] = set()  # the run's processes on a GPU; the caller empties this
        # Allow for the round of process listings that is under way, and for the closing one.
        self._listing_seconds = 2 * answer_seconds(len(job["uuids"]) + len(job["spare_uuids"]))
        with suppress(BrokenPipeError):
            os.write(self._stop_end, json.dumps(job).encode() + b"\n")

    @property
    def over_capacity(self) -> bool:
        return OVER_CAPACITY in self._messages.splitlines(keepends=True)

    def wait_until_ready(self) -> bool:
        return self._wait_for(READY, _START_SECONDS)

    def listen(self, deadline: float) -> bool:
        """Read the sampler's next messages. Returns False once it has ended, or at the deadline."""
        if not select.select([self.output], [], [], max(0, deadline - time.monotonic()))[0]:
            return False
        chunk = os.read(self.output, 4096)
        self._messages = (self._messages + chunk).replace(ALIVE, b"")
        self._last_message_at = time.monotonic()
        for pids in _GPU_PIDS.findall(self._messages):
            self.gpu_pids.update(map(int, pids.split()))
        self._messages = _GPU_PIDS.sub(b"", self._messages)
        self.ended = not chunk
        return not self.ended

    def keep_alive(self) -> None:
        """Read the sampler's pending messages, without waiting."""
        while self.listen(0):
            pass

    def stop(self, max_gap_seconds: float) -> str:
        """Have the sampler take a last sample and write its files. Returns its error, if any."""
        os.close(self._stop_end)
        if self._wait_for(SAMPLED, max_gap_seconds + self._listing_seconds):
            deadline = time.monotonic() + _WRITE_SECONDS
            while self.listen(deadline):
                pass
            if not self.ended:
                return f"{CANNOT_WRITE}the disk gave no answer in {_WRITE_SECONDS} s."
        elif not self.ended:
            return "The sampler is stuck."
        lines = self._messages.splitlines(keepends=True)
        complaints = [line for line in lines if line not in (READY, OVER_CAPACITY, SAMPLED)]
        return complaints[-1].decode(errors="replace").strip() if complaints else ""

    def _wait_for(self, message: bytes, timeout_seconds: float) -> bool:
        deadline = time.monotonic() + timeout_seconds
        while message not in self._messages and self.listen(deadline):
            pass
        return message in self._messages


class RestartedSampler(SamplerProcess):
    """A sampler that is restarted when it ends or falls silent. The trace shows the gap."""

    def __init__(self, job: SamplerJob, max_gap_ms: float) -> None:
        self._job: SamplerJob = {**job, "heartbeat": True}
        super().__init__(self._job)
        self._timeout_seconds = max_gap_ms / 1000 + HEARTBEAT_SECONDS
        self._started_at = time.monotonic()
        self._pause_seconds = 0.0
        self._losses = 0

    def keep_alive(self) -> None:
        super().keep_alive()
        now = time.monotonic()
        if not self.ended:
            timeout_seconds = self._timeout_seconds if READY in self._messages else _START_SECONDS
            if now - self._last_message_at > timeout_seconds:
                self._process.kill()  # the next starts only after its end, so one writes at a time
        elif now >= self._started_at + self._pause_seconds:
            self._started_at = now
            self._pause_seconds = min(2 * self._pause_seconds + 1, _LONGEST_PAUSE_SECONDS)
            with suppress(OSError):  # no process can be started now; a later try may work
                old_ends = self._stop_end, self.output
                super().__init__(self._job)
                self._losses += 1
                for descriptor in old_ends:
                    os.close(descriptor)

    def stop(self, max_gap_seconds: float) -> str:
        error = super().stop(max_gap_seconds)
        times = "once" if self._losses == 1 else f"{self._losses:,} times"
        restarts = f"{RESTARTED} {times}, and saw nothing meanwhile." if self._losses else ""
        return f"{error} {restarts}".strip()
