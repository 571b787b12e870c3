"""Other people's runs get a verdict, and never the wrong one."""

import pytest
from support.field_runs import WRONG_VERDICT, field_runs, predict_run


@pytest.mark.parametrize("with_release", [True, False])
@pytest.mark.parametrize("with_lengths", [True, False])
@pytest.mark.lengthy
def test_no_run_gets_the_wrong_verdict(tmp_path, with_release, with_lengths):
    given = {"with_release": with_release, "with_lengths": with_lengths}
    wrong = [
        run["run_id"]
        for run in field_runs()
        if predict_run(run, tmp_path, **given).verdict == WRONG_VERDICT[run["outcome"]]
    ]
    assert wrong == []


@pytest.mark.lengthy
def test_three_runs_in_five_are_decided(tmp_path):
    verdicts = [predict_run(run, tmp_path).verdict for run in field_runs()]
    assert verdicts.count("measure") <= 0.4 * len(verdicts)


def test_the_sampled_peaks_lie_between_the_bounds(tmp_path):
    sampled = [run for run in field_runs() if run["sampled_peak_mib"]]
    assert sampled
    for run in sampled:
        answer, peak_mib = predict_run(run, tmp_path), float(run["sampled_peak_mib"])
        assert answer.lower_mib <= peak_mib, run["run_id"]
        # A bound above the limit says `measure`, which is all that a full card can confirm.
        assert answer.upper_mib >= min(peak_mib, answer.margin_limit_mib), run["run_id"]
