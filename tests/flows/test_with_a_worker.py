"""The pipeline the Prefect way: `greenroom up`, with its real server, worker, UI and gateway.

The tests share one platform and its submissions, and the last two end it.
"""

import asyncio
import json
import logging
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from playwright.sync_api import sync_playwright
from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.states import Failed

from greenroom.cli.hosting import schedules, worker
from greenroom.errors import GreenroomError
from greenroom.serving.spec import DEFAULT_REWARD_MODEL
from greenroom.storage.records.record import now
from greenroom.submission.generation import GenerationParams
from tests.serving.training_checks import examples
from tests.support import champion_soak
from tests.support.hub import files_of
from tests.support.platform import eventually
from tests.support.records import pending
from tests.support.requirements import program
from tests.support.up import Up
from tests.web import journey

pytestmark = pytest.mark.slow

DEPLOYMENTS = {
    "submit",
    "choose",
    "package",
    "profile",
    "score",
    "deactivate",
    "teardown",
    "watch",
    "reap",
    "rank",
    "reward",
    "rollout",
    "canary",
}
CLASHING = ("score", "watch")


def deploy_theirs(api_url, flow, pool, **fields):
    with httpx.Client(base_url=api_url, timeout=60) as api:
        flow_id = api.post("/flows/", json={"name": flow}).json()["id"]
        fields |= {"entrypoint": f"flows/{flow}.py:{flow}", "work_pool_name": pool}
        return (
            api.post("/deployments/", json={"name": "default", "flow_id": flow_id, **fields})
            .raise_for_status()
            .json()
        )


@pytest.fixture(scope="module")
def up(tmp_path_factory, hub_server, tiny_judge):
    folder = tmp_path_factory.mktemp("up")
    hub = {"HF_ENDPOINT": hub_server.url, "HF_HOME": str(folder / "huggingface")}
    # The tests say when the scheduled flows run. A run that came due by the clock would do their work first.
    platform = Up(folder, **hub, PREFECT_SERVER_SERVICES_SCHEDULER_ENABLED="false")
    try:
        # A command is at work, with the embedded server. `up` does not wait for it, and does not disturb it.
        with platform.one_server() as earlier:
            # The server is shared with a team whose flows have two of our names.
            httpx.post(f"{earlier}/work_pools/", json={"name": "theirs", "type": "process"}, timeout=60)
            platform.theirs = [deploy_theirs(earlier, flow, "theirs") for flow in CLASHING]
            platform.come_up()
            assert httpx.get(platform.addresses["ui_url"], follow_redirects=True, timeout=60).is_success
            assert httpx.get(f"{earlier}/deployments/name/submit/default", timeout=60).is_success
            assert len(platform.processes("hosting.server")) == 1
        for flow in ("watch", "reap", "rank", "canary"):
            assert platform.deployment(flow)["schedules"][0]["active"]
            platform.pause(flow)
        platform.configure_small(tiny_judge)
        yield platform
    finally:
        platform.close()


@pytest.fixture(scope="module")
def first(up, hub_server, model_files, quick):
    hub_server.push("team/first", model_files, token="hf_sesame")
    up.api.post("/block_documents/", json=_secret_block(up, "hub-token", "hf_sesame")).raise_for_status()
    up.configure(hub={"token": "{{ prefect.blocks.secret.hub-token }}", "internal_authors": ["team"]})
    parameters = [f"-p{key}={json.dumps(value)}" for key, value in quick.items()]
    up.prefect("deployment", "run", "submit/default", "-p", "model_repo=team/first", *parameters)
    return up.settled("team-first_v1")


def _secret_block(up, name, value):
    kind = up.api.get("/block_types/slug/secret").json()["id"]
    [schema, *_] = up.search("block_schemas", block_schemas={"block_type_id": {"any_": [kind]}})
    return {"name": name, "data": {"value": value}, "block_type_id": kind, "block_schema_id": schema["id"]}


