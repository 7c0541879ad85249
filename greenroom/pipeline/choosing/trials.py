"""Measuring candidates: their services, the conversations that choose among them, and the judges that they share."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import cached_property, partial

import psutil

from greenroom.errors import GreenroomError, TransientError
from greenroom.evaluation.endpoint import Endpoint, commonest
from greenroom.evaluation.gates import too_many_failed
from greenroom.evaluation.judging.judge import ReplyPair
from greenroom.evaluation.judging.judges import Judges
from greenroom.evaluation.measures import OF_STAGE
from greenroom.evaluation.measures.damage import DAMAGE
from greenroom.evaluation.measures.loss import FEWEST_REPLIES, bits_of, held_out_replies
from greenroom.evaluation.probes import ProbeSet, load_probes, load_strata, store_conversations
from greenroom.evaluation.subject import SampledModel, Subject
from greenroom.evaluation.tally import ordinary_budget
from greenroom.evaluation.traffic import StoppedAnsweringError
from greenroom.evaluation.verdict import gates_of_measures, run_measures
from greenroom.formats.conversations.conversation import Conversation
from greenroom.formats.profiles import Damage
from greenroom.pipeline.choosing.candidates import give_up
from greenroom.pipeline.choosing.ranking import Next, Ranking, Step
from greenroom.pipeline.choosing.table import name_of
from greenroom.pipeline.lifecycle import service
from greenroom.pipeline.lifecycle.capacity import keep_within_limits, spare_places
from greenroom.pipeline.lifecycle.measures import standing_checks
from greenroom.pipeline.lifecycle.verdict import gates_of
from greenroom.settings import Settings
from greenroom.settings.evaluation import DEFAULT_PREFERENCE_JUDGE, EvaluationPolicy
from greenroom.storage.artifacts.artifact import Artifact
from greenroom.storage.records.record import Findings, Record
from greenroom.storage.records.results import GateResult
from greenroom.storage.registry.choices import Candidate, Choice
from greenroom.storage.registry.registry import Registry
from greenroom.storage.registry.samples import SavedSamples
from greenroom.system.nvidia import usable_gpus
from greenroom.system.users import AUTOMATIC
from greenroom.system.waiting import Deadline
from greenroom.targets.factory import open_target

logger = logging.getLogger(__name__)

# With fewer, half of them would leave the winner's gates undecided too often.
_FEWEST_TO_SPLIT = 48
_MOST_HELD_OUT = 512
# As for a submission's deploy.
_RETRIES = 2
_SECONDS_BETWEEN_LOOKS = 0.1


@dataclass(frozen=True)
class Split:
    """Stored conversations. Those that choose the winner never judge it."""

    choosing: str
    # Those that choose by the loss, which needs true replies.
    held_out: str
    # The winner's `data`. None: what it would have had anyway.
    judging: str | None

    @classmethod
    def of(cls, policy: EvaluationPolicy) -> "Split":
        front, back = _halves(None)
        ours = store_conversations(back, "probes-that-choose")
        if policy.data and len(load_probes(policy.data).conversations) >= _FEWEST_TO_SPLIT:
            judging, choosing = map(store_conversations, _halves(policy.data), ("first-half", "second-half"))
            has_replies = len(load_probes(choosing).held_out()) >= FEWEST_REPLIES
            return cls(choosing, choosing if has_replies else ours, judging)
        # A submission takes our probes from the front, and only a large budget gets past their middle.
        held_out = len(ProbeSet("", tuple(front)).held_out())
        stays_in_front = ordinary_budget(policy) <= len(front) and policy.held_out_replies <= held_out
        return cls(
            ours, ours, None if policy.data or stays_in_front else store_conversations(front, "first-half")
        )


def _halves(data: str | None) -> tuple[list[Conversation], list[Conversation]]:
    ordinary = load_strata(data)[0]
    probes = [ordinary.probes.conversations[place] for place in ordinary.places]
    replies = ordinary.probes.true_replies
    whole = [each.with_message(replies[each], from_bot=True) if each in replies else each for each in probes]
    return whole[: len(whole) // 2], whole[len(whole) // 2 :]


class Trials(ExitStack):
    """Its services and its judges end with the `with` block. It asks one service at a time."""

    def __init__(
        self,
        registry: Registry,
        settings: Settings,
        choice: Choice,
        build: Callable[[Candidate], tuple[Artifact, Damage | None]],
    ) -> None:
        super().__init__()
        self._registry, self._settings, self._choice, self._build = registry, settings, choice, build
        self._target = open_target(settings)
        policy = settings.evaluation.for_submission(choice.candidates[0].submission)
        self.split = Split.of(policy)
        # It asks only as much as the gates need, since it is the winner's own run that reports the score.
        self._policy = policy.model_copy(update={"data": self.split.choosing, "max_interval_width": 1})
        self._held_out = held_out_replies(self.split.held_out, _MOST_HELD_OUT)[1]
        deadline = Deadline(
            policy.score_deadline * len(choice.candidates), "Raise evaluation.score_deadline."
        )
        self._judges = self.enter_context(Judges(policy, deadline))
        self._urls: dict[str, str] = {}
        self._built: dict[str, Damage | None] = {}
        self._packaged_ahead: set[str] = set()
        self._outages = Counter[str]()
        self._next = Next()
        self._has_lacked_room = False
        self.callback(self._stop_all)
        for owner in self._target.list_resources():
            if owner.startswith(self._owner("")):  # Left by a run that was killed.
                self._target.remove(owner)

    def next_step(self) -> Step | None:
        """One whose service is running comes first. None once the choice is made."""
        self._next = Ranking(self._choice, len(self._held_out), self._conversations_to_compare).update()
        return min(
            self._next.steps, key=lambda step: step.candidate.service_key not in self._urls, default=None
        )

    def take(self, step: Step) -> None:
        """A candidate that fails is given up. A judge that fails ends the choice."""
        candidate = step.candidate
        with suppress(_GivenUpError):
            if step.kind == "read":
                self._read(candidate, step.up_to)
            elif step.kind == "compare":
                self._compare(candidate, step.up_to)
            else:
                self._screen(candidate)

    def _read(self, candidate: Candidate, up_to: int) -> None:
        bits = self._choice.bits.get(candidate.fit_key, [])
        with self._asking(candidate) as subject, self._blaming(candidate):
            # Where services take turns, starting one again costs more than reading all.
            unread = self._held_out[len(bits) : None if bits and self._has_lacked_room else up_to]
            self._choice.bits[candidate.fit_key] = bits + bits_of(subject.model, unread, subject)

    def _compare(self, candidate: Candidate, up_to: int) -> None:
        assert self._choice.reference is not None
        reference = self._choice.candidates[self._choice.reference]
        if candidate is reference:
            candidate.wins = [0.5] * up_to
            return
        stratum = load_strata(self._policy.data)[0]
        replies = []
        for side in (candidate, reference):
            sampler = self._subject(side, None).sampler(stratum)
            if len(sampler.first(up_to)) < up_to:
                with self._asking(side) as subject:
                    (sampler := subject.sampler(stratum)).collect(up_to)
            replies.append([sample.reply for sample in sampler.first(up_to)])
        conversations = [stratum.probes.conversations[place] for place in stratum.places]
        pairs = list(map(ReplyPair, conversations, *replies))[len(candidate.wins) :]
        answered = [pair for pair in pairs if pair.ours and pair.theirs]
        judged = dict(zip(answered, self._judges.preference.wins(answered), strict=True))
        if 2 * list(judged.values()).count(None) > len(judged):
            raise GreenroomError(
                "The preference judge gave no clear answer on most pairs. Set evaluation.preference_judge to another."
            )
        # A failed request loses, and an unclear answer is a tie.
        wins = (judged.get(pair, (1 + bool(pair.ours) - bool(pair.theirs)) / 2) for pair in pairs)
        candidate.wins = [*candidate.wins, *(0.5 if win is None else win for win in wins)]

    def _screen(self, candidate: Candidate) -> None:
        with self._asking(candidate) as subject:
            found = run_measures(subject)
            samples = [sample for sampler in subject.samplers for sample in sampler.samples.values()]
        gates = gates_of_measures(dict.fromkeys(OF_STAGE["score"]), found, subject.gates)
        self._refuse(gates, [candidate])
        errors = [sample.error for sample in samples if sample.failure]
        if too_many_failed(len(errors), max(len(samples), self._policy.samples)):
            cause = f"{len(errors)} of {len(samples)} requests failed: {commonest(errors)[0]}"
            give_up(candidate, GreenroomError(cause))
        candidate.is_screened = True
        gates = [*self._damage_gates(candidate), *gates]
        candidate.undecided = " ".join(gate.reason for gate in gates if gate.outcome == "undecided")

    @cached_property
    def _conversations_to_compare(self) -> int:
        """0 without a judge of quality. A model that picks the replies would prefer them, and is none."""
        pickers = {each.findings.reward_model for each in self._choice.candidates if each.findings}
        judge = self._policy.preference_judge
        if (
            not judge
            or judge in {DEFAULT_PREFERENCE_JUDGE, *pickers}
            or not self._judges.preference.judges_quality
        ):
            return 0
        return max(2, min(self._policy.samples, len(load_probes(self._policy.data).conversations)))

    @contextmanager
    def _asking(self, candidate: Candidate) -> Iterator[Subject]:
        """Builds and starts what is needed. An error is the candidate's if its service no longer answers."""
        with self._blaming(candidate):
            self._package(candidate)
            url = self._urls.get(candidate.service_key) or self._start(candidate)
        try:
            yield self._subject(candidate, url)
        except GreenroomError as error:
            owner = self._owner(candidate.service_key)
            if not isinstance(error, StoppedAnsweringError) and self._target.is_answering(owner, url):
                raise
            # Its own settings may be the cause, as when a large best_of runs out of memory.
            with self._blaming(candidate, is_alone=True):
                raise

    @contextmanager
    def _blaming(self, candidate: Candidate, *, is_alone: bool = False) -> Iterator[None]:
        """By default, all candidates with the same service. After an outage the step comes again."""
        try:
            yield
        except GreenroomError as error:
            self._outages[candidate.service_key] += isinstance(error, TransientError)
            if isinstance(error, TransientError) and self._outages[candidate.service_key] <= _RETRIES:
                logger.warning("%s will be tried again. %s", name_of(candidate, self._choice), error)
            else:
                for each in [candidate] if is_alone else self._sharing(candidate):
                    give_up(each, error)
            self._stop(candidate.service_key)
            raise _GivenUpError from error

    def _refuse(self, gates: list[GateResult], candidates: list[Candidate]) -> None:
        if failed := [gate.reason for gate in gates if gate.outcome == "fail"]:
            for each in candidates:
                give_up(each, GreenroomError(" ".join(failed)))
            raise _GivenUpError

    def _package(self, candidate: Candidate) -> None:
        """Once in each run, since the cache may have been freed after a kill."""
        if candidate.work_key in self._built:
            return
        if self._settings.target.type != "local":
            # A Job takes a GPU of its own, and would wait until its deadline for one that our services hold.
            self._make_room(self._next.leader or candidate)
        logger.info("Packaging %s", name_of(candidate, self._choice))
        artifact, damage = self._build(candidate)
        self._built[candidate.work_key] = damage
        same = [each for each in self._choice.candidates if each.work_key == candidate.work_key]
        for each in same:
            each.artifact, each.damage_kl = artifact, damage.kl if damage else None
        self._refuse(self._damage_gates(candidate), same)

    def _damage_gates(self, candidate: Candidate) -> list[GateResult]:
        return DAMAGE.gates(self._built[candidate.work_key], gates_of(self._draft(candidate)))

    def _make_room(self, like: Candidate) -> None:
        """For a service of that size. The leader's stays beside it if it can, as it will be asked again."""
        kept = self._next.leader.service_key if self._next.leader else None
        for key in self._urls.keys() - {kept}:
            self._stop(key)
        if self._urls and not self._has_room_beside(self._service_record(like)):
            self._has_lacked_room = True
            self._stop_all()

    def _start(self, candidate: Candidate) -> str:
        record = self._service_record(candidate)
        self._make_room(candidate)
        if not self._urls:
            keep_within_limits(self._registry, self._settings.target.max_live_services, arriving=1)
        logger.info("Starting %s", name_of(candidate, self._choice))
        self._urls[candidate.service_key] = ""  # So that it is removed, however the start ends.
        try:
            self._urls[candidate.service_key] = self._deploy(record)
        except GreenroomError:
            if len(self._urls) == 1:
                raise
            self._stop_all()
            self._start(candidate)
            self._has_lacked_room = True  # Only now is it known that the fault was not its own.
        return self._urls[candidate.service_key]

    def _deploy(self, record: Record) -> str:
        """A start keeps only one core busy, so the next candidate is packaged meanwhile.

        Either may take the other's memory, so what fails here is tried again alone before it is blamed.
        """
        if following := self._to_package_beside(record):
            self._packaged_ahead.add(following.work_key)
            with suppress(GreenroomError):
                return self._deploy_while_packaging(record, following)
        return service.deploy(self._registry, record).url

    def _deploy_while_packaging(self, record: Record, following: Candidate) -> str:
        with ThreadPoolExecutor(1) as pool:
            starting = pool.submit(copy_context().run, service.deploy, self._registry, record)
            try:
                with suppress(GreenroomError, _GivenUpError):
                    self._package(following)
                while wait([starting], _SECONDS_BETWEEN_LOOKS).not_done:
                    pass
            finally:
                # After Ctrl-C. The start ends when it loses its process, which it may not have made yet.
                while wait([starting], _SECONDS_BETWEEN_LOOKS).not_done:
                    self._target.remove(record.submission_id)
        return starting.result().url

    def _to_package_beside(self, record: Record) -> Candidate | None:
        """Not on a GPU, where an engine plans by the memory that is free while it starts."""
        target, tried = self._settings.target, {*self._built, *self._packaged_ahead}
        waiting = (step.candidate for step in self._next.steps if not step.candidate.is_faulty)
        following = next((each for each in waiting if each.work_key not in tried), None)
        if not following or target.type != "local" or usable_gpus(target.device):
            return None
        return following if _fit_in_memory(record.findings, following.findings) else None

    def _has_room_beside(self, record: Record) -> bool:
        target = self._settings.target
        if self._has_lacked_room or spare_places(self._registry, target.max_live_services) < 2:
            return False
        return _fit_in_memory(record.findings) if target.type == "local" else service.has_spare_gpus(record)

    def _stop(self, key: str) -> None:
        if self._urls.pop(key, None) is not None:
            self._target.remove(self._owner(key))

    def _stop_all(self) -> None:
        for key in list(self._urls):
            self._stop(key)

    def _owner(self, service_key: str) -> str:
        return f"{self._choice.id}_{service_key[:8]}"

    def _sharing(self, candidate: Candidate) -> list[Candidate]:
        left = (each for each in self._choice.candidates if not each.is_faulty)
        return [each for each in left if each.service_key == candidate.service_key]

    def _draft(self, candidate: Candidate) -> Record:
        """The record that it would have as a submission. It is never stored."""
        draft = self._registry.draft(candidate.submission, self._settings, by=AUTOMATIC)
        owner = self._owner(candidate.service_key)
        return draft.changed(submission_id=owner, findings=candidate.findings, artifact=candidate.artifact)

    def _service_record(self, candidate: Candidate) -> Record:
        """With room for the most demanding settings that share the service, and a reward model if any needs one."""
        found = [each.findings for each in self._sharing(candidate) if each.findings]
        most = {
            key: max(getattr(each.generation, key) for each in found)
            for key in ("best_of", "temperature", "max_output_tokens")
        }
        widest = max(found, key=lambda each: each.generation.uses_reward_model)
        findings = widest.model_copy(update={"generation": widest.generation.model_copy(update=most)})
        return self._draft(candidate).changed(findings=findings)

    def _subject(self, candidate: Candidate, url: str | None) -> Subject:
        """Without `url`, only its saved samples can be had."""
        assert candidate.findings
        sampling = candidate.findings.generation.model_dump(mode="json", exclude={"max_input_tokens"})
        endpoint = replace(Endpoint.of_service(url), generation_params=sampling) if url else None
        place = next(place for place, each in enumerate(self._choice.candidates) if each is candidate)
        log_of = partial(SavedSamples, self._registry, f"{self._choice.id}/{place}")
        draft = self._draft(candidate)
        return Subject(
            "score",
            SampledModel(name_of(candidate, self._choice), endpoint, log_of),
            self._policy,
            gates_of(draft),
            stop_at_reject=True,
            standing_checks=standing_checks(draft),
            shared_judges=self._judges,
            pushes_from_the_back=True,
        )


def _fit_in_memory(*models: Findings | None) -> bool:
    needed = sum(each.estimate.serving_bytes for each in models if each and each.estimate)
    return psutil.virtual_memory().available > 4 * needed


class _GivenUpError(Exception):
    """The step has ended early."""
