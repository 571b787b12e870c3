"""What a worker's meter makes of a GPU that it shares with the engine. The GPU is a stand-in."""

import threading

import pytest
from support.verl import verl_folder

from rlvram.launch.payload.rlvram_verl.probing import peaks


class Gpu:
    """Stands in for torch.cuda. Its own figures are in MiB."""

    def __init__(self):
        self.used = self.reserved = self.peak = 10_000
        self.engine, self.readings, self.changed = 1000, 0, threading.Condition()

    def hold(self, mib):
        self.used, self.reserved = mib, max(self.reserved, mib)
        self.peak = max(self.peak, self.reserved)

    def wait_until_polled(self):
        with self.changed:
            wanted = self.readings + 2
            self.changed.wait_for(lambda: self.readings >= wanted)

    def current_device(self):
        return 0

    def synchronize(self):
        pass

    def empty_cache(self):
        self.reserved = self.used

    def reset_peak_memory_stats(self, _):
        self.peak = self.reserved

    def max_memory_reserved(self, _):
        return self.peak * peaks.MIB

    def memory_reserved(self, _):
        return self.reserved * peaks.MIB

    def mem_get_info(self, _):
        with self.changed:
            self.readings += 1
            self.changed.notify_all()
            return (100_000 - self.reserved - self.engine) * peaks.MIB, 100_000 * peaks.MIB


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(peaks, "_POLL_SECONDS", 0.001)
    monkeypatch.setattr(peaks, "_nvml_total_bytes", lambda *_: 0)
    return Gpu()


def sync_weights(gpu, meter, cache_mib, keeps_cache=False):
    """Go through verl 0.8's sync: wake the weights, send them, empty the cache, wake the rest."""
    meter.start(polls_others=True, keeps_cache=keeps_cache)
    gpu.engine += 15_000
    gpu.wait_until_polled()
    gpu.hold(30_000)
    gpu.wait_until_polled()
    gpu.hold(10_000)
    gpu.empty_cache()
    gpu.wait_until_polled()
    gpu.engine += cache_mib
    return peaks.fullest([meter.stop()])


@pytest.mark.parametrize(("cache_mib", "peak_mib"), [(50_000, 76_000), (5000, 46_000)])
def test_a_syncs_peak_is_what_was_held_at_once(gpu, cache_mib, peak_mib):
    found = sync_weights(gpu, peaks.Meter(peaks.GpuMemory(gpu, "")), cache_mib)
    assert (found["peak_mib"], found["worker_peak_mib"]) == (peak_mib, 30_000)


@pytest.mark.parametrize(("keeps_cache", "peak_mib"), [(True, 86_000), (False, 46_000)])
def test_a_proof_wakes_the_engine_beside_the_updates_cache(gpu, keeps_cache, peak_mib):
    meter = peaks.Meter(peaks.GpuMemory(gpu, ""))
    meter.start(keeps_cache=keeps_cache)
    gpu.hold(70_000)
    gpu.hold(10_000)
    assert peaks.fullest([meter.stop()])["peak_mib"] == 71_000
    assert sync_weights(gpu, meter, 5000, keeps_cache)["peak_mib"] == peak_mib


@pytest.mark.parametrize(("version", "empties"), [("0.8.0", False), ("0.9.1", True)])
def test_verls_source_shows_whether_it_empties_the_cache_before_waking(version, empties):
    workers = (verl_folder(version) / "verl/workers/engine_workers.py").read_text()
    sync = workers.partition("def update_weights(")[2]
    assert peaks.empties_cache_before_waking(sync) == empties
    assert not peaks.empties_cache_before_waking("super().update_weights(); empty_cache()")
