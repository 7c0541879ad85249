import time

import pytest

from greenroom.registry.samples import SavedSamples, forget_abandoned, samples_behind
from tests.support.scores import samples_of, scored

pytestmark = pytest.mark.usefixtures("either_database")


def test_a_number_is_saved_once_in_each_series(registry):
    ours, other = SavedSamples(registry, "a_v1", "probes"), SavedSamples(registry, "a_v1", "others")
    other.save(samples_of("x"))
    ours.save(samples_of("+++")[::-1])
    ours.save(samples_of("--"))
    assert ours.read() == samples_of("--+")
    ours.clear()
    assert (ours.read(), other.read()) == ([], samples_of("x"))


def test_a_submissions_samples_stay_and_a_urls_go_after_a_day(registry, monkeypatch):
    record, of_a_url = scored(registry, "+-"), SavedSamples(registry, "url:0", "probes")
    of_a_url.save(samples_of("+"))
    forget_abandoned(registry)
    assert of_a_url.read()
    tomorrow = time.time() + 24 * 3600 + 1
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    forget_abandoned(registry)
    assert (of_a_url.read(), samples_behind(registry, record)) == ([], samples_of("+-"))
