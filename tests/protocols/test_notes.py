"""The notes that the commands tell from the others."""

import runpy

from click.testing import CliRunner

from rlvram.cli.predict import predict_command
from rlvram.launch.environment import PAYLOAD
from rlvram.protocols.notes import ReplayNote
from rlvram.protocols.planning.load import SHIPPED


def test_the_rehearsal_writes_the_notes_that_the_audit_knows(monkeypatch):
    monkeypatch.syspath_prepend(PAYLOAD)
    notes = runpy.run_path(str(PAYLOAD / "rlvram_rehearsal.py"))["NOTES"]
    assert [notes["replay"], notes["fail"]] == list(ReplayNote)


def test_a_table_of_predictions_lists_its_measurements_only_if_asked():
    def output(*options):
        return CliRunner().invoke(predict_command, [str(SHIPPED / "targets.csv"), *options]).output

    assert "These settings were measured" not in output()
    assert "These settings were measured" in output("--verbose")
