"""Is it better than the champion? The outcome that follows from all that was measured beside it."""

from collections.abc import Iterable
from typing import Any, Literal

from greenroom.evaluation import wording
from greenroom.evaluation.gates import MAX_LOSS_RISE
from greenroom.evaluation.results import ChampionOutcome, Comparison, Evidence, Loss, Preference

# A smaller change of the loss makes no difference, however surely it is shown.
_LEAST_CHANGE = 0.02
# Two are alike if the loss is shown to be within this.
_ALIKE_WITHIN = 0.05
# A judge of relevance alone counts only where the win rate is shown to be this far from even.
_GLARING = 0.25

_Finding = tuple[Literal["better", "worse", "alike", "unknown"], str]


def against_champion(evidence: Evidence) -> ChampionOutcome | None:
    """With the champion that it last met. What an earlier run found against that one still counts."""
    champion, losses, paired = _comparisons(evidence)
    if champion is None:
        return None
    preferences = [comparison.preference for comparison in paired if comparison.preference]
    is_broken = any(run.health and run.health.is_broken for run in (evidence, *evidence.earlier))
    # From the weightiest evidence to the slightest.
    findings: list[_Finding | None] = [
        ("worse", "Its replies are broken.") if is_broken else None,
        _worst(_by_loss(loss) for loss in losses if loss.interval and loss.interval[0] > MAX_LOSS_RISE),
        _worst(map(_by_friendliness, paired)),
        _worst(map(_by_preference, preferences)),
        _worst(map(_by_loss, losses)),
    ]
    outcome, reason = next(filter(None, findings), None) or ("unknown", "Their loss has not been compared.")
    return ChampionOutcome(champion=champion, outcome=outcome, reason=reason)


def public_comparison(evidence: Evidence) -> dict[str, Any] | None:
    if (outcome := against_champion(evidence)) is None:
        return None
    _, losses, paired = _comparisons(evidence)
    unpaired = Comparison(champion=outcome.champion, pairs=0).model_dump(mode="json") | {"margin": None}
    loss = losses[0].model_dump(mode="json", exclude={"champion"}) if losses else None
    return (paired[0].model_dump(mode="json") if paired else unpaired) | outcome.model_dump() | {"loss": loss}


def _comparisons(evidence: Evidence) -> tuple[str | None, list[Loss], list[Comparison]]:
    """The latest first."""
    runs = (evidence, *reversed(evidence.earlier))
    losses = [run.loss for run in runs if run.loss]
    paired = [run.score.comparison for run in runs if run.score and run.score.comparison]
    champion = losses[0].champion if losses else paired[0].champion if paired else None
    return (
        champion,
        [loss for loss in losses if loss.champion == champion],
        [comparison for comparison in paired if comparison.champion == champion],
    )


def _worst(findings: Iterable[_Finding | None]) -> _Finding | None:
    """Or else the latest."""
    return min(filter(None, findings), key=lambda finding: finding[0] != "worse", default=None)


def _by_loss(loss: Loss) -> _Finding:
    if loss.change is None or loss.interval is None:
        return "unknown", f"Their loss could not be compared. {loss.error}"
    (low, high), found = loss.interval, f"Its calibrated loss is {wording.loss_text(loss)}"
    if low > 0 and loss.change > _LEAST_CHANGE:
        return "worse", f"{found}."
    if high < 0 and loss.change < -_LEAST_CHANGE:
        return "better", f"{found}."
    if max(-low, high) <= _ALIKE_WITHIN:
        return "alike", f"{found}."
    return "unknown", f"{found}, which is too wide to tell."


def _by_friendliness(comparison: Comparison) -> _Finding | None:
    """Being friendlier is no merit by itself: a model that says nothing is friendly."""
    if comparison.interval and comparison.interval[1] < 0:
        return "worse", f"It is less friendly: {wording.difference_text(comparison)}."
    return None


def _by_preference(preference: Preference) -> _Finding | None:
    (low, high), gap = preference.interval, 0 if preference.judges_quality else _GLARING
    if high < 0.5 - gap:
        return "worse", f"The champion's replies are preferred: {wording.preference_text(preference)}."
    if low > 0.5 + gap:
        return "better", f"Its replies are preferred: {wording.preference_text(preference)}."
    return None
