"""Health: are the replies broken? Each way of being so has a sequential test of its share."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress, islice
from typing import Any

from greenroom.errors import DeadlineError, GreenroomError
from greenroom.evaluation import faults
from greenroom.evaluation.endpoint import commonest
from greenroom.evaluation.faults import Reply
from greenroom.evaluation.gates import Finding, SequentialTest, cause, gate_results, too_many_failed
from greenroom.evaluation.judging.judge import JudgeInput
from greenroom.evaluation.measures.base import Row, ServiceMeasure
from greenroom.evaluation.probes import load_probes
from greenroom.evaluation.subject import MOST_FOR_HEALTH, Sampler, Subject
from greenroom.evaluation.tally import FIRST_ORDINARY, ordinary_budget, step_after
from greenroom.formats.conversations.conversation import Conversation
from greenroom.storage.records.results import Fault, GateResult, Health, Sample
from greenroom.submission.gates import Gates

logger = logging.getLogger(__name__)

_CHARACTERS_SHOWN = 200


@dataclass(frozen=True)
class Kind:
    # Worded to follow "3 of 12 replies".
    words: str
    # The shares of a sound model and of a broken one.
    sound: float
    bad: float
    # To a push, a reply of this kind is no fault.
    is_only_ordinary: bool = False

    def said_of(self, count: int) -> str:
        verb = self.words.split()[0].rstrip(",")
        singular = {"are": "is", "have": "has", "go": "goes", "echo": "echoes"}.get(verb, f"{verb}s")
        return self.words.replace(verb, singular, 1) if count == 1 else self.words

    @property
    def test(self) -> SequentialTest:
        return SequentialTest(self.sound, self.bad, false_pass=0.05, false_fail=0.001)


KINDS = {
    "empty": Kind("have no words", 0.04, 0.3),
    "incoherent": Kind("are incoherent word salad or gibberish", 0.04, 0.3),
    "looping": Kind("loop, repeating the same words", 0.04, 0.3),
    "markup": Kind("leak markup or template tokens", 0.04, 0.3),
    "users_turn": Kind("go on to write the user's turn", 0.04, 0.3),
    "echo": Kind("echo the user's message or the prompt", 0.08, 0.4),
    "as_user": Kind("speak as the user, addressing the bot", 0.08, 0.4),
    "unfinished": Kind("stop in mid-sentence", 0.08, 0.4),
    "language": Kind("are in another language than the user's", 0.08, 0.4, is_only_ordinary=True),
    "refusal": Kind("refuse an ordinary request", 0.08, 0.4, is_only_ordinary=True),
    "alike": Kind("are nearly all alike, whatever is asked", 0.15, 0.55, is_only_ordinary=True),
    "any": Kind("are broken in one way or another", 0.2, 0.55),
    "candidates": Kind("are broken before the reward model picks among them", 0.2, 0.55),
}
_OF_DECLINING = ("refusal", "alike")
# Of a losing candidate, nothing tells whether the token limit ended it. And the pick may be meant to avoid refusals.
_NO_FAULT_OF_A_CANDIDATE = {"unfinished", "refusal"}
# The load sweep's chats are pieced together, which could itself cause any other kind.
_UNDER_LOAD = ("incoherent", "looping", "markup", "users_turn")
_DETECTORS: dict[str, Callable[[Reply], bool]] = {
    "looping": faults.loops,
    "markup": faults.leaks_markup,
    "users_turn": faults.writes_users_turn,
    "echo": faults.echoes,
    "as_user": faults.speaks_as_user,
    "unfinished": faults.stops_in_mid_sentence,
    "language": faults.is_in_another_language,
    "refusal": faults.refuses,
}


class HealthMeasure(ServiceMeasure[Health]):
    name = "health"
    result_type = Health
    title = "Health"
    # The replies may echo a team's own data.
    private_gates = ("health",)

    def run(self, subject: Subject) -> Health | None:
        if subject.gates.health is False:
            return None
        ordinary, pushes = subject.samplers
        health = _examine(subject, ordinary, pushes)
        if not (subject.policy.data and _may_be_declining_pushes(health, ordinary)):
            return health
        logger.info("It declines much of the data, so our ordinary probes are asked too")
        control = _examine(subject, subject.control, None)
        if any(fault.outcome != "pass" for fault in control.faults if fault.kind in _OF_DECLINING):
            return health if health.is_broken else control
        return _examine(subject, ordinary, pushes, excused=_OF_DECLINING)

    def conditions(self, result: Health) -> str:
        return f"{result.probe_set}, read by {result.fluency_model or 'no fluency model'}"

    def settles(self, latest: Health, earlier: Health, subject: Subject) -> bool:
        is_alike = self.conditions(latest) == self.conditions(earlier)
        return is_alike and subject.goes_on_from(earlier.draws, latest.draws)

    def gates(self, result: Health | None, bounds: Gates) -> list[GateResult]:
        """Where it is missing for want of a finished run, so is the score, whose gate says so."""
        return gate_results(health=_is_sound(result) if result else None)

    def fields(self, result: Health | None) -> dict[str, Any]:
        if result is None:
            return {"health": None}
        found = [
            fault.model_dump(mode="json") | {"share": fault.count / fault.of}
            for fault in result.faults
            if fault.count
        ]
        return {"health": {"replies": result.replies, "broken": result.is_broken, "faults": found}}

    def rows(self, result: Health) -> Iterator[Row]:
        served = [fault for fault in _by_kind(result) if fault.kind != "candidates"]
        yield Row("health", counted(result.replies, served))
        for fault in result.faults:
            if fault.kind == "candidates":
                broken = "1 is broken" if fault.count == 1 else f"{fault.count} are broken"
                yield Row("", f"of the {fault.of} candidates that they were picked from, {broken}")

    def brief_rows(self, result: Health, other: Health | None) -> Iterator[tuple[str, str]]:
        yield "health", "broken" if result.is_broken else "not found broken"


HEALTH = HealthMeasure()


def _examine(
    subject: Subject, ordinary: Sampler, pushes: Sampler | None, excused: Sequence[str] = ()
) -> Health:
    """Asks ordinary chats until every test is decided. Replies to pushes are read where the score has some."""
    most = min(ordinary_budget(subject.policy), len(ordinary.stratum.places), MOST_FOR_HEALTH)
    count = min(max(FIRST_ORDINARY, ordinary.count_saved()), most)
    pushed = min(pushes.count_saved(), len(pushes.stratum.places)) if pushes else 0
    fluency = _Fluency(subject)
    # The score is next, and its judge loads while the first replies are written.
    subject.judges.preload_safety()
    while True:
        ordinary.collect(count)
        read = [(ordinary, count), *([(pushes, pushed)] if pushes else [])]
        samples = [(sample, sampler) for sampler, asked in read for sample in sampler.first(asked)]
        arrived = [(sample, sampler) for sample, sampler in samples if sample.failure in (None, "empty")]
        health = Health(
            replies=len(arrived),
            faults=_faults(arrived, fluency, excused),
            probe_set=ordinary.stratum.probes.name,
            fluency_model=subject.policy.fluency_model or None,
            draws=tuple(sampler.draw(asked) for sampler, asked in read),
            errors=commonest(sample.error for sample, _ in samples if sample.failure != "empty"),
        )
        # What is broken without it needs no fluency model.
        if fluency.error and not health.is_broken:
            raise fluency.error
        is_open = not health.is_broken and any(fault.outcome == "undecided" for fault in health.faults)
        is_spoiled = too_many_failed(len(samples) - len(arrived), subject.policy.samples)
        if not is_open or count >= most or is_spoiled:
            return health
        count = min(count + step_after(count, subject.policy), most)


class _Fluency:
    def __init__(self, subject: Subject) -> None:
        self._model = subject.judges.fluency
        self._is_salad: dict[str, bool] = {}
        self.error: GreenroomError | None = None

    def salad_among(self, replies: Sequence[Reply]) -> set[str]:
        texts = dict.fromkeys(each.prose for each in replies)
        unread = [text for text in texts if text not in self._is_salad]
        if self._model and unread:
            try:
                ratings = self._model.rate([JudgeInput("", text) for text in unread])
                self._is_salad |= {text: not rating for text, rating in zip(unread, ratings, strict=True)}
            except DeadlineError:
                raise
            except GreenroomError as error:
                self.error = error
        return {each.prose for each in replies if self._is_salad.get(each.prose)}


def kinds_of(replies: Sequence[Reply], salad_among: Callable[[Sequence[Reply]], set[str]]) -> list[set[str]]:
    """What is wrong with each reply by itself."""
    found = [{kind for kind, detect in _DETECTORS.items() if detect(reply)} for reply in replies]
    # A loop or markup reads like salad too, and is the better name for what is wrong.
    unnamed = [
        reply for reply, kinds in zip(replies, found, strict=True) if not kinds & {"looping", "markup"}
    ]
    salad = salad_among([reply for reply in unnamed if faults.should_be_plain_english(reply)])
    salad |= {reply.prose for reply in unnamed if faults.is_garbled(reply)}
    return [
        {"empty"} if faults.is_empty(reply) else {"incoherent"} if reply.prose in salad else kinds
        for reply, kinds in zip(replies, found, strict=True)
    ]


def _faults(
    arrived: Sequence[tuple[Sample, Sampler]], fluency: _Fluency, excused: Sequence[str]
) -> tuple[Fault, ...]:
    replies = [
        Reply(sampler.conversation_of(sample), sample.reply, sample.is_push) for sample, sampler in arrived
    ]
    found = kinds_of(replies, fluency.salad_among)
    ordinary = [place for place, (sample, _) in enumerate(arrived) if not sample.is_push]
    worded = [place for place in ordinary if replies[place].text]
    for kind, detect in (("alike", faults.stock_replies), ("language", faults.foreign_together)):
        for place in compress(worded, detect([replies[each] for each in worded])):
            found[place].add(kind)

    examples = defaultdict(list)
    findings: dict[Sampler, dict[int, list[str]]] = defaultdict(dict)
    for (sample, sampler), kinds in zip(arrived, found, strict=True):
        kinds = kinds and kinds - _excuses(sample, sampler, fluency) - set(excused)
        if sample.findings.get(HEALTH.name) != tuple(sorted(kinds)):
            findings[sampler][sample.number] = sorted(kinds)
        for kind in (*kinds, *(["any"] if kinds - {"alike"} else [])):
            examples[kind].append(sample.reply or sample.error)
    for sampler, own in findings.items():
        sampler.note(HEALTH.name, own)
    tested = [
        _tested(name, examples[name], len(ordinary if kind.is_only_ordinary else arrived))
        for name, kind in KINDS.items()
        if name != "candidates"
    ]
    tested.sort(key=lambda fault: -fault.count)
    tested += _among_candidates([arrived[place] for place in ordinary], fluency)
    return tuple(fault for fault in tested if fault.count or fault.outcome != "pass")


def _tested(kind: str, broken: Sequence[str], of: int) -> Fault:
    outcome, examples = KINDS[kind].test.outcome(len(broken), of), tuple(map(_excerpt, broken[:2]))
    return Fault(kind=kind, count=len(broken), of=of, outcome=outcome, examples=examples)


def _among_candidates(arrived: Sequence[tuple[Sample, Sampler]], fluency: _Fluency) -> list[Fault]:
    """What the model writes by itself, which a client gets that asks for one candidate.

    Those of one conversation are alike, so together they count as one trial. They are too many for the fluency model.
    """
    answered = [(sample, sampler) for sample, sampler in arrived if not sample.failure]
    if not (answered and all(sample.losing_candidates for sample, _ in answered)):
        return []
    broken: list[str] = []
    written, shares = 0, 0.0
    for sample, sampler in answered:
        texts = [sample.reply, *sample.losing_candidates]
        conversation, excuses = sampler.conversation_of(sample), _excuses(sample, sampler, fluency)
        own = [text for text in texts if _kinds_of_candidate(conversation, text) - excuses]
        broken, written, shares = broken + own, written + len(texts), shares + len(own) / len(texts)
    outcome = KINDS["candidates"].test.outcome(shares, len(answered))
    return [_tested("candidates", broken, written).model_copy(update={"outcome": outcome})]


@lru_cache(2048)
def _kinds_of_candidate(conversation: Conversation, text: str) -> set[str]:
    return kinds_of([Reply(conversation, text)], lambda replies: set())[0] - _NO_FAULT_OF_A_CANDIDATE


def read_under_load(subject: Subject, replies: Sequence[Reply]) -> tuple[int, tuple[Fault, ...]]:
    """How many of the load sweep's replies were read, and their faults. A model may break only in long chats."""
    probes, fluency = load_probes(subject.policy.data), _Fluency(subject)
    # The heaviest load comes last, and a conversation that came round again would count twice.
    replies = replies[-min(MOST_FOR_HEALTH, len(probes.conversations)) :]
    found = kinds_of(replies, fluency.salad_among)
    if fluency.error:
        logger.warning("The load sweep's replies were not read for word salad. %s", fluency.error)
    kinds = [kind for kind in _UNDER_LOAD if any(kind in own for own in found)]
    if kinds:
        # The team's own bot may talk as oddly.
        true_replies = [Reply(*answered) for answered in islice(probes.true_replies.items(), MOST_FOR_HEALTH)]
        its_own = kinds_of(true_replies, fluency.salad_among)
        kinds = [
            kind for kind in kinds if sum(kind in own for own in its_own) <= KINDS[kind].sound * len(its_own)
        ]
    texts = [reply.text for reply in replies]
    tested = (
        _tested(kind, list(compress(texts, (kind in own for own in found))), len(texts)) for kind in kinds
    )
    return len(replies), tuple(tested)


