"""The pipeline with no worker: `greenroom submit`, on the embedded Prefect server."""

import json
import os
import signal
import threading
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit
from xml.etree import ElementTree

import httpx
import pytest
from prefect.client.orchestration import get_client
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.states import Crashed
from safetensors.torch import load, save

from greenroom.errors import TransientError
from greenroom.flows.package_job import download, package_job
from greenroom.flows.runtime import flow_runs
from greenroom.storage.records.stages import STAGES
from tests.support.hub import files_of
from tests.support.platform import SMALL_BUDGETS, Platform
from tests.support.receiver import Receiver
from tests.support.repos import as_pickles, make_adapter
from tests.support.workflow import Job

NOTIFICATION = {"block": "custom-webhook/team", "url": "{{ $SLACK_WEBHOOK_URL }}", "events": ["verdict"]}


@pytest.fixture(scope="module")
def platform(tmp_path_factory, hub_server, tiny_judge):
    platform = Platform(tmp_path_factory.mktemp("embedded"), HF_ENDPOINT=hub_server.url)
    with closing(platform), Receiver() as platform.receiver, platform.one_server() as api_url:
        platform.prefect = httpx.Client(base_url=api_url, timeout=60)
        sections = platform.small_sections(tiny_judge) | {"notifications": [NOTIFICATION]}
        (platform.folder / "platform.yaml").write_text(json.dumps(sections))
        configured = Job(platform, secrets={"SLACK_WEBHOOK_URL": platform.receiver.url}).run("Configure")
        assert configured.returncode == 0, configured.stdout
        yield platform


@pytest.fixture(scope="module")
def first(platform, hub_server, model_files, quick_flags):
    """A first submission, during which the Hub fails the download of the weights once."""
    hub_server.push("cli/chat", model_files | {"training_args.bin": b"not weights"})
    hub_server.fail("cli/chat/resolve/.*safetensors", 504, only_downloads=True)
    (checks := platform.folder / "checks.yaml").write_text("- assert: {type: not-contains, value: Crumbs}\n")
    record = platform.json("submit", "cli/chat", *quick_flags, "--checks", checks.name, "--tag", "bakery")
    checks.unlink()  # Later runs read what was stored.
    return record


def stage(record, name):
    return next(stage for stage in record["stages"] if stage["name"] == name)


def test_a_model_ships_and_its_service_outlives_the_command(platform, first, hub_server):
    assert (first["submission_id"], first["status"], first["verdict"]) == ("cli-chat_v1", "deployed", "ship")
    assert tuple(stage["name"] for stage in first["stages"]) == STAGES
    assert first["revision"] == hub_server.repos["cli/chat"].branches["main"]
    assert first["budgets"].items() >= SMALL_BUDGETS.items()
    assert [level["batch_size"] for level in first["latencies"]] == SMALL_BUDGETS["sweep_clients"]
    assert (first["checks"]["passed"], first["checks"]["results"][0]["replies"]) == (1, 20)
    assert 0 < first["damage"]["kl"] < 0.01
    assert first["artifact"]["bytes"] < first["source_bytes"]
    assert platform.json("show", "cli-chat_v1") == platform.json("list")[0] == first
    assert httpx.get(f"{first['service_url']}/v1/models/cli-chat-v1").json()["ready"]
    assert hub_server.bytes_served("cli/chat", ".bin") == 0
    assert not list(platform.shared_memory.iterdir())


def test_a_504_repeats_that_download_alone(platform, first):
    query = {"flow_runs": {"name": {"like_": "cli-chat_v1 package"}}}
    attempts = {
        run["name"]: run["run_count"] for run in platform.prefect.post("/task_runs/filter", json=query).json()
    }
    assert {name: count for name, count in attempts.items() if count > 1} == {"download model.safetensors": 2}
    assert stage(first, "package")["attempts"] == 2


def test_what_a_killed_run_had_lent_its_job_goes_once_prefect_knows_of_its_end(platform):
    chats = [{"$ref": "{{ prefect.variables.x }} 你好"}]
    with (
        temporary_settings({PREFECT_API_URL: str(platform.prefect.base_url)}),
        get_client(sync_client=True) as client,
    ):
        parent = client.create_flow_run(package_job).id
        link = client.create_task_run(download, flow_run_id=parent, dynamic_key="job")
        job = client.create_flow_run(package_job, parent_task_run_id=link.id).id
        with flow_runs.lending(job, chats):
            client.set_flow_run_state(job, Crashed(), force=True)  # Its pod was evicted.
            flow_runs.take_back_abandoned()
            assert flow_runs.borrowed(job) == chats
            client.set_flow_run_state(parent, Crashed(), force=True)  # As its worker does.
            flow_runs.take_back_abandoned()
            with pytest.raises(TransientError, match="has ended"):
                flow_runs.borrowed(job)


