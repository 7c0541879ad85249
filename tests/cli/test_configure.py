"""The blocks, on a real Prefect server."""

import json
from contextlib import closing

import httpx
import pytest

from greenroom.blocks import ArenaBlock
from tests.stored.record import HOMES
from tests.support.platform import Platform

pytestmark = pytest.mark.slow

STRICT = {"judge": "org/guard", "gates": {"min_family_friendly": 0.9}}


@pytest.fixture(scope="module")
def platform(tmp_path_factory):
    platform = Platform(tmp_path_factory.mktemp("blocks"))
    with (
        closing(platform),
        platform.one_server() as api_url,
        httpx.Client(base_url=api_url, timeout=60) as api,
    ):
        platform.post = lambda path, **body: api.post(path, json=body).raise_for_status().json()
        platform.saved = lambda slug: api.get(
            f"/block_types/slug/{slug}/block_documents/name/default"
        ).json()["data"]
        yield platform


@pytest.fixture(scope="module")
def migrated(platform):
    """The arena's block as the first release saved it, and as the next `configure` left it."""
    fields = ArenaBlock.model_json_schema()
    fields["properties"]["teardown_after_hours"]["default"] = 168
    kind = platform.post("/block_types/", name="Greenroom Arena", slug="greenroom-arena")["id"]
    schema = platform.post("/block_schemas/", block_type_id=kind, fields=fields)["id"]
    old = json.loads((HOMES / "0.1.0" / "blocks.json").read_text())["greenroom-arena"] | {"min_battles": 7}
    platform.post("/block_documents/", name="default", data=old, block_type_id=kind, block_schema_id=schema)

    arena = platform.configure(evaluation=STRICT, target={"slots": 2, "labels": {"team": "chat"}})["arena"]
    return old, arena, platform.saved("greenroom-arena")


def test_a_block_that_saved_the_old_teardown_default_gets_the_new_one(migrated):
    old, used, saved = migrated
    assert used == saved == old | {"teardown_after_hours": 0}


def test_it_prints_each_change_and_keeps_the_judge_and_the_gates(platform, migrated):
    typed = {"evaluation": {"samples": 1000}, "target": {}, "arena": {"teardown_after_hours": 168}}
    said = platform.run("configure", "-f", "/dev/stdin", typed=json.dumps(typed)).stdout
    assert said.splitlines()[:-1] == [
        "evaluation.samples: 200 -> 1000",
        'target.labels.team: "chat" -> not set',
        "target.slots: 2 -> 1",
        "arena.teardown_after_hours: 0.0 -> 168.0",
    ]
    saved = platform.saved("greenroom-evaluation")
    assert (saved["judge"], saved["gates"]["min_family_friendly"]) == ("org/guard", 0.9)
    # The same figure as the old default, but now a choice.
    assert platform.saved("greenroom-arena")["teardown_after_hours"] == 168
