"""The calibration on all published rows. It is stored, so that `predict` needs no scipy.

`python benchmarks/store_calibration.py` writes this file. A test fails when it is out of date.
"""

from ..memory.overheads import Constants
from .bounds import Allowances

PUBLISHED_CALIBRATION = (
    Constants(
        context_mib=2442.81,
        graph_mib_per_sequence=6.46329,
        sync_mib=558.119,
        prefill_share=1.07941,
        sampler_copies=1.39851,
        inference_slack=1.17091,
        training_slack=1.02019,
        cached_share=1,
        update_mib=625.014,
        rocm_context_mib=2272.64,
        lingering_share=1.01617,
        lingering_mib=651.235,
    ),
    Allowances(nvidia_mib=800, amd_mib=2400),
)
