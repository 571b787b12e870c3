"""The supervisor's handle on the sampler."""

import json
import os
import select
import subprocess
import sys
import time
from contextlib import suppress

from ...monitors.sampling.main import (
    CANNOT_WRITE,
    OVER_CAPACITY,
    READY,
    SAMPLED,
    SamplerJob,
    answer_seconds,
)

_START_SECONDS = 60
_WRITE_SECONDS = 180  # a shared file system can stall for minutes


class SamplerProcess:
    """Starts the sampler, and reads its one-word messages."""

    def __init__(self, job: SamplerJob) -> None:
        job_end, self._stop_end = os.pipe()
        self.output, output_end = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-m", "rlvram.monitors.sampling.main"],
            stdin=job_end,
            stdout=output_end,
            stderr=output_end,
            cwd="/",  # the user's folder may hold modules that shadow ours
        )
        os.close(job_end)
        os.close(output_end)
        self.pid = self._process.pid
        self.ended = False
        self._said = b""
        # The round of listings that is under way, and then the closing one.
        self._listing_seconds = 2 * answer_seconds(len(job["uuids"]) + len(job["spare_uuids"]))
        with suppress(BrokenPipeError):
            os.write(self._stop_end, json.dumps(job).encode() + b"\n")

    @property
    def over_capacity(self) -> bool:
        return OVER_CAPACITY in self._said.splitlines(keepends=True)

    def wait_until_ready(self) -> bool:
        return self._hear(READY, _START_SECONDS)

    def listen(self, deadline: float) -> bool:
        """Read its next messages. False once it has ended, or at the deadline."""
        if not select.select([self.output], [], [], max(0, deadline - time.monotonic()))[0]:
            return False
        words = os.read(self.output, 4096)
        self._said += words
        self.ended = not words
        return not self.ended

    def stop(self, max_gap_seconds: float) -> str:
        """Have it take a last sample and write everything out. Returns its error, if any."""
        os.close(self._stop_end)
        if self._hear(SAMPLED, max_gap_seconds + self._listing_seconds):
            deadline = time.monotonic() + _WRITE_SECONDS
            while self.listen(deadline):
                pass
            if not self.ended:
                return f"{CANNOT_WRITE}the disk gave no answer in {_WRITE_SECONDS} s."
        elif not self.ended:
            return "The sampler is stuck."
        lines = self._said.splitlines(keepends=True)
        complaints = [line for line in lines if line not in (READY, OVER_CAPACITY, SAMPLED)]
        return complaints[-1].decode(errors="replace").strip() if complaints else ""

    def _hear(self, word: bytes, patience_seconds: float) -> bool:
        deadline = time.monotonic() + patience_seconds
        while word not in self._said and self.listen(deadline):
            pass
        return word in self._said
