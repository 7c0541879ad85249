"""The store through prefect-aws's blocks: no process here has S3 keys, or a Hub token, in its environment."""

import json
import subprocess
import sys

import pytest

from greenroom.models.hub.mirror import tag_of
from greenroom.serving.spec import DEFAULT_REWARD_MODEL
from greenroom.storage.artifacts.artifact import Artifact
from greenroom.storage.registry.platform import last_seen
from tests.support.hub import files_of
from tests.support.platform import Platform
from tests.support.records import deployed
from tests.support.seaweed import ACCESS_KEY, SECRET_KEY, new_bucket

pytestmark = pytest.mark.slow

_FIRST_RUNS = """
import json, sys
from pathlib import Path
from prefect_aws import MinIOCredentials, S3Bucket
from pydantic import SecretStr
from greenroom.blocks import HubBlock
from greenroom.blocks.platform import save_blocks
from greenroom.errors import BadInputError
from greenroom.flows.package import package
from greenroom.settings.platform_file import read_platform_file

url, bucket, user, password = sys.argv[1:]
platform = read_platform_file(Path("platform.json"))
try:
    save_blocks(platform)
except BadInputError as error:
    refusal = str(error)
keys = MinIOCredentials(
    minio_root_user=user, minio_root_password=password, aws_client_parameters={"endpoint_url": url}
)
# A block that is not valid, which saving must replace, and whose token it must keep.
HubBlock.model_construct(preflight_deadline=-1, token=SecretStr("writer")).save("default")
S3Bucket(bucket_name=bucket, bucket_folder="team/", credentials=keys).save("models")
save_blocks(platform)
uris = [package("blocks/model", profile="none") for _ in range(2)]
print(json.dumps([refusal, uris]))
"""


@pytest.fixture
def platform(tmp_path, hub, tiny_reward_model):
    hub.push(DEFAULT_REWARD_MODEL, files_of(tiny_reward_model))
    hub.accounts["writer"] = {"name": "vault"}
    platform = Platform(tmp_path, HF_ENDPOINT=hub.url, HF_HOME=str(tmp_path / "hub"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        platform.environment.pop(name, None)
    yield platform
    platform.close()


def test_the_flow_its_job_and_a_command_get_their_client_from_the_block(
    platform, seaweed, hub, model_files, tiny_judge
):
    bucket, commit = new_bucket(seaweed), hub.push("blocks/model", model_files)
    sections = {
        "store": {"type": "s3", "bucket_block": "models"},
        "hub": {"mirror_namespace": "vault"},
        "evaluation": {"judge": str(tiny_judge)},
        "target": {"shared_memory": str(platform.shared_memory)},
    }
    (platform.folder / "platform.json").write_text(json.dumps(sections))
    with platform.one_server() as api:
        ran = subprocess.run(
            [sys.executable, "-c", _FIRST_RUNS, seaweed.url, bucket.name, ACCESS_KEY, SECRET_KEY],
            env=platform.environment | {"PREFECT_API_URL": api},
            cwd=platform.folder,
            capture_output=True,
            text=True,
        )
        assert ran.returncode == 0, ran.stderr
        refusal, (uri, again) = json.loads(ran.stdout)
        assert "s3-bucket/models, which Prefect does not have" in refusal
        assert uri == again and uri.startswith(f"s3://{bucket.name}/team/greenroom/artifacts/")
        assert "Finished in state Cached" in ran.stderr and "| ERROR" not in ran.stderr, ran.stderr
        stored = bucket.keys()
        assert [key for key in stored if key.startswith("team/greenroom/results/")]
        assert list(hub.repos["vault/blocks.model"].tags) == [tag_of(commit)]

        registry = platform.registry()
        settings = last_seen(registry).settings
        assert settings.store.endpoint_url == seaweed.url and SECRET_KEY not in settings.model_dump_json()
        [weights] = {key.split("/")[3] for key in stored if "/weights/" in key}
        [cached] = platform.json("gc", "--dry-run")["entries"]
        assert (cached["weights_key"], cached["model"]) == (weights, "blocks/model none")
        artifact = Artifact(uri=uri, bytes=0, key=uri.rpartition("/")[2], weights_key=weights)
        platform.run("teardown", deployed(registry, artifact=artifact, settings=settings).submission_id)
    stored = bucket.keys()
    assert {key.split("/")[2] for key in stored} <= {"results", "digests"}
