"""What a run was doing when its log ended, and how much host memory its steps had used."""

import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from ...frameworks.log_format import cues_in, log_formats, step_line_pattern, step_number

_FORMATS = log_formats().values()
_RESTATED = b"[rlvram: activity:] "
_MAX_READINGS = 32
_METRICS = [each.host_memory_metric.encode() for each in _FORMATS if each.host_memory_metric]
_READING = re.compile(
    rb"(?:%s)(?:np\.float\d\d\()?(\d{1,6}(?:\.\d{1,3})?)" % b"|".join(map(re.escape, _METRICS))
)
_TABLE_HEAD = b"MEM(GB)"  # of Ray's "Top 10 memory users"
_TABLE_ROW = re.compile(rb"\d[ \t]+(\d{1,5}\.\d\d)[ \t]+(ray::[\w.]{1,100}|pt_data_worker)")
# The line may have any prefix, but no word may run into it. A colour's escape code ends with m.
# A script's own `step 3: {` shows that start-up is over, though not that an error was survived.
_STEP = re.compile(rf"(?<![/_a-ln-z])(?:{step_line_pattern()}|step (\d{{1,9}}): \{{)".encode())
STEP_CUES = [each.step_cue for each in _FORMATS if each.step_cue]
_SAVING = [b"Saving checkpoint to", b"saving checkpoint at iter", b"[Torch] Saving "]
_SAVING += [cue for each in _FORMATS for cue in each.saving_cues]
_LOADING = [b"checkpoint shards: ", b"Loading weights: "]
_LOADING += [cue for each in _FORMATS for cue in each.loading_cues]
_DONE = (b"successfully saved checkpoint", b"[Torch] Checkpoint ")
_CUES = [_RESTATED, _TABLE_HEAD, *_METRICS, *STEP_CUES, *_SAVING, *_LOADING, *_DONE]


@dataclass
class Activity:
    """Follows a run's steps, saves, loads and host memory through its log."""

    steps_done: int | None = None  # None if the log shows no step, and 0 if steps have no numbers
    doing: str = ""  # "saving" or "loading", if the run began that after its last step
    host_gb: list[tuple[int, float]] = field(default_factory=list)  # (step, GB), thinned out
    largest_process: tuple[float, str] | None = None  # (GB, name) in Ray's report, if one has begun

    def read(self, block: bytes, distinct: bytes) -> None:
        """Read whole lines. `distinct` holds each of them once, and is quicker to search."""
        cues = cues_in(distinct, _CUES)
        if _RESTATED in cues:
            line, _, block = block.rpartition(_RESTATED)[2].partition(b"\n")
            self._restore(line)
        if cues.intersection(_METRICS):
            self._read_host_memory(block)
        if self.largest_process or (_TABLE_HEAD in cues and _TABLE_HEAD in block):
            start = 0 if self.largest_process else block.find(_TABLE_HEAD)
            rows = [(float(gb), name.decode()) for gb, name in _TABLE_ROW.findall(block, start)]
            self.largest_process = max([self.largest_process or (0.0, ""), *rows])
        step_at = self._read_last_step(block) if cues.intersection(STEP_CUES) else -1
        begun = [(block.rfind(cue), cue) for cue in (*_SAVING, *_LOADING, *_DONE) if cue in cues]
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
        """Note the last step's number. Returns its line's offset, or -1 if there is none."""
        end = len(block)
        while end > 0:  # backwards, some lines at a time
            start = block.rfind(b"\n", 0, max(0, end - 2048)) + 1
            if steps := list(_STEP.finditer(block, start, end)):
                self.steps_done = step_number(steps[-1]) or 0
                return steps[-1].start()
            end = start - 1
        return -1

    def _read_host_memory(self, block: bytes) -> None:
        readings = self.host_gb
        for line in block.split(b"\n"):
            step = (reading := _READING.search(line)) and _STEP.search(line)
            if reading and step and (number := step_number(step)) is not None:
                while readings and readings[-1][0] >= number:  # the training began again
                    readings.pop()
                if len(readings) >= _MAX_READINGS:
                    # Drop the one that leaves the smallest gap. The first two show the warm-up.
                    inner = range(2, len(readings) - 1)
                    del readings[min(inner, key=lambda i: readings[i + 1][0] - readings[i - 1][0])]
                readings.append((number, float(reading[1])))
