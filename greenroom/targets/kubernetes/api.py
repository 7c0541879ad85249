"""The Kubernetes API of one namespace, for code that is not asynchronous. Objects are plain data.

Requests and watches are those of kubernetes_asyncio's dynamic client. The new login after a 401 is ours: the client
reads a kubeconfig only once, and a run can outlast its token.
"""

import json
import os
import threading
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import anyio
from anyio.from_thread import BlockingPortal, start_blocking_portal
from kubernetes_asyncio import config
from kubernetes_asyncio.client import ApiClient, Configuration
from kubernetes_asyncio.dynamic.client import DynamicClient
from kubernetes_asyncio.dynamic.resource import Resource
from kubernetes_asyncio.watch import Watch

from greenroom.errors import BadInputError, GreenroomError, TransientError, describe
from greenroom.settings.target import TargetSettings
from greenroom.system.clients import from_block

Object = dict[str, Any]

_REQUEST_SECONDS = 30
_WATCH_SECONDS = 300
_SECONDS_BETWEEN_WATCHES = 1
_MANAGE = ("get", "list", "watch", "create", "delete")


class ClusterOutageError(TransientError):
    """The API server itself is out of reach. What runs on the cluster may be well."""


class AbsentError(GreenroomError):
    pass


class ConflictError(GreenroomError):
    pass


class ForbiddenError(GreenroomError):
    pass


@dataclass(frozen=True)
class Kind:
    """Written out, since the client's discovery would cost requests on every connection."""

    name: str
    api_version: str
    plural: str
    # The permissions that we need on it.
    verbs: tuple[str, ...]
    is_namespaced: bool = True

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def path(self, namespace: str, name: str | None = None) -> str:
        prefix = "apis" if self.group else "api"
        resource = Resource(prefix, None, self.api_version, self.name, self.is_namespaced, name=self.plural)
        return resource.path(name, namespace)

    def manifest(self, metadata: Object, **content: object) -> Object:
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": metadata, **content}


JOB = Kind("Job", "batch/v1", "jobs", _MANAGE)
INFERENCE_SERVICE = Kind("InferenceService", "serving.kserve.io/v1beta1", "inferenceservices", _MANAGE)
CONFIG_MAP = Kind("ConfigMap", "v1", "configmaps", ("get", "list", "create", "patch", "delete"))
POD = Kind("Pod", "v1", "pods", ("list", "watch"))
EVENT = Kind("Event", "v1", "events", ("list",))
QUOTA = Kind("ResourceQuota", "v1", "resourcequotas", ("list",))
NODE = Kind("Node", "v1", "nodes", ("list",), is_namespaced=False)
_POD_LOG = Kind("Pod log", "v1", "pods/log", ("get",))

NEEDED = (JOB, INFERENCE_SERVICE, CONFIG_MAP, POD, _POD_LOG, EVENT, QUOTA)


@contextmanager
def connect(settings: TargetSettings) -> Iterator["Api"]:
    # The client's event loop gets a thread of its own, so that Ctrl-C and cancellation reach plain code.
    with start_blocking_portal() as portal, ExitStack() as session:
        yield Api(settings, portal, session)


