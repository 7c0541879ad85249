"""The process that holds the local judges.

A run first sends its `hub_token`. Each request then has `model`: a role, a Hub id or folder, and the friendly label.
That starts its loading. With `inputs`, a list of [context, reply] pairs, it is also answered: with `name`,
`measures_relevance` and `ratings`, or with `error` or `refusal`. A `note` may come at any time.
"""

import contextlib
import functools
import logging
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from greenroom.errors import BadInputError, describe
from greenroom.evaluation.judging.judge import JudgeInput
from greenroom.system.child import Channel, channel_to_parent
from greenroom.system.processes import speed_up_imports

if TYPE_CHECKING:
    from greenroom.evaluation.judging.source import JudgeSource

# One for each role.
_MODELS_KEPT = 4


class _Model(Protocol):
    name: str

    def rate(self, judge_inputs: Sequence[JudgeInput]) -> list[float]: ...


class _Notes(logging.Handler):
    """So the parent's user hears of a wait for the Hub."""

    def __init__(self, parent: Channel) -> None:
        super().__init__(logging.WARNING)
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        self._parent.send(note=record.getMessage())


def main() -> None:
    speed_up_imports()
    # Other services may share the cores, and threads that spin while they wait slow both several times over.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    parent = channel_to_parent()
    logging.getLogger("greenroom.models.hub").addHandler(_Notes(parent))
    fetch = functools.cache(functools.partial(_fetch, lambda note: parent.send(note=note)))

    def load(role: str, model: str, friendly_label: str) -> _Model:
        return _load(role, fetch(model), friendly_label)

    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_read_until_orphaned, args=(parent, requests), daemon=True).start()
    while request := requests.get():
        if "hub_token" in request:
            os.environ["HF_TOKEN"] = request["hub_token"]
            fetch.cache_clear()  # A repo or a folder may have changed since the run before.
            continue
        if "inputs" not in request:
            with contextlib.suppress(Exception):  # It fails again, and is told, when the model is needed.
                load(*request["model"])
            continue
        try:
            model, judge_inputs = load(*request["model"]), [JudgeInput(*pair) for pair in request["inputs"]]
            parent.send(
                name=model.name,
                measures_relevance=getattr(model, "measures_relevance", False),
                ratings=model.rate(judge_inputs) if judge_inputs else [],
            )
        except Exception as error:
            parent.send(**{"refusal" if isinstance(error, BadInputError) else "error": describe(error)})


def _fetch(notify: Callable[[str], None], model: str) -> "JudgeSource":
    # Imported late, so that the parent's death is noticed during these slow imports too.
    from greenroom.evaluation.judging.source import fetch_judge

    return fetch_judge(model, notify)


@functools.lru_cache(_MODELS_KEPT)
def _load(role: str, source: "JudgeSource", friendly_label: str) -> _Model:
    from greenroom.evaluation.judging.classifiers import Embedder, Rewarder, load_judge
    from greenroom.evaluation.judging.fluency import FluencyModel

    if role == "judge":
        return load_judge(source, friendly_label)
    if role == "embedding":
        return Embedder(source)
    return Rewarder(source) if role == "reward" else FluencyModel(source)


def _read_until_orphaned(parent: Channel, requests: queue.SimpleQueue[Any]) -> None:
    """In a thread, so that this process ends with its parent even while it loads or rates."""
    while request := parent.receive():
        requests.put(request)
    os._exit(0)


if __name__ == "__main__":
    main()
