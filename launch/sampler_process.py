"""The supervisor's handle on the sampler."""

import json
import os
import select
import subprocess
import sys
import time
from contextlib import suppress

from ..monitors.sampler import OVER_CAPACITY, READY, SamplerJob

_START_SECONDS = 60
_STOP_SECONDS = 20


class SamplerProcess:
    def __init__(self, job: SamplerJob) -> None:
        job_end, self._stop_end = os.pipe()
        self.output, output_end = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-m", "rlvram.monitors.sampler"],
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
        with suppress(BrokenPipeError):
            os.write(self._stop_end, json.dumps(job).encode() + b"\n")

    @property
    def over_capacity(self) -> bool:
        return OVER_CAPACITY in self._said.splitlines(keepends=True)

    def wait_until_ready(self) -> bool:
        deadline = time.monotonic() + _START_SECONDS
        while READY not in self._said and self.listen(deadline):
            pass
        return READY in self._said

    def listen(self, deadline: float) -> bool:
        """Take in its next words. False once it has ended, or at the deadline."""
        if not select.select([self.output], [], [], max(0, deadline - time.monotonic()))[0]:
            return False
        words = os.read(self.output, 4096)
        self._said += words
        self.ended = not words
        return not self.ended

    def stop(self) -> str:
        """Have it take a last sample and write everything out. Returns its complaint, if any."""
        os.close(self._stop_end)
        deadline = time.monotonic() + _STOP_SECONDS
        while self.listen(deadline):
            pass
        if not self.ended:
            return f"The sampler did not stop within {_STOP_SECONDS} s."
        lines = [n for n in self._said.splitlines(keepends=True) if n not in (READY, OVER_CAPACITY)]
        return lines[-1].decode(errors="replace").strip() if lines else ""
