"""Write the protocol of a search in one allocation, whose trainer is probing_trainer.py."""

import textwrap
from collections import Counter
from pathlib import Path

from .campaigns import write_protocol
from .probing_trainer import MOST_MIB, true_peak_mib
from .simulated_jobs import CAUTIOUS, Job
from .simulated_searches import starts

TRAINER = """
train(config)
"""
_PRELUDE = f"""
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from support.probing_trainer import train
"""


def write_probing_search(folder, trainer=TRAINER, seed=0, kind=CAUTIOUS, cap=(), keys=(), **search):
    job = Job(seed, kind)
    own = job.own | {"job_seed": seed, "job_kind": kind, "total_training_steps": 2}
    lean = own | starts(job)[0]
    search = {
        "maximize": "tokens_per_second",
        "baseline": "own",
        "max_runs": 7,
        "one_allocation": True,
        "worst_case": True,
        "least_seeds": 1,
        "probes": {"starts": starts(job)},
    } | search
    return write_protocol(
        folder,
        _PRELUDE + textwrap.dedent(trainer),
        {"wall_minutes_per_allocation": 120, "payload_timeout_seconds": 48 * 3600, **dict(cap)},
        design="search",
        search=search,
        configurations=[own | {"configuration_id": "own"}, lean | {"configuration_id": "lean"}],
        evaluation_seeds=[1, 2, 3],
        **dict(keys),
    )


def true_outcome(job, settings):
    """The label and the peak that a whole run of these settings must get."""
    if (peak_mib := true_peak_mib(job, settings)) > MOST_MIB:
        return "memory_failure", None
    return "within_margin" if peak_mib <= 38912 else "above_margin", peak_mib


def probes_done(protocol):
    """How many probes each start-up had recorded, by its claim, as the trainer noted it."""
    path = protocol.parent / "probes-done.txt"
    return Counter(map(int, path.read_text().split() if path.exists() else ()))
