"""What a service's pod asks of its callers, and what it holds itself."""

import httpx
import pytest

from greenroom.settings import Settings
from greenroom.storage.artifacts.factory import open_store
from greenroom.submission.generation import Generation
from tests.support.cluster.fixtures import API_KEY, HUB_TOKEN
from tests.support.hub import files_of
from tests.support.seaweed import SECRET_KEY
from tests.targets.specs import SMALL, kubernetes, service_spec, store_artifact


@pytest.fixture
def uri(cluster, bucket, tiny_model):
    cluster.give_keys_of(bucket.server)
    return store_artifact(open_store(Settings(store=bucket.section)), files_of(tiny_model))


def test_it_asks_for_its_key_and_serves_a_private_reward_model_with_no_token(
    cluster, hub, uri, tiny_reward_model
):
    commit = hub.push(
        "secret/reward", files_of(tiny_reward_model) | {"onnx/model.json": b"{}"}, token=HUB_TOKEN
    )
    hub.push("secret/reward", {"config.json": b"a later commit, which is broken"}, token=HUB_TOKEN)
    spec = service_spec(
        uri,
        generation=Generation(best_of=2, max_output_tokens=4),
        reward_model="secret/reward",
        reward_revision=commit,
    )
    url = kubernetes(environment={"HF_ENDPOINT": hub.url}).deploy("m_v1", spec, SMALL).url

    body = {"context": "Hello", "candidates": ["Hi", "No"]}
    with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
        assert [client.post(path, json=body).status_code for path in ("/reward", "/chat")] == [401, 401]
        statuses = [client.get(path).status_code for path in ("/health", "/metrics", "/v1/models")]
        assert statuses == [200, 200, 401]
        answer = client.post("/reward", json=body, headers={"Authorization": f"Bearer {API_KEY}"})
        assert len(answer.json()["scores"]) == 2
    pod = list(cluster.kubelet.pods.values())[-1]
    held = [
        value for c in pod.containers.values() if c.exit_status is None for value in c.environment.values()
    ]
    assert [secret in held for secret in (API_KEY, HUB_TOKEN, SECRET_KEY)] == [True, False, False]
    assert hub.bytes_served("secret/reward", "onnx/model.json") == 0
