import httpx
import pytest

from greenroom.errors import DeadlineError, GreenroomError, TransientError
from greenroom.pipeline.lifecycle import service as lifecycle
from greenroom.pipeline.lifecycle.reaper import reap
from greenroom.settings import Settings
from greenroom.storage.artifacts.factory import open_store
from greenroom.storage.registry.platform import LastSeen, note_blocks
from greenroom.targets import vllm
from greenroom.targets.base import OwnerResources
from greenroom.targets.kubernetes import objects
from tests.support.cluster.control_plane import CORE, NAMESPACE, SERVICES
from tests.support.cluster.kserve import DOWNLOAD, INITIALIZER
from tests.support.cluster.kubelet import GPU_NAME
from tests.support.cluster.proxy import faulty_proxy
from tests.support.faulty_s3 import FaultyS3, s3_error
from tests.support.records import deployed, stored_artifact
from tests.targets.specs import SMALL, kubernetes, service_spec, store_artifact
from tests.targets.vllm_logs import FAILED_START, NO_CACHE

READY = {"conditions": [{"type": "Ready", "status": "True"}], "address": {"url": "http://127.0.0.1:1"}}


def deploy(owner="m_v1", **settings):
    return kubernetes(**settings).deploy(owner, service_spec(), SMALL)


def test_a_leftover_of_the_same_name_is_replaced_and_v10_outlives_v1(cluster):
    cluster.without_models()
    leftover, other = deploy(), deploy("m_v10")
    service = deploy()
    assert httpx.get(service.url).is_success
    with pytest.raises(httpx.ConnectError):
        httpx.get(leftover.url)

    kubernetes(installation="another").remove("m_v10")
    kubernetes().remove("m_v1")
    assert all("m-v10" in name for name in cluster.contents())
    assert httpx.get(other.url).is_success
    assert (list(kubernetes().list_resources()), kubernetes(installation="another").list_resources()) == (
        ["m_v10"],
        {},
    )


def test_a_namesake_that_is_not_ours_is_left_alone(cluster):
    cluster.kserve.forced_status = READY
    metadata = {"name": "m-v1", "namespace": NAMESPACE}
    theirs = {"apiVersion": "serving.kserve.io/v1beta1", "kind": "InferenceService", "metadata": metadata}
    cluster.plane.create(theirs | {"spec": {"predictor": {}}})
    with pytest.raises(
        GreenroomError, match="InferenceService named m-v1 that this installation did not create"
    ):
        deploy()
    assert cluster.contents() == {"inferenceservices/m-v1"}


def test_a_ready_that_no_pod_of_ours_bears_out_is_stale(cluster):
    cluster.kserve.forced_status = READY
    with pytest.raises(DeadlineError, match="the service of m_v1 to be ready"):
        deploy(deploy_deadline=1)


def test_it_outlasts_a_lost_answer_dropped_watches_an_outage_and_an_expired_token(
    cluster, gate, meanwhile, monkeypatch
):
    monkeypatch.setattr(objects, "_SECONDS_BETWEEN_CHECKS", 3600)  # So only a watch can wake it.
    with faulty_proxy(cluster.plane) as proxy:
        first_token, proxy.answers_to_lose, proxy.watches_to_drop = cluster.log_in(proxy.url), 1, 4
        service = meanwhile(deploy)
        service.until(lambda: cluster.plane.names(f"{CORE}/pods") and not proxy.watches_to_drop)
        proxy.is_down = True
        service.until(lambda: 503 in proxy.statuses)
        cluster.log_in(proxy.url)
        proxy.expired_tokens.add(first_token)
        proxy.is_down = False
        service.until(lambda: 401 in proxy.statuses)
        gate.touch()
        assert httpx.get(service.result().url).is_success
        assert 409 in proxy.statuses


