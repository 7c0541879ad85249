"""The judge's process: `python -m greenroom.evaluation.judging.worker judge|reward MODEL FRIENDLY_LABEL`.

Each line of stdin is a JSON list of [context, reply] pairs. Each line of stdout is a JSON object with
one key: `note`, `name` once the model is loaded, `ratings` for each request, or a last `error` or `refusal`.
"""

import json
import os
import queue
import sys
import threading

from greenroom.errors import BadInputError, describe
from greenroom.evaluation.judging.judge import Remark
from greenroom.startup import speed_up_imports


def main(role: str, model: str, friendly_label: str) -> None:
    speed_up_imports()
    # Whatever libraries print goes to stderr, and stdout carries messages alone.
    messages = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # Other services may share the cores, and threads that spin while they wait slow both several times over.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

    def send(**message: object) -> None:
        print(json.dumps(message), file=messages, flush=True)

    requests: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_read_until_orphaned, args=(requests,), daemon=True).start()
    try:
        # Imported late, so that the parent's death is noticed during these slow imports too.
        from greenroom.evaluation.judging.models.source import fetch_judge

        source = fetch_judge(model, notify=lambda note: send(note=note))
        from greenroom.evaluation.judging.models.kinds import load_judge
        from greenroom.evaluation.judging.models.rewarder import Rewarder

        judge = load_judge(source, friendly_label) if role == "judge" else Rewarder(source)
        send(name=judge.name)
        while True:
            send(ratings=judge.rate([Remark(*pair) for pair in json.loads(requests.get())]))
    except Exception as error:
        send(**{"refusal" if isinstance(error, BadInputError) else "error": describe(error)})
        os._exit(1)


def _read_until_orphaned(requests: queue.SimpleQueue[str]) -> None:
    """However the parent ends, even by SIGKILL, its end of the pipe closes."""
    for line in sys.stdin:
        requests.put(line)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
