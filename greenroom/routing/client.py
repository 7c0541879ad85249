"""Asking a blend. It has no service of its own, so requests go through the router in this process."""

import json
import time

from greenroom.conversations.conversation import Conversation
from greenroom.evaluation.answers import EmptyReplyError, NoReplyError, service_answer
from greenroom.evaluation.exchange import Exchange, Failure
from greenroom.registry.registry import Registry
from greenroom.routing.errors import RouteError
from greenroom.routing.router import Router


class RoutedClient:
    """Needs a running loop."""

    def __init__(self, registry: Registry, submission_id: str) -> None:
        self._router = Router(registry)
        self._submission_id = submission_id

    async def ask(self, index: int, conversation: Conversation) -> Exchange:
        sent = time.perf_counter()
        failure: Failure
        try:
            body = json.dumps(await self._router.chat(self._submission_id, conversation)).encode()
            return Exchange(index, sent, time.perf_counter(), service_answer(body, None))
        except RouteError as cause:
            failure, error = "unreachable" if cause.is_outage else "bad answer", str(cause)
        except NoReplyError as cause:
            failure, error = "empty" if isinstance(cause, EmptyReplyError) else "bad answer", str(cause)
        return Exchange(index, sent, time.perf_counter(), None, failure, error)

    async def aclose(self) -> None:
        await self._router.__aexit__()
