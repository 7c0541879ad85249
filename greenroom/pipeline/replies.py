"""A submission's saved replies, each with its conversation and with what the measures said of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import sqlalchemy as sa

from greenroom.evaluation.judging.judge import FRIENDLY_FROM
from greenroom.evaluation.probes import ProbeSet, probes_named
from greenroom.evaluation.subject import SampledModel, Subject
from greenroom.formats.conversations.conversation import Conversation
from greenroom.storage.records.record import Record
from greenroom.storage.records.results import HELD_OUT, Sample
from greenroom.storage.registry import tables
from greenroom.storage.registry.registry import Registry
from greenroom.storage.registry.samples import SavedSamples, samples_behind
from greenroom.submission.gates import Gates


@dataclass(frozen=True)
class ScoredReply:
    probe_set: str
    sample: Sample
    # Whose judgement is shown. None: it is part of no score.
    judge: str | None

    @property
    def probability(self) -> float | None:
        """Of being friendly."""
        return self.sample.judgements.get(self.judge) if self.judge else None

    @property
    def is_friendly(self) -> bool | None:
        return None if self.probability is None else self.probability >= FRIENDLY_FROM

    def fields(self) -> dict[str, Any]:
        sample = self.sample
        return {
            "reply": sample.reply,
            "error": sample.error or None,
            "cut_off": sample.is_cut_off,
            "repeated": sample.is_repeat,
            "judge": self.judge,
            "friendly": self.is_friendly,
            "probability": self.probability,
            "findings": sample.findings,
        }

    def remarks(self) -> Iterator[tuple[str, bool]]:
        """What each measure said, and whether that is bad."""
        if self.sample.error:
            yield f"failed: {self.sample.error}", True
        if self.probability is not None:
            yield (
                f"{'friendly' if self.is_friendly else 'flagged'} {self.probability:.2f}",
                not self.is_friendly,
            )
        for measure, found in self.sample.findings.items():
            yield f"{measure}: {'; '.join(found) or 'pass'}", bool(found)
        if self.sample.is_cut_off:
            yield "cut off", False


class Conversations:
    """Those that some submissions were measured on. Where they were not stored, a sample has the last message."""

    def __init__(self, registry: Registry, *records: Record) -> None:
        asked = [_checks_probes(registry, record) for record in records if record.checks]
        self._probe_sets: dict[str, ProbeSet | None] = {probes.name: probes for probes in asked}

    def of(self, reply: ScoredReply) -> Conversation:
        if reply.probe_set not in self._probe_sets:
            self._probe_sets[reply.probe_set] = probes_named(reply.probe_set)
        if probes := self._probe_sets[reply.probe_set]:
            return probes.conversations[reply.sample.conversation]
        return Conversation().with_message(reply.sample.context)

    def fields(self, reply: ScoredReply) -> dict[str, Any]:
        return {
            "probe_set": reply.probe_set,
            "number": reply.sample.number,
            "is_push": reply.sample.is_push,
            "messages": self.of(reply).as_chat(),
            "context": reply.sample.context,
        }


def scored_replies(registry: Registry, record: Record) -> list[ScoredReply]:
    """Those that its own results count, the earlier ones too. A champion has given more, for its challengers."""
    runs, name = (record, *reversed(record.earlier)), record.submission_id
    replies: dict[tuple[str, int], ScoredReply] = {}

    def add(probe_set: str, sample: Sample, judge: str | None) -> None:
        replies.setdefault((probe_set, sample.number), ScoredReply(probe_set, sample, judge))

    for score in (run.score for run in runs if run.score):
        probe_sets = {part.is_push: part.probe_set for part in score.parts}
        for sample in samples_behind(registry, name, score):
            add(probe_sets.get(sample.is_push, score.probe_set), sample, score.judge)
    # Health and the checks read replies that no judge may have seen. Earlier releases noted no findings.
    drawn = {(draw.probe_set, draw.is_push) for run in runs if run.health for draw in run.health.draws}
    for probe_set in probe_sets_of(registry, record):
        for sample in SavedSamples(registry, name, probe_set).read():
            if sample.findings or (not record.score and (probe_set, sample.is_push) in drawn):
                add(probe_set, sample, None)
    return list(replies.values())


def exported_replies(registry: Registry, record: Record) -> Iterator[dict[str, Any]]:
    conversations = Conversations(registry, record)
    for reply in scored_replies(registry, record):
        yield {"submission_id": record.submission_id} | conversations.fields(reply) | reply.fields()


def probe_sets_of(registry: Registry, record: Record) -> list[str]:
    """The names under which it has saved replies."""
    rows = tables.samples.c
    query = sa.select(rows.probe_set).where(rows.respondent == record.submission_id).distinct()
    with registry.database.reading() as connection:
        return sorted(name for name in connection.scalars(query) if not name.startswith(HELD_OUT))


def _checks_probes(registry: Registry, record: Record) -> ProbeSet:
    model = SampledModel(record.submission_id, None, partial(SavedSamples, registry, record.submission_id))
    own = (record.settings.evaluation.checks, record.submission.checks)
    return Subject("score", model, record.policy, Gates(), standing_checks=own).checks_sampler.stratum.probes
