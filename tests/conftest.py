"""Keeps tests away from the user's home, job and GPUs, and offers the shared fixtures."""

import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

pytest_plugins = [
    f"support.{name}"
    for name in (
        "nvml",
        "quick",
        "ray_runs",
        "real_gpu",
        "slurm",
        "study",
        "system_faults",
        "two_nodes",
    )
]

INHERITED = ("RLVRAM_", "SLURM_", "SBATCH_", "SRUN_", "SUBMITIT_", "CUDA_VISIBLE_DEVICES", "XDG_")
TEST_SWITCHES = "RLVRAM_TESTS_"
ONLY_WHEN_ASKED = {"gpu": {"gpu"}, "ray": {"ray", "slow"}, "slow": {"ray", "slow"}}
DOWNLOAD_CACHES = {
    "HF_HOME": "huggingface",
    "PLAYWRIGHT_BROWSERS_PATH": "ms-playwright",
    "UV_CACHE_DIR": "uv",
}

with suppress(ImportError):  # the GPU tests run without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "quick",
        max_examples=50,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    settings.load_profile("quick")


def pytest_configure(config):
    """Runs before collection, so that even imports see the clean environment."""
    if not config.pluginmanager.hasplugin("xdist"):
        config.addinivalue_line("markers", "xdist_group: has no effect without pytest-xdist")
    patch = pytest.MonkeyPatch()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    for name, folder in DOWNLOAD_CACHES.items():
        patch.setenv(name, os.environ.get(name, str(cache / folder)))
    if "CUDA_VISIBLE_DEVICES" in os.environ:  # the GPU tests keep to the GPUs that the user chose
        patch.setenv("RLVRAM_TESTS_GPUS", os.environ["CUDA_VISIBLE_DEVICES"])
    for name in list(os.environ):
        if name.startswith(INHERITED) and not name.startswith(TEST_SWITCHES):
            patch.delenv(name)
    home = tempfile.mkdtemp(prefix="rlvram-home-")
    patch.setenv("HOME", home)
    # Left without a file, Slurm's commands would look for a real cluster, in /etc and by DNS.
    no_cluster = Path(home) / ".no-cluster.conf"
    no_cluster.touch()
    patch.setenv("SLURM_CONF", str(no_cluster))
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    config.add_cleanup(patch.undo)


def pytest_collection_modifyitems(config, items):
    """Tests that need a GPU, or the whole machine, run only if -m asks for them by name."""
    asked = set(re.findall(r"\w+", re.sub(r"not (\w+|\(.*?\))", "", config.option.markexpr)))
    unasked = {marker for marker, names in ONLY_WHEN_ASKED.items() if not asked & names}
    left_out = [item for item in items if any(map(item.get_closest_marker, unasked))]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failed_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failed_if_skipped((yield))


def _failed_if_skipped(report):
    """Where everything is installed, a skip hides a broken set-up."""
    no_skip = os.environ.get("RLVRAM_TESTS_NO_SKIP") == "1"
    if no_skip and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"RLVRAM_TESTS_NO_SKIP=1 allows no skip. {report.longrepr[2]}"
    return report
