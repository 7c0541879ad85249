from unittest.mock import MagicMock

from greenroom.flows.runtime import slots
from greenroom.settings import Settings
from greenroom.storage.registry.platform import LastSeen, note_blocks


def test_a_slot_follows_blocks_that_its_run_has_read_since_it_was_opened(registry, monkeypatch):
    prefect = MagicMock()
    client = prefect.return_value.__enter__.return_value
    client.read_global_concurrency_limit_by_name.return_value.configure_mock(active_slots=0, limit=3)
    monkeypatch.setattr(slots, "get_client", prefect)
    monkeypatch.setattr(slots, "open_registry", lambda: registry)
    for name in ("concurrency", "flow_runs"):
        monkeypatch.setattr(slots, name, MagicMock())

    with slots.Slot() as slot:
        note_blocks(registry, LastSeen(settings=Settings(target={"slots": 3})))
        slot.take()

    client.upsert_global_concurrency_limit_by_name.assert_called_once_with(slots.LIMIT, 3)
