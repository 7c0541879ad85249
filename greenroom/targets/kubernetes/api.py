"""The Kubernetes API of one namespace, for code that is not asynchronous. Objects are plain data."""

import json
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import aiohttp
import anyio
from anyio.from_thread import BlockingPortal, start_blocking_portal

from greenroom.errors import BadInputError, GreenroomError, describe
from greenroom.settings.target import TargetSettings
from greenroom.targets.kubernetes.failures import AbsentError, ClusterOutageError, ConflictError, refusal_of
from greenroom.targets.kubernetes.kinds import Kind, Object
from greenroom.targets.kubernetes.login import log_in

_REQUEST_SECONDS = 30
_WATCH_SECONDS = 300
_SECONDS_BETWEEN_WATCHES = 1

Query = Mapping[str, object]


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
