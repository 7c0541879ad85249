import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from greenroom.arena.battles import exported_battles
from greenroom.arena.deals import Deal, Hand, store_deal
from greenroom.arena.scoreboard import count_battles, update_ratings
from greenroom.conversations.conversation import Conversation
from tests.support.gateway import HELLO, gateway_process
from tests.support.platform import eventually
from tests.support.records import deployed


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
def test_10000_concurrent_votes_with_repeats_and_a_kill_are_each_counted_once(registry):
    rng, ids = random.Random(0), [deployed(registry).submission_id for _ in range(6)]
    votes = [
        dict(zip(("winner", "loser", "battle_id"), (*rng.sample(ids, 2), f"v{n}"), strict=True))
        for n in range(10_000)
    ]
    dealt, reported = votes[:100], votes[100:] + rng.choices(votes[100:], k=5000)
    for vote in dealt:
        a, b = (Hand(submission_id=vote[side], reply="") for side in ("winner", "loser"))
        store_deal(registry, Deal(battle_id=vote["battle_id"], conversation=Conversation(), a=a, b=b))
    rng.shuffle(reported)
    requests = [("/battles", reported[start : start + 50]) for start in range(0, len(reported), 50)]
    requests += [(f"/battles/{vote['battle_id']}/vote", {"winner": "a"}) for vote in dealt] * 2
    rng.shuffle(requests)
    interrupted = threading.Event()

    def send(request):
        for _ in range(600):
            try:
                return client.post(url + request[0], json=request[1]).raise_for_status()
            except httpx.TransportError:
                interrupted.set()
                time.sleep(0.2)
        raise AssertionError("the gateway did not come back")

    with httpx.Client(timeout=60, trust_env=False) as client, ThreadPoolExecutor(16) as pool:
        with gateway_process() as (first, url):
            answers = pool.map(send, requests)
            eventually(lambda: count_battles(registry) > 3000)
            first.kill()
        with gateway_process(httpx.URL(url).port):
            assert all(answers)

    assert interrupted.is_set()
    stored = [{key: battle[key] for key in votes[0]} for battle in exported_battles(registry)]
    assert sorted(stored, key=lambda vote: int(vote["battle_id"][1:])) == votes
    update_ratings(registry)
    assert {name: registry.get(name).standing.wins for name in ids} == Counter(
        vote["winner"] for vote in votes
    )
