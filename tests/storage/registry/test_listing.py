import pytest

from greenroom.arena.blends import make_blend
from greenroom.storage.records.results import ChampionOutcome, Decision
from greenroom.storage.registry import registry as registry_module
from greenroom.storage.registry.registry import listing
from tests.support.records import deployed, pending

pytestmark = pytest.mark.usefixtures("either_database")


def test_the_short_and_the_batched_read_agree_with_the_records(registry, monkeypatch):
    monkeypatch.setattr(registry_module, "_BATCH", 3)
    pending(registry)
    make_blend(registry, [deployed(registry, pinned=pin).submission_id for pin in (True, False)], by="a test")
    worse = ChampionOutcome(champion="org-name_v2", outcome="worse", reason="Its loss is higher.")
    deployed(registry, decision=Decision(verdict="reject", gates=(), against_champion=worse))
    records = registry.records()
    assert list(registry.each_record()) == records
    assert [tuple(dict(listed).values()) for listed, _ in listing(registry)] == [
        (
            *(record.submission_id, record.status, record.timestamp, record.pinned, record.verdict),
            "worse" if record.verdict == "reject" else None,
            *(record.submission.profile, record.blend and record.blend.kind, record.service_url),
        )
        for record in records
    ]