@pytest.mark.parametrize(
    ("settings", "front", "kind", "words"),
    [
        (
            {"vllm_image": "absent"},
            None,
            GreenroomError,
            "kserve-container .* ImagePullBackOff.*target.vllm_image",
        ),
        (
            {},
            "print('The Hub is down.'); exit(75)",
            TransientError,
            "transformer-container .*\n  The Hub is down.",
        ),
        (
            {"resources": {"front": {"memory": "50Mi"}}},
            "import time; print('Loading', flush=True); x = b'x' * 10**8; time.sleep(60)",
            GreenroomError,
            r"\(OOMKilled\). Raise target.resources.front.memory. Its last lines:\n  Loading",
        ),
    ],
    ids=["image", "outage", "memory"],
)
def test_what_waiting_will_not_heal_fails_at_once_and_leaves_nothing(cluster, settings, front, kind, words):
    cluster.without_models()
    if front:
        cluster.kubelet.images["greenroom:latest"] = front
    with pytest.raises(kind, match=words) as raised:
        deploy(**settings)
    assert raised.type is kind
    assert cluster.contents() == set()


def test_a_vllm_that_fails_is_quoted_and_its_log_outlives_its_pod(cluster, home):
    cluster.without_models()
    cluster.kubelet.images[vllm.IMAGE] = f"print({FAILED_START!r}); exit(1)"
    with pytest.raises(GreenroomError, match=rf"(?s)EngineCore raised.*{NO_CACHE}\n.*logs m_v1 --service$"):
        deploy()
    assert cluster.contents() == set()
    assert f" kserve-container\n{FAILED_START}" in kubernetes().service_log("m_v1")
    assert kubernetes().service_log("m_v10") == ""


@pytest.mark.parametrize(
    ("request_line", "effect", "kind", "words"),
    [
        (
            "HEAD",
            s3_error(403, "AccessDenied"),
            GreenroomError,
            "403.*the Secret that target.service_account lists",
        ),
        ("GET .*config.json", s3_error(503, "SlowDown"), TransientError, "SlowDown"),
        ("HEAD", "drop", TransientError, "Connection was closed"),
    ],
    ids=["keys", "busy", "down"],
)
def test_kserves_own_download_is_tried_again_only_after_an_outage(
    cluster, bucket, monkeypatch, request_line, effect, kind, words
):
    spec = service_spec(store_artifact(open_store(Settings(store=bucket.section)), {"config.json": b"{}"}))
    cluster.without_models()
    cluster.kubelet.images[INITIALIZER] = DOWNLOAD
    monkeypatch.setitem(cluster.kubelet.environment, "S3_MAX_ATTEMPTS", "0")
    with FaultyS3(bucket.server.url) as s3:
        s3.spoil(request_line, effect)
        cluster.give_keys_of(bucket.server, s3.url)
        with pytest.raises(kind, match=f"(?s)storage-initializer .*{words}") as raised:
            kubernetes().deploy("m_v1", spec, SMALL)
    assert raised.type is kind


def test_a_container_that_another_adds_and_the_namespace_forbids_fails_at_once(cluster, monkeypatch):
    monkeypatch.setattr(objects, "_SECONDS_BETWEEN_CHECKS", 0.1)
    cluster.kserve.initializers_context = None
    with pytest.raises(GreenroomError, match=r'violates PodSecurity.*container "storage-initializer" must'):
        deploy()


@pytest.mark.parametrize("transition", ["InvalidSpec", "BlockedByFailedLoad"])
def test_so_does_what_kserve_gives_up_on(cluster, transition):
    failure = {"reason": "ModelLoadFailed", "message": "no such bucket"}
    cluster.kserve.forced_status = {
        "modelStatus": {"transitionStatus": transition, "lastFailureInfo": failure}
    }
    with pytest.raises(GreenroomError, match=f"{transition}: ModelLoadFailed: no such bucket"):
        deploy()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"min_gpus": 4}, "waits for a node: .*Insufficient nvidia.com/gpu"),
        ({"service_account": "absent"}, 'FailedCreate: .*serviceaccount "absent" not found'),
    ],
    ids=["node", "account"],
)
def test_a_pod_that_is_held_up_is_said_to_be_and_why(
    cluster, meanwhile, caplog, monkeypatch, settings, words
):
    monkeypatch.setattr(objects, "_SECONDS_BETWEEN_CHECKS", 0.1)
    caplog.set_level("INFO", "greenroom")
    service = meanwhile(deploy, **settings)
    service.until(lambda: "waits for a node" in caplog.text or "held up" in caplog.text)
    monkeypatch.setattr("greenroom.system.waiting.Deadline.check", _expired)
    with pytest.raises(DeadlineError, match=words):
        service.result()


