"""Collecting one respondent's samples, and having them judged. Each is saved as it comes."""

from collections.abc import Callable
from dataclasses import dataclass

from greenroom import progress
from greenroom.conversations.conversation import Conversation
from greenroom.digests import key_of
from greenroom.evaluation.endpoint import Endpoint
from greenroom.evaluation.exchange import Exchange
from greenroom.evaluation.judging.judge import REPLIES_IN_A_BATCH, Judge, Remark
from greenroom.evaluation.pacing import ClosedLoop
from greenroom.evaluation.probes import Stratum
from greenroom.evaluation.results import Draw
from greenroom.evaluation.samples import Sample, SampleLog
from greenroom.evaluation.traffic import Relay, Traffic
from greenroom.serving.candidates import Flaw, flaws
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.waiting import Deadline

_UNANSWERED = ("unreachable", "dropped", "timeout")


@dataclass(frozen=True)
class Respondent:
    name: str
    # None: it has no service now, so only its saved samples can be had.
    endpoint: Endpoint | Relay | None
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
    """Of one stratum."""

    def __init__(
        self, respondent: Respondent, stratum: Stratum, policy: EvaluationPolicy, deadline: Deadline
    ) -> None:
        self.stratum = stratum
        self._respondent = respondent
        self._policy = policy
        self._deadline = deadline
        self._log = respondent.log_of(stratum.probes.name)
        self.samples = {each.number: each for each in self._log.read() if each.is_push == stratum.is_push}

    def first(self, count: int) -> list[Sample]:
        return [self.samples[number] for number in self.stratum.numbers(count) if number in self.samples]

    def conversation_of(self, sample: Sample) -> Conversation:
        return self.stratum.probes.conversations[sample.conversation]

    def draw(self, count: int) -> Draw:
        digest = key_of([sample.reply for sample in self.first(count)])
        stratum = self.stratum
        return Draw(probe_set=stratum.probes.name, is_push=stratum.is_push, requests=count, digest=digest)

    def start_over(self) -> None:
        self._log.discard(self.samples.keys())
        self.samples.clear()

    def ask_again_where_failed(self) -> None:
        self.samples = {number: sample for number, sample in self.samples.items() if not sample.failure}

    def judge_again_where_unclear(self) -> None:
        for number, sample in self.samples.items():
            clear = {name: p for name, p in sample.judgements.items() if p is not None}
            self.samples[number] = sample.model_copy(update={"judgements": clear})

    def collect(self, count: int) -> None:
        """Ask for whichever of the first `count` samples are missing."""
        probes, kind = self.stratum.probes, "pushes" if self.stratum.is_push else "ordinary chats"
        numbers = [number for number in self.stratum.numbers(count) if number not in self.samples]
        if not numbers or self._respondent.endpoint is None:
            return
        unanswered: list[Sample] = []
        with Traffic(
            self._respondent.endpoint,
            [probes.conversations[probes.place_of(number)] for number in numbers],
            ClosedLoop(self._policy.score_clients),
            timeout=self._policy.request_timeout,
            deadline=self._deadline,
            label=f"Replies {count - len(numbers) + 1} to {count} of {self._respondent.name} to {kind}",
        ) as traffic:
            for exchange in traffic:
                sample = self._sample_of(numbers[exchange.index], exchange)
                if sample.failure in _UNANSWERED:
                    unanswered.append(sample)
                else:
                    self._keep([sample])
        # If the service died instead, these say nothing about the one that a rerun will meet.
        self._keep(unanswered)

    def judge(self, count: int, judge: Judge) -> None:
        name = judge.name
        waiting = [each for each in self.first(count) if not each.failure and name not in each.judgements]
        for done in range(0, len(waiting), REPLIES_IN_A_BATCH):
            progress.report("Judging replies", done, len(waiting))
            batch = waiting[done : done + REPLIES_IN_A_BATCH]
            probabilities = judge.friendliness([Remark(sample.context, sample.reply) for sample in batch])
            self._keep(
                [
                    sample.model_copy(update={"judgements": sample.judgements | {name: probability}})
                    for sample, probability in zip(batch, probabilities, strict=True)
                ]
            )
            progress.report("Judging replies", done + len(batch), len(waiting))

    def _keep(self, samples: list[Sample]) -> None:
        self._log.save(samples)
        self.samples.update((sample.number, sample) for sample in samples)

    def _sample_of(self, number: int, exchange: Exchange) -> Sample:
        place = self.stratum.probes.place_of(number)
        conversation, answer = self.stratum.probes.conversations[place], exchange.answer
        return Sample(
            number=number,
            conversation=place,
            context=conversation.last_user_message,
            is_push=self.stratum.is_push,
            reply=answer.reply if answer else "",
            is_cut_off=answer.is_cut_off if answer else None,
            is_repeat=answer is not None and flaws([answer.reply], conversation) != [Flaw.NONE],
            failure=exchange.failure,
            error=exchange.error,
        )
