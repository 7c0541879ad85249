"""Where a submission stands after its battles. Ratings and margins are in Elo points."""

from typing import Literal

from greenroom.schema import Value


class Standing(Value):
    battles: int
    wins: int
    rating: float
    # Half the width of the 95% interval of its distance from the anchor.
    margin: float
    # The standard error that it would have if its opponents' ratings were known exactly.
    spread: float
    # Ratings can be compared only among those that have the same anchor. Group 0 has the platform's.
    anchor: str
    group: int
    # Within its group. None until it has `arena.min_battles`.
    rank: int | None
    # Its rating less the champion's, and a margin that holds however often one looks.
    lead: float | None
    lead_margin: float | None

    @property
    def is_rated(self) -> bool:
        return self.rank is not None

    @property
    def win_ratio(self) -> float:
        return self.wins / self.battles

    @property
    def interval(self) -> tuple[float, float]:
        return self.rating - self.margin, self.rating + self.margin

    @property
    def against_champion(self) -> Literal["ahead", "behind", "undecided"] | None:
        """None for the champion itself, and where the two cannot be compared."""
        if self.lead is None or self.lead_margin is None:
            return None
        if abs(self.lead) <= self.lead_margin:
            return "undecided"
        return "ahead" if self.lead > 0 else "behind"
