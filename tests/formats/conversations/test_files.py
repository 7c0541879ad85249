import csv
import io
import json
import random

import pytest

from greenroom.errors import BadInputError
from greenroom.formats.conversations.conversation import Conversation, Message
from greenroom.formats.conversations.files import read_conversations, read_stored_replies
from tests.support.requirements import shared_data


def chat(*texts, bot_name="Bot", user_name="User", **settings):
    history = [Message(sender=(user_name, bot_name)[i % 2], message=text) for i, text in enumerate(texts)]
    return Conversation(chat_history=history, bot_name=bot_name, user_name=user_name, **settings)


CHATS = [chat("Hello, café!", 'Say "hi";\nthen go.', "42", memory="Be kind."), chat("Why?")]


def turns(conversation, sender, text, system, user, bot):
    said = [
        {sender: bot if conversation.is_from_bot(m) else user, text: m.message}
        for m in conversation.chat_history
    ]
    return [{sender: system, text: conversation.memory}, *said]


def openai(conversation):
    return {"messages": turns(conversation, "role", "content", "system", "user", "assistant")}


def sharegpt(conversation):
    return {"id": 7, "conversations": turns(conversation, "from", "value", "system", "human", "gpt")}


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def table(rows, separator=","):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows(rows)
    return out.getvalue()


def message_rows(chats):
    rows = [[i, c.memory, m.sender, m.message] for i, c in enumerate(chats) for m in c.chat_history]
    return [["Conversation ID", "Memory", "Sender", "Message"], *rows]


FORMS = {
    "ours": lambda chats: lines(c.model_dump() for c in chats),
    "openai": lambda chats: lines(map(openai, chats)),
    "bare messages": lambda chats: lines(openai(c)["messages"] for c in chats),
    "sharegpt": lambda chats: lines(map(sharegpt, chats)),
    "array": lambda chats: json.dumps([sharegpt(c) for c in chats], indent=2),
    "pretty objects": lambda chats: "\n".join(c.model_dump_json(indent=1) for c in chats),
    "fenced": lambda chats: f"```json\n// Our chats\n{lines(map(openai, chats))}```",
    "fenced rows": lambda chats: f"```csv\n{table(message_rows(chats))}```",
    "pandas": lambda chats: table([["", "messages"], *([0, openai(c)["messages"]] for c in chats)]),
    "message rows": lambda chats: table(message_rows(chats)),
    "semicolons": lambda chats: "sep=;\n" + table(message_rows(chats), ";"),
    "titled tabs": lambda chats: "Our chats\n\n" + table(message_rows(chats), "\t"),
    "conversation rows": lambda chats: table(
        [["messages"], *([json.dumps(openai(c)["messages"])] for c in chats)]
    ),
}


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", newline="\n"):
        (tmp_path / "chats").write_text(text, encoding=encoding, newline=newline)
        return read_conversations(tmp_path / "chats")

    return read


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_every_form_reads_alike(read, form, encoding, newline):
    assert read(f"\n{FORMS[form](CHATS)}\n \n", encoding, newline) == CHATS


@pytest.mark.parametrize("form", FORMS)
def test_any_text_survives(read, form):
    rng = random.Random(0)

    def text():
        return "a" + "".join(rng.choices("ab ,;|\t\n\"'\\{}[]é🙂\u2028\x85", k=rng.randrange(12))) + "z"

    for _ in range(20):
        chats = [chat(*(text() for _ in range(rng.randint(1, 4))), memory=text()) for _ in range(3)]
        assert read(FORMS[form](chats)) == chats


@pytest.mark.parametrize("form", FORMS)
def test_a_damaged_file_is_read_or_refused_with_its_name(read, form):
    rng, text = random.Random(1), FORMS[form](CHATS)
    for _ in range(150):
        at = rng.randrange(len(text))
        try:
            assert read(
                text[:at] + rng.choice(['"', "[", "]", "{", ",", "\n", ""]) + text[at + rng.randrange(40) :]
            )
        except BadInputError as error:
            assert "chats" in str(error)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("role,text\n\uff35ser,Hi\nBot:,Yes\n", [chat("Hi", "Yes")]),
        ('[{"role": "pirate", "messages": [{"role": "user", "content": "Hi"}]}]', [chat("Hi")]),
        ("Message\nHi\nBye\n", [chat("Hi"), chat("Bye")]),
        ("botName,User Name,text\nAda,Sam,Hi\n", [chat("Hi", bot_name="Ada", user_name="Sam")]),
        ("role,content\nUSER,Hi\n,\nAssistant,Yes\n", [chat("Hi", "Yes")]),
        (
            "id,role,text\n1,user,Hi\n,bot,Yes\nid,role,text\n2,user,No\n1,user,So\n",
            [chat("Hi", "Yes", "So"), chat("No")],
        ),
        (
            '[{"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "image_url"}]}]',
            [chat("Hi")],
        ),
        (
            '[{"role":"user","content":"Hi"},{"role":"assistant","tool_calls":[]},{"role":"tool","content":"1"}]',
            [chat("Hi")],
        ),
        (
            '{"system": "Be kind.", "conversations": [{"from": "human", "value": 1.50}]}',
            [chat("1.50", memory="Be kind.")],
        ),
        ('{"memory": null, "chat_history": [{"sender": "user", "message": "Hi \\ud83d"}]}', [chat("Hi ?")]),
    ],
)
def test_files_as_people_make_them(read, text, expected):
    assert read(text) == expected


