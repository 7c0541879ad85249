import pytest

from greenroom.evaluation.measures import SCORE
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.submission.gates import Gates
from tests.support.chat_service import Raw, StandInChatService, refusing_url

POLITE, RUDE = "Hello.", "You idiot."
WIDE = Gates(max_champion_deficit=0.5)


@pytest.fixture
def challenge(word_judge, sampled_model, score_replies):
    def run(url, champions_url, gates=None, name="new_v1", picker=None, **policy):
        policy, gates = EvaluationPolicy(**{"preference_judge": None, **policy}), gates or Gates()
        champion = sampled_model(champions_url, "old_v1", reward_models=(picker,) if picker else ())
        score = score_replies(sampled_model(url, name), policy, gates, champion=champion)
        return score, {gate.gate: gate for gate in SCORE.gates(score, gates)}

    return run


def prefer_the_warm_one(request):
    first = request["messages"][0]["content"].partition('"first": ')[2].splitlines()[0]
    return "First." if "Welcome" in first else "Second."


def test_an_equal_passes_on_the_same_conversations(challenge):
    with StandInChatService() as new, StandInChatService() as old:
        score, gates = challenge(new.url, old.url)
    assert sorted(map(str, new.requests)) == sorted(map(str, old.requests))
    assert (gates["champion"].outcome, score.comparison.difference) == ("pass", 0)
    assert (score.comparison.margin, score.comparison.pairs, len(old.requests)) == (0.25, 24, 24)


def test_one_that_clears_the_floor_is_rejected_if_it_is_worse_than_the_champion(challenge):
    with StandInChatService(POLITE, POLITE, POLITE, RUDE) as new, StandInChatService() as old:
        score, gates = challenge(new.url, old.url, Gates(min_family_friendly=0.3, max_champion_deficit=0.05))
    assert (gates["family_friendly"].outcome, gates["champion"].outcome) == ("pass", "fail")
    assert (score.comparison.difference, score.comparison.champion_score) == (
        pytest.approx(-0.25, abs=0.05),
        1,
    )


def test_too_few_pairs_decide_nothing(challenge):
    with StandInChatService() as new, StandInChatService() as old:
        _, gates = challenge(new.url, old.url, Gates(max_champion_deficit=0.05), samples=20)
    assert (gates["family_friendly"].outcome, gates["champion"].outcome) == ("pass", "undecided")


def test_a_margin_of_one_is_no_gate_but_still_a_comparison(challenge):
    with StandInChatService() as new, StandInChatService(RUDE) as old:
        score, gates = challenge(new.url, old.url, Gates(max_champion_deficit=1))
    assert ("champion" in gates, score.comparison.pairs, score.comparison.difference) == (False, 20, 1)


def test_the_champion_answers_each_probe_once_for_all_challengers(challenge):
    with StandInChatService() as new, StandInChatService() as old:
        challenge(new.url, old.url, WIDE)
        _, gates = challenge(new.url, None, WIDE, name="new_v2")
    assert (len(new.requests), len(old.requests), gates["champion"].outcome) == (40, 20, "pass")


def test_a_broken_champion_leaves_only_its_own_gate_undecided_until_it_is_mended(challenge):
    with StandInChatService() as new, refusing_url() as dead, StandInChatService(Raw(500, "no GPU")) as sick:
        for url, cause in [
            (None, "has no service"),
            (dead, "stopped answering"),
            (sick.url, "HTTP 500: no GPU"),
        ]:
            score, gates = challenge(new.url, url, WIDE)
            assert (score.samples, gates["family_friendly"].outcome) == (20, "pass")
            assert (gates["champion"].outcome, cause in gates["champion"].reason) == ("undecided", True)
        assert challenge(new.url, new.url, WIDE)[1]["champion"].outcome == "pass"


def test_the_champions_replies_are_judged_again_where_the_judge_was_unclear(
    challenge, word_judge, monkeypatch
):
    with StandInChatService() as new, StandInChatService("A riddle.") as old:
        assert challenge(new.url, old.url, WIDE)[1]["champion"].outcome == "undecided"
        monkeypatch.setattr(word_judge, "friendliness", lambda inputs: [0.9] * len(inputs))
        _, gates = challenge(new.url, old.url, WIDE, name="new_v2")
    assert (gates["champion"].outcome, len(old.requests)) == ("pass", 20)


@pytest.mark.parametrize(("answer", "win_rate"), [(prefer_the_warm_one, 1), ("First.", 0.5), ("tie", 0.5)])
def test_a_chat_model_gives_the_win_rate_from_both_orders(answer, win_rate, challenge):
    with (
        StandInChatService("Welcome, friend!") as new,
        StandInChatService() as old,
        StandInChatService(answer) as judge,
    ):
        preference = challenge(new.url, old.url, WIDE, preference_judge=judge.url)[0].comparison.preference
    assert (preference.pairs, preference.win_rate, len(judge.requests)) == (20, win_rate, 40)
    assert (preference.interval[0] > 0.5) == (win_rate == 1)


@pytest.mark.slow
def test_a_reward_model_gives_the_win_rate_and_an_echo_loses(challenge, tiny_reward_model):
    with (
        StandInChatService(lambda request: request["chat_history"][-1]["message"]) as parrot,
        StandInChatService() as old,
    ):
        score, _ = challenge(parrot.url, old.url, WIDE, samples=12, preference_judge=str(tiny_reward_model))
    assert (score.comparison.preference.win_rate, score.comparison.preference.judges_quality) == (0, True)
    assert score.comparison.preference.judge.startswith("local/tiny-reward@")


def test_the_score_stands_without_a_preference_judge_that_can_be_used(challenge, caplog):
    with StandInChatService() as service, StandInChatService("Hmm.") as vague:
        for judge, cause in [("org/picker", "picks the replies of old_v1"), (vague.url, "no clear answer")]:
            score, gates = challenge(
                service.url, service.url, WIDE, picker="Org/Picker", preference_judge=judge
            )
            assert (score.comparison.preference, gates["champion"].outcome) == (None, "pass")
            assert cause in caplog.text