def _expired(deadline, awaited):
    if "to be ready" in awaited:
        raise DeadlineError("Gave up.")


def test_the_profiler_takes_a_spare_gpu_and_gives_it_back_whatever_happens(cluster, registry, monkeypatch):
    cluster.without_models()
    monkeypatch.setattr(lifecycle, "_footprint", lambda _: SMALL)
    settings = Settings(target={"type": "kubernetes", "profiler": "own"})
    record = deployed(registry, settings=settings, artifact=stored_artifact())
    owner, target = "9-lives_v1", kubernetes()
    main = deploy(owner)
    assert target.has_room_for_profiler(SMALL) and lifecycle.has_spare_gpus(record)
    with (
        pytest.raises(KeyboardInterrupt),
        kubernetes(replicas=3).profiler(owner, service_spec(), SMALL) as own,
    ):
        assert (own.gpu_counts, own.url != main.url) == ({GPU_NAME: 1}, True)
        assert not target.has_room_for_profiler(SMALL)
        assert target.list_resources() == {owner: OwnerResources(True, False, has_profiler=True)}
        raise KeyboardInterrupt
    assert target.list_resources() == {owner: OwnerResources(True, False)}

    quota = {
        "apiVersion": "v1",
        "kind": "ResourceQuota",
        "metadata": {"name": "gpus", "namespace": NAMESPACE},
    }
    cluster.plane.create(quota | {"spec": {"hard": {"requests.nvidia.com/gpu": "0"}}})
    assert not target.has_room_for_profiler(SMALL)
    assert kubernetes(profiler="own").has_room_for_profiler(SMALL)
    assert not lifecycle.has_spare_gpus(record)


def test_an_old_record_starts_on_todays_image_and_is_profiled_there_if_others_have_the_gpus(
    cluster, registry, monkeypatch
):
    cluster.without_models()
    note_blocks(registry, LastSeen(settings=Settings(target={"type": "kubernetes"})))
    old = Settings(target={"type": "kubernetes", "image": "greenroom:old"})
    monkeypatch.setattr(lifecycle, "_spec", lambda _: service_spec())
    monkeypatch.setattr(lifecycle, "_footprint", lambda _: SMALL)
    record = lifecycle.start_service(registry, deployed(registry, settings=old, artifact=stored_artifact()))
    [service] = cluster.plane.list(SERVICES)
    assert service["spec"]["predictor"]["containers"][1]["image"] == "greenroom:latest"

    monkeypatch.setattr(cluster.kubelet, "place", lambda _: False)
    assert kubernetes().has_room_for_profiler(SMALL)
    with lifecycle.service_to_profile(record) as url:
        assert (url, cluster.plane.names(SERVICES)) == (record.service_url, ["org-name-v1"])


def test_the_reaper_removes_a_killed_runs_profiler_and_notices_a_deleted_service(cluster, registry):
    cluster.without_models()
    settings = Settings(target={"type": "kubernetes"})
    owner = deployed(registry, settings=settings).submission_id
    deploy(owner)
    with kubernetes().profiler(owner, service_spec(), SMALL):
        assert "Removed the profiler" in reap(registry, settings).fixed[0]
        assert cluster.plane.names(SERVICES) == ["org-name-v1"]

    cluster.plane.http.delete(f"{SERVICES}/org-name-v1")
    reap(registry, settings)
    assert (registry.get(owner).status, kubernetes().list_resources()) == ("inactive", {})
