"""The sampler's CPU, gaps, memory and the spikes that it catches, each beside a baseline.

python benchmarks/sampling.py [cpu] [gaps] [memory] [spikes] [host]
"""

import ctypes
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil
from common import RLVRAM, simulated_gpus, verdict
from support import fake_gpu

from rlvram.monitors.devices.host import HOST_UUID, HostSource
from rlvram.monitors.trace.read import parse_trace

SECONDS = 60
WARM_UP_SECONDS = 5
LONG_TRACE_SAMPLES = 150_000  # 10 × the published payload limit of 1,500 s, at 100 ms

# The same three readings of each GPU, kept in a list, with a plain sleep between.
BARE_LOOP = """
import json, select, sys, time
import pynvml as n
n.nvmlInit()
gpus = [n.nvmlDeviceGetHandleByIndex(i) for i in range(4)]
rows = []
while not select.select([0], [], [], 0.1)[0]:
    rows.append([time.monotonic()])
    for g in gpus:
        rows[-1] += (n.nvmlDeviceGetMemoryInfo(g).used, n.nvmlDeviceGetPowerUsage(g),
                     n.nvmlDeviceGetUtilizationRates(g).gpu)
json.dump([row[0] for row in rows], sys.stdout)
"""
NVITOP = """
import logging, sys
logging.disable()  # it logs each reading that the stand-in lacks
from nvitop import Device, ResourceMetricCollector
with ResourceMetricCollector(Device.all(), interval=0.1)(tag="run") as collector:
    sys.stdin.read()
    assert any("memory_used" in key for key in collector.collect())
"""
HOLDER = f"""
import sys
sys.path.insert(0, {str(Path(fake_gpu.__file__).parent)!r})
from fake_gpu import hold
hold(1000)
sys.stdin.read()
"""
SPIKER = f"""
import json, random, sys, time
sys.path.insert(0, {str(Path(fake_gpu.__file__).parent)!r})
from fake_gpu import hold
draw = random.Random(0)
for height, milliseconds in enumerate(json.loads(sys.argv[1]), start=1000):
    time.sleep(draw.uniform(0.1, 0.2))
    hold(height)
    time.sleep(milliseconds / 1000)
    hold(0)
"""
HOST_PROCESSES = 25
HOST_TREE_MIB = 2000
# A tenth of the memory is inherited by every fork, a tenth is shared memory, and the rest private.
FORKS = f"""
import mmap, os, sys
tenth = {HOST_TREE_MIB} * 2**20 // 10
inherited, shared = b"x" * tenth, mmap.mmap(-1, tenth)
for _ in range({HOST_PROCESSES} - 1):
    if not os.fork():
        break
shared.write(inherited)
own = b"x" * (8 * tenth // {HOST_PROCESSES})
os.write(1, b".")
sys.stdin.read()
"""


