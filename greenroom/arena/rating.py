"""From battles to standings, on the Elo scale."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from greenroom.arena import bradley_terry
from greenroom.arena.laplacian import Ints
from greenroom.registry.standing import Standing
from greenroom.settings.arena import ArenaSettings

POINTS = 400 / math.log(10)


def rate(
    winners: Ints, losers: Ints, ids: Mapping[int, str], settings: ArenaSettings, champion: str | None = None
) -> dict[int, Standing]:
    """Submissions go by their numbers, which rise with the time of submission."""
    if not len(winners):
        return {}
    groups = [_Group(won, lost, ids, settings) for won, lost in _split(winners, losers)]
    groups.sort(key=lambda group: group.precedence)
    return {
        number: standing
        for index, group in enumerate(groups)
        for number, standing in group.standings(index, champion)
    }


def _split(winners: Ints, losers: Ints) -> list[tuple[Ints, Ints]]:
    """The battles of each group that never met another."""
    size = max(winners.max(), losers.max()) + 1
    graph = sparse.csr_array((np.ones(len(winners)), (winners, losers)), shape=(size, size))
    labels = csgraph.connected_components(graph, directed=False)[1][winners]
    order = np.argsort(labels, kind="stable")
    return [
        (winners[part], losers[part]) for part in np.split(order, np.diff(labels[order]).nonzero()[0] + 1)
    ]


class _Group:
    def __init__(self, winners: Ints, losers: Ints, ids: Mapping[int, str], settings: ArenaSettings) -> None:
        played = np.bincount(np.concatenate([winners, losers]))
        numbers, index_of = played.nonzero()[0], np.cumsum(played > 0) - 1
        self._numbers: list[int] = numbers.tolist()
        self._ids = [ids[number] for number in self._numbers]
        self._battles = played[numbers]
        self._wins = np.bincount(winners, minlength=len(played))[numbers]
        self._pairs = bradley_terry.Pairs.of(index_of[winners], index_of[losers])
        self._is_rated = self._battles >= settings.min_battles
        self._anchor_rating = settings.anchor_rating
        is_named = settings.anchor in self._ids
        self._anchor = self._ids.index(str(settings.anchor)) if is_named else int(self._is_rated.argmax())
        self.precedence = (not is_named, not self._is_rated.any(), self._numbers[self._anchor])

    def standings(self, group: int, champion: str | None) -> Iterator[tuple[int, Standing]]:
        strengths = bradley_terry.fit(self._pairs, self._anchor)
        information = self._pairs.information(strengths, self._anchor)
        margins = POINTS * bradley_terry.margins(information, self._anchor)
        ratings = self._anchor_rating + POINTS * strengths
        spreads = POINTS / np.sqrt(information.diagonal)
        # Those that are level share a rank.
        level = -ratings.round(2)
        ranks = 1 + np.searchsorted(np.sort(level[self._is_rated]), level)
        leads: dict[int, tuple[float, float]] = {}
        if champion in self._ids:
            at = self._ids.index(champion)
            z = bradley_terry.anytime_z(np.minimum(self._battles, self._battles[at]))
            lead_margins = POINTS * bradley_terry.margins(self._pairs.information(strengths, at), at, z)
            leads = dict(enumerate(zip(ratings - ratings[at], lead_margins, strict=True)))
            del leads[at]
        for index, number in enumerate(self._numbers):
            lead, lead_margin = leads.get(index, (None, None))
            standing = Standing(
                battles=int(self._battles[index]),
                wins=int(self._wins[index]),
                rating=ratings[index],
                margin=margins[index],
                spread=spreads[index],
                anchor=self._ids[self._anchor],
                group=group,
                rank=int(ranks[index]) if self._is_rated[index] else None,
                lead=lead,
                lead_margin=lead_margin,
            )
            yield number, standing
