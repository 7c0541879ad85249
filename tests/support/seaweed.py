"""A real S3 server: SeaweedFS, started once for the test run. It checks signatures.

For its first 15 s it holds up the first write to a new bucket.
"""

import os
import socket
import subprocess
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest

from tests.support.requirements import program

ACCESS_KEY, SECRET_KEY = "greenroom-tests", "not-a-real-secret"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


@dataclass
class Seaweed:
    url: str

    @property
    def environment(self):
        return {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}

    @cached_property
    def client(self):
        import boto3
        from botocore.config import Config

        config = Config(request_checksum_calculation="when_required", retries={"total_max_attempts": 1})
        return boto3.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1").client(
            "s3", endpoint_url=self.url, config=config
        )


@dataclass
class Bucket:
    """A name that no one has used. The bucket is not created: Greenroom does that."""

    server: Seaweed
    name: str

    @property
    def section(self):
        """The `store` section of a platform file."""
        return {"type": "s3", "bucket": self.name, "endpoint_url": self.server.url}

    def keys(self):
        pages = self.server.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return sorted(entry["Key"] for page in pages for entry in page.get("Contents", ()))

    def unfinished_uploads(self):
        return [
            u["Key"] for u in self.server.client.list_multipart_uploads(Bucket=self.name).get("Uploads", ())
        ]


@contextmanager
def running_seaweed(folder):
    parts = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(parts, free_ports(len(parts)), strict=True))
    server, log = Seaweed(f"http://127.0.0.1:{ports['-s3.port']}"), folder / "weed.log"
    command = [
        *(program("weed"), "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"),
        *("-s3.port.iceberg=0", "-master.telemetry=false", "-master.volumeSizeLimitMB=1024"),
        *(
            "-volume.max=500",
            "-volume.minFreeSpace=0",
        ),
        *(f"{flag}={port}" for flag, port in ports.items()),
    ]
    # Each bucket has volumes of its own, by default seven.
    environment = os.environ | server.environment | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
    with (
        log.open("wb") as output,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output) as process,
    ):
        try:
            _wait_until_writable(server, process, log)
            yield server
        finally:
            process.kill()
            for port in ports.values():
                for left in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    left.unlink()


def _wait_until_writable(server, process, log):
    from botocore.exceptions import BotoCoreError, ClientError

    end = time.monotonic() + 120
    while True:
        with suppress(BotoCoreError, ClientError):
            server.client.create_bucket(Bucket="ready")
        with suppress(BotoCoreError, ClientError):
            server.client.put_object(Bucket="ready", Key="ready", Body=b"ready" * 1000)
            return
        assert process.poll() is None and time.monotonic() < end, log.read_text()[-3000:]
        time.sleep(0.1)


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    with running_seaweed(tmp_path_factory.mktemp("seaweed")) as server:
        yield server


def new_bucket(server):
    return Bucket(server, f"test-{uuid.uuid4().hex[:12]}")


@pytest.fixture
def bucket(seaweed, monkeypatch):
    """A fresh bucket, with the server's keys in the environment."""
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    for name, value in seaweed.environment.items():
        monkeypatch.setenv(name, value)
    return new_bucket(seaweed)
