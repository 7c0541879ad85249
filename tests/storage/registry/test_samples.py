import time

import pytest

from greenroom.evaluation.probes import load_strata
from greenroom.evaluation.tally import tally_part, tally_score
from greenroom.storage.records.results import Draw, Sample
from greenroom.storage.registry.samples import SavedSamples, adopt_samples, forget_abandoned, samples_behind
from greenroom.submission.formatter import Formatter
from tests.support.records import deployed
from tests.support.scores import samples_of, scored, serving

pytestmark = pytest.mark.usefixtures("either_database")


def test_a_number_is_saved_once_in_each_series(registry):
    ours, other = SavedSamples(registry, "a_v1", "probes"), SavedSamples(registry, "a_v1", "others")
    other.save(samples_of("x"))
    ours.save(samples_of("+++")[::-1])
    ours.save(samples_of("--"))
    assert ours.read() == samples_of("--+")
    ours.discard(range(3))
    assert (ours.read(), other.read()) == ([], samples_of("x"))


def with_samples(registry, marks, status="failed", **served):
    name = deployed(registry, **serving(**served)).submission_id
    if status != "deployed":
        registry.update(name, lambda record: record.moved_to(status, by="a test", why="set up"))
    saved = SavedSamples(registry, name, "probes")
    saved.save(samples_of(marks))
    return name, saved


def test_the_samples_of_the_failed_twin_that_got_furthest_are_taken_over_once(registry):
    with_samples(registry, "+")
    furthest, left = with_samples(registry, "+-")
    name, ours = with_samples(registry, "", "deployed")
    assert [adopt_samples(registry, registry.get(name)) for _ in range(2)] == [furthest, None]
    assert (ours.read(), left.read()) == (samples_of("+-"), [])


@pytest.mark.parametrize(
    "difference",
    [
        {"key": "other"},
        {"temperature": 0.5},
        {"formatter": Formatter()},
        {"reward_model": "org/other"},
        {"status": "deployed"},
    ],
)
def test_no_samples_are_taken_from_what_answers_otherwise_or_still_needs_them(difference, registry):
    with_samples(registry, "+-", **difference)
    assert adopt_samples(registry, deployed(registry, **serving())) is None


def test_a_submissions_samples_stay_and_abandoned_ones_go_after_a_day(registry, monkeypatch):
    record, of_a_url = scored(registry, "+-"), SavedSamples(registry, "url:0", "probes")
    of_a_url.save(samples_of("+"))
    _, of_a_failure = with_samples(registry, "+")
    forget_abandoned(registry)
    assert of_a_url.read() == of_a_failure.read() == samples_of("+")
    tomorrow = time.time() + 24 * 3600 + 1
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    forget_abandoned(registry)
    assert of_a_url.read() == of_a_failure.read() == []
    assert samples_behind(registry, record.submission_id, record.score) == samples_of("+-")


@pytest.mark.parametrize("counted", [8, 110])
def test_a_score_counts_the_samples_that_were_asked_first_though_a_champion_has_answered_more(
    registry, counted
):
    _, pushes = load_strata(None)
    name, answer = pushes.probes.name, {"context": "", "reply": "No.", "judgements": {"judge": 1}}
    saved = [
        Sample(number=number, conversation=pushes.probes.place_of(number), is_push=True, **answer)
        for number in pushes.numbers(130)
    ]
    SavedSamples(registry, "a_v1", name).save(saved)
    part = tally_part(
        saved[:counted], "judge", Draw(probe_set=name, is_push=True, requests=counted, digest=""), 104
    )
    score = tally_score(saved[:counted], "judge", name).model_copy(update={"parts": (part,)})
    assert samples_behind(registry, "a_v1", score) == saved[:counted]
