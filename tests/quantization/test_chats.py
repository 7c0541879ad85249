import itertools
import json

import pytest
import transformers

from greenroom.quantization import chats
from tests.support.tiny_models import CHATML, make_chat_model

CHAT = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hello"}]
WHOLE = "<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n"
IN_PARTS = CHATML.replace("message['content']", "message['content'] | map(attribute='text') | join")
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHATML


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (CHATML, WHOLE),
        (NO_SYSTEM, "<|im_start|>user\nBe kind.\n\nHello<|im_end|>\n"),
        (IN_PARTS, WHOLE),
        ("Today is {{ strftime_now('%d %b %Y') }}" + CHATML, "Today is 15 Jan 2025" + WHOLE),
        ("chatml", "System: Be kind.\nUser: Hello"),
        (None, "System: Be kind.\nUser: Hello"),
        ("{{ raise_exception('never') }}", "System: Be kind.\nUser: Hello"),
    ],
)
def test_a_chat_takes_the_form_that_the_model_accepts(tmp_path, template, text):
    folder = make_chat_model(tmp_path, chat_template=template)

    (tokens,) = chats.tokenize(folder, [CHAT], max_tokens=200)

    assert transformers.AutoTokenizer.from_pretrained(folder).decode(tokens) == text


def test_chats_are_cut_to_the_models_context_and_limited_in_number(tmp_path):
    folder = make_chat_model(tmp_path, max_position_embeddings=16)

    sequences = chats.calibration_tokens(folder, [CHAT] * (chats.MAX_CALIBRATION_CHATS + 1))

    assert [len(tokens) for tokens in sequences] == [16] * chats.MAX_CALIBRATION_CHATS


def test_damage_is_measured_on_text_that_calibration_never_sees():
    calibration, damage = (
        {message["content"] for chat in text for message in chat}
        for text in (chats.calibration_chats(), chats.damage_chats())
    )

    assert len(chats.damage_chats()) == chats.MAX_DAMAGE_CHATS
    assert not damage & calibration


def asking(question, persona="Be kind."):
    return [{"role": "system", "content": persona}, {"role": "user", "content": question}]


def counted_texts(folder, conversations):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    found = chats.damage_tokens(folder, conversations)
    assert max(len(each.tokens) for each in found) <= 128
    return [tokenizer.decode(each.tokens[-each.counted :]) for each in found]


@pytest.mark.parametrize("persona", ["Be kind.", "A persona that all share. " * 100])
def test_what_chats_share_at_their_start_neither_counts_nor_crowds_out_their_own_text(tiny_model, persona):
    questions = ["Why?", "Où est le café ?", "你好"]

    found = counted_texts(tiny_model, [asking(question, persona) for question in questions])

    assert found == [f"{question}<|im_end|>\n" for question in questions]


def test_a_chat_that_another_begins_with_still_has_a_token_that_counts(tiny_model):
    longer = [*CHAT, {"role": "assistant", "content": "Hi"}]

    assert counted_texts(tiny_model, [CHAT, longer]) == ["\n", "<|im_start|>assistant\nHi<|im_end|>\n"]


def test_a_teams_text_is_bounded_however_long_its_data_and_keeps_each_chats_end():
    def long_chat(number):
        return asking("word " * 10_000, "trait " * 10_000) + asking("word " * 10_000 + str(number))[1:] * 50

    text = chats.DamageText.from_data(map(long_chat, itertools.count()))

    assert [chat[-1]["content"].split()[-1] for chat in text.chats] == list(map(str, range(120)))
    assert len(json.dumps(text.chats)) < 400_000
    assert "word" not in repr(text) + text.name


@pytest.mark.parametrize(
    ("different", "words", "is_private"), [(0, 20, False), (11, 20, False), (12, 1, False), (12, 20, True)]
)
def test_too_few_or_too_short_chats_give_way_to_ours(different, words, is_private, caplog):
    text = chats.DamageText.from_data(
        [asking("Question " * words + str(number)) for number in range(different)] * 3
    )

    assert (text.is_private, len(text.chats)) == (is_private, 12 if is_private else 120)
    assert ("fewer than 12" in caplog.text) != is_private
