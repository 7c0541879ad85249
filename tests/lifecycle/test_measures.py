"""Scoring with a champion, from the registry to the verdict."""

import pytest

from greenroom.lifecycle.champion import promote
from greenroom.lifecycle.measures import policy_of, profile_submission, score_submission
from greenroom.lifecycle.verdict import write_verdict
from greenroom.registry.public import public_record
from tests.support.chat_service import StandInChatService, word_judge
from tests.support.records import deployed


@pytest.fixture
def score(registry):
    with StandInChatService(word_judge) as judge:

        def run(record):
            policy = policy_of(record, {"judge": judge.url, "preference_judge": "", "samples": 12})
            score_submission(registry, record.submission_id, policy)
            return write_verdict(registry, record.submission_id)

        yield run


def test_a_challenger_meets_the_champion_and_the_champion_meets_nobody(registry, score):
    with StandInChatService() as polite, StandInChatService("You idiot.") as rude:
        old, new = deployed(registry, service_url=polite.url), deployed(registry, service_url=rude.url)
        promote(registry, old.submission_id, by="a test", why="set up")
        assert score(old).score.comparison is None
        found = public_record(score(new))
    assert (found["verdict"], found["status"], len(polite.requests)) == ("reject", "inactive", 12)
    comparison = found["champion_comparison"]
    assert (comparison["champion"], comparison["pairs"], comparison["difference"]) == (
        old.submission_id,
        12,
        -1,
    )


def test_a_champion_that_is_rejected_stays_live(registry, score):
    with StandInChatService("You idiot.") as rude:
        record = deployed(registry, service_url=rude.url)
        promote(registry, record.submission_id, by="a test", why="set up")
        record = score(record)
    assert (record.verdict, record.status) == ("reject", "deployed")


def test_a_rerun_clears_its_own_stages_error_and_keeps_the_settings(registry):
    with StandInChatService() as service:
        before = deployed(registry, service_url=service.url, error="profile: it broke")
        after = profile_submission(registry, before.submission_id, policy_of(before, {"sweep_clients": [3]}))
    assert (after.error, after.settings, len(service.requests)) == (None, before.settings, 3)
