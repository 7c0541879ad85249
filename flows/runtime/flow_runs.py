"""Asking Prefect about our flow runs and deployments, and telling it what it cannot know by itself."""

import base64
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from uuid import UUID

import httpx
from prefect import Flow, Task
from prefect.blocks.system import Secret
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas import filters
from prefect.client.schemas.objects import FlowRun, StateType, TaskRunResult
from prefect.client.schemas.responses import DeploymentResponse
from prefect.concurrency.context import ConcurrencyContext
from prefect.context import FlowRunContext, TaskRunContext
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed, Pending
from pydantic import SecretStr

from greenroom.errors import BadInputError, TransientError
from greenroom.storage.records.record import Record
from greenroom.system.users import as_person, current_user

TAG = "greenroom"
_LEASE_LABEL = "greenroom.slot-lease"
_LENT = "greenroom-run-"
UNDER_WAY = (StateType.PENDING, StateType.RUNNING, StateType.CANCELLING)
# The second is for a flow whose `default` belongs to someone else.
_NAMES = ("default", "greenroom")
# As prefect.yaml names a flow, or by the path of its file in the package.
_OUR_ENTRYPOINT = re.compile(r"greenroom\.flows\.|(.*/)?greenroom/flows/")


def current() -> FlowRun:
    context = FlowRunContext.get()
    assert context and context.flow_run, "this needs a flow run"
    return context.flow_run


def has_worker() -> bool:
    """Whether a worker runs this flow, and so would run others that it schedules."""
    return current().deployment_id is not None


def is_cancelled(run_id: UUID | None = None) -> bool:
    """Whether someone asked Prefect to cancel a run, by default this one. The signal alone does not tell."""
    with suppress(httpx.HTTPError, ObjectNotFound), get_client(sync_client=True) as client:
        state = client.read_flow_run(run_id or current().id).state
        return bool(state and (state.is_cancelling() or state.is_cancelled()))
    return False


def actor() -> str:
    run = current()
    if not has_worker():
        return current_user()
    return as_person((run.created_by and run.created_by.display_value) or f"the Prefect run {run.id}")


def tags_of(record: Record) -> list[str]:
    return [TAG, record.submission_id, record.submission.repo_id]


def label(record: Record, name: str) -> None:
    run = current()
    with get_client(sync_client=True) as client:
        client.update_flow_run(run.id, name=name, tags=sorted({*run.tags, *tags_of(record)}))
    run.name = name


def note_newest_lease() -> None:
    """Whoever finds this run killed can then free its slot, and need not wait for the lease to run out."""
    if (context := ConcurrencyContext.get()) and context.cleanup_lease_ids:
        with get_client(sync_client=True) as client:
            client.update_flow_run_labels(current().id, {_LEASE_LABEL: str(context.cleanup_lease_ids[-1])})


def forget_lease() -> None:
    with get_client(sync_client=True) as client:
        client.update_flow_run_labels(current().id, {_LEASE_LABEL: ""})


def noted_leases(client: SyncPrefectClient) -> set[str]:
    return {str(lease) for run in under_way(client) if (lease := run.labels.get(_LEASE_LABEL))}


def under_way(client: SyncPrefectClient, pool: str | None = None) -> list[FlowRun]:
    runs: list[FlowRun] = []
    state = filters.FlowRunFilterState(type=filters.FlowRunFilterStateType(any_=list(UNDER_WAY)))
    of_pool = filters.WorkPoolFilter(name=filters.WorkPoolFilterName(any_=[pool])) if pool else None
    while page := client.read_flow_runs(
        flow_run_filter=filters.FlowRunFilter(state=state), work_pool_filter=of_pool, offset=len(runs)
    ):
        runs += page
    return runs


def create_subflow_run(flow: Flow[..., Any], name: str) -> UUID:
    """A run of `flow` under the current task, for another process to carry out."""
    parent, task = current(), TaskRunContext.get()
    with get_client(sync_client=True) as client:
        # Prefect links a subflow to its parent through a task run that stands for it.
        parent_task = client.create_task_run(
            Task(fn=lambda: None, name=flow.name),
            flow_run_id=parent.id,
            dynamic_key=str(task.task_run.id) if task else name,
            task_inputs={"__parents__": [TaskRunResult(id=task.task_run.id)]} if task else None,
            state=Pending(),
        )
        created = client.create_flow_run(
            flow, name=name, tags=[TAG], parent_task_run_id=parent_task.id, state=Pending()
        )
    return created.id


