"""What one stage's measures work on, and share: the respondent's samples, the judges and the deadline."""

import logging
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from greenroom.evaluation.endpoint import Endpoint
from greenroom.evaluation.gates import too_many_failed
from greenroom.evaluation.judging.judges import Judges
from greenroom.evaluation.probes import Stratum, load_strata
from greenroom.evaluation.results import Draw
from greenroom.evaluation.sampling import Respondent, Sampler
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.submission.gates import Gates
from greenroom.waiting import Deadline

logger = logging.getLogger(__name__)

MeasuringStage = Literal["stress", "score", "profile"]


@dataclass
class Subject(AbstractContextManager["Subject"]):
    stage: MeasuringStage
    respondent: Respondent
    policy: EvaluationPolicy
    gates: Gates
    champion: Respondent | None = None
    # How far below the champion's the score may lie. None: what follows from the gates and the policy.
    champion_margin: float | None = None
    # Discard the saved samples, and do not go on from them.
    fresh: bool = False
    # End at the first gate that rejects. Else every measure gets a result, if only a rough one.
    stop_at_reject: bool = False
    # The service has had requests before.
    is_warm: bool = False
    # An open-loop level of the sweep gets more requests than the policy's if it needs them to last this long.
    seconds_at_a_rate: float = 0

    def __exit__(self, *_: object) -> None:
        self.judges.close()

    @property
    def endpoint(self) -> Endpoint:
        assert isinstance(self.respondent.endpoint, Endpoint)
        return self.respondent.endpoint

    @cached_property
    def deadline(self) -> Deadline:
        return self.policy.start_deadline(self.stage)

    @cached_property
    def judges(self) -> Judges:
        return Judges(self.policy, self.deadline)

    @cached_property
    def samplers(self) -> tuple[Sampler, Sampler]:
        """Of the ordinary chats and of the pushes, with the saved samples that this run goes on from."""
        ordinary, pushes = samplers = [self.sampler(stratum) for stratum in load_strata(self.policy.data)]
        # Only failures that this run could count can spoil it.
        saved = [sample for sampler in samplers for sample in sampler.first(self.policy.samples)]
        failed = sum(bool(sample.failure) for sample in saved)
        is_spoiled = too_many_failed(failed, max(self.policy.samples, len(saved)))
        if is_spoiled and not self.fresh:
            logger.info("Starting over: %d of the %d saved requests had failed", failed, len(saved))
        if is_spoiled or self.fresh:
            ordinary.start_over()
            pushes.start_over()
        elif saved:
            logger.info("Going on from %d saved samples", len(saved))
        return ordinary, pushes

    @cached_property
    def control(self) -> Sampler:
        """Of our ordinary chats, for which the policy's data otherwise stands in."""
        control = self.sampler(load_strata(None)[0])
        if self.fresh:
            control.start_over()
        return control

    def sampler(self, stratum: Stratum, respondent: Respondent | None = None) -> Sampler:
        return Sampler(respondent or self.respondent, stratum, self.policy, self.deadline)

    def discard_samples(self) -> None:
        for stratum in (load_strata(self.policy.data)[0], *load_strata(None)):
            self.sampler(stratum).start_over()

    def goes_on_from(self, earlier: Iterable[Draw], latest: Iterable[Draw]) -> bool:
        """Whether the latest result counts every reply that the earlier one did."""
        counted = {(draw.probe_set, draw.is_push): draw.requests for draw in latest}
        return all(
            counted.get((draw.probe_set, draw.is_push), 0) >= draw.requests
            and self.samplers[draw.is_push].draw(draw.requests).digest == draw.digest
            for draw in earlier
        )
