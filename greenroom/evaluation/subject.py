"""What one stage's measures work on, and share: the model's samples, the judges and the deadline."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from greenroom.evaluation.endpoint import Endpoint, RequestResult
from greenroom.evaluation.gates import too_many_failed
from greenroom.evaluation.judging.assertions import Grader
from greenroom.evaluation.judging.judge import REPLIES_IN_A_BATCH, Judge, JudgeInput
from greenroom.evaluation.judging.judges import Judges
from greenroom.evaluation.probes import ProbeSet, Stratum, load_strata
from greenroom.evaluation.traffic import ClientEndpoint, ClosedLoop, Traffic
from greenroom.formats.conversations.conversation import Conversation
from greenroom.serving.reward import Flaw, flaws
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.storage.records.results import Draw, Failure, Sample, SampleLog
from greenroom.storage.registry.files import load_checks
from greenroom.submission.checks import Check, ChecksSetting
from greenroom.submission.gates import Gates
from greenroom.system import progress
from greenroom.system.digests import key_of
from greenroom.system.waiting import Deadline

logger = logging.getLogger(__name__)

MeasuringStage = Literal["stress", "score", "profile"]

_UNANSWERED = ("unreachable", "dropped", "timeout")
_CHECKS = "checks"
# Of each stratum. More would change no outcome, so no later sample keeps its losing candidates.
MOST_FOR_HEALTH = 200


@dataclass(frozen=True)
class SampledModel:
    """A submission, a blend or a server whose replies are sampled."""

    name: str
    # None: it has no service now, so only its saved samples can be had.
    endpoint: Endpoint | ClientEndpoint | None
    # Its saved samples, by the name of the probe set.
    log_of: Callable[[str], SampleLog]
    # The models that pick its replies.
    reward_models: tuple[str, ...] = ()
    # Of a blend: the services of its live members.
    members: tuple[Endpoint, ...] = ()

    @property
    def services(self) -> tuple[Endpoint, ...]:
        return (self.endpoint,) if isinstance(self.endpoint, Endpoint) else self.members


class Sampler:
    """Collects and judges one model's replies to one stratum of the probes."""

    def __init__(
        self, model: SampledModel, stratum: Stratum, policy: EvaluationPolicy, deadline: Deadline
    ) -> None:
        self.stratum = stratum
        self._model = model
        self._policy = policy
        self._deadline = deadline
        self._log = model.log_of(stratum.probes.name)
        self.samples = {each.number: each for each in self._log.read() if each.is_push == stratum.is_push}

    def first(self, count: int) -> list[Sample]:
        return [self.samples[number] for number in self.stratum.numbers(count) if number in self.samples]

    def count_saved(self) -> int:
        """Up to the first that is missing. Those after a gap are used once the asking gets to them."""
        numbers = self.stratum.numbers(len(self.samples))
        return next((turn for turn, number in enumerate(numbers) if number not in self.samples), len(numbers))

    def conversation_of(self, sample: Sample) -> Conversation:
        return self.stratum.probes.conversations[sample.conversation]

    def draw(self, count: int) -> Draw:
        digest = key_of([sample.reply for sample in self.first(count)])
        stratum = self.stratum
        return Draw(probe_set=stratum.probes.name, is_push=stratum.is_push, requests=count, digest=digest)

    def start_over(self) -> None:
        self._log.discard(self.samples.keys())
        self.samples.clear()

    def ask_again_where_failed(self, *, but: Failure | None = None) -> None:
        self.samples = {number: each for number, each in self.samples.items() if each.failure in (None, but)}

    def judge_again_where_unclear(self) -> None:
        for number, sample in self.samples.items():
            clear = {name: p for name, p in sample.judgements.items() if p is not None}
            self.samples[number] = sample.model_copy(update={"judgements": clear})

    def collect(self, count: int) -> None:
        """Ask for whichever of the first `count` samples are missing."""
        probes = self.stratum.probes
        kind = "pushes" if self.stratum.is_push else _CHECKS if probes.title == _CHECKS else "ordinary chats"
        numbers = [number for number in self.stratum.numbers(count) if number not in self.samples]
        if not numbers or self._model.endpoint is None:
            return
        unanswered: list[Sample] = []
        with Traffic(
            self._model.endpoint,
            [probes.conversations[probes.place_of(number)] for number in numbers],
            ClosedLoop(self._policy.score_clients),
            timeout=self._policy.request_timeout,
            deadline=self._deadline,
            label=f"Replies {count - len(numbers) + 1} to {count} of {self._model.name} to {kind}",
        ) as traffic:
            for result in traffic:
                sample = self._sample_of(numbers[result.index], result)
                if sample.failure in _UNANSWERED:
                    unanswered.append(sample)
                else:
                    self.keep([sample])
        # If the service died instead, these say nothing about the one that a rerun will meet.
        self.keep(unanswered)

    def adopt(self, results: Iterable[RequestResult]) -> None:
        """Of another measure's requests for its first samples. What did not arrive is asked again."""
        arrived = [each for each in results if each.failure in (None, "empty")]
        numbers = self.stratum.numbers(max((each.index + 1 for each in arrived), default=0))
        samples = [self._sample_of(numbers[each.index], each) for each in arrived]
        self.keep([sample for sample in samples if sample.number not in self.samples])

    def judge(self, count: int, judge: Judge) -> None:
        name = judge.name
        waiting = [each for each in self.first(count) if not each.failure and name not in each.judgements]
        for done in range(0, len(waiting), REPLIES_IN_A_BATCH):
            progress.report("Judging replies", done, len(waiting))
            batch = waiting[done : done + REPLIES_IN_A_BATCH]
            probabilities = judge.friendliness([JudgeInput(sample.context, sample.reply) for sample in batch])
            judged = [
                sample.model_copy(update={"judgements": sample.judgements | {name: probability}})
                for sample, probability in zip(batch, probabilities, strict=True)
            ]
            self.keep(judged)
            progress.report("Judging replies", done + len(batch), len(waiting))

    def note(self, measure: str, findings: Mapping[int, Iterable[str]]) -> None:
        """What a measure found wrong with each sample that it read, by the sample's number."""
        noted = ((self.samples[number], tuple(found)) for number, found in findings.items())
        self.keep(
            [
                sample.model_copy(update={"findings": sample.findings | {measure: found}})
                for sample, found in noted
                if sample.findings.get(measure) != found
            ]
        )

    def keep(self, samples: list[Sample]) -> None:
        self._log.save(samples)
        self.samples.update((sample.number, sample) for sample in samples)

    def _sample_of(self, number: int, result: RequestResult) -> Sample:
        place = self.stratum.probes.place_of(number)
        conversation, answer = self.stratum.probes.conversations[place], result.answer
        has_candidates = not self.stratum.is_push and number in self.stratum.places[:MOST_FOR_HEALTH]
        return Sample(
            number=number,
            conversation=place,
            context=conversation.last_user_message,
            is_push=self.stratum.is_push,
            reply=answer.reply if answer else "",
            is_cut_off=answer.is_cut_off if answer else None,
            is_repeat=answer is not None and flaws([answer.reply], conversation) != [Flaw.NONE],
            losing_candidates=answer.losing_candidates if answer and has_candidates else (),
            failure=result.failure,
            error=result.error,
        )


