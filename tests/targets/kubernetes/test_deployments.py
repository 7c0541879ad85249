"""The files of deployments/kubernetes, and doctor's checks of what they set up."""

import pytest
import yaml

from greenroom.cli.doctor.checks import run_checks
from greenroom.cli.doctor.cluster import checks
from greenroom.formats.yaml import read_mapping
from greenroom.settings import Settings
from greenroom.settings.platform_file import read_platform_file
from greenroom.settings.target import TargetSettings
from greenroom.submission.submission import Submission
from greenroom.targets.kubernetes.api import NEEDED, Kind
from tests.support.cluster.control_plane import MANIFESTS, read_manifests
from tests.support.requirements import ROOT
from tests.support.seaweed import free_ports


def doctor(store=None, **target):
    target = {"type": "kubernetes", "prefect_api_url": "http://prefect-server:4200/api", **target}
    outcomes = run_checks(checks(Settings(store=store or {"type": "s3", "bucket": "models"}, target=target)))
    return {outcome.name: f"{outcome.status}: {outcome.detail}" for outcome in outcomes}


def test_the_server_accepts_every_manifest_strictly(cluster):
    listed = yaml.safe_load((MANIFESTS / "kustomization.yaml").read_text())["resources"]
    assert {*listed, "kustomization.yaml", "platform.yaml", "submission.yaml"} == {
        p.name for p in MANIFESTS.glob("*.yaml")
    }
    for name in set(listed) - {"rbac.yaml"}:  # That one is applied already.
        for manifest in read_manifests(name):
            cluster.plane.create(manifest, dryRun="All")


def test_the_role_grants_what_the_target_needs_and_no_more():
    (role,) = [
        m
        for m in read_manifests("rbac.yaml")
        if (m["kind"], m["metadata"]["name"]) == ("Role", "greenroom-flows")
    ]
    granted = {
        (*r["apiGroups"], resource, verb)
        for r in role["rules"]
        for resource in r["resources"]
        for verb in r["verbs"]
    }
    assert granted == {(kind.group, kind.plural, verb) for kind in NEEDED for verb in kind.verbs}


def test_prefects_leases_outlive_its_pod():
    deployment, *others = read_manifests("prefect-server.yaml")
    pod = deployment["spec"]["template"]["spec"]
    (server,) = pod["containers"]
    values = {variable["name"]: variable.get("value") for variable in server["env"]}
    assert values["PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE"].endswith(".filesystem")
    (home,) = [m["name"] for m in server["volumeMounts"] if m["mountPath"] == "/home/greenroom/.prefect"]
    (claim,) = [v["persistentVolumeClaim"]["claimName"] for v in pod["volumes"] if v["name"] == home]
    assert ("PersistentVolumeClaim", claim) in [(m["kind"], m["metadata"]["name"]) for m in others]


def test_the_examples_are_read_without_complaint():
    assert read_platform_file(MANIFESTS / "platform.yaml").settings.target.type == "kubernetes"
    assert Submission.from_typed(read_mapping(MANIFESTS / "submission.yaml").values).reward_model


def test_the_docs_name_every_setting_of_the_target():
    text = "".join((ROOT / "docs" / page).read_text() for page in ("cluster.md", "configuration.md"))
    assert [name for name in TargetSettings.model_fields if f"`{name}`" not in text] == []


def test_doctor_finds_all_well_under_our_role(cluster):
    found = doctor()
    assert [text.partition(":")[0] for text in found.values()] == ["ok"] * 5
    assert found["kubernetes"].endswith("as system:serviceaccount:greenroom:greenroom-flows")
    assert found["gpus"].startswith("ok: 2 x NVIDIA-H100-80GB-HBM3")


def test_doctor_says_how_to_fix_each_part(cluster, monkeypatch):
    assert "warning: No ready node" in doctor(gpu_type="h100", node_selector={"pool": "none"})["gpus"]

    assert "Set store.type to s3" in doctor({"type": "folder"})["pods"]
    assert "warning: A Job must know where Prefect is" in doctor(prefect_api_url=None)["pods"]
    monkeypatch.setenv("PREFECT_API_URL", "http://127.0.0.1:4200/api")
    assert "failed: A Job cannot reach Prefect" in doctor(prefect_api_url=None)["pods"]

    cluster.log_in(account="greenroom-worker")
    found = doctor()
    assert "create inferenceservices" in found["permissions"]
    assert "create jobs" not in found["permissions"]
    assert "Set target.gpu_type" in found["gpus"]
    assert "warning: We may not list nodes" in doctor(gpu_type="L4")["gpus"]

    monkeypatch.setattr("greenroom.cli.doctor.cluster.INFERENCE_SERVICE", Kind("", "absent.io/v1", "", ()))
    assert "Install KServe" in doctor()["kserve"]


@pytest.mark.parametrize("kubeconfig", ["absent", "of a server that is down"])
def test_without_access_doctor_skips_the_rest(cluster, kubeconfig):
    cluster.log_in(f"https://127.0.0.1:{free_ports(1)[0]}")
    if kubeconfig == "absent":
        cluster.kubeconfig.unlink()
    first, *rest, _ = doctor().values()
    assert (
        "Set KUBECONFIG" if kubeconfig == "absent" else "Cannot reach Kubernetes at https://127.0.0.1"
    ) in first
    assert rest == ["skipped: Fix kubernetes first."] * 3
