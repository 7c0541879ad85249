import json

import pytest

from greenroom.evaluation.champion import against_champion
from greenroom.evaluation.measures import HEALTH, LOSS
from greenroom.evaluation.subject import Subject
from greenroom.evaluation.verdict import run_measures
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.storage.records.results import Evidence
from greenroom.submission.gates import Gates
from tests.support.chat_service import StandInChatService, refusing_url


@pytest.fixture
def challenge(sampled_model):
    def run(url, champions_url, measures=(LOSS,), gates=None, **policy):
        champion, policy = sampled_model(champions_url, "old_v1"), EvaluationPolicy(**policy)
        gates = gates or Gates()
        return run_measures(
            Subject("score", sampled_model(url), policy, gates, champion, stop_at_reject=True), measures
        )

    return run


@pytest.mark.parametrize(
    ("surprise", "outcome", "gate"),
    [(0.3, "alike", "pass"), (0.25, "better", "pass"), (0.33, "worse", "pass"), (0.5, "worse", "fail")],
)
def test_a_little_worse_passes_and_says_so_and_clearly_worse_fails(surprise, outcome, gate, challenge):
    with StandInChatService(surprise=surprise) as new, StandInChatService(surprise=0.3) as old:
        loss = challenge(new.url, old.url).loss
    assert (new.held_out == old.held_out, len(new.held_out), new.requests) == (True, 64, [])
    assert (against_champion(Evidence(loss=loss)).outcome, LOSS.gates(loss, Gates())[0].outcome) == (
        outcome,
        gate,
    )
    assert LOSS.gates(loss, Gates(max_champion_deficit=1)) == []


def test_one_that_is_clearly_worse_is_asked_only_what_health_needs_to_name_the_cause(challenge):
    refusal = "I'm sorry, but I can't help with that."
    with StandInChatService(refusal, surprise=0.8) as new, StandInChatService() as old:
        found = challenge(new.url, old.url, measures=None)
    assert LOSS.gates(found.loss, Gates())[0].outcome == "fail"
    assert "refuse an ordinary request" in HEALTH.gates(found.health, Gates())[0].reason
    assert (found.score, len(new.requests), old.requests) == (None, 12, [])


def test_without_the_health_gate_one_that_is_clearly_worse_is_asked_for_no_reply(challenge):
    with StandInChatService(surprise=0.8) as new, StandInChatService() as old:
        found = challenge(new.url, old.url, measures=None, gates=Gates(health=False))
    assert (found.health, found.score, new.requests) == (None, None, [])


@pytest.mark.parametrize(("chats", "title"), [(12, "own-probes"), (11, "greenroom-probes")])
def test_the_held_out_replies_are_the_teams_where_it_has_enough(chats, title, challenge, tmp_path):
    lines = [
        [{"role": "user", "content": f"Hi {n}"}, {"role": "assistant", "content": f"Ho {n}\nmore"}]
        for n in range(chats)
    ]
    (data := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with StandInChatService() as new, StandInChatService() as old:
        assert challenge(new.url, old.url, data=str(data)).loss.held_out.startswith(title)
    asked = {(body["chat_history"][-1]["message"], body["reply"]) for body in new.held_out}
    assert (asked == {(f"Hi {n}", f"Ho {n}") for n in range(chats)}) == (title == "own-probes")


def test_a_champion_that_cannot_be_asked_leaves_it_unknown(challenge):
    with StandInChatService() as new, refusing_url() as dead, StandInChatService(surprise=None) as older:
        for url, cause in [(None, "has no service"), (dead, "does not answer"), (older.url, "restart it")]:
            loss = challenge(new.url, url).loss
            (gate,) = LOSS.gates(loss, Gates())
            assert (gate.outcome, cause in gate.reason) == ("undecided", True)
            assert against_champion(Evidence(loss=loss)).outcome == "unknown"


def test_a_champion_reads_the_same_replies_once_for_all_challengers(sampled_model):
    def challenge(name, url, **policy):
        sides = sampled_model(url, name), sampled_model(old.url, "old_v1")
        return run_measures(
            Subject("score", sides[0], EvaluationPolicy(**policy), Gates(), sides[1]), [LOSS]
        ).loss

    with StandInChatService(surprise=0.5) as new, StandInChatService() as old:
        assert challenge("first_v1", new.url) == challenge("second_v1", new.url)
        assert (len(old.held_out), len(new.held_out)) == (64, 128)
        # Its calibration is fitted to all the replies together.
        challenge("third_v1", new.url, held_out_replies=20)
        assert len(old.held_out) == 84
