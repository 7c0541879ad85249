"""The blocks, on a real Prefect server."""

import json
from contextlib import closing

import httpx
import pytest

from greenroom.blocks import ArenaBlock
from tests.stored.record import HOMES
from tests.support.platform import Platform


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


def test_a_block_that_saved_the_old_teardown_default_gets_the_new_one_and_a_choice_stays(platform):
    fields = ArenaBlock.model_json_schema()
    fields["properties"]["teardown_after_hours"]["default"] = 168
    kind = platform.post("/block_types/", name="Greenroom Arena", slug="greenroom-arena")["id"]
    schema = platform.post("/block_schemas/", block_type_id=kind, fields=fields)["id"]
    old = json.loads((HOMES / "0.1.0" / "blocks.json").read_text())["greenroom-arena"] | {"min_battles": 7}
    platform.post("/block_documents/", name="default", data=old, block_type_id=kind, block_schema_id=schema)

    arena = platform.configure(hub={})["arena"]
    assert arena == platform.saved("greenroom-arena") == old | {"teardown_after_hours": 0}
    assert platform.configure(arena={"teardown_after_hours": 168})["arena"]["teardown_after_hours"] == 168