def test_a_deployment_run_reaches_a_verdict_through_linked_runs(up, first):
    assert (first.status, first.decision.verdict) == ("deployed", "ship")
    runs = {
        run["name"]: run for run in up.search("flow_runs", flow_runs={"tags": {"all_": ["team-first_v1"]}})
    }
    children = up.search("flow_runs", flow_runs={"parent_flow_run_id": {"any_": [first.flow_run_id]}})
    assert {run["name"] for run in children} == {
        f"team-first_v1 {name}" for name in ("package", "profile", "score")
    }
    for name in ("profile", "score"):
        assert runs[f"team-first_v1 {name}"]["deployment_id"] == up.deployment(name)["id"]
    assert up.final_state(first.flow_run_id)["type"] == "COMPLETED"
    of_submit = {
        "flow_runs": {"id": {"any_": [first.flow_run_id]}},
        "task_runs": {"name": {"any_": ["verdict"]}},
    }
    assert eventually(lambda: up.search("task_runs", **of_submit), 30)


def test_a_run_publishes_artifacts_and_events_and_no_secret(up, first):
    def artifacts():
        found = {
            a["key"].removeprefix("team-first-v1-"): a["data"] for a in up.search("artifacts") if a["key"]
        }
        return found if found.get("progress") == 100 else None

    def events():
        query = {"filter": {"event": {"prefix": ["greenroom.submission."]}, "order": "ASC"}}
        names = [event["event"] for event in up.api.post("/events/filter", json=query).json()["events"]]
        return names if len(names) >= 3 else None

    assert {"percentiles", "sweep", "verdict"} <= eventually(artifacts, 30).keys()
    assert eventually(events, 30)[:3] == [
        f"greenroom.submission.{n}" for n in ("pending", "deployed", "verdict.ship")
    ]
    assert up.json("show", "team-first_v1")["is_internal_developer"]
    written = [
        path for path in up.home.rglob("*") if path.is_file() and path.suffix in (".db", ".json", ".log")
    ]
    assert [path for path in written if b"hf_sesame" in path.read_bytes()] == []


def test_only_prefects_own_pages_may_call_its_api(up):
    def is_allowed(origin):
        return "access-control-allow-origin" in up.api.get("/health", headers={"Origin": origin}).headers

    assert (is_allowed(up.addresses["ui_url"]), is_allowed("https://example.com")) == (True, False)
    assert up.api.get("/health", headers={"Host": "example.com"}).status_code == 400


@pytest.fixture(scope="module")
def from_the_form(up, hub_server, model_files, tiny_reward_model):
    """A block is edited, and a run started, in Prefect's UI."""
    hub_server.push("team/form", model_files)
    hub_server.push(DEFAULT_REWARD_MODEL, files_of(tiny_reward_model))
    [block] = up.search("block_documents", block_types={"slug": {"any_": ["greenroom-evaluation"]}})
    ui = up.addresses["ui_url"]
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=program("chromium"), args=flags).new_page()
        page.set_default_timeout(90_000)
        page.route(lambda url: not url.startswith("http://127.0.0.1"), lambda route: route.abort())

        page.goto(f"{ui}/blocks/block/{block['id']}/edit")
        page.get_by_role("spinbutton").first.fill("3")
        page.get_by_role("button", name="Save").click()
        page.wait_for_url(f"**/{block['id']}")

        page.goto(f"{ui}/deployments/deployment/{up.deployment('submit')['id']}")
        page.get_by_role("button", name="Run", exact=True).click()
        page.get_by_text("Custom run").click()
        page.get_by_text("Candidates from which the reward model picks one.").wait_for()
        page.locator("textarea").first.fill("team/form")
        page.get_by_role("button", name="Submit").click()
        page.get_by_text("View run").first.wait_for()

    return up.settled("team-form_v1")


def test_the_run_form_and_a_block_work_in_a_browser(from_the_form):
    assert (from_the_form.verdict, from_the_form.stress.requests) == ("ship", 3)
    assert from_the_form.findings.generation == GenerationParams().fitted_to(None)


