"""The CPU time of cleanup after a run that left N processes, and after one that left 10 N.

python benchmarks/cleanup.py [N]
"""

import subprocess
import sys
import time

from common import verdict

from rlvram.launch.supervisor.descendants import Descendants

MOST_GROWTH = 15  # linear is 10, quadratic 100
# Each prints a line once all its processes have started.
SHAPES = {
    "orphans": "for ((n = 0; n < $1; n++)); do sleep 300 & done; echo",
    "a chain": 'if (($1 > 1)); then bash -c "$0" "$0" $(($1 - 1)) & else echo; fi; exec sleep 300',
}


def cleanup_seconds(descendants, script, count):
    """CPU time and wall time."""
    shell = subprocess.Popen(["bash", "-c", script, script, str(count)], stdout=subprocess.PIPE)
    try:
        shell.stdout.readline()
    finally:
        cpu, wall = time.process_time(), time.monotonic()
        survivors = descendants.end()
    assert not survivors
    return time.process_time() - cpu, time.monotonic() - wall


def main(count=150):
    descendants = Descendants()
    for name, script in SHAPES.items():
        print(name, flush=True)
        cpu_seconds = []
        for processes in count, 10 * count:
            cpu, wall = min(cleanup_seconds(descendants, script, processes) for _ in range(3))
            print(f"  {processes:,} processes: {cpu:.3f} s of CPU, {wall:.2f} s in all", flush=True)
            cpu_seconds.append(cpu)
        growth = cpu_seconds[1] / cpu_seconds[0]
        held = verdict(growth <= MOST_GROWTH)
        print(f"  10 × the processes take {growth:.1f} × the CPU time; linear: {held}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
