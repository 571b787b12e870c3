"""A stand-in trainer on simulated GPUs. Only its peak and its ending come from a measurement."""

import json
import os
import sys
import time
from pathlib import Path

from rlvram_evidence import append_event

# Stage, share of the peak, seconds. The peak lasts long enough to be sampled on a busy machine.
SCRIPT = (
    ("initializing", 0.4, 0.25),
    ("rollout", 1.0, 1.1),
    ("reference_logprob", 0.35, 0.2),
    ("actor_update", 0.5, 0.2),
    ("weight_sync", 0.9, 0.2),
)
# The same for every configuration: enough for a search for speed to be rehearsed to its end.
PLACEHOLDER_SPEED = {"tokens": 1000, "timing_s/step": 1}
NOTES = {
    "replay": "Simulated: replays the published peak of these settings.",
    "fail": "Simulated: replays the published memory failure of these settings.",
    "placeholder": "Simulated: these settings were never measured, so the peak is a placeholder.",
}


def hold(folder: Path, mib: float) -> None:
    draft = folder / f"{os.getpid()}.tmp"
    draft.write_text(json.dumps(dict.fromkeys(os.environ["RLVRAM_GPU_UUIDS"].split(","), mib)))
    draft.replace(draft.with_suffix(".json"))


def main(folder: str, mode: str, peak_mib: str, steps: str) -> None:
    print(NOTES[mode], flush=True)
    append_event({"note": NOTES[mode]})
    for stage, share, seconds in SCRIPT:
        append_event({"stage": stage})
        hold(Path(folder), round(float(peak_mib) * share))
        time.sleep(seconds)
        if mode == "fail" and share == 1:
            sys.exit("torch.OutOfMemoryError: CUDA out of memory. (simulated in a rehearsal)")
    for step in range(1, int(steps) + 1):
        append_event({"step": step, **PLACEHOLDER_SPEED})


if __name__ == "__main__":
    main(*sys.argv[1:])