@pytest.fixture(scope="module")
def watched(up, hub_server, model_files, quick_flags):
    """A commit that is superseded in the queue, and one that the poll and the webhook both announce."""
    hub = hub_server
    hub.push("team/watched", {"README.md": b"weights follow"})
    up.run("pause")
    (checks := up.folder / "checks.yaml").write_text("- assert: {type: not-contains, value: Crumbs}\n")
    up.run("watch", "add", "team/watched", "--keep", 1, *quick_flags, "--checks", checks, "--tag", "nightly")
    checks.unlink()  # The worker reads what was stored.
    superseded = hub.push("team/watched", model_files)
    assert up.webhook("team/watched", superseded) == "queued"

    commit = hub.push("team/watched", {"chat_template.jinja": b"1. " + model_files["chat_template.jinja"]})
    up.run("resume")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(up.webhook, ["team/watched"] * 3, [commit] * 3))
    # Prefect may also deliver an event twice.
    up.launch("submit", model_repo="team/watched", revision=commit, announced=True)
    return up.settled("team-watched_v1"), commit, superseded


def test_a_commit_by_poll_and_webhook_at_once_gives_one_submission(up, watched, hub):
    record, commit, superseded = watched
    assert (record.findings.commit, record.findings.generation.best_of, record.decision.verdict) == (
        commit,
        2,
        "ship",
    )
    assert ([each.outcome for each in record.checks.results], record.submission.tags) == (
        ["pass"],
        ("nightly",),
    )
    outcomes = [up.final_state(run["id"])["name"] for run in up.runs_of(commit)]
    assert (outcomes.count("Completed"), set(outcomes)) == (1, {"Completed", "Skipped"})
    assert (up.commit_state("team/watched", superseded), up.runs_of(superseded)) == ("superseded", [])

    readme = hub.push("team/watched", {"README.md": b"done"})
    assert up.webhook("team/watched", readme) == "announced"
    eventually(lambda: up.commit_state("team/watched", readme) == "skipped")
    assert "no file that we use" in up.run("watch", "list").stdout
    assert up.registry().find("team-watched_v2") is None


@pytest.fixture(scope="module")
def retried(up, watched, hub_server, model_files):
    """The watch's next commit, and its record during an outage of the Hub and after it."""
    commit = hub_server.push(
        "team/watched", {"chat_template.jinja": b"2. " + model_files["chat_template.jinja"]}
    )
    hub_server.fail("team/watched/resolve/.*config.json", 503, times=float("inf"))
    poll = up.on_schedule("watch")
    assert (poll["name"], poll["message"]) == ("Reported", f"team/watched@{commit}")
    failed = up.settled("team-watched_v2")
    hub_server.heal()
    assert up.on_schedule("watch")["name"] == "Reported"
    eventually(lambda: up.registry().get("team-watched_v2").status != "failed")
    return commit, failed, up.settled("team-watched_v2")


def test_after_an_outage_a_commit_keeps_its_id_and_replaces_its_watchs_oldest(up, retried):
    commit, failed, record = retried
    assert (failed.status, failed.stage("preflight").attempts, "503" in failed.error) == ("failed", 3, True)
    assert record.findings.commit == commit
    assert eventually(lambda: up.registry().get("team-watched_v1").status == "inactive", 30)
    eventually(lambda: not up.leftovers("team-watched_v1"), awaited="its service to end")
    assert up.registry().find("team-watched_v3") is None


def test_a_scheduled_run_with_nothing_to_do_has_no_process_and_leaves_nothing(up, retried, hub):
    log = up.home / "logs" / "worker.log"
    submitted = log.read_text().count("submitting flow run")
    asked = hub.fail("models/team/watched", 503)
    assert [up.on_schedule(flow) for flow in ("watch", "reap", "rank", "canary")] == [None] * 4
    assert (asked.hit.is_set(), log.read_text().count("submitting flow run")) == (True, submitted)


