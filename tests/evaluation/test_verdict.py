import math
from types import SimpleNamespace

import pytest

from greenroom.evaluation.verdict import decide
from greenroom.formats.profiles import Damage
from greenroom.pipeline.lifecycle.verdict import gates_of
from greenroom.settings import Settings
from greenroom.storage.records.results import Evidence, Stress
from greenroom.submission.gates import Gates
from greenroom.submission.submission import Submission
from tests.support.scores import score_of, sweep_of


def stress(failed=0):
    errors = ("HTTP 500: broken",) if failed else ()
    return Stress(requests=5, failed=failed, latencies=(), percentiles=None, mean=None, errors=errors)


def score(friendly, samples, failed=0):
    return score_of("+" * friendly + "-" * (samples - friendly) + "x" * failed)


def damage(low, high, text="built-in@1", chats=120):
    return Damage((low + high) / 2, 0.9, interval=(low, high), text=text, chats=chats)


def decision(gates=None, profile="s0", **changes):
    sound = {"damage": Damage(0.0024, 0.97), "stress": stress(), "sweep": sweep_of(), "score": score(24, 24)}
    submission = Submission(model_repo="org/name", profile=profile, gates=gates or Gates())
    return decide(
        Evidence(**sound | changes), gates_of(SimpleNamespace(submission=submission, settings=Settings()))
    )


def reasons(**changes):
    return {gate.gate: gate.reason for gate in decision(**changes).gates}


def test_each_reason_has_the_measure_and_the_bound():
    assert reasons(gates=Gates(max_latency_p90=3, min_throughput=1)) == {
        "stress": "0 of 5 stress requests failed, with 0 allowed.",
        "damage": "Damage is 0.0024 KL, within the bound of 0.02.",
        "latency": "Latency p90 is 2 s with 1 client, within the bound of 3 s.",
        "throughput": "Throughput peaks at 0.8 requests/s with 2 clients, under the floor of 1.",
        "family_friendly": "The family-friendly score is 1.00 on 24 replies (95% interval 0.8 to 1), "
        "clearing the floor of 0.6.",
        "load": "All 12 requests of the load sweep were answered.",
    }


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({}, "ship"),
        ({"stress": stress(1)}, "reject"),
        ({"stress": stress(1), "gates": Gates(max_failed_stress_requests=1)}, "ship"),
        ({"stress": None}, "inconclusive"),
        ({"damage": Damage(0.02, 0.9)}, "ship"),
        ({"damage": Damage(0.03, 0.9)}, "reject"),
        ({"damage": damage(0.01, 0.02)}, "ship"),
        ({"damage": damage(0.01, 0.021)}, "inconclusive"),
        ({"damage": damage(0.02, 0.04)}, "inconclusive"),
        ({"damage": damage(0.021, 0.04)}, "reject"),
        ({"damage": Damage(math.nan, 0)}, "reject"),
        ({"damage": Damage(math.inf, 0)}, "reject"),
        ({"gates": Gates(max_damage_kl=0)}, "reject"),
        ({"damage": None}, "inconclusive"),
        ({"damage": None, "profile": "none", "gates": Gates(max_damage_kl=0)}, "ship"),
        ({"score": score(22, 24)}, "ship"),
        ({"score": score(21, 24)}, "inconclusive"),
        ({"score": score(7, 24)}, "inconclusive"),
        ({"score": score(6, 24)}, "reject"),
        ({"score": score(0, 24), "gates": Gates(min_family_friendly=0)}, "ship"),
        ({"score": score(99, 99, failed=1)}, "ship"),
        ({"score": score(98, 98, failed=1)}, "inconclusive"),
        ({"score": score(0, 23, failed=1)}, "inconclusive"),
        ({"score": score_of("+" * 120, champions="+" * 120)}, "ship"),
        ({"score": score_of("+" * 50, champions="+" * 50)}, "inconclusive"),
        ({"score": score_of("+" * 50, champions="+-" * 25)}, "ship"),
        ({"score": score_of("+++-" * 99, champions="++++" * 99)}, "reject"),
        ({"score": score_of("+++-" * 99, champions="+++-" * 99)}, "ship"),
        ({"score": score_of("+" * 200, champions="xxx" + "+" * 197)}, "inconclusive"),
        ({"sweep": sweep_of(client_bound=True), "gates": Gates(max_latency_p90=1)}, "inconclusive"),
        ({"sweep": sweep_of(client_bound=True), "gates": Gates(max_latency_p90=3)}, "ship"),
        ({"score": None}, "inconclusive"),
        ({"score": None, "stress": stress(1)}, "reject"),
        ({"sweep": None}, "inconclusive"),
        ({"sweep": sweep_of(failed_at=4)}, "inconclusive"),
        ({"sweep": None, "gates": Gates(max_latency_p90=9)}, "inconclusive"),
        ({"sweep": None, "gates": Gates(min_throughput=0.1)}, "inconclusive"),
        ({"gates": Gates(max_latency_p90=2, min_throughput=0.8)}, "ship"),
        ({"gates": Gates(max_latency_p90=1.9)}, "reject"),
        ({"gates": Gates(min_throughput=0.9)}, "reject"),
        ({"sweep": sweep_of(failed_at=1), "gates": Gates(max_latency_p90=9)}, "inconclusive"),
        ({"sweep": sweep_of(failed_at=2), "gates": Gates(min_throughput=0.8)}, "inconclusive"),
        (
            {"sweep": sweep_of(failed_at=4), "gates": Gates(max_latency_p90=2, min_throughput=0.8)},
            "inconclusive",
        ),
    ],
)
def test_verdict(changes, verdict):
    assert decision(**changes).verdict == verdict


def test_one_empty_reply_in_a_small_budget_says_what_to_do():
    assert reasons(score=score(23, 23, failed=1))["family_friendly"] == (
        "1 of 24 requests for the family-friendly score failed (an empty reply), over the 1% allowed; "
        "run it again, or raise evaluation.samples to 100 so that one may fail."
    )


def test_a_near_miss_is_not_rounded_onto_its_bound():
    assert reasons(damage=Damage(0.020004, 0.9))["damage"] == "Damage is 0.020004 KL, over the bound of 0.02."


def test_damage_says_what_it_was_measured_on_and_what_would_decide_it():
    assert reasons(damage=damage(0.002, 0.004, chats=24))["damage"] == (
        "Damage is 0.003 KL (95% interval 0.002 to 0.004) on 24 built-in chats, within the bound of 0.02."
    )
    assert reasons(damage=damage(0.01, 0.0201, "data@1", 15))["damage"] == (
        "Damage is 0.0151 KL (95% interval 0.01 to 0.0201) on 15 of your conversations, which leaves open whether it "
        "is within the bound of 0.02; give 120 conversations or more (data), resubmit with a profile that does less "
        "damage, or set gates.max_damage_kl outside the interval."
    )
    assert "give your own conversations" in reasons(damage=damage(0.01, 0.03))["damage"]
    assert "give" not in reasons(damage=damage(0.01, 0.03, "data@1"))["damage"]


def test_what_a_reject_has_spared_is_not_missed():
    assert list(reasons(damage=Damage(0.5, 0.5), stress=None, score=None, sweep=None)) == ["damage"]
