"""Preflight's server-side dry run, and the ways of logging in."""

import pytest

from greenroom.errors import BadInputError, GreenroomError, TransientError
from greenroom.pipeline.preflight.check import check_submission
from greenroom.settings import Settings
from greenroom.submission.submission import Submission
from greenroom.targets.kubernetes import manifests
from tests.targets.specs import kubernetes


@pytest.fixture
def check(cluster, tiny_model, tiny_reward_model, tiny_judge, tmp_path_factory):
    def run(store=None, **target):
        settings = Settings(
            store=store or {"type": "s3", "bucket": "models"},
            target={"type": "kubernetes", "volume_claims": {str(tmp_path_factory.getbasetemp()): "models"}}
            | target,
            evaluation={"judge": str(tiny_judge)},
        )
        typed = {
            "model_repo": str(tiny_model),
            "reward_model": str(tiny_reward_model),
            "generation_params": {"stopping_words": ["'\\n',", "'</s>',", "$(HOME)"]},
        }
        check_submission(Submission.from_typed(typed), settings)

    return run


def test_every_setting_gives_objects_that_the_server_accepts_and_nothing_is_created(cluster, check):
    check(
        gpu_type="h100",
        replicas=2,
        reward_gpu=True,
        min_gpus=2,
        node_selector={"gpu": True, "generation": 9},
        tolerations=[
            {"key": "spot", "operator": "Exists"},
            {"key": "tier", "value": 1, "effect": "NoExecute"},
        ],
        labels={"team": "chat"},
        environment={"HTTPS_PROXY": "http://proxy:3128"},
        resources={"engine": {"memory": "64Gi"}, "job": {"cpu": 16}},
    )
    assert cluster.contents() == set()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"labels": {"team": "chat & more"}}, 'metadata.labels: Invalid value: "chat & more"'),
        ({"resources": {"front": {"memory": "lots"}}}, "InferenceService .*limits.memory"),
        ({"gpu_memory_gb": 2}, "does not fit"),
        ({"node_selector": {"pool": "none"}}, "Set target.gpu_type"),
        ({"volume_claims": {}}, "cannot read the folder .*tiny-chat"),
        ({"store": {"type": "folder"}}, "Set store.type to s3"),
    ],
)
def test_what_would_fail_after_packaging_is_refused_now(check, settings, words):
    with pytest.raises(BadInputError, match=words):
        check(**settings)


def test_a_mistyped_field_would_not_pass(check, monkeypatch):
    monkeypatch.setattr(manifests, "_probes", lambda *_: {"readynessProbe": {}})
    with pytest.raises(BadInputError, match=r"unknown field .*readynessProbe"):
        check()


def test_a_prefect_server_on_loopback_is_out_of_a_jobs_reach(check, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", "http://127.0.0.1:4200/api")
    with pytest.raises(BadInputError, match=r"Set target\.prefect_api_url"):
        check()
    check(prefect_api_url="http://10.1.2.3:4200/api")


def test_a_run_that_has_no_key_for_its_service_is_refused_before_packaging(check, monkeypatch):
    monkeypatch.delenv("GREENROOM_API_KEY")
    monkeypatch.setenv("PREFECT_API_URL", "http://prefect-server.greenroom:4200/api")
    with pytest.raises(BadInputError, match="Add GREENROOM_API_KEY to the Secret greenroom-tokens"):
        check()


def test_each_way_of_not_getting_in_has_its_own_message(cluster):
    with pytest.raises(GreenroomError, match=r"would not list jobs: .*forbidden.*greenroom doctor"):
        kubernetes(namespace="default").list_resources()
    token = cluster.log_in()
    cluster.kubeconfig.write_text(cluster.kubeconfig.read_text().replace(token, "revoked"))
    with pytest.raises(TransientError, match="does not accept our credentials"):
        kubernetes().list_resources()
    cluster.kubeconfig.write_text(f"users: [{{token: {token}")
    with pytest.raises(BadInputError, match="Set KUBECONFIG") as raised:
        kubernetes().list_resources()
    assert token[-10:] not in str(raised.value)


def test_credentials_can_come_from_prefects_block(cluster, monkeypatch):
    from prefect_kubernetes import KubernetesClusterConfig, KubernetesCredentials

    from greenroom.blocks.sections import block_client

    blocks = {
        "ours": KubernetesCredentials(cluster_config=KubernetesClusterConfig.from_file(cluster.kubeconfig))
    }
    monkeypatch.setattr("greenroom.blocks.sections._named_block", lambda kind, name, setting: blocks[name])
    monkeypatch.setattr("greenroom.system.clients._supplier", block_client)
    cluster.kubeconfig.unlink()
    assert kubernetes(credentials="ours").list_resources() == {}
