import json
import random
from contextlib import suppress

import pytest

from greenroom.errors import BadInputError
from greenroom.formats.yaml import load_yaml, read_mapping
from greenroom.submission.submission import Submission

CLEAN = "model_repo: org/name\ndisplay_name: Café\ngates:\n  max_damage_kl: 0.001\n"
READ = {"model_repo": "org/name", "display_name": "Café", "gates": {"max_damage_kl": 0.001}}


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-32"),
        f"\ufeff{CLEAN}".encode("utf-16-be"),
        f"\ufeff{CLEAN}".encode("utf-32-be"),
        CLEAN.replace("\n", "\r\n\r\n").encode(),
        CLEAN.replace("model_repo", "Model-Repo").encode(),
        json.dumps(READ, indent="\t").encode(),
        f"```yaml\n{CLEAN}```\n".encode(),
        f"// Ours\n\n{json.dumps(READ)}".encode(),
        f"# Ours\n---\n{CLEAN}".encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, data):
    (tmp_path / "f").write_bytes(data)
    assert read_mapping(tmp_path / "f").values == READ


@pytest.mark.parametrize("text", ["no", "on", "0123456", "12e4567", "2026-01-01", "1:30"])
def test_text_that_old_yaml_would_convert_stays_text(text):
    assert load_yaml(f"key: {text}", "f") == {"key": text}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a: 1\nb: 2\nA: 3", "line 3: the key 'A' is given twice"),
        (b"a:\n\tb: 1", "line 2.*Indent with spaces"),
        (b"a: 1\nb: {{message}}", "line 2.*Put quotes"),
        (b"# Ours\nMy submission\n\na: 1", "line 2: 'My submission' is not `key: value`"),
        (b"```\na: 1\na: 2\n```", "line 3: the key 'a' is given twice"),
        (b"a: 1\nb: \0", "line 2: .*zero bytes"),
        (b"---\na: 1\n---\n", "line 3: --- starts a second document"),
        (b"a:1", "space after each colon"),
        (b"a: !!python/object/apply:os.getcwd []", "line 1"),
        ("a: 1\nb: Café".encode("cp1252"), "line 2: this is not UTF-8"),
        (b"a: " + b"[" * 5000, "limit of 20 levels"),
        (b"a: &a 1\nb: [" + b"*a," * 21 + b"]", "limit of 20"),
        (
            b"a: &a " + b"x" * 20_000 + b"\nb: &b [*a,*a,*a,*a]\nc: &c [*b,*b,*b,*b]\nd: [*c,*c]",
            "line 4: its aliases",
        ),
        (b"a: &a [1, *a]", "names no anchor"),
        (b"a: 1\nb: *smiles", "line 2.*starts with \\*"),
        (b"a: [" + b"1," * 400_000 + b"]", "limit of 10,000"),
        (b"#" * 1_000_001, "limit of 1,000,000 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, data, message):
    (tmp_path / "f").write_bytes(data)
    with pytest.raises(BadInputError, match=message):
        read_mapping(tmp_path / "f")


def test_an_alias_stands_for_its_anchor():
    assert load_yaml("a: &x [&y 1]\nb: *x\nc: *y", "f") == {"a": [1], "b": [1], "c": 1}


def test_any_json_reads_as_json_does(tmp_path):
    rng = random.Random(0)
    for _ in range(100):
        text = "".join(rng.choices("ab \n\t'\"\\{}:#é😀", k=8))
        document = {
            "text": text,
            "number": rng.random() * 10 ** rng.randint(-9, 20),
            "list": [None, True, -3],
        }
        (tmp_path / "f").write_text(json.dumps(document, ensure_ascii=rng.random() < 0.5))
        assert read_mapping(tmp_path / "f").values == document


def test_any_text_is_read_or_refused_and_never_crashes():
    rng, read = random.Random(0), 0
    pieces = [
        *"ab1 \n\t'\"\\{}[]:#-&*!|>?,%\x07",
        "!!int ",
        "!!set ",
        "!!timestamp ",
        "!!bool ",
        "<<: ",
        ": ",
    ]
    for _ in range(3000):
        with suppress(BadInputError):
            load_yaml("".join(rng.choices(pieces, k=rng.randint(1, 10))), "f")
            read += 1
    assert 100 < read < 2900


def test_a_decimal_keeps_its_spelling_where_it_is_text_and_is_a_number_elsewhere():
    text = "model_repo: a/b\nrevision: 1.10\nsubfolder: 1e-5\ngates: {max_damage_kl: 1e-3}"
    read = Submission.from_typed(load_yaml(text, "The file"))
    assert (read.revision, read.subfolder, read.gates.max_damage_kl) == ("1.10", "1e-5", 0.001)


def test_a_no_break_space_is_named():
    with pytest.raises(BadInputError, match="Line 1 has no-break spaces"):
        load_yaml("model_repo:\N{NO-BREAK SPACE}a/b\nprofile: s0", "The file")
