"""The judges' process: `python -m greenroom.evaluation.judging.worker`.

Each line of stdin is a JSON object with `model`: a role, a Hub id or folder, and the friendly label. That
starts its loading. With `remarks`, a list of [context, reply] pairs, it is also answered on a line of stdout:
with `name`, `measures_relevance` and `ratings`, or with `error` or `refusal`. A `note` may come at any time.
"""

import contextlib
import functools
import json
import os
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Protocol

from greenroom.errors import BadInputError, describe
from greenroom.evaluation.judging.judge import JudgeInput
from greenroom.system.processes import speed_up_imports


class _Model(Protocol):
    name: str

    def rate(self, judge_inputs: Sequence[JudgeInput]) -> list[float]: ...


def main() -> None:
    speed_up_imports()
    # Whatever libraries print goes to stderr, and stdout carries messages alone.
    messages = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # Other services may share the cores, and threads that spin while they wait slow both several times over.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

    def send(**message: object) -> None:
        print(json.dumps(message), file=messages, flush=True)

    load = functools.cache(functools.partial(_load, lambda note: send(note=note)))
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_read_until_orphaned, args=(requests,), daemon=True).start()
    while request := json.loads(requests.get()):
        if "remarks" not in request:
            with contextlib.suppress(Exception):  # It fails again, and is told, when the model is needed.
                load(*request["model"])
            continue
        try:
            model, judge_inputs = load(*request["model"]), [JudgeInput(*pair) for pair in request["remarks"]]
            send(
                name=model.name,
                measures_relevance=getattr(model, "measures_relevance", False),
                ratings=model.rate(judge_inputs) if judge_inputs else [],
            )
        except Exception as error:
            send(**{"refusal" if isinstance(error, BadInputError) else "error": describe(error)})


def _load(notify: Callable[[str], None], role: str, model: str, friendly_label: str) -> _Model:
    # Imported late, so that the parent's death is noticed during these slow imports too.
    from greenroom.evaluation.judging.source import fetch_judge

    source = fetch_judge(model, notify)
    from greenroom.evaluation.judging.classifiers import Rewarder, load_judge
    from greenroom.evaluation.judging.fluency import FluencyModel

    if role == "judge":
        return load_judge(source, friendly_label)
    return Rewarder(source) if role == "reward" else FluencyModel(source)


def _read_until_orphaned(requests: queue.SimpleQueue[str]) -> None:
    """However the parent ends, even by SIGKILL, its end of the pipe closes."""
    for line in sys.stdin:
        requests.put(line)
    os._exit(0)


if __name__ == "__main__":
    main()
