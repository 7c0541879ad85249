import pytest

from greenroom.evaluation.champion import against_champion, public_comparison
from greenroom.evaluation.verdict import decide
from greenroom.storage.records.results import EarlierResult, Evidence, Preference
from greenroom.submission.gates import Gates
from tests.support.scores import loss_of, score_of


def preferred(low, high, judges_quality):
    score = score_of("+" * 200, champions="+" * 200)
    preference = Preference(
        judge="j", pairs=200, win_rate=(low + high) / 2, interval=(low, high), judges_quality=judges_quality
    )
    return score.model_copy(
        update={"comparison": score.comparison.model_copy(update={"preference": preference})}
    )


@pytest.mark.parametrize(
    ("loss", "score", "outcome", "failed"),
    [
        (loss_of(-0.07, 0.03), None, "better", []),
        (loss_of(0.01, 0.005), None, "alike", []),
        (loss_of(0.05, 0.02), None, "worse", []),
        (loss_of(0.01, 0.08), None, "unknown", []),
        (loss_of(0.2, 0.03), preferred(0.6, 0.9, True), "worse", ["champion_loss"]),
        (loss_of(0.05, 0.02), preferred(0.55, 0.7, True), "better", []),
        (loss_of(-0.07, 0.03), preferred(0.3, 0.45, True), "worse", []),
        (loss_of(0, 0.01), preferred(0.1, 0.35, True), "worse", ["win_rate"]),
        (loss_of(0, 0.01), preferred(0.55, 0.9, False), "alike", []),
        (loss_of(0, 0.01), preferred(0.1, 0.35, False), "alike", []),
        (loss_of(0, 0.01), preferred(0, 0.2, False), "worse", ["win_rate"]),
        (loss_of(-0.07, 0.03), score_of("+++++++++-" * 50, champions="+" * 500), "worse", ["champion"]),
        (loss_of(0, 0.01), score_of("+" * 200, champions="+-" * 100), "alike", []),
        (None, score_of("+" * 200, champions="+" * 200), "unknown", []),
    ],
)
def test_the_outcome_and_the_gates_that_fail(loss, score, outcome, failed):
    evidence = Evidence(loss=loss, score=score)
    decision = decide(evidence, Gates())
    assert decision.against_champion.outcome == public_comparison(evidence)["outcome"] == outcome
    assert [gate.gate for gate in decision.gates if gate.outcome == "fail"] == failed
    assert decide(evidence, Gates(max_champion_deficit=1)).verdict != "reject"


def test_worse_on_other_data_stays_worse_but_not_against_another_champion():
    earlier = (EarlierResult(loss=loss_of(0.05, 0.02, held_out="hard")),)
    assert against_champion(Evidence(loss=loss_of(0, 0.01), earlier=earlier)).outcome == "worse"
    assert (
        against_champion(Evidence(loss=loss_of(0, 0.01, champion="next_v1"), earlier=earlier)).outcome
        == "alike"
    )
    assert against_champion(Evidence()) is None
