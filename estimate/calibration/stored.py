"""The calibration on all published rows. It is stored, so that `predict` needs no scipy.

A test repeats it, and shows the new values if the model or the rows have changed.
"""

from ..memory.overheads import Constants
from .bounds import Allowances

PUBLISHED_CALIBRATION = (
    Constants(
        context_mib=2434.39,
        graph_mib_per_sequence=6.64857,
        sync_mib=559.848,
        prefill_share=1.07317,
        sampler_copies=1.17343,
        inference_slack=1.15866,
        training_slack=1.12597,
        inference_unit_copies=1.46944,
        training_unit_copies=0.970977,
        rocm_context_mib=2290.34,
        lingering_share=0.893758,
        lingering_mib=526.202,
    ),
    Allowances(nvidia_mib=800, amd_mib=2400),
)
