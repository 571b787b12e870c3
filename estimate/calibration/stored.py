"""The calibration on all published rows. It is stored, so that `predict` needs no scipy.

`python benchmarks/store_calibration.py` writes this file. A test fails when it is out of date.
"""

from ..memory.overheads import Constants
from .bounds import Allowances

PUBLISHED_CALIBRATION = (
    Constants(
        context_mib=2421.92,
        graph_mib_per_sequence=6.92192,
        sync_mib=542.675,
        prefill_share=1.07474,
        sampler_copies=1.14468,
        inference_slack=1.78089,
        training_slack=1.74537,
        inference_unit_copies=2.16832,
        training_unit_copies=0.925416,
        rocm_context_mib=2183.87,
        lingering_share=0.581091,
        lingering_mib=697.237,
    ),
    Allowances(nvidia_mib=800, amd_mib=2400),
)
