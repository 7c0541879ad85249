"""A platform with `greenroom up` running, and the ways in which users reach it."""

import itertools
import json
import subprocess
import sys

import httpx

from greenroom.pipeline.triggers.queue import CommitQueue
from tests.support.hub import webhook_body
from tests.support.platform import Platform, eventually
from tests.support.requirements import ROOT

_FINAL = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")


class Up(Platform):
    def __init__(self, *arguments, **environment):
        super().__init__(*arguments, **environment)
        self.addresses, self._years = {}, itertools.count(2100)

    def come_up(self):
        self.environment["GREENROOM_WEBHOOK_SECRET"] = "sesame"
        # As its users would, it comes back where it was.
        port, gateway_port = (
            httpx.URL(self.addresses.get(key, "")).port or 0 for key in ("api_url", "gateway_url")
        )
        self.up = self.start("up", "--port", port, "--gateway-port", gateway_port, "--json")
        self.addresses = json.loads(
            "".join(self.up.stdout.readline() for _ in range(5)) or self.up.stderr.read()
        )
        self.api = httpx.Client(base_url=self.addresses["api_url"], timeout=60)

    def prefect(self, *arguments):
        environment = self.environment | {"PREFECT_API_URL": self.addresses["api_url"]}
        command = [sys.executable, "-m", "prefect", "--no-prompt", *arguments]
        done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def search(self, kind, **filters):
        return self.api.post(f"/{kind}/filter", json=filters).raise_for_status().json()

    def deployment(self, flow):
        [ours] = self.search(
            "deployments", flows={"name": {"any_": [flow]}}, deployments={"tags": {"all_": ["greenroom"]}}
        )
        return ours

    def launch(self, flow, **parameters):
        path = f"/deployments/{self.deployment(flow)['id']}/create_flow_run"
        return self.api.post(path, json={"parameters": parameters}).raise_for_status().json()["id"]

    def final_state(self, flow_run_id):
        def final():
            answer = self.api.get(f"/flow_runs/{flow_run_id}")
            if answer.status_code == 404:
                return {"type": "DELETED"}
            # Prefect reads a run and then its state, so one that is deleted in between has none.
            state = answer.raise_for_status().json()["state"]
            return state if state and state["type"] in _FINAL else None

        return eventually(final, awaited=f"the end of the run {flow_run_id}")

    def complete(self, flow, **parameters):
        state = self.final_state(self.launch(flow, **parameters))
        assert state["type"] == "COMPLETED", state

    def plan(self, flow, count=1):
        """The ids of runs that its schedule has made for a far future. It is left unpaused."""
        deployment, start = self.deployment(flow)["id"], f"{next(self._years)}-01-01T00:00:00Z"
        span = {"start_time": start, "end_time": "2999-01-01T00:00:00Z", "min_runs": count, "max_runs": count}
        self.api.post(f"/deployments/{deployment}/resume_deployment").raise_for_status()
        self.api.post(f"/deployments/{deployment}/schedule", json=span).raise_for_status()
        planned = {"deployment_id": {"any_": [deployment]}, "expected_start_time": {"after_": start}}
        return [run["id"] for run in self.search("flow_runs", flow_runs=planned)]

    def pause(self, flow):
        self.api.post(f"/deployments/{self.deployment(flow)['id']}/pause_deployment").raise_for_status()

    def force(self, run_id, kind, **state):
        change = {"state": {"type": kind, **state}, "force": True}
        self.api.post(f"/flow_runs/{run_id}/set_state", json=change).raise_for_status()

    def on_schedule(self, flow):
        """Lets a run of its schedule come due. Returns how that ended, or None if it was deleted."""
        [run_id] = self.plan(flow)
        self.force(run_id, "SCHEDULED")
        state = self.final_state(run_id)
        self.pause(flow)
        return state if state["type"] != "DELETED" else None

    def runs_of(self, revision):
        runs = self.search("flow_runs", flows={"name": {"any_": ["submit"]}})
        return [run for run in runs if run["parameters"].get("revision") == revision]

    def settled(self, submission_id):
        def record():
            found = self.registry().find(submission_id)
            return found if found and found.status != "pending" and not found.runs else None

        return eventually(record, 300, f"the runs of {submission_id}")

    def webhook(self, repo, commit):
        url, secret = f"{self.addresses['gateway_url']}/hooks/huggingface", {"X-Webhook-Secret": "sesame"}
        return (
            httpx.post(url, json=webhook_body(repo, commit), headers=secret, timeout=60)
            .raise_for_status()
            .json()["outcome"]
        )

    def commit_state(self, repo, commit):
        return CommitQueue(self.registry()).find(repo, commit).state
