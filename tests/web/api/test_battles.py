import json

import pytest

from tests.support.gateway import HELLO
from tests.support.records import deployed
from tests.support.voting import check_each_vote_counts_once


def test_a_deal_is_blind_takes_one_vote_and_exports_for_training(gateway, service):
    authors = {"One": service("one", "One").id, "Two": service("two", "Two").id}
    service("unproven", "Three", decision=None)
    deals = [gateway.post("/battles/deal", json=HELLO | {"memory": "A baker."}) for _ in range(20)]
    assert {(deal.json()["a"], deal.json()["b"]) for deal in deals} == {("One", "Two"), ("Two", "One")}
    assert not any("org-" in deal.text for deal in deals)

    deal = deals[0].json()
    votes = [gateway.post(f"/battles/{deal['battle_id']}/vote", json={"winner": side}) for side in "bbac"]
    assert [vote.status_code for vote in votes] == [200, 200, 409, 400]
    assert votes[0].json() == {"counted": True, "a": authors[deal["a"]], "b": authors[deal["b"]]}
    assert not votes[1].json()["counted"]
    assert gateway.post("/battles/unknown/vote", json={"winner": "a"}).status_code == 404

    row = json.loads(gateway.get("/battles?for_training=true").text)
    assert row["prompt"] == [{"role": "system", "content": "A baker."}, {"role": "user", "content": "Hello"}]
    assert (row["winner"], row["chosen"][0]["content"], row["rejected"][0]["content"]) == (
        authors[deal["b"]],
        deal["b"],
        deal["a"],
    )


def test_a_vote_between_equal_replies_counts_but_is_not_for_training(gateway, service):
    service("one", "Same"), service("two", "Same")
    deal = gateway.post("/battles/deal", json=HELLO).json()
    assert gateway.post(f"/battles/{deal['battle_id']}/vote", json={"winner": "a"}).json()["counted"]
    assert [gateway.get(f"/battles?for_training={yes}").text for yes in ("true", "True", "1")] == [""] * 3
    assert gateway.get("/battles?for_training=maybe").status_code == 400


def test_one_that_is_down_is_not_dealt(gateway, service):
    one = service("one", "One")
    assert "needs two" in gateway.post("/battles/deal", json=HELLO).json()["error"]
    service("two", "Two")
    service("dead").stop()
    for _ in range(8):
        deal = gateway.post("/battles/deal", json=HELLO).json()
        assert {deal["a"], deal["b"]} == {"One", "Two"}
    one.stop()
    assert "org-one_v1 cannot be reached" in gateway.post("/battles/deal", json=HELLO).json()["error"]


def test_reported_battles_are_checked_as_a_whole(gateway, registry):
    a, b, unproven = (deployed(registry, **fields).submission_id for fields in ({}, {}, {"decision": None}))
    good = {"winner": a, "loser": b, "battle_id": 1}
    for body, message in (
        (good, "should be a list"),
        ([good, 3], "Battle 2: a battle should be an object"),
        ([good, good | {"battle_id": "\0"}], "Battle 2: battle_id should be text"),
        ([good, {"winner": a, "loser": unproven}], "?force=true overrides"),
    ):
        answer = gateway.post("/battles", json=body)
        assert (answer.status_code, message in answer.json()["error"]) == (400, True), answer.text
    assert gateway.post("/battles", json=[]).json() == {"counted": 0, "repeated": 0}
    assert gateway.post("/battles", json=[good, good]).json() == {"counted": 1, "repeated": 1}
    assert gateway.post("/battles?force=true", json=[{"winner": a, "loser": unproven}]).json()["counted"] == 1


@pytest.mark.usefixtures("either_database")
@pytest.mark.slow
def test_10000_concurrent_votes_with_repeats_and_a_kill_are_each_counted_once(registry):
    check_each_vote_counts_once(registry, votes_per_request=50)
