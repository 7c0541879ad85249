"""Many voters at once, some of whom repeat themselves, before a gateway that is killed and started again."""

import asyncio
import random
from collections import Counter
from contextlib import ExitStack
from urllib.parse import urlsplit

import aiohttp

from greenroom.arena.battles import exported_battles
from greenroom.arena.deals import Deal, DealtReply, store_deal
from greenroom.arena.scoreboard import count_battles, update_ratings
from greenroom.formats.conversations.conversation import Conversation
from tests.support.gateway import gateway_process
from tests.support.records import deployed

VOTES, VOTERS = 10_000, 32
_DEALT, _REPEATED = 100, 5000


def check_each_vote_counts_once(registry, *, votes_per_request):
    """Returns the number of requests that were answered."""
    rng, ids = random.Random(0), [deployed(registry).submission_id for _ in range(6)]
    keys = ("winner", "loser", "battle_id")
    votes = [dict(zip(keys, (*rng.sample(ids, 2), f"v{n:05}"), strict=True)) for n in range(VOTES)]
    requests = _requests(registry, votes, votes_per_request, rng)
    with ExitStack() as gateways:
        interruptions = asyncio.run(_send_through_a_kill(registry, requests, gateways))

    assert interruptions
    stored = [{key: battle[key] for key in keys} for battle in exported_battles(registry)]
    assert sorted(stored, key=lambda vote: vote["battle_id"]) == votes
    update_ratings(registry)
    wins = Counter(vote["winner"] for vote in votes)
    assert {name: registry.get(name).standing.wins for name in ids} == wins
    return len(requests)


def _requests(registry, votes, size, rng):
    dealt, reported = votes[:_DEALT], votes[_DEALT:] + rng.choices(votes[_DEALT:], k=_REPEATED)
    for vote in dealt:
        a, b = (DealtReply(submission_id=vote[side], reply="") for side in ("winner", "loser"))
        store_deal(registry, Deal(battle_id=vote["battle_id"], conversation=Conversation(), a=a, b=b))
    rng.shuffle(reported)
    requests = [("/battles", reported[start : start + size]) for start in range(0, len(reported), size)]
    requests += [(f"/battles/{vote['battle_id']}/vote", {"winner": "a"}) for vote in dealt] * 2
    rng.shuffle(requests)
    return requests


async def _send_through_a_kill(registry, requests, gateways):
    first, url = gateways.enter_context(gateway_process())
    waiting, interruptions = iter(requests), []

    async def send(session, path, body):
        for _ in range(600):
            try:
                async with session.post(url + path, json=body) as response:
                    assert response.status == 200, await response.text()
                    return
            except aiohttp.ClientError as error:
                interruptions.append(error)
                await asyncio.sleep(0.2)
        raise AssertionError("the gateway did not come back")

    async def voter(session):
        for path, body in waiting:
            await send(session, path, body)

    async def kill_and_restart():
        while await asyncio.to_thread(count_battles, registry) < 0.4 * VOTES:
            await asyncio.sleep(0.02)
        first.kill()
        first.wait()
        await asyncio.to_thread(gateways.enter_context, gateway_process(urlsplit(url).port))

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(kill_and_restart(), *(voter(session) for _ in range(VOTERS)))
    return len(interruptions)
