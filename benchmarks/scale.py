"""Time and memory at a usual size and at ten times that, for conversations and for submissions.

    .venv/bin/python -m benchmarks.scale

Each figure is that of a whole process.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.arena import filled
from benchmarks.processes import cost_of
from tests.support.requirements import shared_data

_READ = (
    "import sys; from greenroom.evaluation.probes import load_probes; print(load_probes(sys.argv[1]).name)"
)
_REGISTER = (
    "from greenroom.storage.registry.registry import Registry; from tests.support.records import pending; "
    "pending(Registry.open(), 'org/model')"
)


def conversations(count: int) -> None:
    chats = [json.loads(line) for line in shared_data("persona_chats.jsonl").read_text().splitlines()]
    lines = (json.dumps(chats[n % len(chats)] | {"prompt": f"Scene {n}"}) for n in range(count))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "chats.jsonl"
        file.write_text("\n".join(lines))
        size = f"{count} conversations, {file.stat().st_size / 1e6:.0f} MB"
        print(f"{size:30}read as probes  {cost_of(sys.executable, '-c', _READ, file)}")


def submissions(count: int) -> None:
    greenroom = [sys.executable, "-m", "greenroom"]
    with filled(count, np.arange(1, count), np.arange(count - 1)):
        for name, command in {
            "list": [*greenroom, "list"],
            "logs": [*greenroom, "logs", "org-model_v1"],
            "a new version": [sys.executable, "-c", _REGISTER],
        }.items():
            print(f"{f'{count} submissions':30}{name:16}{cost_of(*command)}")


if __name__ == "__main__":
    for scale in (1, 10):
        conversations(2000 * scale)
    for scale in (1, 10):
        submissions(1000 * scale)
