import json
import random

import pytest

from greenroom.evaluation.endpoint import NoReplyError, StreamReader, completion_answer


def event(content=None, finish_reason=None, **delta):
    choice = {"delta": {"content": content, **delta}, "finish_reason": finish_reason}
    return f"data: {json.dumps({'choices': [choice]}, ensure_ascii=False)}\r\n\r\n".encode()


def read(*pieces):
    """The nth piece arrives after n seconds."""
    stream = StreamReader()
    for second, piece in enumerate(pieces, 1):
        stream.feed(piece, second)
    return stream.answer(len(pieces))


def test_tokens_are_timed_from_the_first_that_has_text():
    answer = read(
        event("", role="assistant"),
        b": ping\n\n",
        event("Hel"),
        event("lo"),
        event("!"),
        event(None, "length"),
    )
    assert (answer.reply, answer.first_token_at, answer.inter_token, answer.is_cut_off) == (
        "Hello!",
        3,
        1,
        True,
    )


def test_the_servers_count_of_tokens_comes_before_the_count_of_events():
    usage = b'data: {"choices": [], "usage": {"completion_tokens": 5}}\n\ndata: [DONE]'
    assert read(event("One"), event(" two three four five"), usage).inter_token == 0.25


def test_reasoning_is_timed_but_is_no_reply():
    answer = read(event(reasoning_content="Hmm"), event("Yes.", "stop"))
    assert (answer.reply, answer.first_token_at) == ("Yes.", 1)


def test_a_reply_in_one_piece_has_no_time_between_tokens():
    assert read(event("All at once.", "stop")).inter_token is None


def test_a_stream_reads_the_same_wherever_it_is_cut():
    whole, rng = event("Grüß ") + event("dich 🙂\u2028", "stop") + b"data: [DONE]\n\n", random.Random(0)
    for _ in range(100):
        cuts = sorted(rng.sample(range(len(whole)), 5))
        pieces = [whole[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert read(*pieces).reply == "Grüß dich 🙂\u2028"


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (event("Hello"), "ended before the reply did"),
        (event("Hello") + b'data: {"error": {"message": "out of memory"}}\n\n', "out of memory"),
        (b"data: [DONE]\n\n", "an empty reply"),
        *(
            (b"data: " + junk + b"\n\n", "broke off")
            for junk in (b"<html>", b"[]", b'{"choices": [1]}', b"\xff")
        ),
        (event(5, "stop"), "broke off"),
    ],
)
def test_a_broken_stream_is_a_failure(data, error):
    with pytest.raises(NoReplyError, match=error):
        read(data)


@pytest.mark.parametrize(
    "body", [b"", b"[]", b'{"choices": []}', b'{"choices": [{"message": {"content": 5}}]}']
)
def test_what_is_no_completion_is_a_failure(body):
    with pytest.raises(NoReplyError, match="no chat completion"):
        completion_answer(body)
