"""What a run was doing when its log ended, and how much host memory its steps had used."""

import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field

_RESTATED = b"[rlvram: activity:] "
_MAX_READINGS = 32
_METRIC = b"cpu_memory_used_gb:"
_READING = re.compile(_METRIC + rb"(?:np\.float\d\d\()?(\d{1,6}(?:\.\d{1,3})?)")
_TABLE_HEAD = b"MEM(GB)"  # of Ray's "Top 10 memory users"
_TABLE_ROW = re.compile(rb"\d[ \t]+(\d{1,5}\.\d\d)[ \t]+(ray::[\w.]{1,100}|pt_data_worker)")
# A step's line in verl, transformers, slime and OpenRLHF.
_STEP = re.compile(rb"(?<![/_a-ln-z])step(?::(\d{1,9}) - | (\d{1,9}): \{)|\{'loss': ")
_STEP_CUES = (b"step:", b"0: {'", b"{'loss': ")
_SAVING = (
    *(b"local_global_step_folder: ", b"Saving checkpoint to", b"saving checkpoint at iter"),
    *(b"Saving model checkpoint to", b"[Torch] Saving "),  # transformers and DeepSpeed
)
_LOADING = (b"checkpoint shards: ", b"Loading weights: ", b"Load from checkpoint folder")
_DONE = (b"successfully saved checkpoint", b"[Torch] Checkpoint ")


@dataclass
class Activity:
    """Reads whole lines. `doing` is what the run began after its last step, if the log says."""

    steps_done: int | None = None  # None if it shows no step, and 0 if they have no numbers
    doing: str = ""  # "saving" or "loading"
    host_gb: list[tuple[int, float]] = field(default_factory=list)  # of some steps, and the last
    largest_process: tuple[float, str] | None = None  # in Ray's report, once one has begun

    def read(self, block: bytes, distinct: bytes) -> None:
        """`distinct` has one of each of the block's lines, and is quicker to search."""
        if _RESTATED in distinct:
            line, _, block = block.rpartition(_RESTATED)[2].partition(b"\n")
            self._restore(line)
        if _METRIC in distinct:
            self._read_host_memory(block)
        if self.largest_process or _TABLE_HEAD in distinct:
            self._read_table(block)
        step_at = self._read_last_step(block) if any(c in distinct for c in _STEP_CUES) else -1
        begun = [(block.rfind(c), c) for c in (*_SAVING, *_LOADING, *_DONE) if c in distinct]
        at, cue = max(begun, default=(-1, b""))
        if step_at > at:
            self.doing = ""
        elif at >= 0:
            is_over = cue in _DONE or block.startswith(b"100%", at + len(cue))
            self.doing = "" if is_over else "saving" if cue in _SAVING else "loading"

    def kept_lines(self) -> list[str]:
        return [] if self == Activity() else [_RESTATED.decode() + json.dumps(asdict(self))]

    def _restore(self, line: bytes) -> None:
        with suppress(ValueError, TypeError, KeyError, RecursionError):  # the line is damaged
            kept = json.loads(line)
            steps, largest = kept["steps_done"], kept["largest_process"]
            self.steps_done, self.doing, self.host_gb, self.largest_process = (
                None if steps is None else int(steps),
                str(kept["doing"]),
                [(int(step), float(gb)) for step, gb in kept["host_gb"]],
                (float(largest[0]), str(largest[1])) if largest else None,
            )

    def _read_last_step(self, block: bytes) -> int:
        end = len(block)
        while end > 0:  # backwards, some lines at a time
            start = block.rfind(b"\n", 0, max(0, end - 2048)) + 1
            if steps := list(_STEP.finditer(block, start, end)):
                self.steps_done = int(steps[-1][1] or steps[-1][2] or 0)
                return steps[-1].start()
            end = start - 1
        return -1

    def _read_host_memory(self, block: bytes) -> None:
        for line in block.split(b"\n"):
            if (reading := _READING.search(line)) and (step := _STEP.search(line)) and step[1]:
                number, readings = int(step[1]), self.host_gb
                while readings and readings[-1][0] >= number:  # the training began again
                    readings.pop()
                if len(readings) >= _MAX_READINGS:
                    del readings[_most_crowded(readings)]
                readings.append((number, float(reading[1])))

    def _read_table(self, block: bytes) -> None:
        start = 0 if self.largest_process else block.find(_TABLE_HEAD)
        if start >= 0:
            rows = [(float(gb), name.decode()) for gb, name in _TABLE_ROW.findall(block, start)]
            self.largest_process = max([self.largest_process or (0.0, ""), *rows])


def _most_crowded(readings: list[tuple[int, float]]) -> int:
    """The reading whose loss leaves the smallest gap. The first two show the warm-up."""
    return min(range(2, len(readings) - 1), key=lambda i: readings[i + 1][0] - readings[i - 1][0])
