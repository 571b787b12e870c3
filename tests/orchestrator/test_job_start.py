"""An allocation is billed from its first moment, so a job starts its checks early."""

import subprocess
import sys


def test_a_job_leaves_its_slow_imports_for_the_idle_check():
    program = "import sys, rlvram.orchestrator.job; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numpy", "rlvram.orchestrator.inputs.held", "rlvram.shell.reader"} & set(loaded)
