import pytest

from greenroom.errors import BadInputError
from greenroom.formats.conversations.files import read_stored_replies


def read(tmp_path, text, encoding="utf-8"):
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
    assert read(tmp_path, text, encoding) == [("Hé", "42")]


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
def test_a_refusal_names_the_line_and_the_cause(text, message, tmp_path):
    with pytest.raises(BadInputError, match=message):
        read(tmp_path, text)
