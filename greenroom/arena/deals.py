"""Blind comparisons: two replies to one conversation are dealt, and take one vote."""

import asyncio
import random
import secrets
import time
from typing import Literal

import sqlalchemy as sa

from greenroom.arena.battle import Battle
from greenroom.arena.battles import add_battles, winner_of
from greenroom.arena.pairing import choose_pair
from greenroom.conversations.conversation import Conversation
from greenroom.registry import tables
from greenroom.registry.registry import Registry
from greenroom.routing.errors import RouteError
from greenroom.routing.router import Router
from greenroom.schema import Value

Side = Literal["a", "b"]

KEPT_HOURS = 24

_deals = tables.deals.c
_rng = random.SystemRandom()


class Hand(Value):
    submission_id: str
    reply: str


class Deal(Value):
    battle_id: str
    conversation: Conversation
    a: Hand
    b: Hand


async def deal(router: Router, conversation: Conversation) -> Deal:
    """One that is down is left out, and its place dealt again."""
    records = await asyncio.to_thread(router.registry.records, "deployed")
    standings = {record.submission_id: record.standing for record in records if record.is_admitted}
    replies: dict[str, str] = {}
    failures: list[RouteError] = []

    async def ask(name: str) -> None:
        try:
            replies[name] = (await router.chat(name, conversation))["model_output"]
        except RouteError as error:
            failures.append(error)
            del standings[name]

    while len(standings) >= 2:
        pair = choose_pair(standings, _rng)
        await asyncio.gather(*(ask(name) for name in pair if name not in replies))
        if replies.keys() >= set(pair):
            a, b = (Hand(submission_id=name, reply=replies[name]) for name in pair)
            dealt = Deal(battle_id=f"deal-{secrets.token_hex(16)}", conversation=conversation, a=a, b=b)
            await asyncio.to_thread(store_deal, router.registry, dealt)
            return dealt
    if failures:
        raise RouteError(failures[0].status, " ".join(["Fewer than two could reply.", *map(str, failures)]))
    raise RouteError(
        409, "A battle needs two deployed submissions whose verdict is ship. Submit another model."
    )


def store_deal(registry: Registry, dealt: Deal) -> None:
    row = {"battle_id": dealt.battle_id, "time": time.time(), "deal": dealt.model_dump(mode="json")}
    with registry.database.writing() as connection:
        connection.execute(tables.deals.insert().values(row))


def find_deal(registry: Registry, battle_id: str) -> Deal:
    with registry.database.reading() as connection:
        query = sa.select(_deals.deal).where(_deals.battle_id == battle_id)
        stored = connection.scalar(query) if battle_id.isprintable() else None
    if stored is None:
        raise RouteError(404, f"There is no such deal. One is kept for {KEPT_HOURS} hours; ask for another.")
    return Deal.model_validate(stored)


def vote(registry: Registry, dealt: Deal, side: Side) -> bool:
    """Whether it counted. The same vote again does not, and the opposite one is refused."""
    won, lost = (dealt.a, dealt.b) if side == "a" else (dealt.b, dealt.a)
    texts: dict[str, object] = {
        "prompt": dealt.conversation.as_chat(),
        "chosen": [{"role": "assistant", "content": won.reply}],
        "rejected": [{"role": "assistant", "content": lost.reply}],
    }
    # Two equal replies would teach a trainer nothing.
    battle = Battle(
        won.submission_id, lost.submission_id, dealt.battle_id, texts if won.reply != lost.reply else None
    )
    if add_battles(registry, [battle]).counted:
        return True
    if winner_of(registry, dealt.battle_id) != won.submission_id:
        raise RouteError(409, "This pair already has its vote, for the other reply. That one stands.")
    return False


def discard_old_deals(registry: Registry) -> None:
    with registry.database.writing() as connection:
        connection.execute(tables.deals.delete().where(_deals.time < time.time() - KEPT_HOURS * 3600))
