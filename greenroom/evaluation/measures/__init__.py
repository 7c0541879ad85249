"""The measures, one to a module. The cheapest come first, so that bad news does."""

from typing import Any

from greenroom.evaluation.measures.base import Measure, ServiceMeasure
from greenroom.evaluation.measures.damage import DAMAGE
from greenroom.evaluation.measures.health import HEALTH
from greenroom.evaluation.measures.loss import LOSS
from greenroom.evaluation.measures.score import SCORE
from greenroom.evaluation.measures.stress import STRESS
from greenroom.evaluation.measures.sweep import SWEEP
from greenroom.evaluation.subject import MeasuringStage

OF_STAGE: dict[MeasuringStage, tuple[ServiceMeasure[Any], ...]] = {
    "stress": (STRESS,),
    # Health comes once more, to read the replies that the score has added.
    "score": (LOSS, HEALTH, SCORE, HEALTH),
    "profile": (SWEEP,),
}
OF_A_SERVICE = tuple(dict.fromkeys(measure for measures in OF_STAGE.values() for measure in measures))
MEASURES: tuple[Measure[Any], ...] = (DAMAGE, *OF_A_SERVICE)