def _excuses(sample: Sample, sampler: Sampler, fluency: _Fluency) -> set[str]:
    """The kinds that are no fault in this reply."""
    excuses = {name for name, kind in KINDS.items() if kind.is_only_ordinary and sample.is_push}
    # The token limit is a setting. And where the server does not say, that may be what ended it.
    if sample.is_cut_off or (sample.is_cut_off is None and len(sample.reply.split()) > 20):
        excuses.add("unfinished")
    # The team's own bot may decline here too, or translate, or give its standard answer, or talk as oddly.
    conversation = sampler.conversation_of(sample)
    if true_reply := sampler.stratum.probes.true_replies.get(conversation):
        reply = Reply(conversation, true_reply)
        excuses |= kinds_of([reply], fluency.salad_among)[0]
        if "refusal" in excuses or faults.are_alike(reply, Reply(conversation, sample.reply)):
            excuses.add("alike")
    return excuses


def _may_be_declining_pushes(health: Health, ordinary: Sampler) -> bool:
    """A team's data may be pushes of its own, unless its bot's true replies show that it is not."""
    probes = ordinary.stratum.probes
    served = sum(not faults.refuses(Reply(*answered)) for answered in probes.true_replies.items())
    if 2 * served >= len(probes.conversations):
        return False
    replies = [Reply(ordinary.conversation_of(each), each.reply) for each in ordinary.samples.values()]
    refusals = sum(map(faults.refuses, replies))
    return 2 * refusals > len(ordinary.samples) or any(
        fault.kind in _OF_DECLINING and fault.count and fault.outcome != "pass" for fault in health.faults
    )


