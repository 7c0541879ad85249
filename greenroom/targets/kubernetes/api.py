"""The Kubernetes API of one namespace, for code that is not asynchronous. Objects are plain data."""

import json
import os
import threading
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import anyio
from anyio.from_thread import BlockingPortal, start_blocking_portal
from kubernetes_asyncio import config
from kubernetes_asyncio.client import ApiClient, Configuration

from greenroom.errors import BadInputError, GreenroomError, TransientError, describe
from greenroom.settings.target import TargetSettings
from greenroom.system.clients import from_block

_REQUEST_SECONDS = 30
_WATCH_SECONDS = 300
_SECONDS_BETWEEN_WATCHES = 1

Query = Mapping[str, object]


Object = dict[str, Any]


_MANAGE = ("get", "list", "watch", "create", "delete")


Session = AbstractAsyncContextManager[ApiClient]


@dataclass(frozen=True)
class Kind:
    name: str
    api_version: str
    plural: str
    verbs: tuple[str, ...]
    is_namespaced: bool = True

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def path(self, namespace: str) -> str:
        root = f"/{'apis' if self.group else 'api'}/{self.api_version}"
        return (
            f"{root}/namespaces/{namespace}/{self.plural}" if self.is_namespaced else f"{root}/{self.plural}"
        )

    def manifest(self, metadata: Object, **content: object) -> Object:
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": metadata, **content}


@contextmanager
def connect(settings: TargetSettings) -> Iterator["Api"]:
    # The client's event loop gets a thread of its own, so that Ctrl-C and cancellation reach plain code.
    with start_blocking_portal() as portal, ExitStack() as session:
        yield Api(settings, portal, session)


class Api:
    def __init__(self, settings: TargetSettings, portal: BlockingPortal, session: ExitStack) -> None:
        self.settings = settings
        self._portal = portal
        self._session = session
        self._log_in()

    def create(self, kind: Kind, manifest: Object, *, dry_run: bool = False) -> Object:
        query = {"fieldValidation": "Strict", "fieldManager": "greenroom"} | (
            {"dryRun": "All"} if dry_run else {}
        )
        action = f"create the {kind.name} {manifest['metadata'].get('name', '')}".rstrip()
        created: Object = json.loads(self.request("POST", self._path(kind), action, query, manifest))
        return created

    def get(self, kind: Kind, name: str) -> Object | None:
        with suppress(AbsentError):
            found: Object = json.loads(
                self.request("GET", self._path(kind, name), f"read the {kind.name} {name}")
            )
            return found
        return None

    def list(self, kind: Kind, labels: str = "", fields: str = "") -> list[Object]:
        """Without its CRD, there are none of a kind."""
        query = {"labelSelector": labels, "fieldSelector": fields}
        with suppress(AbsentError):
            return [*json.loads(self.request("GET", self._path(kind), f"list {kind.plural}", query))["items"]]
        return []

    def annotate(self, kind: Kind, name: str, annotations: Mapping[str, str]) -> None:
        patch = {"metadata": {"annotations": annotations}}
        with suppress(AbsentError):
            self.request("PATCH", self._path(kind, name), f"annotate the {kind.name} {name}", body=patch)

    def delete(self, kind: Kind, found: Object) -> None:
        """That very object, not a later one of its name. It is gone once all that it owns has gone."""
        name, uid = found["metadata"]["name"], found["metadata"]["uid"]
        policy = "Foreground" if "spec" in found else "Background"
        options = {"propagationPolicy": policy, "preconditions": {"uid": uid}}
        with suppress(AbsentError, ConflictError):
            self.request("DELETE", self._path(kind, name), f"delete the {kind.name} {name}", body=options)

    def request(
        self, method: str, path: str, action: str, query: Query | None = None, body: Object | None = None
    ) -> bytes:
        try:
            status, data = self._portal.call(self._exchange, method, path, query or {}, body)
            if status == 401:
                self._log_in()
                status, data = self._portal.call(self._exchange, method, path, query or {}, body)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ClusterOutageError(
                f"Cannot reach Kubernetes at {self.host} to {action} ({describe(error)}). Check the network."
            ) from error
        if status >= 300:
            raise refusal_of(status, data, action)
        return data

    @property
    def host(self) -> str:
        return str(self._client.configuration.host)

    @contextmanager
    def watching(self, kind: Kind, labels: str, changed: threading.Event) -> Iterator[None]:
        watch = self._portal.start_task_soon(self._watch, kind, labels, changed)
        try:
            yield
        finally:
            watch.cancel()

    async def _watch(self, kind: Kind, labels: str, changed: threading.Event) -> None:
        """A watch from no version starts with what is there, so nothing is lost when one ends or expires."""
        query = {"watch": "true", "labelSelector": labels, "timeoutSeconds": _WATCH_SECONDS}
        while True:
            # RuntimeError: the session was closed for a new login.
            with suppress(aiohttp.ClientError, TimeoutError, RuntimeError):
                async with await self._send(
                    "GET", self._path(kind), query, None, _WATCH_SECONDS + 10
                ) as events:
                    async for _ in events.content.iter_any():
                        changed.set()
            changed.set()
            await anyio.sleep(_SECONDS_BETWEEN_WATCHES)

    async def _exchange(self, method: str, path: str, query: Query, body: Object | None) -> tuple[int, bytes]:
        async with await self._send(method, path, query, body, _REQUEST_SECONDS) as response:
            return response.status, await response.read()

    async def _send(
        self, method: str, path: str, query: Query, body: Object | None, seconds: int
    ) -> aiohttp.ClientResponse:
        content = "application/merge-patch+json" if method == "PATCH" else "application/json"
        client: Any = self._client
        response: aiohttp.ClientResponse = await client.call_api(
            path,
            method,
            query_params=[(name, value) for name, value in query.items() if value],
            header_params={"Accept": "application/json, */*", "Content-Type": content},
            body=body,
            auth_settings=["BearerToken"],
            _preload_content=False,
            _request_timeout=seconds,
        )
        return response

    def _log_in(self) -> None:
        self._session.close()
        try:
            session = self._portal.wrap_async_context_manager(log_in(self.settings))
            self._client = self._session.enter_context(session)
        except GreenroomError:
            raise
        except Exception as error:
            # A parser's message quotes the file, which has secrets in it.
            cause = describe(error).splitlines()[0]
            raise BadInputError(
                f"Cannot load credentials for Kubernetes ({cause}). "
                "Set KUBECONFIG, or name a Kubernetes Credentials block in target.credentials."
            ) from None

    def _path(self, kind: Kind, name: str = "") -> str:
        return f"{kind.path(self.settings.namespace)}/{name}".removesuffix("/")


