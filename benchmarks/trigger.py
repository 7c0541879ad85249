"""From the Hub's webhook to a running flow, and Prefect's share of a run that a worker carries out.

    .venv/bin/python -m benchmarks.trigger

It uses `greenroom up` as it comes, a stand-in Hub and tiny models.
"""

import statistics
import tempfile
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from tests.support.hub import StandInHub, files_of
from tests.support.platform import eventually
from tests.support.tiny_models import make_chat_model, make_classifier, make_lenient_judge
from tests.support.up import Up

ROUNDS = 5
REPO = "team/model"


def push(up: Up, hub: StandInHub, files: dict[str, bytes]) -> tuple[datetime, float, str]:
    """When the webhook was sent, the seconds until its flow ran, and the flow run's id."""
    commit, sent = hub.push(REPO, files), datetime.now(UTC)
    up.webhook(REPO, commit)
    [run] = eventually(lambda: [run for run in up.runs_of(commit) if run["start_time"]])
    return sent, (datetime.fromisoformat(run["start_time"]) - sent).total_seconds(), run["id"]


def main() -> None:
    with tempfile.TemporaryDirectory() as name, StandInHub() as hub:
        folder = Path(name)
        model = files_of(make_chat_model(folder / "model"))
        reward = make_classifier(folder / "reward")
        judge = make_lenient_judge(folder / "judge")
        with closing(Up(folder, HF_ENDPOINT=hub.url)) as up:
            up.come_up()
            up.configure_small(judge)
            hub.push(REPO, {"README.md": b"soon"})
            up.run("watch", "add", REPO, "--set", f"reward_model={reward}")
            eventually(lambda: "skipped" in up.run("watch", "list").stdout)

            delays = []
            for number in range(ROUNDS - 1):
                _, delay, run_id = push(up, hub, {"README.md": b"%d" % number})
                delays.append(delay)
                up.final_state(run_id)
            sent, delay, _ = push(up, hub, model)
            record = up.settled("team-model_v1")
            whole, delays = (datetime.now(UTC) - sent).total_seconds(), [*delays, delay]

    in_stages = sum(stage.seconds for stage in record.stages)
    print(
        f"webhook to a running flow  {statistics.median(delays):5.1f} s   target 10, slowest {max(delays):.1f}"
    )
    print(f"webhook to the verdict     {whole:5.1f} s   {record.decision.verdict}")
    print(f"  in stages                {in_stages:5.1f} s")
    print(f"  Prefect (the rest)       {whole - in_stages:5.1f} s")


if __name__ == "__main__":
    main()