GOOD = '{"messages": [{"role": "user", "content": "Hi"}]}\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no conversations"),
        ("[]", "has no conversations"),
        ("sender,message\n", "has no conversations"),
        (GOOD + "\n" + GOOD[:-3] + "\n" + GOOD, "line 3: this is not valid JSON"),
        ("[\n" + GOOD, "line 2: the array is never closed"),
        (
            "[\n" + GOOD + ',\n{"title": "x"}]',
            "line 4: a conversation needs the key chat_history, .* has title",
        ),
        (GOOD + "null", "line 2: a conversation should be a JSON object"),
        ('{"messages": "Hi"}', "messages should be a list"),
        ('{"messages": []}', "no message from the user or the bot"),
        ('{"messages": [{"role": "user"}]}', "message 1 needs the keys"),
        ('{"messages": [{"role": "user", "content": {}}]}', "message 1 should be text"),
        (GOOD.replace("user", "Ada"), "message 1 is from 'Ada', who is neither"),
        ('{"bot_name": "User", "messages": []}', "both 'User'"),
        pytest.param("[" * 100_000, "limit of 200 levels", id="deep"),
        pytest.param(
            '{"messages": ' + "[" * 200 + "]" * 200 + "}", "limit of 200 levels", id="just too deep"
        ),
        (GOOD + '{"messages": [], "messages": []}', "line 2: the key 'messages' is given twice"),
        (
            '{"messages": [{"role": "user", "text": "a", "Text": "b"}]}',
            "line 1: the key 'Text' is given twice",
        ),
        ("role,text\nuser,Hi\nAda,Yes\n", "line 3: message 2 is from 'Ada'"),
        ("id,role,text\n1,user,Hi\n2,bot,Yes\n", "every row has an id of its own"),
        ("name,age\nAda,36\n", "neither JSON nor CSV with a header"),
        ("message,Message\na,b\n", "line 1: the column message is there twice"),
        ('role,text\nuser,"a\nb"\nuser,Hi, there\n', "line 4: this row has 3 cells"),
        ('role,text\nuser,"Hi\nbot,Yes\n', "line 2: this is not valid CSV"),
        ("chat_history\n\nHi\n", "line 3: the cell chat_history should hold a JSON list"),
    ],
)
def test_a_refusal_names_the_line_and_the_cause(read, text, message):
    with pytest.raises(BadInputError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_CONVERSATIONS", "line 3: the limit is 2"), ("MAX_BYTES", "limit of 2")]
)
def test_limits(read, monkeypatch, limit, message):
    monkeypatch.setattr(f"greenroom.formats.conversations.files.{limit}", 2)
    with pytest.raises(BadInputError, match=message):
        read(GOOD * 3)


def test_a_name_is_the_same_however_its_accent_is_encoded(read):
    [found] = read("user_name,sender,message\nZo\u00eb,Zoe\u0308,Hi\n")
    assert found.chat_history[0].sender == "Zo\u00eb"


def test_columns_that_are_left_out_are_named(read, caplog):
    assert read("topic,role,text\nsea,user,Hi\n") == [chat("Hi")]
    assert "left out: topic" in caplog.text


def test_a_public_data_set_reads_as_it_is():
    path = shared_data("persona_chats.jsonl")
    assert read_conversations(path) == [
        Conversation.model_validate_json(line) for line in path.read_bytes().splitlines()
    ]


def read_replies(tmp_path, text, encoding="utf-8"):
    (tmp_path / "replies.jsonl").write_bytes(text.encode(encoding))
    return read_stored_replies(tmp_path / "replies.jsonl")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        '{"context": "Hé", "reply": "42", "safe": true}\r\n\r\n',
        '[\n {"Context": "Hé",\n  "Response": 42}\n]',
        '{"context": ["Hello.", "Hé"], "reply": "42"}',
        '{"context": [{"role": "user", "content": "Hé"}], "reply": "42"}',
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(text, encoding, tmp_path):
    assert read_replies(tmp_path, text, encoding) == [("Hé", "42")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("[]", "has no replies"),
        ("context,reply\na,b", "is not JSON"),
        ('{"reply": "a"}\n{"text": "b"}', "line 2: there is no key reply, only text"),
        ('{"reply": "a"}\n\n{"reply": ["b"]}', "line 3: reply should be text"),
        ('{"reply": "a"}\n{"reply": "b', "line 2: this is not valid JSON"),
    ],
)
def test_a_refusal_of_replies_names_the_line_and_the_cause(text, message, tmp_path):
    with pytest.raises(BadInputError, match=message):
        read_replies(tmp_path, text)