JOB = Kind("Job", "batch/v1", "jobs", _MANAGE)
INFERENCE_SERVICE = Kind("InferenceService", "serving.kserve.io/v1beta1", "inferenceservices", _MANAGE)
CONFIG_MAP = Kind("ConfigMap", "v1", "configmaps", ("get", "list", "create", "patch", "delete"))
POD = Kind("Pod", "v1", "pods", ("list", "watch"))
POD_LOG = Kind("Pod log", "v1", "pods/log", ("get",))
EVENT = Kind("Event", "v1", "events", ("list",))
QUOTA = Kind("ResourceQuota", "v1", "resourcequotas", ("list",))
NODE = Kind("Node", "v1", "nodes", ("list",), is_namespaced=False)

NEEDED = (JOB, INFERENCE_SERVICE, CONFIG_MAP, POD, POD_LOG, EVENT, QUOTA)


def condition(found: Object, name: str) -> Object:
    """An object's status condition of this type, or an empty one."""
    return next((c for c in found.get("status", {}).get("conditions", ()) if c["type"] == name), {})


def holds(found: Object, name: str) -> bool:
    return condition(found, name).get("status") == "True"


def is_leaving(found: Object) -> bool:
    return "deletionTimestamp" in found["metadata"]


class ClusterOutageError(TransientError):
    """The API server itself is out of reach. What runs on the cluster may be well."""


class AbsentError(GreenroomError):
    pass


class ConflictError(GreenroomError):
    pass


class ForbiddenError(GreenroomError):
    pass


def refusal_of(status: int, body: bytes, action: str) -> GreenroomError:
    said = body.decode(errors="replace")
    with suppress(ValueError, KeyError, TypeError):
        said = json.loads(said)["message"]
    text = f"Kubernetes would not {action}: {said.strip().rstrip('.'):.1000}."
    match status:
        case 401:
            return ClusterOutageError(
                f"Kubernetes does not accept our credentials, even read anew, to {action}. "
                "Renew those in KUBECONFIG, or in the block that target.credentials names."
            )
        case 403:
            return ForbiddenError(f"{text} `greenroom doctor` lists the permissions that are missing.")
        case 404:
            return AbsentError(text)
        case 409:
            return ConflictError(text)
        case 400 | 413 | 422:
            return BadInputError(f"{text} Check the target's settings.")
    return ClusterOutageError(text) if status == 429 or status >= 500 else GreenroomError(text)


def log_in(settings: TargetSettings) -> Session:
    """Reads the credentials anew, so logging in again renews a token."""
    session: Session = from_block(settings) if settings.credentials else _from_environment()
    return session


@asynccontextmanager
async def _from_environment() -> AsyncIterator[ApiClient]:
    configuration = Configuration()
    if os.environ.get("KUBERNETES_SERVICE_HOST") and not os.environ.get("KUBECONFIG"):
        config.load_incluster_config(configuration)
    else:
        files = os.environ.get("KUBECONFIG") or str(Path.home() / ".kube" / "config")
        await config.load_kube_config(files, client_configuration=configuration, persist_config=False)
    async with ApiClient(configuration) as client:
        yield client
