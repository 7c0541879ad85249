"""Submits broken and sound models with default settings, and prints each verdict with its cause.

    python -m benchmarks.verdicts MODELS [NAME ...]

The fine-tunes are built in the folder MODELS, unless they are there. Most broken ones meet no champion, so
their replies alone must give them away. The others meet SmolLM2-135M-Instruct, which is submitted first.
"""

import json
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks import broken_models
from tests.support.platform import Platform

PARENT, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
FROM_THE_HUB = {
    "135M": [PARENT],
    "135M-q4": [PARENT, "--profile", "q4"],
    "360M": [LARGER],
    "360M-q4": [LARGER, "--profile", "q4"],
}
CHALLENGERS = ["wrong_template", "half_parrot", "135M", "tuned", "sharpened", "360M", "135M-q4", "360M-q4"]
ALONE = [name for name in broken_models.MODELS if name not in CHALLENGERS]


def submit(platform: Platform, name: str, arguments: list[str]) -> dict:
    began = time.monotonic()
    stdout, stderr = platform.start("submit", *arguments, "--json").communicate()
    seconds = time.monotonic() - began
    if not stdout:
        sys.exit(stderr)
    record = json.loads(stdout)
    comparison, health = record["champion_comparison"], record["health"]
    print(f"{name}: {record['verdict']} in {seconds:.0f} s", record["error"] or "")
    print("  stages:", ", ".join(f"{stage['name']} {stage['seconds']:.0f}" for stage in record["stages"]))
    if health:
        print(f"  health, of {health['replies']} replies:")
        for fault in health["faults"]:
            print(f"    {fault['kind']}, {fault['count']} of {fault['of']}: {fault['examples']}")
    if parts := record["family_friendly_parts"]:
        print(
            "  friendly:", {part: f"{each['friendly']} of {each['samples']}" for part, each in parts.items()}
        )
    if comparison:
        print(f"  {comparison['outcome']}: {comparison['reason']}")
    for gate in record["gate_results"] or ():
        if gate["outcome"] != "pass":
            print(f"  {gate['gate']}, {gate['outcome']}: {gate['reason']}")
    sys.stdout.flush()
    return record


def main(models: Path, names: list[str]) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Platform(folder)) as platform,
        platform.one_server(),
    ):
        champion = None
        for name in sorted(names, key=CHALLENGERS.__contains__):
            if name in CHALLENGERS and not champion:
                champion = submit(platform, "the champion", [PARENT])["submission_id"]
                platform.run("promote", champion)
            arguments = FROM_THE_HUB.get(name) or [str(broken_models.build(name, models.absolute()))]
            platform.run("teardown", submit(platform, name, arguments)["submission_id"])


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or [*ALONE, *CHALLENGERS])