class Api:
    def __init__(self, settings: TargetSettings, portal: BlockingPortal, session: ExitStack) -> None:
        self.settings = settings
        self._namespace = settings.namespace
        self._portal = portal
        self._session = session
        self._log_in()

    @property
    def host(self) -> str:
        return str(self._client.configuration.host)

    def create(self, kind: Kind, manifest: Object, *, dry_run: bool = False) -> Any:
        query = {"fieldValidation": "Strict", "fieldManager": "greenroom", "dryRun": dry_run and "All"}
        action = f"create the {kind.name} {manifest['metadata'].get('name', '')}".rstrip()
        return json.loads(self.request("POST", kind.path(self._namespace), action, query, manifest))

    def get(self, kind: Kind, name: str) -> Any:
        """None if there is no such object."""
        with suppress(AbsentError):
            path = kind.path(self._namespace, name)
            return json.loads(self.request("GET", path, f"read the {kind.name} {name}"))
        return None

    def list(self, kind: Kind, labels: str = "", fields: str = "") -> list[Object]:
        """Without its CRD, there are none of a kind."""
        path, query = kind.path(self._namespace), {"labelSelector": labels, "fieldSelector": fields}
        with suppress(AbsentError):
            return [*json.loads(self.request("GET", path, f"list {kind.plural}", query))["items"]]
        return []

    def annotate(self, kind: Kind, name: str, annotations: Mapping[str, str]) -> None:
        path, patch = kind.path(self._namespace, name), {"metadata": {"annotations": annotations}}
        with suppress(AbsentError):
            self.request("PATCH", path, f"annotate the {kind.name} {name}", body=patch)

    def delete(self, kind: Kind, found: Object) -> None:
        """That very object, not a later one of its name. It is gone once all that it owns has gone."""
        name, uid = found["metadata"]["name"], found["metadata"]["uid"]
        policy = "Foreground" if "spec" in found else "Background"
        options = {"propagationPolicy": policy, "preconditions": {"uid": uid}}
        path = kind.path(self._namespace, name)
        with suppress(AbsentError, ConflictError):
            self.request("DELETE", path, f"delete the {kind.name} {name}", body=options)

    def request(
        self, method: str, path: str, action: str, query: Object | None = None, body: Object | None = None
    ) -> bytes:
        """`action` follows "Kubernetes would not". Empty values of the query are left out."""

        async def send() -> tuple[int, bytes]:
            async with await self._client.request(
                method,
                path,
                body,
                query_params=[(name, value) for name, value in (query or {}).items() if value],
                content_type="application/merge-patch+json" if method == "PATCH" else None,
                serialize=False,
                _request_timeout=_REQUEST_SECONDS,
            ) as response:
                return response.status, await response.read()

        try:
            status, data = self._portal.call(send)
            if status == 401:
                self._log_in()
                status, data = self._portal.call(send)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ClusterOutageError(
                f"Cannot reach Kubernetes at {self.host} to {action} ({describe(error)}). Check the network."
            ) from error
        if status >= 300:
            raise _refusal(status, data, action)
        return data

    @contextmanager
    def watching(self, kinds: Sequence[Kind], labels: str) -> Iterator[threading.Event]:
        """Yields an event that is set whenever such an object may have changed."""
        changed = threading.Event()
        with ExitStack() as watches:
            for kind in kinds:
                watches.callback(self._portal.start_task_soon(self._watch, kind, labels, changed).cancel)
            yield changed

    async def _watch(self, kind: Kind, labels: str, changed: threading.Event) -> None:
        """A watch from no version starts with what is there, so nothing is lost when one ends or expires."""
        while True:
            # However it fails, the caller reads again, and its own request then says what is wrong.
            with suppress(Exception):
                async with Watch() as watch:
                    async for _ in watch.stream(
                        self._client.request,
                        "GET",
                        kind.path(self._namespace),
                        label_selector=labels,
                        timeout_seconds=_WATCH_SECONDS,
                        serialize=False,
                        _request_timeout=_WATCH_SECONDS + 10,
                    ):
                        changed.set()
            changed.set()
            await anyio.sleep(_SECONDS_BETWEEN_WATCHES)

    def _log_in(self) -> None:
        """Reads the credentials anew, so logging in again renews a token."""
        self._session.close()
        try:
            login = from_block(self.settings) if self.settings.credentials else _from_environment()
            client = self._session.enter_context(self._portal.wrap_async_context_manager(login))
            self._client = DynamicClient(client)
        except GreenroomError:
            raise
        except Exception as error:
            # A parser's message quotes the file, which has secrets in it.
            cause = describe(error).splitlines()[0]
            raise BadInputError(
                f"Cannot load credentials for Kubernetes ({cause}). "
                "Set KUBECONFIG, or name a Kubernetes Credentials block in target.credentials."
            ) from None


def condition(found: Object, name: str) -> Object:
    """An object's status condition of this type, or an empty one."""
    return next((c for c in found.get("status", {}).get("conditions", ()) if c["type"] == name), {})


def holds(found: Object, name: str) -> bool:
    return condition(found, name).get("status") == "True"


def is_leaving(found: Object) -> bool:
    return "deletionTimestamp" in found["metadata"]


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


def _refusal(status: int, body: bytes, action: str) -> GreenroomError:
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
