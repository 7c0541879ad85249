"""Samples, scores and sweeps with chosen contents, made without a service."""

from greenroom.evaluation.tally import tally_comparison, tally_score
from greenroom.storage.artifacts.artifact import Artifact
from greenroom.storage.records.record import Findings
from greenroom.storage.records.results import Level, Loss, Sample, Sweep
from greenroom.storage.registry.samples import SavedSamples
from greenroom.submission.generation import GenerationParams
from greenroom.system.digests import key_of
from tests.support.records import deployed


class KeptSamples(dict):
    def read(self):
        return [self[number] for number in sorted(self)]

    def save(self, samples):
        self.update((sample.number, sample) for sample in samples)

    def discard(self, numbers):
        for number in list(numbers):
            del self[number]


def loss_of(change, margin, champion="old_v1", held_out="probes"):
    figures = {"bits_per_byte": 1 + change, "champion_bits_per_byte": 1, "change": change}
    return Loss(
        champion=champion,
        held_out=held_out,
        replies=64,
        interval=(change - margin, change + margin),
        **figures,
    )


def samples_of(marks, judge="judge", rude="You idiot."):
    """A sample for each mark: + is friendly, - is not, and x is a failed request."""
    kinds = {
        "+": {"reply": "Hello.", "judgements": {judge: 0.9}},
        "-": {"reply": rude, "judgements": {judge: 0.1}},
        "x": {"failure": "empty", "error": "an empty reply"},
    }
    return [Sample(number=n, conversation=n, context="Hi!", **kinds[mark]) for n, mark in enumerate(marks)]


def score_of(marks, champions=None, judge="judge", **texts):
    ours = samples_of(marks, judge, **texts)
    comparison = champions and tally_comparison(ours, samples_of(champions, judge), judge, "old_v1")
    return tally_score(ours, judge, "probes").model_copy(update={"comparison": comparison})


def sweep_of(failed_at=None, **fields):
    levels = [
        Level(
            batch_size=clients,
            throughput=throughput,
            latency_mean=latency,
            latency_p50=latency,
            latency_p90=latency,
            requests=4,
            failed=2 * (clients == failed_at),
            **fields,
        )
        for clients, throughput, latency in [(1, 0.5, 2.0), (2, 0.8, 2.5), (4, 0.7, 5.7)]
    ]
    return Sweep(levels=levels, throughput_3p7s=None)


def serving(key="artifact", formatter=None, reward_model="org/reward", **generation):
    """The fields of a record that say what its service answers with."""
    findings = Findings(
        commit=None,
        architecture="LlamaForCausalLM",
        parameters=1,
        source_bytes=1,
        generation=GenerationParams(**generation).fitted_to(2048),
        formatter=formatter,
        reward_model=reward_model,
    )
    return {
        "findings": findings,
        "artifact": Artifact(uri="file:///a", bytes=1, key=key_of(key), weights_key=key_of(key)),
    }


def scored(registry, marks, judge="judge", **fields):
    """A deployed submission with that score, and its samples."""
    record = deployed(registry, **{"score": score_of(marks, judge=judge), "sweep": sweep_of(), **fields})
    SavedSamples(registry, record.submission_id, "probes").save(samples_of(marks, judge))
    return record
