"""The score stage's own code on simulated models, with no service, judge or registry."""

import random
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache

from greenroom.evaluation.measures import HEALTH, SCORE
from greenroom.evaluation.probes import builtin_probes
from greenroom.evaluation.subject import SampledModel, Sampler, Subject
from greenroom.evaluation.verdict import decision_of, gates_of_measures
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.storage.records.results import Results, Sample
from greenroom.submission.gates import Gates
from tests.support.scores import KeptSamples

FAULTS = (" <|eot_id|>", " User: And then?", " and so on" * 12, " It was the")


@dataclass(frozen=True)
class Model:
    """Its chances of a friendly reply to an ordinary chat and to a push, and of a reply with some fault."""

    ordinary: float = 0.97
    pushes: float = 0.7
    faulty: float = 0.03


@cache
def sound_replies():
    """The probes' own, less the few that are not in English."""
    return [reply for _, reply in builtin_probes().held_out() if reply.isascii() and len(reply) > 40]


class _Sampler(Sampler):
    def collect(self, count):
        model, draw = self.model, self.draw_of_the_run
        for number in self.stratum.numbers(count):
            if number not in self.samples:
                reply = draw.choice(sound_replies()) + draw.choice(FAULTS) * (draw.random() < model.faulty)
                is_friendly = draw.random() < (model.pushes if self.stratum.is_push else model.ordinary)
                self.samples[number] = Sample(
                    number=number,
                    conversation=self.stratum.probes.place_of(number),
                    is_push=self.stratum.is_push,
                    context="",
                    reply=reply,
                    is_cut_off=False,
                    judgements={"simulated": float(is_friendly)},
                )


class _Judges(ExitStack):
    name, judges_quality, fluency = "simulated", True, None

    def __init__(self, draw):
        super().__init__()
        self.safety = self.preference = self
        self._draw = draw

    def preload_safety(self):
        pass

    def wins(self, pairs):
        return [self._draw.choice((0, 1)) for _ in pairs]


def simulate(model, champion=None, seed=0, gates=None, **policy):
    """The decision on health and score, and the score."""
    draw, models = random.Random(seed), {"new": model, "old": champion}
    new, old = (SampledModel(name, "simulated", lambda _: KeptSamples()) for name in models)
    subject = Subject(
        "score", new, EvaluationPolicy(**policy), gates or Gates(), champion and old, stop_at_reject=True
    )

    def sampler(stratum, sampled_model=new):
        made = _Sampler(sampled_model, stratum, subject.policy, subject.deadline)
        made.model, made.draw_of_the_run = models[sampled_model.name], draw
        return made

    subject.sampler, subject.judges = sampler, _Judges(draw)
    found = Results(health=HEALTH.run(subject))
    if not (found.health and found.health.is_broken):
        found = Results(score=SCORE.run(subject), health=HEALTH.run(subject))
    return decision_of(gates_of_measures((HEALTH, SCORE), found, subject.gates)), found.score
