"""The calibration on all published rows. It is stored, so `predict` needs no scipy.

`python benchmarks/store_calibration.py` writes this file. A test fails when it is out of date.
"""

from ..memory.overheads import Constants
from .bounds import Allowances

PUBLISHED_CALIBRATION = (
    Constants(
        context_mib=2450.44,
        graph_mib_per_sequence=6.63387,
        sync_mib=543.404,
        prefill_share=1.0466,
        sampler_copies=1.15469,
        update_mib=422.187,
        rocm_context_mib=2297.51,
        lingering_share=0.971294,
        lingering_mib=733.638,
        activation_slack=1.04,
        cached_share=1,
    ),
    Allowances(nvidia_mib=800, amd_mib=2400),
)