@dataclass
class Subject(AbstractContextManager["Subject"]):
    stage: MeasuringStage
    model: SampledModel
    policy: EvaluationPolicy
    gates: Gates
    champion: SampledModel | None = None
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
    # They apply as well as the policy's, so that no run can leave them out.
    standing_checks: tuple[ChecksSetting, ...] = ()
    # Another's, which stay open.
    shared_judges: Judges | None = None
    # So that a submission, which takes them from the front, is judged on other pushes.
    pushes_from_the_back: bool = False

    def __exit__(self, *_: object) -> None:
        if not self.shared_judges:
            self.judges.close()

    @property
    def endpoint(self) -> Endpoint:
        assert isinstance(self.model.endpoint, Endpoint)
        return self.model.endpoint

    @cached_property
    def deadline(self) -> Deadline:
        return self.policy.start_deadline(self.stage)

    @cached_property
    def judges(self) -> Judges:
        return self.shared_judges or Judges(self.policy, self.deadline)

    @cached_property
    def samplers(self) -> tuple[Sampler, Sampler]:
        """Of the ordinary chats and of the pushes, with the saved samples that this run goes on from."""
        chats, pushed = load_strata(self.policy.data)
        strata = chats, replace(pushed, from_the_back=self.pushes_from_the_back)
        ordinary, pushes = samplers = [self.sampler(stratum) for stratum in strata]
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

    @cached_property
    def checks(self) -> tuple[Check, ...]:
        return load_checks(*self.standing_checks, self.policy.checks)

    def repeats_of(self, check: Check) -> int:
        return check.repeat or self.policy.check_repeats

    @cached_property
    def checks_sampler(self) -> Sampler:
        """Each conversation is there as often as it is to be asked. Checks of the same one share its replies."""
        repeats = Counter[Conversation]()
        for check in self.checks:
            if asked := check.conversation:
                repeats[asked] = max(repeats[asked], self.repeats_of(check))
        probes = ProbeSet(_CHECKS, tuple(repeats.elements()))
        sampler = self.sampler(Stratum(probes, is_push=False))
        if self.fresh:
            sampler.start_over()
        return sampler

    @cached_property
    def grader(self) -> Grader:
        return Grader(self.judges, self.deadline)

    def sampler(self, stratum: Stratum, model: SampledModel | None = None) -> Sampler:
        return Sampler(model or self.model, stratum, self.policy, self.deadline)

    def discard_samples(self) -> None:
        for stratum in (load_strata(self.policy.data)[0], *load_strata(None)):
            self.sampler(stratum).start_over()
        self.checks_sampler.start_over()

    def goes_on_from(self, earlier: Iterable[Draw], latest: Iterable[Draw]) -> bool:
        """Whether the latest result counts every reply that the earlier one did."""
        counted = {(draw.probe_set, draw.is_push): draw.requests for draw in latest}
        return all(
            counted.get((draw.probe_set, draw.is_push), 0) >= draw.requests
            and self.samplers[draw.is_push].draw(draw.requests).digest == draw.digest
            for draw in earlier
        )
