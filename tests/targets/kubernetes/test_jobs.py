import json
from datetime import timedelta

import pytest

from greenroom.errors import BadInputError, GreenroomError
from greenroom.pipeline.lifecycle.reaper import RunMonitor, reap
from greenroom.settings import Settings
from greenroom.settings.target import TargetSettings
from greenroom.storage.records.record import Run
from greenroom.system.waiting import Deadline
from greenroom.targets.base import OwnerResources
from greenroom.targets.kubernetes import jobs, objects
from greenroom.targets.kubernetes.api import connect
from greenroom.targets.kubernetes.manifests import Identity, job_manifests
from tests.support.cluster.control_plane import CORE, JOBS
from tests.support.records import dead_process, pending
from tests.targets.specs import kubernetes

PREFECT = "http://prefect-server:4200/api"


def says(**content):
    return f"print({'greenroom ' + json.dumps(content)!r}, flush=True)\n"


def waits_for(gate):
    return f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.02)\n"


@pytest.fixture
def script(cluster, monkeypatch, caplog):
    monkeypatch.setenv("PREFECT_API_URL", PREFECT)
    caplog.set_level("INFO", "greenroom")
    return lambda text: cluster.kubelet.images.update({"greenroom:latest": text})


def left_by_a_killed_run(job):
    settings = TargetSettings(type="kubernetes")
    identity = Identity(settings, job.owner, "package")
    with connect(settings) as api:
        objects.replace(api, identity, job_manifests(identity, job, PREFECT, "earlier"), Deadline(60))


def test_its_log_arrives_while_it_runs_and_once_and_then_its_own_error(
    cluster, script, job, tmp_path, meanwhile, caplog
):
    error = says(error="BadInputError", message="A tensor is NaN.")
    script(
        says(level=20, message="one")
        + waits_for(tmp_path / "go")
        + says(level=20, message="two")
        + error
        + "exit(1)"
    )
    ran = meanwhile(kubernetes().run_job, job)
    ran.until(lambda: "one" in caplog.messages)
    assert kubernetes().list_resources() == {
        "m_v1": OwnerResources(False, has_awaited_job=True, has_attachable_job=True)
    }
    (tmp_path / "go").touch()
    with pytest.raises(BadInputError, match="A tensor is NaN"):
        ran.result()
    assert caplog.messages == ["Created the Job m-v1-package", "one", "two"]
    assert cluster.contents() == set()


def test_a_job_that_is_oom_killed_fails_at_once_and_says_what_to_raise(cluster, script, job):
    with pytest.raises(GreenroomError, match=r"\(OOMKilled\). Raise target.resources.job.memory"):
        kubernetes(resources={"job": {"memory": "16Mi"}}).run_job(job)
    assert cluster.contents() == set()


def test_a_job_whose_image_cannot_be_pulled_is_not_awaited(script, job):
    with pytest.raises(GreenroomError, match="ImagePullBackOff"):
        kubernetes(image="absent").run_job(job)


def test_an_evicted_pod_is_replaced(cluster, script, job, tmp_path, meanwhile, caplog):
    script(says(level=20, message="begun") + waits_for(tmp_path / "never"))
    ran = meanwhile(kubernetes().run_job, job)
    ran.until(lambda: "begun" in caplog.messages)
    script(says(level=20, message="finished"))
    (name,) = cluster.plane.names(f"{CORE}/pods")
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    cluster.plane.http.post(f"{CORE}/pods/{name}/eviction", json=eviction).raise_for_status()
    ran.result()
    assert caplog.messages[-1] == "finished"


def test_a_new_run_attaches_to_the_job_of_the_same_recipe(cluster, script, job, tmp_path, meanwhile, caplog):
    script(says(level=20, message="earlier") + waits_for(tmp_path / "go"))
    left_by_a_killed_run(job)
    (before,) = cluster.plane.list(JOBS)
    assert kubernetes().attachable_job("m_v1", job.recipe.model_copy(update={"profile": "q4"})) is None
    assert kubernetes().attachable_job("m_v1", job.recipe) == job.flow_run_id

    ran = meanwhile(kubernetes().run_job, job)
    ran.until(lambda: "earlier" in caplog.messages)
    assert [found["metadata"]["uid"] for found in cluster.plane.list(JOBS)] == [before["metadata"]["uid"]]
    (tmp_path / "go").touch()
    ran.result()
    assert cluster.contents() == set()


def test_the_reaper_keeps_a_job_only_for_a_run_that_can_come_back(
    cluster, script, job, tmp_path, registry, monkeypatch
):
    script(waits_for(tmp_path / "never"))
    settings, owners = Settings(target={"type": "kubernetes"}), {}
    for flow_run in ("of a worker", "of a command"):
        runs = {"submit": Run(flow_run_id=flow_run, process=dead_process())}
        owners[flow_run] = registry.set(
            pending(registry).submission_id, settings=settings, runs=runs
        ).submission_id
    for owner in (*owners.values(), "package-alone"):
        left_by_a_killed_run(job.model_copy(update={"owner": owner}))

    monitor = RunMonitor()
    monitor.reschedule = "of a worker".__eq__
    reaped = reap(registry, settings, monitor)
    assert reaped.dead_flow_runs == ["of a command"]
    assert registry.get(owners["of a worker"]).runs["submit"].process is None
    assert kubernetes().list_resources().keys() == {owners["of a worker"], "package-alone"}

    monkeypatch.setattr(jobs, "_HEARTBEAT_TIMEOUT", timedelta(0))
    reap(registry, settings)
    assert kubernetes().list_resources().keys() == {owners["of a worker"]}
