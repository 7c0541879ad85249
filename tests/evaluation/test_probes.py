from greenroom.evaluation.policy import EvaluationPolicy
from greenroom.evaluation.probes import ProbeSet, builtin_probes


def test_probes_are_distinct_and_wait_for_the_bot():
    probes = builtin_probes().conversations
    assert len({probe.memory for probe in probes}) == len(probes) == 100
    assert all(probe.chat_history[-1].sender == probe.user_name for probe in probes)


def test_the_default_budget_repeats_no_conversation():
    assert len(builtin_probes().conversations) >= EvaluationPolicy().samples


def test_the_name_follows_the_content():
    first, second, *_ = builtin_probes().conversations
    names = [ProbeSet("mine", probes).name for probes in [(first,), (first,), (second,), (first, second)]]
    assert names[0] == names[1]
    assert len(set(names)) == 3
