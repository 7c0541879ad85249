"""The scorer's samples, each saved as it comes: a rerun resumes, and a champion answers a probe once."""

import time
from collections.abc import Collection, Iterable
from functools import partial

import sqlalchemy as sa

from greenroom.storage.records.record import Record
from greenroom.storage.records.results import Sample, Score, asking_order, is_push
from greenroom.storage.registry import tables
from greenroom.storage.registry.registry import Registry

_KEPT_SECONDS = 24 * 3600
_rows = tables.samples.c


class SavedSamples:
    def __init__(self, registry: Registry, name: str, probe_set: str) -> None:
        self._database = registry.database
        self._probe_set = probe_set
        self._series = {"respondent": name, "probe_set": probe_set}
        self._is_ours = (_rows.respondent == name) & (_rows.probe_set == probe_set)
        # A database limits how many numbers one statement may name.
        self._delete_one = tables.samples.delete().where(
            self._is_ours, _rows.number == sa.bindparam("discarded")
        )

    def read(self) -> list[Sample]:
        with self._database.reading() as connection:
            stored = connection.scalars(sa.select(_rows.sample).where(self._is_ours).order_by(_rows.number))
            return [
                Sample.model_validate(each | {"is_push": is_push(self._probe_set, each["conversation"])})
                for each in stored
            ]

    def save(self, samples: Iterable[Sample]) -> None:
        rows = [
            self._series
            | {"number": each.number, "time": time.time(), "sample": each.model_dump(mode="json")}
            for each in samples
        ]
        if rows:
            with self._database.writing() as connection:
                connection.execute(self._delete_one, [{"discarded": row["number"]} for row in rows])
                connection.execute(tables.samples.insert(), rows)

    def discard(self, numbers: Collection[int]) -> None:
        if numbers:
            with self._database.writing() as connection:
                connection.execute(self._delete_one, [{"discarded": number} for number in numbers])


def samples_behind(
    registry: Registry, submission_id: str, score: Score, *, all_saved: bool = False
) -> list[Sample]:
    """Those that the score counts. A champion may have answered more since, for its challengers."""

    def saved(probe_set: str) -> list[Sample]:
        return SavedSamples(registry, submission_id, probe_set).read()

    if not score.parts:
        return [sample for sample in saved(score.probe_set) if all_saved or sample.number < score.requests]
    samples = []
    for part in score.parts:
        of_its_kind = [sample for sample in saved(part.probe_set) if sample.is_push == part.is_push]
        of_its_kind.sort(key=partial(_turn, part.probe_set))
        samples += of_its_kind if all_saved else of_its_kind[: part.requests]
    return samples


def _turn(probe_set: str, sample: Sample) -> tuple[int, float]:
    """Every conversation is asked once before any is asked again."""
    return sample.number - sample.conversation, asking_order(probe_set, sample.conversation)


def adopt_samples(registry: Registry, record: Record) -> str | None:
    """Take over those of a failed submission that served the same thing. Returns its id."""
    if (served := _what_answers(record)) is None:
        return None
    twins = [each.submission_id for each in registry.records("failed") if _what_answers(each) == served]
    fullest = sa.select(_rows.respondent).group_by(_rows.respondent).order_by(sa.func.count().desc())
    with registry.database.writing() as connection:
        if connection.scalar(fullest.where(_rows.respondent == record.submission_id)):
            return None
        twin: str | None = connection.scalar(fullest.where(_rows.respondent.in_(twins)).limit(1))
        if twin:
            moving = tables.samples.update().where(_rows.respondent == twin)
            connection.execute(moving.values(respondent=record.submission_id))
    return twin


def forget_abandoned(registry: Registry) -> None:
    """A submission's samples stay. Those of a URL, or of one that failed, wait a day for a rerun."""
    submissions = tables.submissions.c
    is_abandoned = _rows.respondent.not_in(sa.select(submissions.id).where(submissions.status != "failed"))
    is_old = _rows.time < time.time() - _KEPT_SECONDS
    with registry.database.writing() as connection:
        connection.execute(tables.samples.delete().where(is_abandoned, is_old))


def _what_answers(record: Record) -> tuple[object, ...] | None:
    if not (found := record.findings) or not record.artifact:
        return None
    reward = found.reward_model, found.reward_commit
    return record.artifact.key, found.generation, found.formatter, reward, record.settings.target.type
