"""`--quick`: only the tests that start no process. The others take nearly all of the time."""

import sys

import pytest

NEEDS_MORE = ("slurm", "verl", "trl", "nvml", "browser", "lengthy")
STARTS_A_PROCESS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"}


def pytest_configure(config):
    if config.getoption("--quick"):
        config.pluginmanager.register(QuickRun())


class QuickRun:
    """Skips a test when it is about to start a process, so that no list has to be kept."""

    def __init__(self):
        self.is_in_test = False
        sys.addaudithook(self.skip_before_a_process)

    def skip_before_a_process(self, event, _):
        if event in STARTS_A_PROCESS and self.is_in_test:
            pytest.skip("--quick starts no process")

    def pytest_collection_modifyitems(self, config, items):
        left_out = {item for item in items if any(map(item.get_closest_marker, NEEDS_MORE))}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]

    def pytest_runtest_logstart(self):
        self.is_in_test = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self):
        self.is_in_test = False


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the tests that start no process")
