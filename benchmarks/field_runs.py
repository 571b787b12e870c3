"""How many of other people's runs `predict` decides, by source, and how many it decides wrongly.

python benchmarks/field_runs.py
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.field_runs import WRONG_VERDICT, field_runs, predict_run

GIVEN = {
    "the release and the lengths": {},
    "only the lengths": {"with_release": False},
    "only the release": {"with_lengths": False},
}


def main():
    runs = field_runs()
    for given, options in GIVEN.items():
        with tempfile.TemporaryDirectory() as scratch:
            answers = [(run, predict_run(run, Path(scratch), **options)) for run in runs]
        width = median(answer.upper_mib / answer.peak_mib for _, answer in answers)
        print(f"\nGiven {given}, the median upper bound is {width:.2f}× the estimate.")
        print("source  runs  fits  no  measure  wrong")
        for source in [*sorted({run["source"] for run in runs}), "all"]:
            own = [(run, answer) for run, answer in answers if source in (run["source"], "all")]
            fits, no, unsure = (
                sum(answer.verdict == verdict for _, answer in own)
                for verdict in ("fits", "no", "measure")
            )
            wrong = sum(answer.verdict == WRONG_VERDICT[run["outcome"]] for run, answer in own)
            print(f"{source:6} {len(own):5} {fits:5} {no:3} {unsure:8} {wrong:6}")


if __name__ == "__main__":
    main()