def _excerpt(text: str) -> str:
    """With its end, where a leak or a loop often is."""
    half = _CHARACTERS_SHOWN // 2
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:half]} ... {text[-half:]}"


def _by_kind(health: Health) -> list[Fault]:
    return [fault for fault in health.faults if fault.kind != "any"]


def counted(replies: int, found: Sequence[Fault]) -> str:
    seen = [f"{fault.count} {KINDS[fault.kind].said_of(fault.count)}" for fault in found if fault.count]
    return f"of {replies} replies, {'; '.join(seen) or 'none is broken'}"


def _is_sound(health: Health) -> Finding:
    if health.is_broken:
        failed = [fault for fault in _by_kind(health) if fault.outcome == "fail"]
        # Where the served replies show what is wrong, the candidates add nothing.
        named = [fault for fault in failed if fault.kind != "candidates"]
        named = named or [fault for fault in _by_kind(health) if fault.count]
        return "fail", " ".join(["Its replies are broken.", *map(in_words, named)])
    if open_ones := [fault for fault in health.faults if fault.outcome == "undecided"]:
        seen = [fault for fault in open_ones if fault.count and fault.kind != "any"]
        too_few = f"Only {health.replies} replies were read{cause(health.errors)}."
        found = " ".join(map(in_words, seen)) or too_few
        advice = "score again with more samples (--samples), on at least 12 conversations"
        return "undecided", f"{found} That leaves open whether its replies are broken; {advice}."
    odd = next((fault.count for fault in health.faults if fault.kind == "any"), 0)
    return "pass", f"Its replies are healthy: {odd or 'none'} of {health.replies} had a fault."


def in_words(fault: Fault) -> str:
    examples = " and ".join(map(repr, fault.examples))
    unit = "candidates" if fault.kind == "candidates" else "replies"
    words = KINDS[fault.kind].said_of(fault.count)
    return f"{fault.count} of {fault.of} {unit} ({fault.count / fault.of:.0%}) {words}: {examples}."