@contextmanager
def running(*argv):
    """A command that lasts until its input closes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(list(map(str, argv)), **pipes) as process:
        yield process
        process.said = process.communicate()[0]
    assert process.returncode == 0, argv


def measuring(folder, *options):
    return running(
        *RLVRAM, "measure", "--out", folder, *options, "--", sys.executable, "-c", HOLDER
    )


def trace_in(folder):
    return parse_trace((folder / "run/trace.csv").read_bytes(), 4)


def sampled_during_run(folder):
    seconds = trace_in(folder).seconds
    return seconds[seconds < json.loads((folder / "run/exit.json").read_text())["end_seconds"]]


def tree(process):
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]


def cpu_seconds(process):
    """The CPU time of a process tree, to the nanosecond. Threads that have ended count too."""
    total, clock = 0, ctypes.c_int()
    for member in tree(process):
        assert ctypes.CDLL(None).clock_getcpuclockid(member.pid, ctypes.byref(clock)) == 0
        total += time.clock_gettime(clock.value)
    return total


def cpu(scratch):
    with ExitStack() as stack:
        processes = {
            "bare pynvml loop": stack.enter_context(running(sys.executable, "-c", BARE_LOOP)),
            "nvitop's collector": stack.enter_context(running(sys.executable, "-c", NVITOP)),
            "rlvram, all processes": stack.enter_context(measuring(scratch / "cpu")),
        }
        time.sleep(WARM_UP_SECONDS)
        before = {name: cpu_seconds(process) for name, process in processes.items()}
        time.sleep(SECONDS)
        used = {name: cpu_seconds(process) - before[name] for name, process in processes.items()}
    bare, nvitop, ours = used.values()
    for name, seconds in used.items():
        print(f"  {name:24}{100 * seconds / SECONDS:6.2f}% of a core, {seconds / bare:5.2f} × bare")
    print(f"  at most 1.5 × bare, below nvitop: {verdict(ours <= 1.5 * bare and ours < nvitop)}")


def gaps(scratch):
    for delay_ms in 0, 100:
        print(f"  power and process queries that take {delay_ms} ms:")
        with delayed_queries(delay_ms):
            gaps_with_busy_cores(scratch / f"gaps-{delay_ms}")


@contextmanager
def delayed_queries(delay_ms):
    gpus = fake_gpu.mapped_state(os.environ[fake_gpu.STATE_VARIABLE]).gpus
    for gpu in gpus:
        gpu.power_delay_ms = gpu.processes_delay_ms = delay_ms
    yield
    for gpu in gpus:
        gpu.power_delay_ms = gpu.processes_delay_ms = 0


def gaps_with_busy_cores(folder):
    with ExitStack() as stack:
        for _ in range(psutil.cpu_count()):
            spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(spinner.kill)
        with running(sys.executable, "-c", BARE_LOOP) as bare, measuring(folder):
            time.sleep(SECONDS)
    times = {
        "sleeping loop": json.loads(bare.said),
        "rlvram": sampled_during_run(folder),
    }
    for name, seconds in times.items():
        p99, longest = np.percentile(np.diff(seconds) * 1000, [99, 100])
        late_ms = (np.array(seconds) - np.arange(len(seconds)) * 0.1) * 1000
        drift = np.median(late_ms[-50:]) - np.median(late_ms[:50])
        print(f"  {name:16}99% within {p99:.0f} ms, longest {longest:.0f}, drift {drift:+.0f} ms")
    print(f"  99% within 110 ms, no drift: {verdict(p99 <= 110 and abs(drift) < 5)}")


def memory(scratch):
    """As many samples as ten payload limits give, taken at 1 ms to save four hours."""
    folder, sizes = scratch / "memory", []
    with measuring(folder, "--interval-ms", 1) as process:
        time.sleep(WARM_UP_SECONDS)
        samples = 0
        while samples < LONG_TRACE_SAMPLES:
            samples = (folder / "run/trace.csv").read_bytes().count(b"\n")
            sizes.append((samples, sum(p.memory_info().rss for p in tree(process)) / 2**20))
            time.sleep(5)
    for samples, mib in sizes[0], sizes[-1]:
        print(f"  after {samples:7,} samples: {mib:.1f} MiB in all our processes")
    print(f"  flat ({sizes[-1][1] / sizes[0][1]:.3f} ×): {verdict(sizes[-1][1] < sizes[0][1] + 1)}")


def spikes(scratch):
    lengths, each = (150, 100, 50, 20, 5), 40
    plan = [length for length in lengths for _ in range(each)]
    print(f"  caught of {each}, by length in ms:  " + "".join(f"{length:6}" for length in lengths))
    for interval_ms in 100, 10:
        folder = scratch / f"spikes-{interval_ms}"
        options = "--out", folder, "--interval-ms", interval_ms
        with running(
            *RLVRAM, "measure", *options, "--", sys.executable, "-c", SPIKER, json.dumps(plan)
        ):
            pass
        seen = set(trace_in(folder).used_mib[:, 0] - 490 - 1000)
        caught = [
            sum(n in seen for n in range(i * each, (i + 1) * each)) for i in range(len(lengths))
        ]
        expected = [round(each * min(1, length / interval_ms)) for length in lengths]
        print(
            f"  sampling at {interval_ms:3} ms:{'':15}" + "".join(f"{count:6}" for count in caught)
        )
        print(
            f"  {'an ideal sampler, on average:':34}" + "".join(f"{count:6}" for count in expected)
        )
        print(f"  all of 150 ms: {verdict(caught[0] == each)}")


def cost_of_readings(read, count):
    """At 100 ms: the CPU seconds a reading with all threads, the longest call, the peak in MiB."""
    longest, peak, start = 0, 0, time.process_time()
    for _ in range(count):
        called = time.monotonic()
        peak = max(peak, read())
        seconds = time.monotonic() - called
        longest = max(longest, seconds)
        time.sleep(max(0, 0.1 - seconds))
    return (time.process_time() - start) / count, longest, peak


def host(_):
    with running(sys.executable, "-S", "-c", FORKS) as forks:
        forks.stdout.read(HOST_PROCESSES)
        members, source = tree(forks), HostSource(None, os.getpid())

        def total_mib(size):
            return sum(map(size, members)) / 2**20

        readers = {
            "psutil's PSS": (lambda: total_mib(lambda p: p.memory_full_info().pss), 30),
            "psutil's RSS": (lambda: total_mib(lambda p: p.memory_info().rss), 30),
            "rlvram": (lambda: source.used_mib(HOST_UUID), 300),
        }
        costs = {name: cost_of_readings(*reader) for name, reader in readers.items()}
    print(f"  {HOST_PROCESSES} processes that hold {HOST_TREE_MIB:,} MiB beside their interpreters")
    baseline, _, ours = (seconds for seconds, _, _ in costs.values())
    for name, (seconds, longest, peak) in costs.items():
        print(
            f"  {name:14}{1000 * seconds:6.1f} ms of CPU each, {seconds / baseline:5.2f} × PSS;"
            f" longest call {1000 * longest:4.0f} ms; peak {peak:,.0f} MiB"
        )
    print(f"  at most 10% of a core: {verdict(ours <= 0.01)}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cpu, gaps, memory, spikes, host)}
    with simulated_gpus() as scratch:
        for name in sys.argv[1:] or parts:
            print(name, flush=True)
            parts[name](scratch)
