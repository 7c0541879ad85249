import random

import pytest

from greenroom.settings import Settings
from greenroom.storage.artifacts.s3 import transfers
from tests.support.faulty_s3 import FaultyS3

# The least that S3 allows.
PART = 5 << 20


@pytest.fixture
def proxy(seaweed, monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    with FaultyS3(seaweed.url) as server:
        yield server


@pytest.fixture
def settings(bucket, proxy, monkeypatch):
    monkeypatch.setattr(transfers, "PART_BYTES", PART)
    monkeypatch.setattr(transfers, "COPY_PART_BYTES", PART)
    return Settings(store=bucket.section | {"endpoint_url": proxy.url})


@pytest.fixture
def shard(tmp_path):
    """A file of three parts."""
    (tmp_path / "shard").write_bytes(random.Random(0).randbytes(2 * PART + 1234))
    return tmp_path / "shard"
