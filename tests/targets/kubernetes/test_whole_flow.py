"""A real model through the whole flow, on SeaweedFS, PostgreSQL and the API server, under our own roles.

Every process is a pod that runs its manifest's command. On the way, the run's pod is lost and S3 fails.
The tests share one submission, and the last tears it down.
"""

import json
import signal

import httpx
import pytest
from huggingface_hub import constants

from greenroom.pipeline.public_record import public_record
from tests.support.cluster.control_plane import CORE, JOBS, SERVICES, read_manifests
from tests.support.cluster.fixtures import API_KEY
from tests.support.cluster.installation import MANAGE_TOKEN, PREFECT_PASSWORD, Installation
from tests.support.cluster.kubelet import GPU_NAME
from tests.support.faulty_s3 import FaultyS3, s3_error
from tests.support.platform import FOR_RANDOM_WEIGHTS, SMALL_BUDGETS
from tests.support.postgres import PASSWORD
from tests.support.seaweed import SECRET_KEY, new_bucket

pytestmark = pytest.mark.real_model

ID, NAME = "huggingfacetb-smollm2-1_47351_v1", "huggingfacetb-smollm2-1-47351-v1"
SECOND_PART = r"PUT .*partNumber=2\b"
PRIVATE = "marzipan"
SUBMISSION = {
    "model_repo": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "generation_params": {"best_of": 2, "max_input_tokens": 96, "max_output_tokens": 6},
}


@pytest.fixture(scope="module")
def platform(running_cluster, postgres, seaweed, tiny_judge, tmp_path_factory):
    platform = Installation(tmp_path_factory.mktemp("installation"), running_cluster)
    with FaultyS3(seaweed.url) as platform.s3:
        try:
            platform.bucket = new_bucket(seaweed)
            platform.install(
                postgres,
                seaweed,
                store=platform.bucket.section | {"endpoint_url": platform.s3.url},
                # The node's GPUs are only counted, so the Job must not ask for one.
                target={
                    "type": "kubernetes",
                    "device": "cpu",
                    "slots": 3,
                    "environment": {"HF_HOME": constants.HF_HOME},
                },
                evaluation=FOR_RANDOM_WEIGHTS | {"judge": str(tiny_judge)},
            )
            yield platform
        finally:
            running_cluster.empty()


@pytest.fixture(scope="module")
def record(platform):
    platform.s3.spoil(SECOND_PART, s3_error(503, "SlowDown"), times=2)
    registry = platform.registry()
    data = platform.folder / "chats.csv"
    data.write_text(
        "prompt\n"
        + "".join(f"How do I bake {n} {PRIVATE} cakes before the guests come?\n" for n in range(20))
    )
    parameters = SUBMISSION | {"data": str(data)}
    run = platform.post(f"{platform.deployment_path('submit')}/create_flow_run", parameters=parameters)

    (job,) = platform.await_(lambda: platform.containers("package"), "the package Job")
    job.signal(signal.SIGSTOP)
    assert PRIVATE not in json.dumps([job.pod.manifest, platform.cluster.plane.list(f"{CORE}/configmaps")])
    (lost,) = [c for c in platform.containers("prefect-job") if run["id"] in json.dumps(c.manifest)]
    lost.signal(signal.SIGKILL)
    platform.await_(
        lambda: platform.api.get(f"/flow_runs/{run['id']}").json()["state_type"] == "CRASHED",
        "the worker to notice the lost pod",
    )
    platform.post(f"{platform.deployment_path('reap')}/create_flow_run")
    platform.await_(
        lambda: any("Attached to the Job" in line.message for line in registry.log_lines(ID)),
        "the run to attach to its Job",
    )
    job.signal(signal.SIGCONT)

    platform.await_(lambda: not registry.get(ID).runs, "the verdict", seconds=480)
    return public_record(registry.get(ID))


def test_it_ships_from_s3_on_one_gpu(platform, record):
    assert (record["status"], record["verdict"], record["error"]) == ("deployed", "ship", None)
    assert record["artifact"]["uri"].startswith(f"s3://{platform.bucket.name}/")
    assert record["artifact"]["bytes"] < 0.65 * record["source_bytes"]
    assert 0 < record["damage"]["kl"] < 0.01
    assert (record["damage"]["text"][:5], record["damage"]["chats"]) == ("data@", 20)
    assert record["gpu_counts"] == {GPU_NAME: 1}


def test_the_gateway_reaches_its_service(platform, record):
    question = {"role": "user", "content": "What is the capital of France?"}
    answer = httpx.post(
        f"{platform.gateway_url}/v1/chat/completions",
        json={"model": ID, "messages": [question], "temperature": 0, "max_tokens": 12},
        headers={"Authorization": f"Bearer {MANAGE_TOKEN}"},
        timeout=120,
    )
    assert "Paris" in answer.raise_for_status().json()["choices"][0]["message"]["content"]


def test_one_job_outlived_its_run_and_the_errors_of_s3_and_shows_its_tasks(platform, record):
    assert len(platform.containers("package")) == 1
    assert len(platform.s3.seen(SECOND_PART)) >= 3
    assert platform.bucket.unfinished_uploads() == []
    (run,) = platform.post("/flow_runs/filter", flows={"name": {"any_": ["package-job"]}})
    tasks = platform.post("/task_runs/filter", flow_runs={"id": {"any_": [run["id"]]}})
    assert run["state_type"] == "COMPLETED"
    assert {task["name"].split()[0] for task in tasks} >= {"download", "quantize", "upload"}


def test_the_profiler_had_a_service_of_its_own_and_only_the_main_one_stays(platform, record):
    plane = platform.cluster.plane
    assert [level["batch_size"] for level in record["latencies"]] == SMALL_BUDGETS["sweep_clients"]
    assert ["-profiler-" in c.pod.name for c in platform.containers("kserve-container")] == [False, True]
    assert plane.names(SERVICES) == plane.names(f"{CORE}/configmaps") == [NAME]
    assert f"{NAME}-package" not in plane.names(JOBS)


def test_the_network_policy_would_let_runs_and_the_gateway_in(platform, record):
    policy = read_manifests("network-policy.yaml")[0]["spec"]["ingress"][0]["from"][0]["podSelector"]
    for client in (*platform.containers("prefect-job"), *platform.containers("gateway")):
        assert policy["matchLabels"].items() <= client.pod.manifest["metadata"]["labels"].items()


def test_no_manifest_or_record_holds_a_secret(platform, record):
    pods = [pod.manifest for pod in platform.cluster.kubelet.pods.values()]
    stored = platform.registry().get(ID).model_dump_json()
    written = json.dumps([pods, platform.cluster.plane.list(f"{CORE}/configmaps"), stored])
    assert [secret for secret in (API_KEY, SECRET_KEY, PASSWORD, PREFECT_PASSWORD) if secret in written] == []


def test_doctor_finds_all_well_and_teardown_leaves_no_service_or_weights(platform, record):
    found = {outcome["name"]: outcome["status"] for outcome in platform.json("doctor")}
    assert {found[name] for name in ("database", "store", "kserve", "permissions", "gpus")} == {"ok"}

    assert platform.json("teardown", ID, "--force")["status"] == "torndown"
    plane, ours = platform.cluster.plane, {"labelSelector": "app.kubernetes.io/managed-by=greenroom"}
    assert not any(plane.list(path, **ours) for path in (SERVICES, f"{CORE}/pods", f"{CORE}/configmaps"))
    keys = platform.bucket.keys()
    assert [key for key in keys if "/weights/" in key or "/artifacts/" in key] == []
