"""Learning from a user's own measurements, and sealing predictions."""

import pytest
from support.campaigns import rlvram, write_protocol

from rlvram.estimate.benchmark.seal import predictions_to_seal
from rlvram.estimate.calibration.bounds import calibrate_allowances
from rlvram.estimate.calibration.constants import calibrate_constants
from rlvram.estimate.calibration.measurements import DATA
from rlvram.estimate.calibration.stored import PUBLISHED_CALIBRATION
from rlvram.estimate.observations import published_observations
from rlvram.estimate.predict import predict
from rlvram.protocols.configuration import Configuration
from rlvram.protocols.errors import InputError
from rlvram.protocols.planning.load import load_plan

QWEN, PHI = "Qwen/Qwen2.5-3B-Instruct", "microsoft/Phi-4-mini-instruct"
ROW = {
    "configuration_id": "mine",
    "model_id": QWEN,
    "gpu_count": 2,
    "vllm_gpu_memory_utilization": 0.62,
}


def table(folder, state="within_margin", peak="", **columns):
    row = Configuration(**ROW).model_dump(exclude_none=True) | columns
    row |= {"observed_state": state, "max_completed_run_peak_mib": peak}
    path = folder / "mine.csv"
    path.write_text(",".join(row) + "\n" + ",".join(map(str, row.values())) + "\n")
    return path


def at(share, model=QWEN, **options):
    return predict(model=model, gpus=2, vllm_gpu_memory_utilization=share, **options)[0]


@pytest.mark.parametrize("model", [QWEN, PHI])
def test_a_higher_peak_moves_nearby_predictions(tmp_path, model):
    own = table(tmp_path, peak=at(0.62).peak_mib + 3000)
    before, after = at(0.64, model), at(0.64, model, calibrate=[own])
    assert after.peak_mib - before.peak_mib == pytest.approx(3000, abs=300)
    assert after.upper_mib > before.upper_mib + 2000
    assert not after.retrospective
    assert at(0.62, calibrate=[own]).retrospective


def test_a_lower_peak_never_lowers_another_models_bound(tmp_path):
    own = table(tmp_path, peak=at(0.62).peak_mib - 3000)
    assert at(0.64, calibrate=[own]).upper_mib < at(0.64).upper_mib - 2000
    assert at(0.64, PHI, calibrate=[own]).upper_mib >= at(0.64, PHI).upper_mib


def test_an_unforeseen_failure_withdraws_fits(tmp_path):
    own = table(tmp_path, "memory_failure")
    assert at(0.62).verdict == at(0.63).verdict == "fits"
    assert at(0.62, calibrate=[own]).verdict == "no"
    assert at(0.63, calibrate=[own]).verdict == "measure"


def test_another_gpus_rows_speak_for_that_gpu_alone(tmp_path):
    gpu = {"accelerator": "NVIDIA H100 80GB HBM3", "device_capacity_mib": 81559}
    own = table(tmp_path, peak=63000, **gpu)
    assert at(0.62, **gpu).outside
    calibrated = at(0.62, calibrate=[own], **gpu)
    assert (calibrated.outside, calibrated.peak_mib) == ([], 63000)
    assert at(0.62, calibrate=[own]) == at(0.62)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"simulated": "TRUE"}, "rehearsal"),
        ({"accelerator": "host memory"}, "host memory"),
        ({"peak_measurement": "simulated"}, "rehearsal"),
        ({"script": "bash run.sh"}, "rows of a script"),
        ({"audit_ok": False}, "fails its audit"),
        ({"state": "unresolved"}, "no resolved configuration"),
    ],
)
def test_rows_that_measured_no_gpu_are_refused(tmp_path, columns, expected):
    with pytest.raises(InputError, match=expected):
        at(0.6, calibrate=[table(tmp_path, peak=30000, **columns)])


def test_the_shipped_tables_are_valid_calibration_data():
    assert at(0.6, calibrate=[DATA / "later_configurations.csv"]).verdict == "fits"


def campaign(folder, *options, **keys):
    keys = {"allocation_gpus": 2, "configurations": [ROW | {"mib": 38000}], **keys}
    rlvram("run", write_protocol(folder, **keys), "--out", folder / "out", *options)
    return folder / "out"


@pytest.mark.nvml
def test_a_campaign_calibrates_until_its_records_are_edited(nvml, tmp_path):
    folder = campaign(tmp_path, "--executor", "local")
    assert at(0.62, calibrate=[folder]).peak_mib == pytest.approx(38490, abs=100)
    rlvram("export", folder, "--out", tmp_path / "tables")
    exported = tmp_path / "tables" / "configurations.csv"
    assert at(0.62, calibrate=[exported]) == at(0.62, calibrate=[folder])
    with next(folder.rglob("events*")).open("a") as events:
        events.write('{"step": 2}\n')
    with pytest.raises(InputError, match="fails its audit"):
        at(0.62, calibrate=[folder])


def test_a_rehearsal_is_refused(tmp_path):
    row = ROW | {"vllm_gpu_memory_utilization": 0.6}
    folder = campaign(tmp_path, "--executor", "local", "--rehearse", configurations=[row])
    with pytest.raises(InputError, match="is a rehearsal"):
        at(0.62, calibrate=[folder])


def test_every_method_seals_every_configuration():
    measured = list(load_plan("host_capacity").configurations.values())
    sealed = predictions_to_seal([*measured, Configuration(**ROW)])
    assert list(sealed) == ["rlvram", "source_copy", "donor_copy", "regression", "logistic"]
    for predictions in sealed.values():
        assert [each.retrospective for each in predictions.values()] == [True] * 6 + [False]
    assert sealed["rlvram"]["mine"].peak_mib == at(0.62).peak_mib
    assert sealed["donor_copy"]["mine"].predicted_state == "unresolved"
    assert sealed["donor_copy"]["host-qwen25-7b-gsm8k-c2-2gpu"].peak_mib == 33108  # Qwen-3B's


def test_the_stored_fit_is_the_fit_to_the_published_rows():
    rows = tuple(published_observations())
    constants, allowances = PUBLISHED_CALIBRATION
    assert calibrate_constants(rows) == pytest.approx(constants, rel=1e-4)
    assert calibrate_allowances(rows) == allowances