@contextmanager
def lending(flow_run_id: UUID, private: Any) -> Iterator[None]:
    """Hands a run JSON that belongs in no spec or parameter. Prefect encrypts a block, and hides its value."""
    # Packed, since Prefect gives meaning to some keys and strings in a block.
    packed = base64.b64encode(zlib.compress(json.dumps(private).encode())).decode()
    try:
        Secret(value=SecretStr(packed)).save(_block_of(flow_run_id), overwrite=True, _sync=True)  # type: ignore[call-arg]
        yield
    finally:
        with get_client(sync_client=True) as client:
            _take_back(client, flow_run_id)


def borrowed(flow_run_id: UUID) -> Any:
    with get_client(sync_client=True) as client:
        try:
            block = client.read_block_document_by_name(_block_of(flow_run_id), Secret.get_block_type_slug())
        except ObjectNotFound:
            raise TransientError("The run that started this job has ended. Submit again.") from None
    return json.loads(zlib.decompress(base64.b64decode(block.data["value"])))


def take_back_abandoned() -> None:
    """What killed runs had lent. A job's own state does not tell, since an evicted pod starts again."""
    query = {"block_documents": {"name": {"like_": _LENT}}, "include_secrets": False}
    with get_client(sync_client=True) as client:
        for block in client.request("POST", "/block_documents/filter", json=query).json():
            found = re.fullmatch(f"{_LENT}([0-9a-f-]{{36}})", block["name"])
            if found and _has_lost_its_parent(client, borrower := UUID(found[1])):
                _take_back(client, borrower)


def _has_lost_its_parent(client: SyncPrefectClient, flow_run_id: UUID) -> bool:
    with suppress(ObjectNotFound):
        link = client.read_flow_run(flow_run_id).parent_task_run_id
        if link and (parent := client.read_task_run(link).flow_run_id):
            state = client.read_flow_run(parent).state
            return bool(state and state.is_final())
    return True


def _take_back(client: SyncPrefectClient, flow_run_id: UUID) -> None:
    with suppress(ObjectNotFound):
        name, kind = _block_of(flow_run_id), Secret.get_block_type_slug()
        client.delete_block_document(client.read_block_document_by_name(name, kind, include_secrets=False).id)


def _block_of(flow_run_id: UUID) -> str:
    return f"{_LENT}{flow_run_id}"


def mark_crashed(flow_run_id: UUID, message: str) -> None:
    """Prefect never hears of a run that was killed. This ends it there, with its tasks, subflows and slot."""
    itself = filters.FlowRunFilter(id=filters.FlowRunFilterId(any_=[flow_run_id]))
    of_parent = filters.FlowRunFilterParentFlowRunId(any_=[flow_run_id])
    children = filters.FlowRunFilter(parent_flow_run_id=of_parent)
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(flow_run_filter=itself):
            release_lease(client, run)
            if run.state and run.state.is_final():
                continue
            for child in client.read_flow_runs(flow_run_filter=children):
                if not child.deployment_id:  # A linked run has a process of its own, and goes on.
                    mark_crashed(child.id, message)
            for task_run in client.read_task_runs(flow_run_filter=itself):
                if task_run.state and not task_run.state.is_final():
                    client.set_task_run_state(task_run.id, Crashed(message=message), force=True)
            client.set_flow_run_state(run.id, Crashed(message=message), force=True)


def release_lease(client: SyncPrefectClient, run: FlowRun) -> None:
    if lease := run.labels.get(_LEASE_LABEL):
        client.release_concurrency_slots_with_lease(UUID(str(lease)))


def is_ours(deployment: DeploymentResponse) -> bool:
    return bool(_OUR_ENTRYPOINT.match(deployment.entrypoint or ""))


def our_deployment(flow: str) -> DeploymentResponse | None:
    with get_client(sync_client=True) as client:
        for name in _NAMES:
            if (found := _read(client, flow, name)) and is_ours(found):
                return found
    return None


def name_to_deploy(flow: str) -> str:
    """The name that our deployment of the flow has already, or else the first that is free."""
    if ours := our_deployment(flow):
        return ours.name
    with get_client(sync_client=True) as client:
        for name in _NAMES:
            if not _read(client, flow, name):
                return name
    taken = " and ".join(f"{flow}/{name}" for name in _NAMES)
    raise BadInputError(
        f"The deployments {taken} on this Prefect server are not Greenroom's, so nothing was deployed. "
        "Rename one, or use another server or workspace."
    )


def _read(client: SyncPrefectClient, flow: str, name: str) -> DeploymentResponse | None:
    with suppress(ObjectNotFound):
        return client.read_deployment_by_name(f"{flow}/{name}")
    return None
