import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.campaigns import write_protocol

from rlvram.protocols.errors import InputError
from rlvram.protocols.planning.load import load_plan
from rlvram.results.store.campaign import ensure_campaign
from rlvram.results.store.files import BrokenRecordError, CachingStore, Store


def test_a_record_is_plain_json_and_reads_back(tmp_path):
    store, record = Store(tmp_path), {"text": "é\n", "list": [1.5, None]}
    assert store.create("a/b.json", record)
    assert store.read("a/b.json") == record
    assert json.loads((tmp_path / "a/b.json").read_text()).items() > record.items()
    assert store.read("a/absent.json") is None
    assert store.names("a") == ["b.json"]


@pytest.mark.parametrize("hard_links", [True, False])
def test_of_racing_writers_exactly_one_wins(tmp_path, monkeypatch, hard_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links here")

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    store = Store(tmp_path)
    with ThreadPoolExecutor(16) as pool:
        won = list(pool.map(lambda n: store.create("claim.json", {"by": n}), range(32)))
    assert won.count(True) == 1
    assert store.read("claim.json") == {"by": won.index(True)}


def test_a_link_that_nfs_repeats_still_wins(tmp_path, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: (link(*paths), link(*paths)))
    assert Store(tmp_path).create("claim.json", {"by": 1})


def test_racing_appends_get_every_number_once(tmp_path):
    store = Store(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        numbers = list(pool.map(lambda n: store.append("stops", {"by": n}), range(24)))
    assert sorted(numbers) == store.numbers("stops") == list(range(1, 25))


def test_a_record_holds_only_in_its_own_place_and_campaign(tmp_path):
    Store(tmp_path, "one").create("a.json", {"x": 1})
    (tmp_path / "b.json").write_bytes((tmp_path / "a.json").read_bytes())
    for salt, name in ("one", "b.json"), ("another", "a.json"):
        with pytest.raises(BrokenRecordError):
            Store(tmp_path, salt).read(name)


def test_a_caching_store_reads_a_record_once_and_looks_again_for_an_absent_one(tmp_path):
    store = CachingStore(tmp_path)
    assert store.read("a.json") is None
    store.create("a.json", {"n": 1})
    assert store.read("a.json") == {"n": 1}
    (tmp_path / "a.json").unlink()
    assert store.read("a.json") == {"n": 1}


def test_a_stored_protocol_opens_although_its_damaged_byte_is_now_refused(tmp_path):
    path = write_protocol(tmp_path, rationale="MARK")
    plan = load_plan(path)
    damaged = plan.content.replace(b"MARK", "José".encode() + b"\xe9")
    path.write_bytes(damaged)
    with pytest.raises(InputError, match="is damaged"):
        load_plan(path)
    campaign = ensure_campaign(tmp_path / "out", plan, rehearsal=False)
    vars(campaign)["_definition"] = damaged, *campaign._definition[1:]
    vars(campaign).pop("plan", None)
    assert campaign.plan.protocol.rationale.startswith("Jos")
