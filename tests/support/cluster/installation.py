"""Greenroom installed as docs/cluster.md says: Prefect's server and worker and the gateway are pods."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support.cluster.control_plane import CORE, MANIFESTS, read_manifests
from tests.support.cluster.fixtures import API_KEY
from tests.support.platform import Platform, eventually
from tests.support.requirements import ROOT

PREFECT_PASSWORD, MANAGE_TOKEN = "prefects-own-password", "a-token-that-may-manage"
_SCHEDULED = ("watch", "reap", "rank", "canary")


class Installation(Platform):
    """Its commands run in the gateway's container, as through `kubectl exec`."""

    def __init__(self, folder, cluster):
        super().__init__(folder)
        self.cluster, self._earlier = cluster, set(cluster.kubelet.pods.values())

    def install(self, postgres, seaweed, **sections):
        cluster, self.database_url = self.cluster, postgres.new_database()
        prefects_database = postgres.new_database().replace("postgresql:", "postgresql+asyncpg:")
        cluster.give_keys_of(seaweed)
        cluster.add_secret("prefect-server", {"DATABASE_URL": prefects_database})
        cluster.add_secret(
            "greenroom-tokens",
            {"PREFECT_API_AUTH_STRING": f"admin:{PREFECT_PASSWORD}", "GREENROOM_API_KEY": API_KEY},
        )
        tokens = {"GREENROOM_CHAT_TOKEN": "a-token-that-may-chat", "GREENROOM_MANAGE_TOKEN": MANAGE_TOKEN}
        cluster.add_secret("greenroom-gateway", tokens)

        server = self._start("prefect-server.yaml", "server")
        self.await_(lambda: server.is_ready, "Prefect's server")
        self.api_url = f"{server.pod.url}/api"
        self.api = httpx.Client(base_url=self.api_url, auth=("admin", PREFECT_PASSWORD), timeout=60)
        cluster.add_secret(
            "greenroom-platform",
            {"PREFECT_API_URL": self.api_url, "GREENROOM_DATABASE_URL": self.database_url},
        )
        self._create_work_pool()
        self._start("worker.yaml", "worker")
        gateway = self._start("gateway.yaml", "gateway")
        self.gateway_url, self.environment = gateway.pod.url, gateway.environment
        sections["target"]["prefect_api_url"] = self.api_url
        with ThreadPoolExecutor() as pool:
            configured = pool.submit(self.run, "configure", "-f", "/dev/stdin", typed=json.dumps(sections))
            self._apply_deployments()
            configured.result()
        self.await_(lambda: gateway.is_ready, "the gateway")

    def post(self, path, **body):
        return self.api.post(path, json=body).raise_for_status().json()

    def deployment_path(self, flow):
        return f"/deployments/{self.api.get(f'/deployments/name/{flow}/default').json()['id']}"

    def registry(self):
        from greenroom.storage.registry.database import Database
        from greenroom.storage.registry.registry import Registry

        return Registry(Database(self.database_url))

    def containers(self, name=None):
        """Each, or each of that name, that has started since the installation, oldest first."""
        pods = [pod for pod in list(self.cluster.kubelet.pods.values()) if pod not in self._earlier]
        return [each for pod in pods for each in list(pod.containers.values()) if name in (None, each.name)]

    def await_(self, condition, awaited, seconds=120):
        """Without waiting out the time once a container has failed that no test killed."""

        def is_met():
            for container in self.containers():
                assert (container.exit_status or 0) <= 0, f"{container.name} of {container.pod.name} failed"
            return condition()

        try:
            return eventually(is_met, seconds, awaited)
        except AssertionError:
            for event in self.cluster.plane.list(f"{CORE}/events", fieldSelector="type=Warning"):
                print(event["message"])
            for container in self.containers():
                print(f"==> {container.pod.name} {container.name}\n{container.output[-4000:]}")
            raise

    def _start(self, file, container):
        """There is no network for the file's Service, so only its Deployment is created."""
        self.cluster.plane.create(read_manifests(file)[0])
        return self.await_(lambda: self.containers(container), f"the pod of {file}", seconds=30)[0]

    def _create_work_pool(self):
        # `prefect work-pool create` would have the server fetch the list of worker types from GitHub.
        template = json.loads((MANIFESTS / "work-pool.json").read_text())
        self.post(
            "/work_pools/", name="greenroom", type="kubernetes", base_job_template=template, is_paused=True
        )
        self.post("/variables/", name="greenroom_work_pool", value="greenroom")
        self.post("/variables/", name="greenroom_image", value="greenroom:latest")

    def _apply_deployments(self):
        command = ["prefect", "--no-prompt", "deploy", "--all", "--prefect-file", ROOT / "prefect.yaml"]
        done = subprocess.run(command, env=self.environment, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        # Tests say when these run.
        for flow in _SCHEDULED:
            self.api.post(f"{self.deployment_path(flow)}/pause_deployment").raise_for_status()
        self.api.patch("/work_pools/greenroom", json={"is_paused": False}).raise_for_status()
