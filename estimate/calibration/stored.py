"""The calibration on all published rows. It is stored, so that `predict` needs no scipy.

`python benchmarks/store_calibration.py` writes this file. A test fails when it is out of date.
"""

from ..memory.overheads import Constants
from .bounds import Allowances

PUBLISHED_CALIBRATION = (
    Constants(
        context_mib=2443.03,
        graph_mib_per_sequence=6.74153,
        sync_mib=543.414,
        prefill_share=1.04175,
        sampler_copies=1.27304,
        update_mib=515.689,
        rocm_context_mib=2292.17,
        lingering_share=1.01643,
        lingering_mib=634.597,
        activation_slack=1.04,
        cached_share=1,
    ),
    Allowances(nvidia_mib=800, amd_mib=2400),
)