def test_a_scheduled_run_gets_a_process_if_its_job_has_variables(up):
    path = f"/deployments/{up.deployment('canary')['id']}"
    up.api.patch(path, json={"job_variables": {"env": {"NAME": "value"}}}).raise_for_status()
    assert up.on_schedule("canary")["message"] == "There is no champion."
    up.api.patch(path, json={"job_variables": {}}).raise_for_status()


@pytest.fixture
def client(up):
    with SyncPrefectClient(up.addresses["api_url"]) as connected:
        yield connected


def test_a_scheduled_run_is_kept_only_if_it_has_news(up, client, monkeypatch):
    def work():
        if isinstance(outcome := script.pop(0), Exception):
            raise outcome
        if outcome == "warn":
            logging.getLogger("greenroom.test").warning("The store is away.")
        return [] if outcome == "warn" else outcome

    def carry_out(*outcomes, due=None):
        script.extend(outcomes)
        run = client.read_flow_run(ids.pop())
        runner.carry_out(run.model_copy(update={"next_scheduled_start_time": due or now()}), client)
        assert script == []
        state = up.final_state(run.id)
        logs = up.search("logs", logs={"flow_run_id": {"any_": [str(run.id)]}})
        return state.get("name"), state.get("message"), *(line["message"] for line in logs)

    monkeypatch.setattr(schedules, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(schedules.progress, "listen", logging.getLogger("greenroom").addHandler)
    script, ids, runner = [], up.plan("rank", 11), schedules.ScheduleRunner("rank", work)
    began, away, deleted = now(), GreenroomError("The Hub is away."), (None, None)
    assert carry_out(away, []) == deleted
    assert carry_out(due=began) == deleted
    assert carry_out(["Retired one"]) == carry_out(["Retired one"]) == ("Reported", "Retired one")
    assert carry_out("warn") == ("Reported", None, "The store is away.")
    assert carry_out(away, away, away) == ("Failed", "The Hub is away.")
    assert carry_out(away) == deleted
    assert carry_out(Failed(message="No reply.")) == ("Failed", "No reply.")
    monkeypatch.setattr(schedules, "_SECONDS_BETWEEN_LIKE_REPORTS", 0)
    assert carry_out(Failed(message="No reply.")) == ("Failed", "No reply.")
    up.force(ids[-1], "CANCELLED")
    assert carry_out() == ("Cancelled", None)
    up.pause("rank")


def test_an_event_wakes_the_idle_worker(up, monkeypatch):
    async def wake():
        events = worker.PoolEvents()
        listening = asyncio.create_task(events.listen(up.api.get("/work_pools/greenroom").json()["id"]))
        # What Prefect repeats of the last minute comes first.
        while (await asyncio.wait([waiting := asyncio.create_task(events.wait())], timeout=0.5))[0]:
            await asyncio.sleep(0.01)
        later = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2100-01-01T00:00:00Z"}}
        run = up.api.post(
            f"/deployments/{up.deployment('reap')['id']}/create_flow_run", json={"state": later}
        )
        await asyncio.wait_for(waiting, 60)
        listening.cancel()
        up.api.delete(f"/flow_runs/{run.json()['id']}")

    monkeypatch.setattr(worker, "_IDLE_SECONDS", 600)
    monkeypatch.setattr(worker, "_BUSY_SECONDS", 0)
    with temporary_settings({PREFECT_API_URL: up.addresses["api_url"]}):
        asyncio.run(asyncio.wait_for(wake(), 120))


def test_a_log_holds_its_own_lines_only(up, first, from_the_form, retried):
    records = up.registry().records()
    assert len(records) == 4
    for record in records:
        messages = [line.message for line in up.registry().log_lines(record.submission_id)]
        assert messages.count("score: started") == messages.count("verdict: started") == 1
        others = [other.submission_id for other in records if other != record]
        assert [message for message in messages if any(other in message for other in others)] == []
        assert sum(message.startswith("The service is ready") for message in messages) == 1


@pytest.fixture(scope="module")
def without_service(up, first):
    [service] = up.processes("/team-first_v1/")
    service.kill()


def test_a_measure_that_fails_last_ends_its_run_and_keeps_the_earlier_result(up, first, without_service):
    assert up.final_state(up.launch("score", submission_id="team-first_v1", fresh=True))["type"] == "FAILED"
    record = up.settled("team-first_v1")
    assert (record.stage("score").error is not None, record.decision.verdict) == (True, "ship")
    assert (record.score, record.runs) == (first.score, {})


def test_the_smaller_deployments(up, from_the_form, tiny_reward_model, tmp_path):
    up.complete("package", model_repo="team/form")
    for flow, status in (("deactivate", "inactive"), ("teardown", "torndown")):
        up.complete(flow, submission_id="team-form_v1", why="done with it")
        change = up.registry().get("team-form_v1").history[-1]
        assert (change.status, change.why) == (status, "done with it")
    pairs = [{"prompt": asked, "chosen": good, "rejected": bad} for asked, good, bad, _ in examples(80)]
    (data := tmp_path / "pairs.json").write_text(json.dumps(pairs))
    models = dict.fromkeys(("base", "against"), str(tiny_reward_model))
    up.complete("reward", out=str(tmp_path / "out"), data=str(data), epochs=0, **models)
    assert (tmp_path / "out/model.safetensors").exists()


def stall(up, hub, repo, files, quick_flags):
    """A submission whose job is in the middle of its download."""
    hub.push(repo, files)
    download = hub.fail(f"{repo}/resolve/.*safetensors", hold=threading.Event(), only_downloads=True)
    record = up.json("submit", repo, "--no-wait", *quick_flags)
    assert record["status"] == "pending"
    assert download.hit.wait(180)
    assert list(up.shared_memory.glob(f"*{record['submission_id']}*"))
    return record["submission_id"], record["flow_run_id"]


def test_reap_spares_a_live_run_and_cancelling_it_cleans_up(
    up, without_service, hub, other_weights, quick_flags
):
    submission_id, run_id = stall(up, hub, "team/cancelled", other_weights(1), quick_flags)
    up.complete("reap")
    assert up.registry().get(submission_id).status == "pending"
    assert up.processes(f"/{submission_id}/")
    assert up.registry().get("team-first_v1").history[-1].why == "its service was no longer running"

    up.api.post(f"/flow_runs/{run_id}/set_state", json={"state": {"type": "CANCELLING"}}).raise_for_status()
    assert up.final_state(run_id)["type"] == "CANCELLED"
    assert "cancelled" in up.settled(submission_id).error
    assert up.leftovers(submission_id) == []


def test_a_run_that_is_cancelled_before_it_begins_fails_without_the_reaper(up):
    later = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2100-01-01T00:00:00Z"}}
    path = f"/deployments/{up.deployment('submit')['id']}/create_flow_run"
    run_id = up.api.post(path, json={"parameters": {"model_repo": "team/late"}, "state": later}).json()["id"]
    submission_id = pending(up.registry(), "team/late", run_id).submission_id
    up.api.post(f"/flow_runs/{run_id}/set_state", json={"state": {"type": "CANCELLING"}}).raise_for_status()
    assert up.settled(submission_id).error == "Its run was cancelled before it began."


def test_a_command_frees_a_slot_that_no_run_holds_and_obeys_cancel(
    up, first, hub, other_weights, quick_flags
):
    up.api.patch("/v2/concurrency_limits/greenroom-slots", json={"active_slots": 1}).raise_for_status()
    hub.push("team/by-hand", other_weights(3))
    download = hub.fail("team/by-hand/resolve/.*safetensors", hold=threading.Event(), only_downloads=True)
    command = up.start("submit", "team/by-hand", *quick_flags)
    assert download.hit.wait(180)
    run_id = up.registry().get("team-by-hand_v1").flow_run_id
    up.api.post(f"/flow_runs/{run_id}/set_state", json={"state": {"type": "CANCELLING"}}).raise_for_status()

    _, stderr = command.communicate(timeout=120)
    assert (command.returncode, up.final_state(run_id)["type"]) == (130, "CANCELLED"), stderr
    assert (up.registry().get("team-by-hand_v1").error, up.leftovers("team-by-hand_v1")) == (
        "The run was cancelled.",
        [],
    )


@pytest.fixture(scope="module")
def champion(up, retried, hub_server, model_files, tiny_reward_model):
    """Submitted, voted on and promoted on the gateway's pages."""
    hub_server.push("team/web", model_files)
    return journey.submit_chat_vote_and_resubmit(up, "team/web", str(tiny_reward_model))


def test_the_web_app_makes_a_champion_that_is_restarted_and_then_beaten(up, champion):
    journey.lose_the_champion(up, champion, "team-watched_v2")


def test_a_short_soak_of_the_champion(up, champion):
    steps = champion_soak.plan(0, ("champion", "worker"))
    requests, _ = champion_soak.soak(up, steps)
    assert len({request.answered_by for request in requests} - {None}) > 1
    assert champion_soak.check_artifacts_after_a_year(up)["inactive"]


def test_after_a_reboot_nothing_is_left_and_polling_goes_on_at_once(
    up, watched, hub, other_weights, quick_flags
):
    submission_id, run_id = stall(up, hub, "team/killed", other_weights(2), quick_flags)
    # Another team has deployed to our pool, and its own worker has a scheduled run under way.
    yearly = [{"schedule": {"cron": "0 0 1 6 *"}}]
    theirs = deploy_theirs(up.addresses["api_url"], "report", "greenroom", schedules=yearly)["id"]
    up.api.post(f"/deployments/{theirs}/schedule", json={"end_time": "2100-01-01T00:00:00Z", "min_runs": 1})
    their_run = up.search("flow_runs", flow_runs={"deployment_id": {"any_": [theirs]}})[0]
    assert their_run["auto_scheduled"]
    up.api.post(f"/flow_runs/{their_run['id']}/set_state", json={"state": {"type": "RUNNING"}, "force": True})
    # Scheduled runs are under way too: a poll in the worker, and one that had a process.
    poll, [cut_poll] = hub.fail("models/team/watched", hold=threading.Event()), up.plan("watch")
    up.force(cut_poll, "SCHEDULED")
    assert poll.hit.wait(180)
    # An earlier release has left the others.
    lost, plain, cancelled, failed = up.plan("reap", 4)
    for run, kind in ((lost, "RUNNING"), (plain, "COMPLETED"), (cancelled, "CANCELLED"), (failed, "FAILED")):
        up.force(run, kind)
    up.pause("reap")
    reap = {"deployment_id": {"any_": [up.deployment("reap")["id"]]}}
    by_people = {run["id"] for run in up.search("flow_runs", flow_runs=reap) if not run["auto_scheduled"]}
    killed_at = now().isoformat()
    last_words = (up.home / "logs" / "worker.log").read_text()
    for process in [
        *up.processes("greenroom up"),
        *up.processes("hosting.worker"),
        *up.processes("prefect.engine"),
        *up.processes("prefect.runner"),
    ]:
        process.kill()
    hub.heal()
    eventually(
        lambda: not up.processes("hosting.server"), awaited="the server, which has no user left, to stop"
    )
    assert up.registry().get(submission_id).status == "pending"
    assert up.leftovers(submission_id)

    up.come_up()
    their_next = up.api.post(f"/deployments/{theirs}/create_flow_run", json={}).json()
    assert up.final_state(cut_poll)["type"] == "DELETED"
    up.pause("watch")
    eventually(lambda: not up.search("flow_runs", flow_runs={"id": {"any_": [plain, cancelled]}}))
    runs = {run["id"]: run for run in up.search("flow_runs", flow_runs=reap)}
    assert (runs[lost]["state_type"], runs[failed]["state_type"]) == ("CRASHED", "FAILED")
    assert by_people <= runs.keys()
    [made_up] = [key for key, run in runs.items() if run["created"] > killed_at and not run["auto_scheduled"]]
    assert up.final_state(made_up)["type"] == "COMPLETED"
    states = [up.api.get(f"/flow_runs/{run['id']}").json()["state_type"] for run in (their_run, their_next)]
    assert states == ["RUNNING", "SCHEDULED"]
    up.api.delete(f"/deployments/{theirs}").raise_for_status()
    assert (up.home / "logs" / "worker.log").read_text().startswith(last_words)
    record = up.registry().get(submission_id)
    assert (record.status, "killed" in record.error, up.leftovers(submission_id)) == ("failed", True, [])
    assert up.final_state(run_id)["type"] == "CRASHED"
    # The claim on a commit has outlived the restart too.
    assert up.webhook("team/watched", hub.repos["team/watched"].branches["main"]) == "ignored"


def test_scheduled_runs_are_deleted_after_a_week_and_no_others(up, client, monkeypatch):
    kept, lost, waiting = up.plan("rank", 3)
    up.force(lost, "PENDING")
    up.force(kept, "COMPLETED", name="Reported")
    others = {run["id"] for run in up.search("flow_runs") if not run["auto_scheduled"]}
    with temporary_settings({PREFECT_API_URL: up.addresses["api_url"]}):
        schedules.prune(client)
        assert up.api.get(f"/flow_runs/{kept}").is_success
        monkeypatch.setattr(schedules, "now", lambda: now().replace(year=2998, day=1))
        schedules.prune(client)
    left = {run["id"] for run in up.search("flow_runs")}
    assert (left & {kept, lost, waiting}, others <= left) == ({waiting}, True)
    up.pause("rank")


def test_deployments_of_others_that_have_our_names_were_neither_changed_nor_run(up, first, watched):
    for theirs in up.theirs:
        now_there = up.api.get(f"/deployments/{theirs['id']}").json()
        assert now_there | {"updated": None} == theirs | {"updated": None}
        assert up.search("flow_runs", flow_runs={"deployment_id": {"any_": [theirs["id"]]}}) == []
    names = {flow: up.deployment(flow)["name"] for flow in DEPLOYMENTS}
    assert names == dict.fromkeys(DEPLOYMENTS, "default") | dict.fromkeys(CLASHING, "greenroom")


def test_plain_prefect_deploy_works_and_ctrl_c_stops_all_but_the_services(
    up, first, hub, model_files, quick_flags
):
    for deployment in up.search("deployments", flows={"name": {"any_": CLASHING}}):
        up.api.delete(f"/deployments/{deployment['id']}").raise_for_status()
    up.prefect("deploy", "--all")
    flows = {flow["id"]: flow["name"] for flow in up.search("flows")}
    assert {(flows[d["flow_id"]], d["name"]) for d in up.search("deployments")} == {
        (n, "default") for n in DEPLOYMENTS
    }
    assert len(up.search("automations")) == 1
    assert "already running" in up.run("up", status=2).stderr

    hub.push("team/stopped", model_files)
    up.run("watch", "add", "team/stopped", *quick_flags)
    eventually(lambda: (record := up.registry().find("team-stopped_v1")) and record.runs)
    os.killpg(up.up.pid, signal.SIGINT)
    _, stderr = up.up.communicate(timeout=120)
    assert (up.up.returncode, "Traceback" in stderr) == (0, False)
    assert up.processes() == up.processes("greenroom.serving") != []
    stopped = up.registry().get("team-stopped_v1")
    assert (stopped.status, stopped.is_worth_retrying) == ("failed", True)
    assert "stopped with its worker" in stopped.error