def test_people_can_read_it_and_talk_to_it(platform, first):
    summary = platform.run("show", "cli-chat_v1").stdout
    for told in (
        "quantize",
        "kB ->",
        "KL",
        "p90",
        "95% interval",
        "ship",
        "greenroom deactivate cli-chat_v1",
    ):
        assert told in summary
    assert "deployed  ship" in platform.run("list").stdout
    assert "package: done" in platform.run("logs", "cli-chat_v1").stdout
    assert "Serving cli-chat_v1" in platform.run("logs", "cli-chat_v1", "--service").stdout
    assert "Hi {there}" in platform.json("chat", "cli-chat_v1", "Hi {there}")["model_input"]
    assert len(platform.run("chat", "cli-chat_v1", typed="Hello\n\nAnd you?\n").stdout.splitlines()) == 2


def test_its_verdict_arrives_at_a_webhook(platform, first):
    message = platform.receiver.awaited("cli-chat_v1: verdict ship")
    assert message.startswith(
        "Ship: it passes 1 of 1 check.\n\nhttp://127.0.0.1:8080/submissions/cli-chat_v1\n"
    )


@pytest.fixture(scope="module")
def job(platform, first, hub_server, quick):
    """The GitHub Actions workflow, on the same commit with a gate that it cannot pass."""
    hub_server.served.clear()
    submission = {"model_repo": "cli/chat", "gates": {"max_damage_kl": 0}, **quick}
    (platform.folder / "submission.yaml").write_text(json.dumps(submission))
    job = Job(platform, inputs={"revision": first["revision"]})
    job.submitted = job.run("Submit")
    return job


@pytest.fixture(scope="module")
def second(job):
    return json.loads((job.temp / "record.json").read_text())


@pytest.mark.slow
def test_a_reject_fails_the_workflow_and_its_summary_is_written_and_sent(platform, job):
    assert job.submitted.returncode == 3, job.submitted.stdout
    opening, *log, last = job.submitted.stdout.splitlines()
    assert log and last == f"::{opening.removeprefix('::stop-commands::')}::"
    assert job.outputs == {"id": "cli-chat_v2", "status": "inactive"}

    assert job.run("Write the summary").returncode == 0
    headline = "Do not ship: quantizing damaged it too much."
    assert job.summary.read_text().startswith(f"### {headline}\n")
    assert ElementTree.parse(job.temp / "greenroom.xml").getroot().get("failures") == "1"
    assert platform.receiver.awaited("cli-chat_v2: verdict reject").startswith(headline)


@pytest.mark.slow
def test_the_same_commit_again_moves_no_weights_and_a_rejected_one_goes_inactive(
    platform, first, second, hub_server
):
    assert (second["submission_id"], second["verdict"], second["status"]) == (
        "cli-chat_v2",
        "reject",
        "inactive",
    )
    assert (stage(second, "package")["cached"], stage(first, "package")["cached"]) == (True, False)
    assert [each["name"] for each in second["stages"]] == ["preflight", "package", "verdict"]
    assert (second["stress"], second["family_friendly_score"], second["latencies"]) == (None, None, None)
    assert (second["artifact"], second["damage"]) == (first["artifact"], first["damage"])
    assert hub_server.bytes_served("cli/chat", ".safetensors") < 20_000
    query = {
        "flow_runs": {"id": {"any_": [second["flow_run_id"]]}},
        "task_runs": {"name": {"any_": ["package"]}},
    }
    assert [run["state_name"] for run in platform.prefect.post("/task_runs/filter", json=query).json()] == [
        "Cached"
    ]
    assert platform.leftovers("cli-chat_v2") == []


@pytest.mark.slow
def test_ctrl_c_while_packaging_leaves_the_cause_and_nothing_else(platform, first, hub):
    download = hub.fail("cli/chat/resolve/.*safetensors", hold=threading.Event(), only_downloads=True)
    command = platform.start("resubmit", "cli-chat_v1", "--refresh", "--set", "display_name=stopped")
    assert download.hit.wait(180), "--refresh should download the weights again"
    [record] = platform.registry().records("pending")
    earlier, again = platform.registry().get("cli-chat_v1").submission, record.submission
    assert (again.checks, again.tags, again.display_name) == (earlier.checks, ("bakery",), "stopped")
    assert list(platform.shared_memory.iterdir())
    assert "still being deployed" in platform.run("teardown", record.submission_id, status=2).stderr

    os.killpg(command.pid, signal.SIGINT)
    _, stderr = command.communicate(timeout=60)
    assert (command.returncode, "Traceback" in stderr) == (130, False)
    stopped = platform.json("show", record.submission_id)
    assert (stopped["status"], stopped["error"]) == ("failed", "The run was interrupted (Ctrl-C).")
    assert platform.leftovers(record.submission_id) == []


