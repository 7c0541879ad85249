import pytest


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/battles", b" " * (16 * 2**20 + 1), 413, "over the limit"),
        ("/battles", b"[" * 100_000, 400, "recursion limit"),
        ("/submit", b"a=1&" * 101, 400, "over 100 fields"),
    ],
    ids=["size", "nesting", "fields"],
)
def test_a_body_over_a_limit_is_refused_by_its_name(gateway, path, body, status, message):
    answer = gateway.post(path, content=body)
    assert (answer.status_code, message in answer.text) == (status, True)
