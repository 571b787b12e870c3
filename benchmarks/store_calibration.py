"""Calibrate on the published rows, and write the result into estimate/calibration/stored.py.

python benchmarks/store_calibration.py
"""

from pathlib import Path

from rlvram.estimate import calibration
from rlvram.estimate.calibration.bounds import calibrate_allowances
from rlvram.estimate.calibration.constants import calibrate_constants
from rlvram.estimate.observations import published_observations

SOURCE = '''"""The calibration on all published rows. It is stored, so `predict` needs no scipy.

`python benchmarks/store_calibration.py` writes this file. A test fails when it is out of date.
"""

from ..memory.overheads import Constants
from .bounds import Allowances

PUBLISHED_CALIBRATION = (
    Constants(
{constants}
    ),
    {allowances},
)
'''

if __name__ == "__main__":
    rows = published_observations()
    fitted = calibrate_constants(rows)._asdict()
    source = SOURCE.format(
        constants="\n".join(f"        {name}={round(x, 6):.6g}," for name, x in fitted.items()),
        allowances=calibrate_allowances(rows),
    )
    Path(calibration.__file__).with_name("stored.py").write_text(source, encoding="utf-8")
    print(source)
