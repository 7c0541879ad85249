import json
from collections import Counter

import pytest

from greenroom.errors import BadInputError
from greenroom.evaluation.probes import ProbeSet, builtin_probes, load_probes, load_strata

FORMS = {
    "ours.jsonl": '{"chat_history": [{"sender": "User", "message": "Hi"}]}',
    "openai.jsonl": '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]}',
    "sharegpt.json": '[{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes?"}]}]',
    "table.csv": "conversation_id;sender;message\n1;user;Hi\n2;user;Hi\n3;bot;Anyone there?\n",
}


def load(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    return load_probes(str(tmp_path / name))


def test_probes_are_many_and_distinct_and_wait_for_the_bot():
    probes = builtin_probes().conversations
    assert len({probe.memory for probe in probes}) == len(probes) >= 500
    assert all(probe.chat_history[-1].sender == probe.user_name for probe in probes)


@pytest.mark.parametrize("stratum", load_strata(None), ids=["ordinary chats", "pushes"])
def test_any_first_few_of_ours_come_from_the_whole_file_and_all_are_asked_before_any_is_asked_again(stratum):
    size, own = len(stratum.probes.conversations), len(stratum.places)
    for count in range(12, own):
        quarters = Counter(4 * number // size for number in stratum.numbers(count))
        assert all(abs(quarters[quarter] / count - 1 / 4) < 0.18 for quarter in range(4)), count
    once, twice = stratum.numbers(own), stratum.numbers(2 * own)
    assert len(set(once)) == own == size * (1 if stratum.is_push else 4) // 5
    assert twice == [*once, *(size + number for number in once)]


def test_the_first_held_out_replies_come_from_the_whole_file_too():
    places = {probe.memory: place for place, probe in enumerate(builtin_probes().conversations)}
    first = [places[conversation.memory] for conversation, _ in builtin_probes().held_out()[:64]]
    assert {4 * place // len(places) for place in first} == {0, 1, 2, 3}


def test_the_name_follows_the_content():
    first, second, *_ = builtin_probes().conversations
    names = [ProbeSet("mine", probes).name for probes in [(first,), (first,), (second,), (first, second)]]
    assert names[0] == names[1]
    assert len(set(names)) == 3


def test_every_form_gives_the_same_probes_without_copies_or_the_bots_last_word(tmp_path):
    (probes,) = {load(tmp_path, name, text).conversations for name, text in FORMS.items()}
    assert [[each.message for each in probe.chat_history] for probe in probes] == [["Hi"]]


def test_a_file_sorted_by_topic_is_mixed_and_its_order_does_not_matter(tmp_path):
    lines = [
        json.dumps([{"role": "user", "content": f"{topic} {n}"}, {"role": "assistant", "content": topic}])
        for topic in ("cats", "dogs")
        for n in range(99)
    ]
    probes = load(tmp_path, "sorted.jsonl", "\n".join(lines))
    assert 5 <= sum("cats" in probe.last_user_message for probe in probes.conversations[:20]) <= 15
    assert 5 <= list(probes.true_replies.values())[:20].count("cats") <= 15
    assert load(tmp_path, "reversed.jsonl", "\n".join(lines[::-1])).name == probes.name


def test_a_file_in_which_no_user_speaks_is_refused(tmp_path):
    with pytest.raises(BadInputError, match="has a message from the user"):
        load(tmp_path, "bot.jsonl", '[{"role": "assistant", "content": "Hi"}]')
