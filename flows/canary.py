"""The scheduled check that the champion answers."""

import asyncio

from prefect import flow
from prefect.client.schemas.objects import State
from prefect.states import Completed, Failed

from greenroom.flows.runtime.events import emit_champion_event, open_registry
from greenroom.pipeline.lifecycle.champion import current_champion
from greenroom.routing.router import why_champion_is_down


@flow(flow_run_name="canary")
def canary() -> State[None]:
    """Chat with the champion. If it does not answer, emit `greenroom.champion.down` and fail."""
    registry = open_registry()
    if (champion := current_champion(registry)) is None:
        return Completed(name="Skipped", message="There is no champion.")
    if cause := asyncio.run(why_champion_is_down(registry)):
        emit_champion_event("down", champion, cause=cause)
        return Failed(message=cause)
    return Completed(message=f"{champion.submission_id} answers.")
