import pytest

from greenroom.errors import BadInputError
from greenroom.formats.schema import parse
from greenroom.settings.store import StoreSettings


def s3(**fields):
    return parse(StoreSettings, {"type": "s3", "bucket": "models", **fields}, "store")


@pytest.mark.parametrize(
    ("key", "typed", "kept"),
    [
        ("bucket", " s3://models/", "models"),
        ("prefix", "/team/greenroom/", "team/greenroom"),
        ("endpoint_url", "http://127.0.0.1:8333/", "http://127.0.0.1:8333"),
        ("endpoint_url", "", None),
        ("credentials", "prod", "aws-credentials/prod"),
        ("credentials", "minio-credentials/prod", "minio-credentials/prod"),
        ("credentials", "{{ prefect.blocks.aws-credentials.prod }}", "aws-credentials/prod"),
    ],
)
def test_values_are_taken_as_people_paste_them(key, typed, kept):
    assert getattr(s3(**{key: typed}), key) == kept


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"bucket": None}, "needs a bucket"),
        ({"bucket": "models/team"}, "A folder goes in `prefix`"),
        ({"type": "folder"}, "Add `type: s3`"),
        ({"path": "team"}, "goes in `prefix`"),
        ({"prefix": "/"}, "Greenroom's alone"),
        ({"prefix": "a/../b"}, "Greenroom's alone"),
        ({"endpoint_url": "minio:9000"}, "should read like https://"),
        ({"endpoint_url": "http://key:sesame@minio"}, "must not hold keys"),
        ({"aws_secret_access_key": "sesame"}, "Keys go in AWS_ACCESS_KEY_ID"),
        ({"credentials": "KEY:sesame"}, "should name a Prefect block"),
        ({"credentials": {"key": "sesame"}}, "should name a Prefect block"),
        ({"bucket_block": "models"}, "Leave those two out"),
    ],
)
def test_a_mistake_is_named_and_a_secret_is_not(fields, message):
    with pytest.raises(BadInputError, match=message) as refusal:
        s3(**fields)
    assert "sesame" not in str(refusal.value)


def test_a_record_keeps_the_place_that_the_environment_gave(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    resolved = s3().resolved()
    assert (resolved.endpoint_url, resolved.region, resolved.path) == (
        "http://127.0.0.1:1",
        "eu-west-1",
        None,
    )
    assert s3(region="us-east-2").resolved().region == "us-east-2"