@pytest.mark.slow
def test_ctrl_c_while_scoring_takes_the_service_and_the_judge_too(
    platform, first, model_files, hub, quick_flags
):
    hub.push(
        "cli/template", model_files | {"chat_template.jinja": b"1. " + model_files["chat_template.jinja"]}
    )
    command = platform.start("submit", "cli/template", *quick_flags)
    assert any("score: started" in line for line in command.stderr)
    assert platform.processes("judging")
    os.killpg(command.pid, signal.SIGINT)
    command.communicate(timeout=60)

    record = platform.json("show", "cli-template_v1")
    assert (record["status"], record["verdict"], record["service_url"]) == ("failed", None, None)
    assert platform.leftovers("cli-template_v1") + platform.processes("judging") == []
    # Only the chat template differs from the first submission's, so nothing was quantized.
    assert stage(record, "package")["cached"]
    assert record["artifact"]["uri"] != first["artifact"]["uri"]


@pytest.mark.slow
def test_a_fault_in_the_job_is_the_records_error(platform, tiny_model, model_files, tmp_path, quick_flags):
    tensors = load(model_files["model.safetensors"])
    tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = float("nan")
    (tmp_path / "diverged").mkdir()
    for name, data in (model_files | {"model.safetensors": save(tensors)}).items():
        (tmp_path / "diverged" / name).write_bytes(data)

    result = platform.run("submit", tmp_path / "diverged", *quick_flags, "--json", "--verbose", status=2)
    record = json.loads(result.stdout)
    assert (record["submission_id"], record["status"]) == ("local-diverged_v1", "failed")
    assert "model.layers.1.mlp.up_proj.weight" in record["error"]
    assert result.stderr.endswith(f"error: {record['error']}\n")
    assert "Beginning flow run" in result.stderr
    assert platform.leftovers("local-diverged_v1") == []


@pytest.mark.slow
def test_an_adapter_on_pickles_is_packaged_by_a_job_and_ships_on_its_own_data(
    platform, hub_server, model_files, tiny_model, quick_flags, tmp_path
):
    commit = hub_server.push(
        "cli/base", {k: v for k, v in (model_files | as_pickles(model_files)).items() if v}
    )
    make_adapter(tmp_path, tiny_model, named="cli/base")
    hub_server.push("cli/adapter", files_of(tmp_path))

    (data := tmp_path / "chats.csv").write_text(
        "prompt\n" + "".join(f"{n} marzipans{' and more' * 5}?\n" for n in range(20))
    )

    record = platform.json("submit", "cli/adapter", *quick_flags, "--data", data)

    assert (record["damage"]["text"][:5], record["damage"]["chats"]) == ("data@", 20)
    assert "greenroom-run-" not in platform.prefect.post("/block_documents/filter", json={}).text
    assert "marzipan" not in platform.run("logs", record["submission_id"]).stdout
    assert (record["verdict"], record["base_model"], record["base_revision"]) == ("ship", "cli/base", commit)
    assert record["artifact"]["bytes"] == pytest.approx(record["estimate"]["artifact_bytes"], rel=0.05)
    platform.run("teardown", record["submission_id"])


@pytest.mark.slow
def test_a_submission_is_measured_again_with_settings_for_that_run_alone(platform, first):
    scored = platform.json("score", "cli-chat_v1", "--samples", "25", "--width", "0")
    profiled = platform.json("profile", "cli-chat_v1", "--clients", "3")
    record = platform.json("show", "cli-chat_v1")
    assert (scored["family_friendly_samples"], record["family_friendly_samples"]) == (25, 25)
    assert scored["checks"]["results"][0]["replies"] == 25
    assert [level["batch_size"] for level in record["latencies"]] == [3]
    assert (profiled["latencies"], record["budgets"]) == (record["latencies"], first["budgets"])
    assert (record["verdict"], "17 of 17 ordinary" in " ".join(record["reasons"])) == ("ship", True)
    assert "Going on from 20 saved samples" in platform.run("logs", "cli-chat_v1").stdout


@pytest.mark.slow
def test_deactivate_activate_promote_and_teardown(platform, first, second, job):
    artifact = Path(urlsplit(first["artifact"]["uri"]).path)

    job.outputs["id"] = "cli-chat_v1"
    assert job.run("Stop the service").returncode == 0
    assert platform.json("show", "cli-chat_v1")["service_url"] is None
    assert platform.leftovers("cli-chat_v1") == []
    assert "activate cli-chat_v1" in platform.run("chat", "cli-chat_v1", "Hi", status=2).stderr

    assert platform.json("activate", "cli-chat_v1")["status"] == "deployed"
    assert platform.run("chat", "cli-chat_v1", "Hi").stdout.strip()

    assert "verdict reject" in platform.run("promote", second["submission_id"], status=2).stderr
    platform.run("promote", "cli-chat_v1")
    assert platform.json("promote", second["submission_id"], "--force")["status"] == "deployed"
    assert platform.json("rollback")["submission_id"] == "cli-chat_v1"
    assert "is the champion" in platform.run("teardown", "cli-chat_v1", status=2).stderr

    for record in platform.registry().records():
        assert platform.json("teardown", record.submission_id, "--force")["status"] == "torndown"
    assert not artifact.exists()
    assert not list((platform.home / "store" / "weights").glob("*/greenroom.json"))
    assert platform.processes("greenroom.serving") == []
