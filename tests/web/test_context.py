import pytest

from greenroom.web import context
from tests.support.gateway import fight
from tests.support.platform import eventually
from tests.support.records import deployed


def test_in_a_large_arena_a_page_comes_first_and_the_ratings_follow(gateway, registry, monkeypatch):
    monkeypatch.setattr(context, "_MANY_BATTLES", 0)
    monkeypatch.setattr(context, "_PATIENCE_SECONDS", 2)
    fight(registry, deployed(registry).submission_id, deployed(registry).submission_id, 2, 1)
    assert "3 being rated" in gateway.get("/").text
    eventually(lambda: "all rated" in gateway.get("/").text, 30)


@pytest.mark.slow
def test_a_program_gets_every_battle_so_far_even_in_a_large_arena(gateway, registry, monkeypatch):
    monkeypatch.setattr(context, "_MANY_BATTLES", 0)
    name = deployed(registry).submission_id
    fight(registry, name, deployed(registry).submission_id, 2, 1)
    assert gateway.get(f"/submissions/{name}.json").json()["num_battles"] == 3
