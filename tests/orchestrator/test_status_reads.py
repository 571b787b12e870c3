import shutil
from collections import Counter
from pathlib import Path

from click.testing import CliRunner

from rlvram.cli.main import rlvram
from rlvram.orchestrator.campaign.status import StatusReader
from rlvram.results.store.campaign import open_campaign
from rlvram.results.store.files import Store

RELEASED = Path(__file__).parents[1] / "data/release-d9ab4f6/campaign"


def test_status_reads_each_allocation_once(tmp_path, monkeypatch):
    reads, read = Counter(), Store.read
    monkeypatch.setattr(Store, "read", lambda self, name: reads.update([name]) or read(self, name))
    folder = shutil.copytree(RELEASED, tmp_path / "campaign")
    assert CliRunner().invoke(rlvram, ["status", str(folder), "--json"]).exit_code == 0
    assert {count for name, count in reads.items() if name.startswith("allocations/")} == {1}


def test_a_reader_sees_records_that_come_after_its_first_look(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "campaign")
    end = (folder / "allocations/00001.end.json").rename(tmp_path / "end")
    reader = StatusReader(open_campaign(folder))
    assert 1 not in reader.snapshot().ends
    end.rename(folder / "allocations/00001.end.json")
    assert 1 in reader.snapshot().ends
